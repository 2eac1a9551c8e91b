"""The published models' sizes, built on the meta device."""

import math

import pytest
import torch

from pdserve_api.launch import Speculation
from pdserve_cli.plan.report import report
from pdserve_cli.plan.sizes import plan_deployment
from pdserve_tools.tiny import tiny_config
from pdserve_worker.checkpoint.empty import EmptyCheckpoint
from pdserve_worker.engine.assemble import assemble_draft, assemble_target
from tests.cli.test_plan import EXAMPLES, configured, planned

COMMON = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
}
V3_AND_KIMI = COMMON | {
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
V3 = tiny_config(
    "deepseek_v3",
    **V3_AND_KIMI,
    vocab_size=129_280,
    num_attention_heads=128,
    first_k_dense_replace=3,
    n_routed_experts=256,
    n_group=8,
    topk_group=4,
    quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]},
)
KIMI = tiny_config(
    "kimi_k25", **V3_AND_KIMI, vocab_size=163_840, num_attention_heads=64, n_routed_experts=384
)
GLM = tiny_config(
    "glm_moe_dsa",
    **COMMON,
    vocab_size=154_880,
    max_position_embeddings=2**20,
    num_hidden_layers=78,
    hidden_size=6144,
    intermediate_size=12_288,
    num_attention_heads=64,
    q_lora_rank=2048,
    qk_nope_head_dim=192,
    v_head_dim=256,
    first_k_dense_replace=3,
    n_routed_experts=256,
    index_head_dim=128,
    index_topk=2048,
    indexer_types=None,
    index_topk_freq=4,
    index_skip_topk_offset=3,
    quantization_config={
        "quant_method": "modelopt",
        "ignore": ["*.self_attn*", "*.shared_experts*", "model.layers.[012].*", "model.layers.78.*"],
    },
)


def test_the_glm_example_is_sized(tmp_path):
    configured(tmp_path, GLM)
    plan = plan_deployment(EXAMPLES / "glm-5.2.yaml", [f"model.uri={tmp_path}"], None)
    text, layer = report(plan), 576 * 2
    assert f"cache per token    {(78 + 1) * layer + (21 + 1) * 132:,} bytes" in text
    seed = next(each for each in plan.whole.layout.components if each.name == "dsa_topk_indices")
    assert seed.bytes_for(1) == 8192
    expert, factors = 3 * 2048 * 6144, 4 * (2 * 2048 + 6144)
    packed, plain = 75 * 256 * (expert * 9 // 16 + factors), (256 + 76 + 3 * 6) * expert * 2
    assert plan.whole.weights["experts"] == packed + plain
    stored = plan.whole.device_bytes - 75 * 256 * factors  # a file has one for a whole matrix
    assert stored == pytest.approx(464.8e9, rel=1e-3)  # the published files
    assert "each on one B200" in text
    assert "warning" not in text


@pytest.mark.parametrize(
    ("config", "per_token", "gigabytes"),
    [(GLM, "92,628", 446), (KIMI, "70,272", 594), (V3, "70,272", 674)],
    ids=["glm", "kimi", "v3"],
)
def test_bytes_per_token_without_a_draft(tmp_path, config, per_token, gigabytes):
    plan = planned(tmp_path, config, "decode.parallelism={tp: 8}", gpu_gib=140)
    assert f"cache per token    {per_token} bytes" in report(plan)
    assert plan.roles["decode"].rank.layout == plan.whole.layout  # every TP rank has all the latents
    assert plan.whole.device_bytes == pytest.approx(gigabytes * 1e9, rel=0.002)


def test_the_loader_asks_for_as_many_parameters_as_the_published_glm_has():
    checkpoint, sizes = EmptyCheckpoint(GLM | {"quantization_config": None}), {}
    weight, meta = checkpoint.weight, torch.device("meta")

    def counting(name, *shape, **options):
        sizes[name] = math.prod(shape) * (256 if ".experts." in name else 1)  # the first stands for all
        return weight(name, *shape, **options)

    checkpoint.weight = counting
    with meta:
        assemble_draft(assemble_target(checkpoint, meta, "bfloat16"), Speculation(method="mtp"), None)
    assert sum(sizes.values()) == 753_329_940_480
