"""Checkpoints come from a real S3 server. It is one of the cluster tests' tools, but needs no cluster."""

import json
import os
import random

import pytest

from pdserve_api import s3
from pdserve_api.errors import UserError
from pdserve_api.hub import at_commit, commit_of, fetch_checkpoint, needs_download, read_config
from pdserve_api.locations import CHECKPOINTS_VARIABLE, remote_source
from pdserve_operator.download_job import Fill
from tests.cluster.s3_server import BUCKET, serve_s3

MIB = 2**20
WEIGHTS = random.Random(0).randbytes(12 * MIB)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        with serve_s3(tmp_path_factory.mktemp("s3")) as (client, variables):
            for name, value in variables.items():
                patch.setenv(name, value)
            yield client


class Model:
    """A prefix of the test's own, with a config."""

    def __init__(self, client, prefix):
        self._client, self._prefix, self.uri = client, prefix, f"s3://{BUCKET}/{prefix}"
        self.put("config.json", b'{"a": 1}')

    def put(self, name, content, *part_sizes):
        where = {"Bucket": BUCKET, "Key": f"{self._prefix}/{name}"}
        if not part_sizes:
            return self._client.put_object(Body=content, **where)
        where["UploadId"], parts = self._client.create_multipart_upload(**where)["UploadId"], []
        for number, size in enumerate(part_sizes, start=1):
            part = self._client.upload_part(Body=content[:size], PartNumber=number, **where)
            content = content[size:]
            parts.append({"PartNumber": number, "ETag": part["ETag"]})
        return self._client.complete_multipart_upload(MultipartUpload={"Parts": parts}, **where)


@pytest.fixture
def model(server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return Model(server, f"a team/{tmp_path.name}")


def damage_downloads(monkeypatch):
    download = s3.Bucket.download

    def with_a_flipped_bit(self, name, folder, on_bytes):
        download(self, name, folder, on_bytes)
        if name.endswith(".safetensors"):
            (content := bytearray((folder / name).read_bytes()))[-1] ^= 1
            (folder / name).write_bytes(content)

    monkeypatch.setattr(s3.Bucket, "download", with_a_flipped_bit)


@pytest.mark.parametrize("parts", [(), (5, 5, 2), (5, 6, 1), (12,)], ids=["whole", "even", "uneven", "one"])
def test_a_file_is_verified_however_it_was_uploaded(model, parts, monkeypatch):
    model.put("model.safetensors", WEIGHTS, *(size * MIB for size in parts))
    model.put("original/consolidated.safetensors", b"not wanted")
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"model\.safetensors .* checksum"):
        damage_downloads(patch)
        fetch_checkpoint(model.uri)
    assert needs_download(model.uri) and read_config(model.uri) == {"a": 1}
    folder = fetch_checkpoint(f"{model.uri}/")
    assert {path.name for path in folder.iterdir()} == {"config.json", "model.safetensors"}
    assert (folder / "model.safetensors").read_bytes() == WEIGHTS and not needs_download(model.uri)


def test_a_pinned_version_outlasts_an_overwrite_in_the_bucket(model, tmp_path, monkeypatch):
    model.put("model.safetensors", b"first")
    Fill(tmp_path, [remote_source(model.uri)]).run()
    monkeypatch.setenv(CHECKPOINTS_VARIABLE, str(tmp_path / "checkpoints"))
    pinned = at_commit(model.uri, commit_of(model.uri, fetch_checkpoint(model.uri)))
    model.put("model.safetensors", b"other")
    for uri in (pinned, model.uri):  # the second is another deployment's Job, on the same claim
        Fill(tmp_path, [remote_source(uri)]).run()
    assert (fetch_checkpoint(pinned) / "model.safetensors").read_bytes() == b"first"
    assert (fetch_checkpoint(model.uri) / "model.safetensors").read_bytes() == b"other"


def test_an_upload_that_is_under_way_is_never_taken_for_a_checkpoint(model, tmp_path):
    with pytest.raises(UserError, match=r"needs config\.json and safetensors"):
        fetch_checkpoint(model.uri)
    shards = {"a": "1.safetensors", "b": "2.safetensors"}
    model.put("model.safetensors.index.json", json.dumps({"weight_map": shards}).encode())
    model.put("1.safetensors", b"one")
    with pytest.raises(UserError, match=r"lacks 2\.safetensors"):
        fetch_checkpoint(model.uri)
    model.put("2.safetensors", b"two")
    fill = Fill(tmp_path, [remote_source(model.uri)])
    model.put("2.safetensors", b"new")
    with pytest.raises(UserError, match="changed during the download"):
        fill.run()
    assert needs_download(model.uri)


def test_a_refusal_names_its_cause(model, monkeypatch):
    with pytest.raises(UserError, match="there is no bucket absent"):
        fetch_checkpoint("s3://absent/model")
    with pytest.raises(UserError, match="lacks a file"):
        read_config(f"{model.uri}/absent")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "sesame")
    with pytest.raises(UserError, match=r"refused access .*model\.s3\.secretName") as refusal:
        fetch_checkpoint(model.uri)
    assert "sesame" not in str(refusal.value)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(UserError, match="no credentials"):
        fetch_checkpoint(model.uri)
