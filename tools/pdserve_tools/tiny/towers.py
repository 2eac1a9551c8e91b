"""What a tiny model needs to read images: a tower, a processor that keeps images small, and their tokens."""

from typing import Any, NamedTuple

from pdserve_tools.tiny.vocabularies import Vocabulary


class TinyTower(NamedTuple):
    keys: dict[str, Any]  # of config.json
    token_key: str
    markers: tuple[str, ...]  # the vocabulary's last tokens; the tower's rows replace the very last
    preprocessing: dict[str, Any] = {}  # noqa: RUF012
    text_keys: dict[str, Any] = {}  # noqa: RUF012


SMOLVLM = Vocabulary(
    ("<|im_start|>", "<end_of_utterance>", "<|endoftext|>"),
    chat_template=(
        "<|im_start|>{% for message in messages %}{{ message.role }}: "
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
        "<end_of_utterance>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    ),
)

_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_SIZES = {"hidden_size": 48, "intermediate_size": 80, "patch_size": 4}
_LAYERS = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2}
_MOONVIT = {
    "vt_hidden_size": 48,
    "mm_hidden_size": 48,
    "vt_intermediate_size": 80,
    "vt_num_hidden_layers": 2,
    "vt_num_attention_heads": 2,
    "patch_size": 4,
    "init_pos_emb_height": 6,
    "init_pos_emb_width": 6,
}
_K3 = {
    "qkv_hidden_size": 64,
    "norm_type": "rmsnorm",
    "pos_emb_interpolation_mode": "bilinear",
    "mm_projector_type": "patchmergerv2",
} | dict.fromkeys(("attn_bias", "linear_bias", "patch_embed_proj_bias"), False)
_KIMI_LIMITS = _HALVES | {"patch_size": 4, "in_patch_limit": 300, "patch_limit_on_one_side": 32}
_KIMI_MARKERS = ("<|media_begin|>", "<|media_content|>", "<|media_end|>", "<|media_pad|>")
_CHESSBOARD = {
    "transparent_bg_fill_stage": "after_resize",
    "transparent_bg_config": {"pattern": "chessboard"},
}
_QWEN = TinyTower(
    {
        "vision_config": _SIZES
        | {"depth": 2, "num_heads": 2, "num_position_embeddings": 36, "out_hidden_size": 64}
    },
    "image_token_id",
    ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>"),
    _HALVES | {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 5000}},
)
_GEMMA4 = {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 840, "standardize": True}

TOWERS = {
    "idefics3": TinyTower(
        {"vision_config": _LAYERS | {"image_size": 32}, "scale_factor": 2},
        "image_token_id",
        (
            *(f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)),
            *("<global-img>", "<fake_token_around_image>", "<image>"),
        ),
        _HALVES | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    ),
    "deepseek_v41": TinyTower(
        {"vision_config": _LAYERS | {"max_image_tokens": 48, "min_pixels": 600}},
        "image_token_id",
        ("<｜deepseek_image｜>",),  # noqa: RUF001
    ),
    "kimi_k25": TinyTower(
        {"vision_config": _MOONVIT},
        "media_placeholder_token_id",
        _KIMI_MARKERS,
        {"media_proc_cfg": _KIMI_LIMITS},
    ),
    "kimi_k3": TinyTower(
        {"vision_config": _MOONVIT | _K3},
        "media_placeholder_token_id",
        _KIMI_MARKERS,
        {"media_proc_cfg": _KIMI_LIMITS | _CHESSBOARD},
    ),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "gemma3": TinyTower(
        {"vision_config": _LAYERS | {"image_size": 48, "vision_use_head": False}, "mm_tokens_per_image": 36},
        "image_token_index",
        ("<start_of_image>", "<end_of_image>", "<image_soft_token>"),
        _HALVES | {"size": {"height": 48, "width": 48}},
    ),
    "gemma4": TinyTower(
        {"vision_config": _LAYERS | _GEMMA4},
        "image_token_id",
        ("<|image>", "<image|>", "<|image|>"),
        {"patch_size": 4, "max_soft_tokens": 70},
        {"use_bidirectional_attention": "vision"},
    ),
}
