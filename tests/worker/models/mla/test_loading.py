"""NVFP4 and INT4 load packed, whole or in a rank's share, and a checkpoint's faults are named."""

import pytest
import torch

from pdserve_api.errors import UserError
from pdserve_api.launch import Speculation
from pdserve_tools.tiny import tiny_config, write_tiny
from pdserve_worker.checkpoint.empty import EmptyCheckpoint
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.engine.assemble import assemble_target
from tests.worker.checkpoint.test_formats import changed, fill, load, recast, weights_of
from tests.worker.models.deepseek.rig import load as load_worker

EXPERTS = {
    "glm_moe_dsa": "model.layers.1.mlp.experts.{}.up_proj",
    "kimi_k25": "language_model.model.layers.1.mlp.experts.{}.up_proj",
}
NVFP4, INT4 = (pattern.format(3) for pattern in EXPERTS.values())


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return {name: write_tiny(name, tmp_path_factory.mktemp(name)) for name in EXPERTS}


@pytest.mark.parametrize(
    ("architecture", "bytes_each"), [("glm_moe_dsa", 64 * (32 + 4 + 4)), ("kimi_k25", 64 * (32 + 2 * 2))]
)
def test_a_share_of_packed_experts_is_that_part_of_the_whole(tiny, architecture, bytes_each):
    weights, pattern = weights_of(tiny[architecture]), EXPERTS[architecture]
    whole = weights.experts(pattern, 8, 64, 64)
    assert whole.nbytes == 8 * bytes_each
    share = weights.experts(pattern, range(4, 8), 64, 64, rows=range(16, 32), columns=range(32, 64))
    assert torch.equal(share.dequantise(), whole.dequantise()[4:, 16:32, 32:])
    with pytest.raises(UserError, match="which shares of 8 would cut"):
        weights.experts(pattern, 8, 64, 64, columns=range(8, 16))


def test_nvfp4_loads_without_a_word_in_the_config_and_with_factors_as_vectors(tiny, tmp_path):
    def as_vectors(tensors):
        tensors.update({name: each[None] for name, each in tensors.items() if name.endswith("scale_2")})

    older = changed(tiny["glm_moe_dsa"], tmp_path, as_vectors, quantization_config=None)
    found, expected = (
        weights_of(folder).experts(EXPERTS["glm_moe_dsa"], 8, 64, 64)
        for folder in (older, tiny["glm_moe_dsa"])
    )
    assert torch.equal(found.dequantise(), expected.dequantise())


def replaced(name, tensor):
    return lambda tensors: tensors.update({name: tensor})


@pytest.mark.parametrize(
    ("architecture", "change", "cause"),
    [
        (
            "glm_moe_dsa",
            lambda tensors: tensors.pop(f"{NVFP4}.weight_scale_2"),
            f"no tensor {NVFP4}.weight_scale_2",
        ),
        ("glm_moe_dsa", fill(f"{NVFP4}.weight_scale_2", torch.nan), "weight_scale_2 .* NaN"),
        ("glm_moe_dsa", fill(f"{NVFP4}.weight_scale", 0x7F, torch.uint8), "weight_scale .* NaN"),
        ("glm_moe_dsa", recast(f"{NVFP4}.weight_scale", torch.uint8), "weight_scale .* is U8"),
        (
            "glm_moe_dsa",
            replaced(f"{NVFP4}.weight_scale_2", torch.ones(2)),
            r"weight_scale_2 .* has shape \[2\]",
        ),
        (
            "glm_moe_dsa",
            replaced(f"{NVFP4}.pre_quant_scale", torch.ones(64)),
            "pre_quant_scale .* use plain NVFP4",
        ),
        ("kimi_k25", fill(f"{INT4}.weight_scale", torch.inf), "weight_scale .* infinity"),
        ("kimi_k25", recast(f"{INT4}.weight_packed", torch.uint8), "weight_packed .* is U8"),
        (
            "kimi_k25",
            replaced(f"{INT4}.weight_scale", torch.ones(64, 1)),
            r"weight_scale .* implies \[64, 2\]",
        ),
    ],
)
def test_a_damaged_tensor_is_named(tiny, tmp_path, architecture, change, cause):
    with pytest.raises(UserError, match=cause):
        load(Checkpoint(changed(tiny[architecture], tmp_path, change)))


def int4(**changes):
    section = tiny_config("kimi_k25")["text_config"]["quantization_config"]
    section["config_groups"]["group_0"]["weights"] |= changes
    return {"quantization_config": section}


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"attention_bias": True, "norm_topk_prob": False}, "attention_bias .*; norm_topk_prob"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        ({"indexer_types": ["full"]}, "an entry for each layer"),
        ({"indexer_types": ["shared"] * 7}, "the first layer must have an indexer"),
        ({"index_topk": 4097}, "index_topk"),
        ({"kv_lora_rank": 1024}, "kv_lora_rank"),
        ({"n_group": 3}, "n_group must divide"),
        ({"n_group": 4, "num_experts_per_tok": 3}, "must hold num_experts_per_tok"),
        (int4(num_bits=3), "num_bits"),
    ],
)
def test_a_config_that_would_be_served_wrongly_is_refused(overrides, cause):
    checkpoint, meta = (
        EmptyCheckpoint(tiny_config("glm_moe_dsa", **overrides), "folder"),
        torch.device("meta"),
    )
    with meta, pytest.raises(UserError, match=f"is not supported.*{cause}"):
        assemble_target(checkpoint, meta, "float32")


@pytest.mark.parametrize(("rounding", "stored"), [(True, "fp8"), (False, "float32")])
def test_only_layers_with_an_indexer_store_keys_and_the_draft_rounds_as_they_do(tiny, rounding, stored):
    settings = {"dtype": "float32", "cache_rounding": rounding, "speculation": Speculation(method="mtp")}
    components = load_worker(tiny["glm_moe_dsa"], **settings).pool.layout.components
    keys = {each.layer: each.row_format for each in components if each.name.endswith("index_keys")}
    assert keys == dict.fromkeys((0, 1, 2, 6, 7), stored)
