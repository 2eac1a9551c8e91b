"""Reading and fetching adapters as PEFT writes them, and refusing what would not be computed as it does."""

import contextlib
import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from pdserve_api.adapter_source import AdapterSource
from pdserve_api.adapters import download_adapter, fetch_adapter, pinned
from pdserve_api.errors import UserError
from pdserve_api.locations import CHECKPOINTS_VARIABLE
from pdserve_api.peft import CONFIG_FILE, WEIGHTS_FILE, check_base_name, check_base_sizes, read_adapter
from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_tiny_model
from tests.support.hub import hub_in_this_process

REMOTE = AdapterSource(name="sql", uri="owner/sql")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def original(tmp_path_factory, model):
    write_adapter(folder := tmp_path_factory.mktemp("adapter"), model)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "adapter")


def configure(folder, encoding="utf-8", **changes):
    config = json.loads((folder / CONFIG_FILE).read_bytes())
    (folder / CONFIG_FILE).write_text(json.dumps(config | changes), encoding)
    return folder


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "it sets use_dora, which pdserve lacks"),
        ({"modules_to_save": ["lm_head"]}, "it sets modules_to_save"),
        ({"trainable_token_indices": [5]}, "it sets trainable_token_indices"),
        ({"bias": "all"}, "it sets bias"),
        ({"init_lora_weights": "pissa"}, "'pissa', which changes the base weights"),
        ({"target_modules": ["lm_head"]}, "it adapts 'lm_head'"),
        ({"target_modules": ["embed_tokens"]}, "the tensor .*lora_embedding_A"),
        ({"r": 257}, "has rank 257, and the limit is 256"),
    ],
    ids=str,
)
def test_a_feature_that_is_lacking_is_named(model, tmp_path, settings, cause):
    write_adapter(tmp_path, model, **settings)
    with pytest.raises(UserError, match=cause):
        read_adapter(tmp_path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda at: (at / WEIGHTS_FILE).rename(at / "adapter_model.bin"), "lacks a file"),
        (lambda at: (at / WEIGHTS_FILE).write_text("version https://git-lfs.github.com"), "git lfs pull"),
        (lambda at: (at / WEIGHTS_FILE).write_bytes((at / WEIGHTS_FILE).read_bytes()[:-1]), "cut short"),
        (lambda at: (at / WEIGHTS_FILE).write_bytes(b""), "not a safetensors file"),
        (lambda at: (at / CONFIG_FILE).write_text("[]"), "not a valid config"),
        (lambda at: configure(at, peft_type="IA3"), "peft_type is 'IA3'"),
        (lambda at: configure(at, r=4), "rank 4, but the tensors have 8"),
        (lambda at: configure(at, rank_pattern={"(": 4}), "invalid pattern"),
    ],
)
def test_damaged_files_are_refused(folder, damage, cause):
    damage(folder)
    with pytest.raises(UserError, match=cause):
        read_adapter(folder)


def test_every_start_is_served_exactly_if_it_leaves_the_base_weights_alone(model, tmp_path):
    for start in (False, "gaussian", "orthogonal", "mica", "nora", "olora", "pissa"):
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        before = (projection := loaded.model.layers[0].mlp.up_proj).weight.clone()
        write_adapter(folder := tmp_path / str(start), loaded, load=lambda it: it, init_lora_weights=start)
        with contextlib.nullcontext() if projection.weight.equal(before) else pytest.raises(UserError):
            read_adapter(folder)


def test_a_pattern_that_would_backtrack_for_years_is_simply_matched(folder):
    configure(folder, alpha_pattern={"(.*)*(.*)*!": 1, r"^model\.layers\.1\..*up_proj": 16})
    assert [str(each) for each in read_adapter(folder).modules if each.scale != 1] == ["layers.1.mlp.up_proj"]


def test_the_fingerprint_follows_only_what_changes_the_output(folder):
    first = read_adapter(folder).fingerprint()
    assert read_adapter(configure(folder, "utf-16", lora_dropout=0.5, notes="new")).fingerprint() == first
    assert read_adapter(configure(folder, lora_alpha=9)).fingerprint() != first


def test_another_base_model_is_refused_unless_the_manifest_names_it(folder):
    mirror = "unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit"
    adapter = read_adapter(configure(folder, base_model_name_or_path=mirror))
    for model in (
        "meta-llama/Llama-3.1-8B-Instruct",
        "hf://meta-llama/Llama-3.1-8B-Instruct@v2",
        "nvidia/Llama-3.1-8B-Instruct-FP4",
        "RedHatAI/Llama-3.1-8B-Instruct-FP8-block",
        "/models/x",
    ):
        check_base_name(adapter, model, None)
    with pytest.raises(UserError, match=f"trained on {mirror}, and the model is meta-llama/Llama-3.1-8B;"):
        check_base_name(adapter, "meta-llama/Llama-3.1-8B", None)
    check_base_name(adapter, "meta-llama/Llama-3.1-8B", mirror)
    check_base_sizes(adapter, {"num_hidden_layers": 2, "hidden_size": 64})
    for config in ({"num_hidden_layers": 1}, {"text_config": {"hidden_size": 32}}):
        with pytest.raises(UserError, match="another base model"):
            check_base_sizes(adapter, config)


def test_the_hub_gives_two_files_and_a_pin_holds_them_to_a_commit(folder, tmp_path, monkeypatch):
    files = {name: (folder / name).read_bytes() for name in (CONFIG_FILE, WEIGHTS_FILE)}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    with hub_in_this_process(files | {"model.safetensors": b"merged"}, tmp_path / "hub", monkeypatch) as hub:
        found = fetch_adapter(REMOTE)
        assert {path.name: path.read_bytes() for path in found.iterdir()} == files
        pin = pinned(REMOTE, read_adapter(found))
        newer = (configure(folder, lora_alpha=9) / CONFIG_FILE).read_bytes()
        hub.history[hub.commit], hub.commit, hub.files = files, "d" * 40, files | {CONFIG_FILE: newer}
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "second"))
        assert pinned(pin, read_adapter(fetch_adapter(pin))) == pin
        with pytest.raises(UserError, match="its files have changed"):
            pinned(pin, read_adapter(fetch_adapter(REMOTE)))

        monkeypatch.setenv(CHECKPOINTS_VARIABLE, str(tmp_path / "volume"))
        with pytest.raises(UserError, match=r"model\.cache does not have it yet"):
            fetch_adapter(pin)
        assert download_adapter(pin, tmp_path / "volume") == fetch_adapter(pin)
