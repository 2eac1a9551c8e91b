"""The real hub client, against a hub on loopback that fails as the real one may."""

import json
import os

import pytest
from huggingface_hub import constants, hf_hub_download

from pdserve_api import UserError, hub_files
from pdserve_api.hub import fetch_checkpoint, needs_download, read_config
from tests.support.hub import hub_in_this_process

URI = "owner/model"
SHARDS = {"one.safetensors": b"1" * 3000, "two.safetensors": b"2" * 5000}
INDEX = json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    files = {"config.json": b'{"a": 1}', "model.safetensors": b"weights"}
    with hub_in_this_process(files, tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def sharded(hub):
    del hub.files["model.safetensors"]
    hub.files |= SHARDS | {"model.safetensors.index.json": INDEX, "chat_template.jinja": b"template"}
    return hub


def test_the_wanted_files_of_one_commit_are_fetched_by_name(sharded):
    wanted = dict(sharded.files)
    sharded.files |= dict.fromkeys(["onnx/config.json", "consolidated.safetensors", "model.bin"], b"other")
    folder = fetch_checkpoint(URI)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == wanted
    info, *files = (path for _, path in sharded.requests if "/models/" in path or "/resolve/" in path)
    assert info == f"/api/models/{URI}/revision/main"
    assert set(files) == {f"/{URI}/resolve/{sharded.commit}/{name}" for name in wanted}


def test_named_templates_and_deepseeks_encoder_are_fetched(hub):
    nested = {"additional_chat_templates/tool_use.jinja": b"tools", "encoding/encoding_dsv4.py": b"efforts"}
    wanted = nested | hub.files
    hub.files = wanted | {"encoding/test_encoding_dsv4.py": b"other"}
    folder = fetch_checkpoint(URI)
    assert {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")} == wanted


def test_a_hub_that_answers_with_another_commits_file_is_refused(hub, monkeypatch):
    def moved(*arguments, **options):
        hub.commit = "d" * 40
        return hf_hub_download(*arguments, **options)

    monkeypatch.setattr(hub_files, "hf_hub_download", moved)
    with pytest.raises(UserError, match=r"of commit d+, not of c+"):
        fetch_checkpoint(URI)


def test_a_log_gets_whole_lines_of_progress_and_none_for_a_cached_checkpoint(sharded, capfd):
    fetch_checkpoint(URI)
    first, last = (log := capfd.readouterr().err).splitlines()
    total = f"{sum(map(len, sharded.files.values())) / 1000:.2f}k"
    assert first.startswith(f"{URI}: ") and f"/{total} " in first
    assert last.startswith(f"{URI}: 100%|##########| {total}/{total} ")
    assert log.endswith("\n") and "\r" not in log
    fetch_checkpoint(URI)
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    "missing", ["two.safetensors", "chat_template.jinja", "model.safetensors.index.json"]
)
def test_half_a_download_is_not_served_and_is_completed_later(sharded, missing):
    sharded.withheld = {missing}
    with pytest.raises(UserError, match="403"):
        fetch_checkpoint(URI)
    read_config(URI)
    sharded.faults = [503] * 4
    with pytest.raises(UserError, match="503"):
        fetch_checkpoint(URI)
    sharded.withheld = set()
    assert {path.name for path in fetch_checkpoint(URI).iterdir()} == set(sharded.files)


@pytest.mark.parametrize("revision", [None, "v1", "c" * 40])
def test_a_cached_checkpoint_serves_offline(sharded, monkeypatch, revision):
    folder = fetch_checkpoint(URI, revision)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    sharded.requests.clear()
    assert fetch_checkpoint(URI, revision) == folder
    with pytest.raises(UserError, match=r"cannot be fetched from the hub: .*offline"):
        fetch_checkpoint("owner/other", revision)
    assert not sharded.requests


def test_a_failed_update_leaves_the_last_whole_commit_for_when_the_hub_is_down(hub):
    old = fetch_checkpoint(URI)
    hub.commit, hub.files["model.safetensors"], hub.withheld = "d" * 40, b"new", {"model.safetensors"}
    with pytest.raises(UserError, match="403"):
        fetch_checkpoint(URI)
    hub.faults, hub.withheld = [503], set()
    assert fetch_checkpoint(URI) == old
    assert (fetch_checkpoint(URI) / "model.safetensors").read_bytes() == b"new"


@pytest.mark.parametrize("has_config", [False, True])
def test_a_busy_hub_is_asked_again(hub, has_config):
    if has_config:
        assert read_config(URI) == {"a": 1}
    hub.faults = [429, 503, 502]
    assert (fetch_checkpoint(URI) / "model.safetensors").read_bytes() == b"weights"
    assert not hub.faults


@pytest.mark.parametrize(("status", "cause"), [(429, "429"), (401, "refused the token")])
def test_a_cached_config_does_not_hide_why_the_weights_are_missing(hub, status, cause):
    read_config(URI)
    hub.faults = [status] * 20
    with pytest.raises(UserError, match=cause):
        fetch_checkpoint(URI)


def test_a_cached_checkpoint_serves_while_the_hub_is_silent(hub, monkeypatch):
    folder = fetch_checkpoint(URI)
    monkeypatch.setattr("pdserve_api.hub._SILENCE_SECONDS", 0.5)
    hub.faults = ["silence"]
    assert fetch_checkpoint(URI) == folder
    assert not hub.faults


@pytest.mark.parametrize("fetch", [read_config, fetch_checkpoint])
def test_a_repository_without_a_config_is_explained(hub, fetch):
    del hub.files["config.json"]
    with pytest.raises(UserError, match=r"needs config\.json"):
        fetch(URI)


def test_only_abandoned_downloads_are_removed(hub):
    blobs = fetch_checkpoint(URI).parents[1] / "blobs"
    for name in ("old", "running"):
        (blobs / f"{name}.incomplete").touch()
    os.utime(blobs / "old.incomplete", (0, 0))
    fetch_checkpoint(URI)
    assert [path.stem for path in blobs.glob("*.incomplete")] == ["running"]


@pytest.mark.parametrize("url", [f"hf://{URI}@v1", f"https://huggingface.co/{URI}/tree/v1"])
def test_a_url_fetches_its_revision_and_never_a_folder_of_that_name(hub, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / URI).mkdir(parents=True)
    assert read_config(url) == {"a": 1} and needs_download(url)
    assert (fetch_checkpoint(url) / "model.safetensors").read_bytes() == b"weights"
    assert not needs_download(url)
    assert f"/api/models/{URI}/revision/v1" in [path for _, path in hub.requests]
