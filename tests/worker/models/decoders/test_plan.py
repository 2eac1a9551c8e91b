"""`pdserve plan` on the examples for one GPU and one node, with the real models' shapes."""

import json
from pathlib import Path

import pytest

from benchmarks.gpu.shapes import real_config
from pdserve_cli.plan.report import report
from pdserve_cli.plan.sizes import plan_deployment
from pdserve_tools.tiny import tiny_config

EXAMPLES = Path(__file__).parents[4] / "examples"


@pytest.mark.parametrize(
    ("name", "paged_layers", "row_bytes", "gigabytes"),
    [("gpt-oss-20b", 12, 8 * 64 * 2, 13.8), ("qwen3.5-35b", 10 + 1, 2 * 256 * 2, 36.5)],
)
def test_only_layers_of_full_attention_take_pages(tmp_path, name, paged_layers, row_bytes, gigabytes):
    (tmp_path / "config.json").write_text(json.dumps(real_config(name, draft=True)))
    plan = plan_deployment(EXAMPLES / f"{name}.yaml", [f"model.uri={tmp_path}"], 80)
    assert f"cache per token    {paged_layers * 2 * row_bytes:,} bytes" in report(plan)
    assert plan.whole.device_bytes == pytest.approx(gigabytes * 1e9, rel=0.02)


@pytest.mark.slow
def test_the_example_for_a_node_fits_its_cards(tmp_path):
    sizes = {"num_hidden_layers": 94, "hidden_size": 4096, "vocab_size": 151_936, "head_dim": 128}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 4, "max_position_embeddings": 262_144}
    sizes |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}
    config = tiny_config("qwen3_moe", **sizes, tie_word_embeddings=False)
    config["quantization_config"]["weight_block_size"] = [128, 128]
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = plan_deployment(EXAMPLES / "qwen3-235b.yaml", [f"model.uri={tmp_path}"], 140)
    assert plan.whole.device_bytes == pytest.approx(236e9, rel=0.02)
    assert all(role.needed_bytes < 0.6 * role.gpu.memory for role in plan.roles.values())
