"""Kimi K3's tiny config, and what its draft has beyond the usual one."""

from typing import Any

_FORMAT = "mxfp4-pack-quantized"
_MXFP4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "format": _FORMAT,
    "config_groups": {
        "group_0": {
            "format": _FORMAT,
            "targets": ["Linear"],
            "weights": {
                "type": "float",
                "num_bits": 4,
                "strategy": "group",
                "group_size": 32,
                "symmetric": True,
            },
        }
    },
    "ignore": [
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\..*",
        "re:.*lm_head.*",
        "re:.*routed_expert_.*",
    ],
}
_TEXT = {
    "model_type": "kimi_linear",
    "quantization_config": _MXFP4_EXPERTS,
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "hidden_act": "situ",
    "activation_situ_beta": 2.0,  # low enough to bend a random model's activations
    "activation_situ_linear_beta": 3.0,
    "num_hidden_layers": 4,
    "attn_res_block_size": 3,
    "linear_attn_config": {
        "kda_layers": [1, 3],
        "full_attn_layers": [2, 4],
        "num_heads": 4,
        "head_dim": 16,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
    },
    "num_attention_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "first_k_dense_replace": 1,
    "num_experts": 8,
    "num_experts_per_token": 2,
    "num_shared_experts": 2,
    "moe_intermediate_size": 64,
    "routed_expert_hidden_size": 32,
    "latent_moe_use_norm": True,
}
KEYS: dict[str, Any] = {"architectures": ["KimiK3ForConditionalGeneration"], "text_config": _TEXT}
DRAFT_LAYERS: dict[str, Any] = {"sliding_window": 8, "layer_types": ["sliding_attention"]}
