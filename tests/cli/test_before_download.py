"""What a config rules out is refused by every command, and by a worker, before any weights are fetched."""

import json

import pytest
from typer.testing import CliRunner

from pdserve_api import UserError, load_manifest
from pdserve_api.launch import Listener
from pdserve_api.spec_to_launch import worker_launch
from pdserve_cli.__main__ import app
from pdserve_cli.up.checkpoints import fetch_checkpoints
from pdserve_tools.tiny import tiny_config, tiny_files
from pdserve_tools.tiny.families import standalone_draft_config
from pdserve_worker.engine.load import load_worker
from tests.support.deployment import write_manifest
from tests.support.hub import hub_in_this_process

URI = "hf://owner/model@v1"
LLAMA = tiny_config("llama")
DRAFT = "speculative={method: dspark, draft: DRAFT}"
CASES = {
    "model_type": (tiny_config("qwen2"), []),
    "quantised with 'hqq'": (LLAMA | {"quantization_config": {"quant_method": "hqq"}}, []),
    "hidden_act": (LLAMA | {"hidden_act": "relu"}, []),
    "heads": (LLAMA, ["decode.parallelism.tp=3"]),
    "stages at most": (LLAMA, ["prefill.parallelism.pp=64"]),
    "maxContext": (LLAMA, ["model.maxContext=1000000"]),
    "made for another model": (LLAMA | {"vocab_size": 512}, [DRAFT]),
    "proposes at most": (LLAMA, [DRAFT, "speculative.blockSize=16"]),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hub_in_this_process({"model.safetensors": b"weights"}, tmp_path / "cache", monkeypatch) as server:
        yield server


def run(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout


def asked_for_weights(hub):
    return any(path.endswith(".safetensors") for _, path in hub.requests)


def start_workers(manifest, overrides):
    spec = load_manifest(manifest, overrides).spec
    role = "prefill" if spec.prefill.parallelism.ranks > 1 else "colocated"
    return load_worker(worker_launch(spec, role, Listener(host="127.0.0.1", port=0)))


STEPS = {
    "worker": start_workers,
    "plan": lambda manifest, overrides: run("plan", manifest, *(f"--set={each}" for each in overrides)),
    "up": lambda manifest, overrides: fetch_checkpoints(
        load_manifest(manifest, overrides).spec, manifest.parent
    ),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("cause", CASES)
def test_a_manifest_that_its_config_rules_out(hub, tmp_path, cause, step):
    config, overrides = CASES[cause]
    hub.files["config.json"] = json.dumps(config).encode()
    (tmp_path / "config.json").write_text(json.dumps(standalone_draft_config(LLAMA)))
    overrides = [each.replace("DRAFT", str(tmp_path)) for each in overrides]
    with pytest.raises(UserError, match=cause):
        STEPS[step](write_manifest(tmp_path / "a.yaml", URI), overrides)
    assert not asked_for_weights(hub)


@pytest.mark.parametrize("cause", ["quantised with 'hqq'", "hidden_act"])
def test_init_and_training_refuse_a_config_that_cannot_load(hub, tmp_path, cause):
    hub.files["config.json"] = json.dumps(CASES[cause][0]).encode()
    (tmp_path / "prompts").write_text('{"prompt": "a"}')
    for command in (["init"], ["train-draft", "--prompts", tmp_path / "prompts", "--output", tmp_path / "a"]):
        with pytest.raises(UserError, match=cause):
            run(*command, URI)
    assert not asked_for_weights(hub)


@pytest.mark.parametrize("architecture", ["llama", "deepseek_v41"])
def test_a_hub_url_goes_from_init_to_a_loaded_worker(hub, tmp_path, architecture):
    hub.files = tiny_files(tiny_config(architecture))
    (manifest := tmp_path / "a.yaml").write_text(run("init", "https://huggingface.co/owner/model/tree/v1"))
    model = load_manifest(manifest).spec.model
    assert (model.uri, model.revision, asked_for_weights(hub)) == ("owner/model", "v1", False)
    start_workers(manifest, [f"model.uri={URI}", "decode.kvCacheTokens=256"])
    assert asked_for_weights(hub)
