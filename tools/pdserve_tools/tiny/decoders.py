"""The tiny configs of the families with grouped-query attention."""

SIZES = {
    "vocab_size": 288,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
}
DENSE = SIZES | {
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}
# Two ranks can share these heads and experts without cutting a quantised block.
_WIDE = DENSE | {"head_dim": 32, "intermediate_size": 64, "num_hidden_layers": 2}
_SPARSE = _WIDE | {"num_experts_per_tok": 2}
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
_ALTERNATING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}

MISTRAL = DENSE | {"sliding_window": 24}
IDEFICS3 = {
    "architectures": ["Idefics3ForConditionalGeneration"],
    "text_config": DENSE | {"model_type": "llama"},
}
QWEN3_MOE = _SPARSE | {
    "moe_intermediate_size": 64,
    "num_experts": 8,
    "norm_topk_prob": True,
    "quantization_config": _FP8,
}
GRANITE = _SPARSE | {
    "num_local_experts": 8,
    "head_dim": 16,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.125,
    "logits_scaling": 1.5,
}
GLM4_MOE = _SPARSE | {
    "attention_bias": True,
    "use_qk_norm": True,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
MINIMAX_M2 = _SPARSE | {
    "num_local_experts": 8,
    "rotary_dim": 16,
    "partial_rotary_factor": 0.5,
    "quantization_config": _FP8,
}
GPT_OSS = (_SPARSE | _ALTERNATING) | {
    "attention_bias": True,
    "num_local_experts": 8,
    "eos_token_id": [1, 3],  # a call ends a reply too
    "swiglu_limit": 7.0,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 4.0,
        "truncate": False,
        "original_max_position_embeddings": 512,
    },
    "quantization_config": {"quant_method": "mxfp4"},
}

_QWEN3_5_TEXT = {key: value for key, value in _WIDE.items() if key != "rope_theta"} | {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
    "mtp_num_hidden_layers": 1,
}
QWEN3_5 = {"architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": _QWEN3_5_TEXT}
QWEN3_5_MOE = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "quantization_config": _FP8,
    "text_config": _QWEN3_5_TEXT
    | {
        "model_type": "qwen3_5_moe_text",
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    },
}

_GEMMA = {key: value for key, value in _WIDE.items() if key not in ("hidden_act", "rope_theta")} | {
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    **_ALTERNATING,
}
GEMMA3_TEXT = _GEMMA | {
    "query_pre_attn_scalar": 24,
    "rope_theta": 100_000.0,
    "rope_local_base_freq": 1000.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA3 = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "text_config": GEMMA3_TEXT | {"model_type": "gemma3_text"},
}
GEMMA4 = {
    "architectures": ["Gemma4ForConditionalGeneration"],
    "eos_token_id": [1, 3],
    "text_config": _GEMMA
    | {
        "model_type": "gemma4_text",
        "attention_k_eq_v": True,
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 5.0,
        "enable_moe_block": True,
        "moe_intermediate_size": 64,
        "num_experts": 8,
        "top_k_experts": 2,
    },
}
