"""The tiny configs of DeepSeek V3 and V3.2, Kimi K2 and K2.5, and GLM-5.2."""

_COMMON = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 128,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,  # transformers has this for MLA's inner norms, whatever the config says
    "attention_bias": False,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 64,  # four ranks can share it without cutting an NVFP4 block
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
_V3_TEXT = _COMMON | {
    "num_hidden_layers": 3,
    "rope_theta": 10000.0,
    "rope_scaling": {
        "type": "yarn",
        "factor": 4.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 512,
    },
}
# With few heads, ReLU leaves many scores tied at zero.
_INDEXER = {"index_n_heads": 32, "index_head_dim": 32, "index_topk": 8}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}

DEEPSEEK_V3 = _V3_TEXT | {
    "n_group": 4,
    "topk_group": 2,
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [32, 32],
    },
}
DEEPSEEK_V32 = DEEPSEEK_V3 | {"num_hidden_layers": 2} | _INDEXER
KIMI_K2 = DEEPSEEK_V3 | {"num_hidden_layers": 2, "n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0}
KIMI_K25 = {
    "architectures": ["KimiK25ForConditionalGeneration"],
    "text_config": _V3_TEXT
    | {
        "model_type": "kimi_k2",
        "num_nextn_predict_layers": 0,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
            "ignore": ["lm_head", r"re:(?!.*\.experts\.)"],
        },
    },
}
GLM = _COMMON | {
    "num_hidden_layers": 7,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8_000_000},
    **_INDEXER,
    "indexer_types": ["full", "full", "full", "shared", "shared", "shared", "full"],
    "index_share_for_mtp_iteration": True,
    "quantization_config": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "ignore": ["lm_head", "*.self_attn*", "*.shared_experts*", "model.layers.0.*", "model.layers.7.*"],
    },
}
