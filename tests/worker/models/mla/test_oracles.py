"""Chunked prefill, verify-sized steps and single steps, against one full pass of each oracle."""

import json
import shutil

import mlx.core as mx
import pytest
import torch
from mlx_lm.utils import load_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from pdserve_tools.tiny import write_tiny
from tests.support.workers import random_prompt
from tests.worker.models.deepseek.oracles import _tensors, _torch
from tests.worker.models.deepseek.rig import chunked_logits, load

EXACT = {"dtype": "float32", "cache_rounding": False, "page_size": 4}
TOKENS, CUTS = random_prompt(60), [1, 3, 34, 35, 36, 42, 48, 59]


def assert_matches(folder, expected):
    assert expected.std() > 0.5
    torch.testing.assert_close(
        chunked_logits(load(folder, **EXACT), TOKENS, CUTS), expected, atol=1e-4, rtol=0
    )


@torch.no_grad()
def by_transformers(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model(torch.tensor([TOKENS])).logits[0]


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("deepseek_v3", {}),
        ("deepseek_v3", {"rope_scaling": None, "n_shared_experts": 2, "n_group": 2, "topk_group": 1}),
        ("glm_moe_dsa", {}),
        ("glm_moe_dsa", {"indexer_types": None, "index_topk_freq": 3, "index_skip_topk_offset": 3}),
        ("glm_moe_dsa", {"indexer_types": None, "index_topk_pattern": "FSFFSSF", "index_topk": 40}),
    ],
    ids=["v3", "v3 without yarn", "glm", "glm by frequency", "glm by pattern"],
)
def test_logits_match_transformers(tmp_path, architecture, overrides):
    folder = write_tiny(architecture, tmp_path, quantised=False, draft=False, **overrides)
    assert_matches(folder, by_transformers(folder))


def fp8_by_transformers(folder):
    tensors = load_file(folder / "model.safetensors")
    return {
        module: Fp8Dequantize(None)._dequantize_one(tensors[f"{module}.weight"], scales, torch.float32)
        for name, scales in tensors.items()
        if (module := name.removesuffix(".weight_scale_inv")) != name
    }


def nvfp4_by_mlx(folder):
    tensors = _tensors(folder)

    def dequantised(module):
        codes, scales = tensors[f"{module}.weight"].view(mx.uint32), tensors[f"{module}.weight_scale"]
        return _torch(
            mx.dequantize(codes, scales, mode="nvfp4", dtype=mx.float32) * tensors[f"{module}.weight_scale_2"]
        )

    return {
        module: dequantised(module)
        for name in tensors
        if (module := name.removesuffix(".weight_scale_2")) != name
    }


@pytest.mark.parametrize(
    ("architecture", "dequantise", "count"),
    [("deepseek_v3", fp8_by_transformers, 3 * 5 + 3 + 2 * 9 * 3), ("glm_moe_dsa", nvfp4_by_mlx, 6 * 8 * 3)],
    ids=["fp8", "nvfp4"],
)
def test_a_quantised_model_matches_its_dequantised_copy(tmp_path, architecture, dequantise, count):
    # transformers takes a block's size from the scales' shape, so no block may be partial.
    folder = write_tiny(architecture, tmp_path / "packed", draft=False, qk_rope_head_dim=32)
    copy, weights = shutil.copytree(folder, tmp_path / "plain"), dequantise(folder)
    assert len(weights) == count
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[0] not in weights}
    tensors |= {f"{module}.weight": weight for module, weight in weights.items()}
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (copy / "config.json").write_text(json.dumps(config))
    assert_matches(folder, by_transformers(copy))


def test_kimi_k25_with_int4_experts_matches_mlx_lm(tmp_path):
    folder = write_tiny("kimi_k25", tmp_path, draft=False)
    stored = load_file(folder / "model.safetensors")
    assert stored["language_model.model.layers.1.mlp.experts.0.up_proj.weight_packed"].dtype == torch.int32
    model = load_model(folder)[0]
    model.set_dtype(mx.float32)
    assert_matches(folder, _torch(model(mx.array([TOKENS]))[0]))
