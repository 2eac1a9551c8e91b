"""Loads Llama, and Mistral, Qwen2 and Qwen3, which differ from it only in windows, biases and norms."""

from msgspec import structs
from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.layers.attention import AttentionStyle
from pdserve_worker.models.layers.decoder import Decoder, Site
from pdserve_worker.models.layers.decoder_config import DecoderConfig
from pdserve_worker.models.layers.mlp import GatedMlp
from pdserve_worker.models.layers.model_config import read_model_config
from pdserve_worker.models.layers.stack import DecoderLayer
from pdserve_worker.models.layers.weights import Weights

_QWEN_DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096}
_DEFAULTS = {
    "mistral": {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
}


def read_config(checkpoint: Checkpoint) -> DecoderConfig:
    config = read_model_config(checkpoint, DecoderConfig, _DEFAULTS)
    if config.model_type in (
        "llama",
        "idefics3",
    ):  # no windows, whatever a conversion left in the config
        return structs.replace(config, sliding_window=None)
    if config.model_type == "mistral":  # a window needs no flag, and is in every layer unless they have types
        return structs.replace(config, use_sliding_window=True, max_window_layers=0, attention_bias=False)
    has_window = config.use_sliding_window and config.sliding_window
    if "sliding_attention" in (config.layer_types or ()) and not has_window:
        raise UserError(
            f"{checkpoint.folder / 'config.json'} is not supported: its layer_types has sliding_attention, "
            "which needs use_sliding_window and a sliding_window"
        )
    return config


def load_llama(weights: Weights, max_context: int | None, body: str = "model") -> Decoder:
    config = read_config(weights.checkpoint)
    style = AttentionStyle(
        head_norms=config.model_type == "qwen3",
        qkv_bias=config.attention_bias or config.model_type == "qwen2",
        output_bias=config.attention_bias and config.model_type != "qwen2",
    )

    def load_layer(site: Site) -> DecoderLayer[Tensor]:
        attention = site.attention(style)
        return site.pre_norm(
            attention, GatedMlp(site.weights.under("mlp"), config.hidden_size, config.intermediate_size)
        )

    return Decoder(weights, config, max_context, load_layer, body=body)


def load_idefics3(weights: Weights, max_context: int | None) -> Decoder:
    """SmolVLM's text model."""
    section = weights.checkpoint.config.get("text_config")
    if isinstance(section, dict) and (found := section.get("model_type", "llama")) != "llama":
        raise UserError(
            f"{weights.checkpoint.folder} is not supported: its text model is {found!r}, not llama"
        )
    return load_llama(weights, max_context, "model.text_model")
