import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from pdserve_api.errors import UserError
from pdserve_api.layout import StateLayout
from pdserve_kernels.select import load_ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.engine.load import load_worker
from pdserve_worker.models import load_model
from pdserve_worker.runner.model_runner import Runner
from pdserve_worker.runner.shapes import Shapes
from pdserve_worker.sequence import Span
from tests.support.checkpoints import write_tiny_model
from tests.support.workers import launch_for, random_prompt

STRETCHED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 256}
VARIANTS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biased": ("llama", {"attention_bias": True}),
    "sharded": ("llama", {"shard_size": "40KB"}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}}),
    "llama3": (
        "llama",
        {
            "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            | STRETCHED
        },
    ),
    "qwen2": ("qwen2", {}),
    "window": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "yarn": ("qwen3", {"rope_parameters": {"rope_type": "yarn"} | STRETCHED}),
}


def load(folder, kernels="native", device="cpu"):
    ops = load_ops(kernels, torch.device(device), torch.float32)
    model = load_model(Checkpoint(folder), ops, "float32")
    pool = Pool(StateLayout(page_size=8, components=model.components), 16, ops.device, 2)
    pool.poison_all()
    shapes = Shapes(chunk_tokens=64, streams=2, context=model.max_context)
    return model, ops, Runner(model, ops, pool, shapes, taps=(0, 2))


def chunked_logits(folder, tokens, kernels="native"):
    model, ops, runner = load(folder, kernels)
    pages, parts = [9, 3, 14, 0, 7, 8, 1, 5], []
    for start, stop in [(0, 21), (21, 50), (50, 51), (51, 57), (57, 58)]:
        hidden = runner.forward([Span(pages, start, tokens[start:stop], stop - start)]).hidden
        parts.append(ops.logits(hidden, model.head))
    return torch.cat(parts)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, variant):
    architecture, overrides = VARIANTS[variant]
    write_tiny_model(tmp_path, architecture, **overrides)
    assert (tmp_path / "model.safetensors.index.json").exists() == (variant == "sharded")
    tokens = random_prompt(58)
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = oracle(torch.tensor([tokens])).logits[0].detach()
    for kernels in ("native", "reference"):
        torch.testing.assert_close(chunked_logits(tmp_path, tokens, kernels), expected, atol=1e-4, rtol=0)


def test_the_older_rope_keys_read_like_the_newer(tmp_path):
    write_tiny_model(tmp_path, "qwen3", **VARIANTS["yarn"][1])
    expected = chunked_logits(tmp_path, tokens := random_prompt(58))
    scaling = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 256}
    edit_config(tmp_path, rope_parameters=None, rope_theta=500, rope_scaling=scaling)
    assert torch.equal(chunked_logits(tmp_path, tokens), expected)


def test_taps_are_the_residual_stream(model):
    tokens = random_prompt(12)
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    states = oracle(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    taps = load(model)[2].forward([Span([0, 1], 0, tokens, 1)]).taps
    torch.testing.assert_close(taps, [states[0][0], states[2][0]], atol=1e-4, rtol=0)


def test_the_forward_pass_reads_no_value_on_the_host(model):
    """Meta tensors have no values to read, and refuse to mix with the CPU's."""
    loaded, ops, runner = load(model, "reference", "meta")
    hidden = runner.forward([Span([0, 1], 0, random_prompt(12), 1), Span([2], 5, [4], 1, 1)]).hidden
    logits = ops.logits(hidden, loaded.head)
    assert (logits.device.type, logits.shape) == ("meta", (2, loaded.vocab_size))


def test_the_fingerprint_follows_the_weights_and_not_the_files(tmp_path, model):
    fingerprint = Checkpoint(model).fingerprint()
    assert Checkpoint(write_tiny_model(tmp_path / "sharded", shard_size="40KB")).fingerprint() == fingerprint

    changed = shutil.copytree(model, tmp_path / "changed")
    tensors = load_file(changed / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][50, 30] += 1
    save_file(tensors, changed / "model.safetensors")
    assert Checkpoint(changed).fingerprint() != fingerprint

    edit_config(reconfigured := shutil.copytree(model, tmp_path / "reconfigured"), rms_norm_eps=1e-3)
    assert Checkpoint(reconfigured).fingerprint() != fingerprint


def test_json_files_may_have_a_byte_order_mark_and_windows_line_ends(tmp_path, model):
    folder = shutil.copytree(model, tmp_path / "model")
    for path in folder.glob("*config.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    saved = load_worker(launch_for(model)).info.compatibility
    assert load_worker(launch_for(folder)).info.compatibility == saved


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "settings", "cause"),
    [
        (lambda folder: None, {"architecture": "qwen3"}, "architecture is 'qwen3', but .* is 'llama'"),
        (lambda folder: None, {"max_context": 4096}, "maxContext is 4096, but this model's limit is 2048"),
        (lambda folder: None, {"kv_cache_tokens": 10**10}, "lower kvCacheTokens"),
        (
            lambda folder: truncate(folder / "model.safetensors"),
            {},
            "model.safetensors is missing or damaged",
        ),
        (lambda folder: (folder / "model.safetensors").unlink(), {}, "has neither model.safetensors"),
        (lambda folder: truncate(folder / "tokenizer.json"), {}, "tokenizer.json is damaged"),
        (lambda folder: truncate(folder / "config.json"), {}, "config.json is not valid JSON"),
        (lambda folder: edit_config(folder, num_hidden_layers=4), {}, "no tensor model.layers.3"),
        (lambda folder: edit_config(folder, intermediate_size=80), {}, r"gate_proj.weight .* \[96, 64\]"),
        (lambda folder: edit_config(folder, hidden_act="gelu"), {}, "gelu.*hidden_act"),
        (lambda folder: edit_config(folder, rope_scaling={"type": "dynamic"}), {}, "dynamic.*rope_scaling"),
        (lambda folder: edit_config(folder, quantization_config={"bits": 4}), {}, "is quantised"),
    ],
)
def test_what_cannot_be_loaded_is_refused_with_its_cause(tmp_path, model, damage, settings, cause):
    damage(folder := shutil.copytree(model, tmp_path / "model"))
    with pytest.raises(UserError, match=cause):
        load_worker(launch_for(folder, **settings))


def test_attention_is_planned_once_a_step_and_every_layer_runs_that_plan(model, monkeypatch):
    loaded, ops, runner = load(model, "reference")
    attention, plans, used = type(ops.paged_attention), [], []
    run = attention.run
    monkeypatch.setattr(attention, "plan", lambda self, batch: plans.append(copy.copy(batch)) or plans[-1])
    monkeypatch.setattr(
        attention, "run", lambda *inputs, **mask: used.append(inputs[3]) or run(*inputs, **mask)
    )
    for start in (0, 2):
        runner.forward([Span([0], start, [5, 6], 1)])
    assert len(plans) == 2
    assert list(map(id, used)) == [id(plan) for plan in plans for _ in range(loaded.layer_count)]
