"""Real models' widths and weight formats, stated as changes to the tiny configs.

The large families are cut to a few layers, with every kind of layer kept, so that each fits on one card.
"""

from typing import Any, NamedTuple

from pdserve_tools.tiny import tiny_config
from pdserve_tools.tiny.families import FAMILIES, standalone_draft_config

Keys = dict[str, Any]

INT4: Keys = {
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128}}},
        "ignore": ["lm_head"],
    }
}

_FOLDED_TOKENS = 29  # bytes that Engram takes for another: the capitals, and three kinds of space
_NARROWEST_REAL_MODEL = 1024


class Shape(NamedTuple):
    architecture: str
    keys: Keys
    draft_keys: Keys | None = None  # of a built-in DSpark draft


def _tiny(architecture: str, key: str) -> Keys:
    config = FAMILIES[architecture].config
    section: Keys = (config | config.get("text_config", {}))[key]
    return section


_8B = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
_LLAMA = _8B | {
    "vocab_size": 128256,
    "num_hidden_layers": 32,
    "intermediate_size": 14336,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_QWEN3 = _8B | {
    "vocab_size": 151936,
    "num_hidden_layers": 36,
    "intermediate_size": 12288,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000.0,
}

_DEEPSEEK_YARN = {"factor": 16, "original_max_position_embeddings": 65536}
_DEEPSEEK = {
    "vocab_size": 129280,
    "num_hidden_layers": 6,
    "max_position_embeddings": 2**20,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "index_head_dim": 128,
    "index_topk": 512,
    "num_experts_per_tok": 6,
    "swiglu_limit": 10.0,
}
_V4 = _DEEPSEEK | {
    "quantization_config": _tiny("deepseek_v4", "quantization_config") | {"weight_block_size": [128, 128]},
    "hidden_size": 4096,
    "q_lora_rank": 1024,
    "index_n_heads": 64,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "rope_scaling": _tiny("deepseek_v4", "rope_scaling") | _DEEPSEEK_YARN,
    "compress_ratios": [0, 0, 4, 128, 4, 128],
}
_V41 = _DEEPSEEK | {
    "hidden_size": 5120,
    "q_lora_rank": 1280,
    "moe_intermediate_size": 2304,
    "n_routed_experts": 384,
    "rope_scaling": _tiny("deepseek_v41", "rope_scaling") | _DEEPSEEK_YARN,
    "compress_ratios": [0, 2, 2, 1, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 5],
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    "engram_layer_ids": [],
    "engram_num_embeddings": [],
    "engram_n_heads": 8,
    "engram_head_dim": 256,
}
_V41_SERVED = _V41 | {
    "n_routed_experts": 64,
    "engram_layer_ids": [1, 3],
    "engram_num_embeddings": [2**22, 2**22],  # rows of 256 bytes
    "engram_vocab_size": 174_000,  # a table holds the sum of 24 primes from here on
}
_V41_DEEP = _V41 | {
    "num_hidden_layers": 40,
    "n_routed_experts": 32,
    "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20,
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, *range(20, 40, 4)],
    "candidate_source_layer_id": 20,
}
_V41_DRAFT = {
    "compress_ratios": [0, 2, 2, 1, 1, 1, 0, 0, 0],
    "num_nextn_predict_layers": 3,
    "dspark_target_layer_ids": [3, 4, 5],
    "dspark_markov_rank": 256,
    "dspark_n_routed_experts": 128,
    "dspark_num_experts_per_tok": 3,
}

_MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "rms_norm_eps": 1e-5}
_GLM = _MLA | {
    "quantization_config": _tiny("deepseek_v3", "quantization_config") | {"weight_block_size": [128, 128]},
    "vocab_size": 154880,
    "num_hidden_layers": 4,
    "first_k_dense_replace": 0,
    "mlp_layer_types": ["sparse"] * 4,
    "indexer_types": ["full", "shared", "shared", "shared"],
    "max_position_embeddings": 2**20,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_head_dim": 128,
    "index_topk": 2048,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
}
_KIMI = _MLA | {
    "vocab_size": 163840,
    "hidden_size": 7168,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
_K25 = _KIMI | {
    "num_hidden_layers": 3,
    "max_position_embeddings": 2**18,
    "intermediate_size": 18432,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 384,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.827,
    "rope_theta": 50000.0,
    "rope_scaling": _tiny("kimi_k25", "rope_scaling")
    | {"factor": 64.0, "original_max_position_embeddings": 4096},
}
_K3 = _KIMI | {
    "num_hidden_layers": 4,
    "max_position_embeddings": 2**20,
    "intermediate_size": 33792,
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "attn_res_block_size": 12,
    "linear_attn_config": _tiny("kimi_k3", "linear_attn_config")
    | {"kda_layers": [1, 2, 3], "full_attn_layers": [4], "num_heads": 96, "head_dim": 128},
    "num_attention_heads": 96,
    "moe_intermediate_size": 3072,
    "routed_expert_hidden_size": 3584,
    "num_experts": 448,
    "num_experts_per_token": 16,
}

_GPT_OSS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "layer_types": None,  # they alternate
    "sliding_window": 128,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 131072,
    "rope_theta": 150000.0,
    "rope_scaling": _tiny("gpt_oss", "rope_scaling")
    | {"factor": 32.0, "original_max_position_embeddings": 4096},
}
_QWEN3_5 = {
    "quantization_config": _GLM["quantization_config"],
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "layer_types": None,  # every fourth has attention
    "num_attention_heads": 16,
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 2**18,
    "rope_parameters": _tiny("qwen3_5", "rope_parameters")
    | {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
}
_GEMMA4 = {
    "vocab_size": 262144,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_hidden_layers": 30,
    "layer_types": None,  # every sixth has no window
    "sliding_window": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
    "moe_intermediate_size": 704,
    "num_experts": 128,
    "top_k_experts": 8,
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 2**18,
}

SHAPES = {
    "llama-8b": Shape("llama", _LLAMA),
    "qwen3-8b": Shape("qwen3", _QWEN3),
    "gpt-oss-20b": Shape("gpt_oss", _GPT_OSS),
    "qwen3.5-35b": Shape("qwen3_5_moe", _QWEN3_5),
    "gemma4-26b": Shape("gemma4", _GEMMA4),
    "v41": Shape("deepseek_v41", _V41, _V41_DRAFT),
    "v41-deep": Shape("deepseek_v41", _V41_DEEP),
    "v41-served": Shape("deepseek_v41", _V41_SERVED, _V41_DRAFT | {"dspark_n_routed_experts": 64}),
    "v4": Shape("deepseek_v4", _V4),
    "glm": Shape("glm_moe_dsa", _GLM),
    "k25": Shape("kimi_k25", _K25),
    "k3": Shape("kimi_k3", _K3),
}


def real_config(name: str, *, draft: bool = False, **overrides: Any) -> Keys:
    """Makes a model's `config.json`. An override replaces a key of the text section, and None removes it.

    With `draft`, V4.1 has its DSpark draft built in, and V4 and GLM their MTP layer.
    """
    architecture, keys, draft_keys = SHAPES[name]
    keys = keys | (draft_keys if draft and draft_keys else {}) | overrides
    if architecture == "deepseek_v41":
        size = keys["vocab_size"]
        derived = {"engram_compressed_vocab_size": size - _FOLDED_TOKENS, "image_token_id": size - 1}
        keys = derived | ({"dspark_noise_token_id": size - 2} if draft else {}) | keys
    method = "mtp" if architecture == "deepseek_v4" else None
    return tiny_config(architecture, draft=draft, method=method, **keys)


def draft_config(target: Keys, method: str = "dspark") -> Keys:
    """Makes a standalone draft's: its method's usual layers at a real target's width, or the tiny draft."""
    config, text = standalone_draft_config(target, method), target.get("text_config", target)
    if text["hidden_size"] < _NARROWEST_REAL_MODEL:
        return config
    layers = config["transformer_layer_config"] | {
        "num_hidden_layers": 5,
        "intermediate_size": text.get("intermediate_size", 3 * text["hidden_size"]),
        "num_attention_heads": text["hidden_size"] // 1024 * 8,
        "num_key_value_heads": 8,
        "head_dim": 128,
    }
    if method == "eagle3":
        layers |= {"model_type": "llama", "num_hidden_layers": 1}
        return config | {"eagle_aux_hidden_state_layer_ids": None, "transformer_layer_config": layers}
    if "sliding_window" in layers:
        layers |= {"sliding_window": 1024, "layer_types": layers["layer_types"] * 5}
    taps = sorted({text["num_hidden_layers"] * sixth // 6 for sixth in range(1, 6)})
    return config | {
        **({"markov_rank": 256} if method == "dspark" else {"block_size": 16}),
        "aux_hidden_state_layer_ids": taps,
        "transformer_layer_config": layers,
    }
