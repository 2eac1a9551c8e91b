"""The model against mlx-lm, and against itself however its steps are cut."""

import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from pdserve_api.errors import UserError
from pdserve_api.layout import MAX_BLOCK_SIZE
from pdserve_tools.tiny import write_tiny
from pdserve_worker.sequence import Span
from tests.support.workers import random_prompt
from tests.worker.models.deepseek.rig import chunked_logits, edit_config, load, placed
from tests.worker.models.kimi.oracle import mlx_lm_k3
from tests.worker.models.kimi.rig import delta_config, dspark

TOKENS = random_prompt(70)
CUTS = [1, 2, 25, 26, 32, 49, 67]
# Nothing in it is shaped or placed as in the usual tiny model.
UNUSUAL = {
    "quantised": False,
    "num_hidden_layers": 5,
    "attn_res_block_size": 2,
    "first_k_dense_replace": 0,
    "rms_norm_eps": 1e-2,
    "q_lora_rank": None,
    "mla_use_output_gate": False,
    "routed_scaling_factor": 2.5,
    "linear_attn_config": delta_config(
        kda_layers=[2, 3, 5], full_attn_layers=[1, 4], num_heads=3, head_dim=24, short_conv_kernel_size=2
    ),
}


def forward(worker, tokens, start, slot=1):
    span = Span(placed(worker, tokens).pages, start, tokens, len(tokens), slot)
    return worker.engine.runner.forward([span]).hidden


@pytest.mark.parametrize("overrides", [{}, UNUSUAL], ids=["MXFP4", "unusual"])
def test_logits_match_mlx_lm(tmp_path, overrides):
    folder = write_tiny("kimi_k3", tmp_path, draft=False, **overrides)
    expected, _ = mlx_lm_k3(folder, TOKENS)
    assert expected.std() > 0.5
    found = chunked_logits(load(folder, dtype="float32"), TOKENS, CUTS)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_draft_taps_the_running_sums(folder, monkeypatch):
    worker = load(folder, dtype="float32", speculation=dspark(folder))
    monkeypatch.setattr(worker.engine.runner, "_absorb", None)  # so that the pass returns its taps
    _, sums = mlx_lm_k3(folder, TOKENS[:9])
    embedded, after_three = worker.engine.runner.forward([Span([0], 0, TOKENS[:9], 0, 1)]).taps
    table = load_file(folder / "model.safetensors")["language_model.model.embed_tokens.weight"]
    assert torch.equal(embedded, table[TOKENS[:9]].float())
    torch.testing.assert_close(after_three, sums[2], atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_chunks_and_rejected_rows_change_no_bit(folder, dtype):
    """Each step may be followed by one that takes back as many rows as the widest verify step could."""
    worker, tokens, draw = load(folder, dtype=dtype), random_prompt(200), random.Random(0)
    expected, start = forward(worker, tokens, 0), 0
    steps = [(1, MAX_BLOCK_SIZE), (1, 0), (MAX_BLOCK_SIZE + 1, 0), (1, MAX_BLOCK_SIZE), (30, MAX_BLOCK_SIZE)]
    steps += [(draw.choice([1, 2, 3, 6, 18]), draw.randint(0, MAX_BLOCK_SIZE)) for _ in range(8)]
    for kept, rejected in steps:
        found = forward(worker, tokens[start : start + kept] + random_prompt(rejected, start + 1), start)
        assert torch.equal(found[:kept], expected[start : start + kept]), start
        start += kept


def test_a_verify_step_may_run_twice_as_a_graphs_first_call_does(folder):
    worker, stop = load(folder), 30 + MAX_BLOCK_SIZE + 1
    forward(worker, TOKENS[:30], 0)
    once, slot = forward(worker, TOKENS[30:stop], 30), worker.pool.requests.memory[1].clone()
    assert torch.equal(forward(worker, TOKENS[30:stop], 30), once)
    assert torch.equal(worker.pool.requests.memory[1], slot)


def test_a_copy_of_a_slot_between_chunks_resumes_the_request(folder):
    worker = load(folder)
    forward(worker, TOKENS[:32], 0)
    slots = worker.pool.requests.memory
    slots[2] = slots[1]
    expected = forward(worker, TOKENS[32:], 32)
    assert torch.equal(forward(worker, TOKENS[32:], 32, slot=2), expected)
    assert not torch.equal(forward(worker, TOKENS[32:], 32, slot=1), expected)  # which has moved on


def test_decay_rates_load_with_or_without_their_padding(folder, tmp_path):
    trimmed = shutil.copytree(folder, tmp_path / "trimmed")
    tensors = load_file(folder / "model.safetensors")
    rates = {name: tensor[:4] for name, tensor in tensors.items() if name.endswith("A_log")}
    assert [tensors[name].shape for name in rates] == [(16,), (16,)]
    save_file(tensors | rates, trimmed / "model.safetensors")
    assert torch.equal(forward(load(trimmed), TOKENS[:9], 0), forward(load(folder), TOKENS[:9], 0))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"linear_attn_config": delta_config(kda_layers=[0, 2])}, r"kda_layers\[0\]"),
        ({"linear_attn_config": delta_config(kda_layers=[1, 2])}, "name each layer once, counting from 1"),
        ({"linear_attn_config": delta_config(head_dim=512)}, "head_dim"),
        ({"linear_attn_config": delta_config(gate_lower_bound=None)}, "gate_lower_bound"),
        ({"linear_attn_config": delta_config(short_conv_kernel_size=3)}, "q_conv1d.weight .* has shape"),
        ({"mla_use_nope": False}, "mla_use_nope must be true"),
        ({"hidden_act": "silu"}, "hidden_act"),
        ({"num_experts_per_token": 9}, "num_experts_per_token must be from 2 to num_experts"),
    ],
)
def test_what_is_not_implemented_is_refused(folder, tmp_path, changes, cause):
    edit_config(edited := shutil.copytree(folder, tmp_path / "edited"), **changes)
    with pytest.raises(UserError, match=cause):
        load(edited)
