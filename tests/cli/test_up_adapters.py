"""`pdserve up` follows the manifest's adapters while it serves, and `check` refuses a wrong one early."""

import json
import shutil

import pytest

from pdserve_api.errors import UserError
from pdserve_api.manifest import load_manifest
from pdserve_cli.sources import check_offline
from tests.support.adapters import write_adapter
from tests.support.deployment import Deployment, wait_for


@pytest.fixture(scope="module")
def folder(tiny_manifest, tmp_path_factory):
    folder = shutil.copytree(tiny_manifest.parent, tmp_path_factory.mktemp("up") / "deployment")
    for seed, name in enumerate(["sql", "poems", "dora"]):
        write_adapter(folder / name, folder / "it's $tiny", seed=seed, use_dora=name == "dora")
    return folder


def listing(folder, *names):
    manifest = json.loads((path := folder / "manifest.yaml").read_text())
    manifest["spec"]["model"]["adapters"] = [{"name": name, "uri": f"./{name}"} for name in names]
    (new := folder / "new.yaml").write_text(json.dumps(manifest))
    return new.replace(path)


def test_check_names_the_adapter(folder):
    check_offline(load_manifest(listing(folder, "sql", "on-a-volume")).spec, folder)
    with pytest.raises(UserError, match="adapter 'dora': it sets use_dora"):
        check_offline(load_manifest(listing(folder, "sql", "dora")).spec, folder)


def test_the_list_changes_without_a_restart(folder):
    with Deployment(listing(folder, "sql"), colocated=True) as served:

        def names():
            return [each.id for each in served.client.models.list().data[1:]]

        def logprobs(name):
            reply = served.client.completions.create(
                model=name, prompt="Hi", seed=0, logprobs=0, max_tokens=3
            )
            return reply.choices[0].logprobs.token_logprobs

        (worker,), first = served.workers(), logprobs("sql")
        assert worker["adapters"] == {"sql": "ready"}
        listing(folder, "poems", "dora")
        wait_for(lambda: "adapter 'dora': it sets use_dora" in served.output, "the refusal")
        assert logprobs("sql") == first
        listing(folder, "poems")
        wait_for(lambda: names() == ["poems"], "the new list")
        assert first != logprobs("poems") != logprobs(served.model)
        assert served.workers()[0]["pid"] == worker["pid"]
