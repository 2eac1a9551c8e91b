"""Each family's tiny config. Its tensors follow from that, and from the model's constructor."""

from typing import Any, NamedTuple

from pdserve_tools.tiny import (
    chat_vocabularies,
    decoder_vocabularies,
    decoders,
    kimi,
    mla,
    towers,
    vocabularies,
)
from pdserve_tools.tiny.vocabularies import Vocabulary


class Family(NamedTuple):
    config: dict[str, Any]
    vocabulary: Vocabulary


_TOKENS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
_DEEPSEEK = decoders.SIZES | {
    "num_key_value_heads": 1,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 32,
    "o_lora_rank": 32,
    "o_groups": 2,
    "sliding_window": 128,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "index_n_heads": 32,  # with few heads, ReLU leaves many scores tied at zero
    "index_head_dim": 32,
    "index_topk": 4,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 2.0,
    "num_nextn_predict_layers": 2,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 286,
    "dspark_markov_rank": 32,
}
_YARN = {"factor": 4, "beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 512}
_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "scale_fmt": "ue8m0",
    "weight_block_size": [32, 32],
}
_DEEPSEEK_V4 = _DEEPSEEK | {
    "quantization_config": _FP8 | {"fmt": "e4m3"},
    "expert_dtype": "fp4",
    "num_hidden_layers": 4,
    "num_hash_layers": 1,
    "compress_ratios": [0, 4, 128, 4, 0, 0],
    "rms_norm_eps": 1e-6,
    "rope_scaling": {"type": "yarn"} | _YARN,
    "dspark_target_layer_ids": [1, 2, 3],
}
_DEEPSEEK_V41_TEXT = _DEEPSEEK | {
    "model_type": "deepseek_v41_text",
    "num_hidden_layers": 8,
    "compress_ratios": [0, 2, 2, 2, 1, 1, 1, 1, 0, 0],
    "kv_source_layer_ids": [1, 3, 4],
    "index_source_layer_ids": [1, 3, 4, 6],
    "candidate_source_layer_id": 4,
    "candidate_topk_blocks": 3,
    "candidate_block_size": 4,
    "rms_norm_eps": 1e-20,
    "rope_scaling": {"rope_type": "yarn"} | _YARN,
    "engram_layer_ids": [1, 3],
    "engram_num_embeddings": [660, 864],  # sums of six primes each, from 101 on
    "engram_vocab_size": 101,
    "engram_max_ngram_size": 4,
    "engram_n_heads": 2,
    "engram_head_dim": 32,
    "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": 259,  # the tokens that differ by more than case or kind of space
    "dspark_target_layer_ids": [5, 6, 7],
    "dspark_n_routed_experts": 4,
    "dspark_num_experts_per_tok": 2,
}
_DEEPSEEK_V41 = {
    "quantization_config": _FP8 | {"expert_dtype": "fp4"},
    "image_token_id": 287,
    "text_config": _DEEPSEEK_V41_TEXT,
}

FAMILIES = {
    architecture: Family(
        {"architectures": [f"{name}ForCausalLM"], "model_type": architecture, "dtype": "bfloat16"}
        | _TOKENS
        | keys,
        vocabulary,
    )
    for architecture, name, keys, vocabulary in (
        ("llama", "Llama", decoders.DENSE, vocabularies.LLAMA),
        ("qwen2", "Qwen2", decoders.DENSE, vocabularies.QWEN),
        ("qwen3", "Qwen3", decoders.DENSE, vocabularies.QWEN),
        ("qwen3_moe", "Qwen3Moe", decoders.QWEN3_MOE, vocabularies.QWEN),
        ("qwen3_5", "Qwen3_5", decoders.QWEN3_5, decoder_vocabularies.QWEN3_5),
        ("qwen3_5_moe", "Qwen3_5Moe", decoders.QWEN3_5_MOE, decoder_vocabularies.QWEN3_5),
        ("idefics3", "Idefics3", decoders.IDEFICS3, towers.SMOLVLM),
        ("mistral", "Mistral", decoders.MISTRAL, decoder_vocabularies.MISTRAL),
        ("granitemoe", "GraniteMoe", decoders.GRANITE, decoder_vocabularies.GRANITE),
        ("glm4_moe", "Glm4Moe", decoders.GLM4_MOE, chat_vocabularies.GLM),
        ("minimax_m2", "MiniMaxM2", decoders.MINIMAX_M2, decoder_vocabularies.MINIMAX),
        ("gpt_oss", "GptOss", decoders.GPT_OSS, decoder_vocabularies.HARMONY),
        ("gemma3", "Gemma3", decoders.GEMMA3, decoder_vocabularies.GEMMA3),
        ("gemma3_text", "Gemma3", decoders.GEMMA3_TEXT, decoder_vocabularies.GEMMA3),
        ("gemma4", "Gemma4", decoders.GEMMA4, decoder_vocabularies.GEMMA4),
        ("deepseek_v3", "DeepseekV3", mla.DEEPSEEK_V3, chat_vocabularies.DEEPSEEK_V3),
        ("deepseek_v32", "DeepseekV32", mla.DEEPSEEK_V32, vocabularies.DEEPSEEK),
        ("deepseek_v4", "DeepseekV4", _DEEPSEEK_V4, vocabularies.DEEPSEEK),
        ("deepseek_v41", "DeepseekV41", _DEEPSEEK_V41, vocabularies.DEEPSEEK),
        ("glm_moe_dsa", "GlmMoeDsa", mla.GLM, chat_vocabularies.GLM),
        ("kimi_k2", "DeepseekV3", mla.KIMI_K2, chat_vocabularies.KIMI_K25),
        ("kimi_k25", "KimiK25", mla.KIMI_K25, chat_vocabularies.KIMI_K25),
        ("kimi_k3", "KimiK3", kimi.KEYS, chat_vocabularies.KIMI_K3),
    )
}


def standalone_draft_config(target: dict[str, Any], method: str = "dspark") -> dict[str, Any]:
    """A draft in the speculators format."""
    layers = decoders.DENSE | (kimi.DRAFT_LAYERS if target["model_type"] == "kimi_k3" else {})
    target = target | target.get("text_config", {})
    layers |= {key: target[key] for key in ("vocab_size", "hidden_size", "max_position_embeddings")}
    taps = [0, target["num_hidden_layers"] - 1]
    block = {"mask_token_id": target["pad_token_id"], "aux_hidden_state_layer_ids": taps}
    own = {
        "dspark": {"block_size": 5, "markov_rank": 16, **block},
        "dflash": {"block_size": 6, **block},
        "eagle3": {"eagle_aux_hidden_state_layer_ids": taps},
    }
    return {
        "speculators_model_type": method,
        "dtype": target["dtype"],
        **own[method],
        "transformer_layer_config": layers | {"model_type": "qwen3", "num_hidden_layers": 1},
    }
