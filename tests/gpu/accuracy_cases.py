"""The models whose accuracy is checked, and the oracle of each.

transformers has neither V4.1 nor K3, and rounds neither cache rows nor inputs. So a family that rounds
them is checked twice: without rounding, against transformers if it can be, and with rounding
against the reference ops.
"""

from typing import NamedTuple

from benchmarks.gpu.checkpoints import write_checkpoint
from benchmarks.gpu.shapes import SHAPES, real_config
from pdserve_api.rules.unsupported import ARCHITECTURES
from pdserve_tools.tiny import tiny_config, write_tiny
from tests.gpu.logits import Workload

# The prompts outgrow the window of 128 and each top-k below. Chunks of one size need few kernels compiled.
WORKLOAD = Workload(prompts=(451, 333, 270, 196), chunk=250, steps=64)

_ROUND_CACHE_ROWS = ("deepseek_v32", "deepseek_v4", "deepseek_v41", "glm_moe_dsa")
_NOT_IN_TRANSFORMERS = ("deepseek_v41", "kimi_k3")

# With a top-k of 4 or 8, or with many layers, bfloat16 flips a choice that matters at nearly every position.
_TINY = {
    "deepseek_v32": {"index_topk": 160},
    "deepseek_v4": {"index_topk": 32},
    "deepseek_v41": {
        "num_hidden_layers": 4,
        "compress_ratios": [0, 2, 1, 1],
        "kv_source_layer_ids": [1, 2],
        "index_source_layer_ids": [1, 2, 3],
        "candidate_source_layer_id": 2,
        "candidate_topk_blocks": 56,
        "index_topk": 160,
    },
    "glm_moe_dsa": {"index_topk": 160, "num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
}

# Layers, experts, vocabulary and top-k are cut, and no width is. Each kind of layer stays.
_REAL = {
    "llama-8b": {"num_hidden_layers": 2},
    "qwen3-8b": {"num_hidden_layers": 2},
    "gpt-oss-20b": {"num_hidden_layers": 2, "num_local_experts": 8},
    "qwen3.5-35b": {"num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 12},
    "gemma4-26b": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 128,
        "num_experts": 12,
    },
    "v4": {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "n_routed_experts": 10, "index_topk": 32},
    "v41-served": {
        "n_routed_experts": 10,
        "index_topk": 96,
        "candidate_topk_blocks": 20,
        "engram_vocab_size": 1000,
        "engram_num_embeddings": [2**16, 2**16],
    },
    "glm": {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "mlp_layer_types": ["dense", "sparse"],
        "indexer_types": ["full", "shared"],
        "n_routed_experts": 12,
        "index_topk": 160,
    },
    "k25": {"num_hidden_layers": 2, "n_routed_experts": 12},
    "k3": {
        "num_hidden_layers": 2,
        "attn_res_block_size": 1,
        "linear_attn_config": SHAPES["k3"].keys["linear_attn_config"]
        | {"kda_layers": [1], "full_attn_layers": [2]},
        "num_experts": 24,
    },
}
_VOCABULARY = 4096


class AccuracyCase(NamedTuple):
    model: str  # an architecture, for its tiny model, or the name of a real model's shapes
    rounding: bool = False
    nvfp4: bool = False  # GLM's other published format, beside FP8

    def __str__(self):
        name = self.model if self.model in _REAL else f"tiny-{self.model}"
        return name + "-nvfp4" * self.nvfp4 + "-rounding" * self.rounding

    @property
    def oracle(self):
        architecture = SHAPES[self.model].architecture if self.model in _REAL else self.model
        return "reference" if self.rounding or architecture in _NOT_IN_TRANSFORMERS else "transformers"

    def write(self, folder):
        if self.model in _REAL:
            return write_checkpoint(self.real_config(), folder)
        return write_tiny(self.model, folder, draft=False, **_TINY.get(self.model, {}))

    def real_config(self):
        overrides = _REAL[self.model] | {"vocab_size": _VOCABULARY}
        if self.nvfp4:
            overrides["quantization_config"] = tiny_config("glm_moe_dsa")["quantization_config"]
        return real_config(self.model, **overrides)


TINY_CASES = [
    *(AccuracyCase(architecture) for architecture in ARCHITECTURES),
    *(AccuracyCase(architecture, rounding=True) for architecture in _ROUND_CACHE_ROWS),
]

# Each group runs one case at a time, which bounds the memory. A family's cases share their compiled kernels.
REAL_CASES = {
    "accuracy-a": [
        AccuracyCase("v41-served"),
        AccuracyCase("v41-served", rounding=True),
        AccuracyCase("k25"),
        AccuracyCase("k3"),
        AccuracyCase("llama-8b"),
    ],
    "accuracy-b": [
        AccuracyCase("v4"),
        AccuracyCase("v4", rounding=True),
        AccuracyCase("glm", nvfp4=True),
        AccuracyCase("glm", rounding=True),
        AccuracyCase("qwen3-8b"),
    ],
    "accuracy-c": [AccuracyCase(name) for name in ("gpt-oss-20b", "qwen3.5-35b", "gemma4-26b")],
}
