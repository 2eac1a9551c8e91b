"""Loads Llama, and Qwen2 and Qwen3, which differ from it only in biases and per-head norms."""

from msgspec import structs
from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.interface import context_within
from pdserve_worker.models.layers.attention import AttentionStyle, GroupedQueryAttention
from pdserve_worker.models.layers.decoder_config import DecoderConfig
from pdserve_worker.models.layers.mlp import GatedMlp
from pdserve_worker.models.layers.model_config import read_model_config
from pdserve_worker.models.layers.residual import PlainResidual, pre_norm_layer
from pdserve_worker.models.layers.stack import DecoderLayer, Transformer
from pdserve_worker.models.layers.weights import Weights

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"
_QWEN_DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096}
_DEFAULTS = {"qwen2": _QWEN_DEFAULTS, "qwen3": _QWEN_DEFAULTS | {"head_dim": 128}}


def read_config(checkpoint: Checkpoint) -> DecoderConfig:
    config = read_model_config(checkpoint, DecoderConfig, _DEFAULTS)
    if config.model_type == "llama":  # it has no windows, whatever a conversion left in its config
        return structs.replace(config, sliding_window=None)
    has_window = config.use_sliding_window and config.sliding_window
    if "sliding_attention" in (config.layer_types or ()) and not has_window:
        raise UserError(
            f"{checkpoint.folder / 'config.json'} is not supported: its layer_types has sliding_attention, "
            "which needs use_sliding_window and a sliding_window"
        )
    return config


def vocabulary_names(checkpoint: Checkpoint, config: DecoderConfig) -> tuple[str, str]:
    """Returns the modules of the embedding and the head. Tying never discards a stored tensor."""
    embedding, head = f"{_EMBEDDING}.weight", f"{_HEAD}.weight"
    if not config.tie_word_embeddings:
        return _EMBEDDING, _HEAD
    if head not in checkpoint:
        return _EMBEDDING, _EMBEDDING
    if embedding not in checkpoint:
        return _HEAD, _HEAD
    return _EMBEDDING, _EMBEDDING if checkpoint.are_equal(embedding, head) else _HEAD


def load_llama(weights: Weights, max_context: int | None) -> Transformer[Tensor]:
    config, mesh, body = read_config(weights.checkpoint), weights.mesh, weights.under("model")
    hidden, eps = config.hidden_size, config.rms_norm_eps
    max_context = context_within(config.context_limit, max_context)
    style = AttentionStyle(
        head_norms=config.model_type == "qwen3",
        qkv_bias=config.attention_bias or config.model_type == "qwen2",
        output_bias=config.attention_bias and config.model_type != "qwen2",
    )
    # The largest tensors go first, while their unpacked copies add least to the peak of memory.
    (embedding_name, head_name), sizes = (
        vocabulary_names(weights.checkpoint, config),
        (config.vocab_size, hidden),
    )
    tied = head_name == embedding_name
    embeds = mesh.is_first_stage or (tied and mesh.is_last_stage)
    embedding = weights.vocabulary(embedding_name, *sizes, needed=embeds)
    head = embedding if tied else weights.vocabulary(head_name, *sizes, needed=mesh.is_last_stage)
    rotary = config.rotary_table(max_context).to(weights.ops.device)

    def load_layer(index: int) -> DecoderLayer[Tensor]:
        layer = body.under(f"layers.{index}")
        attention = GroupedQueryAttention(layer.under("self_attn"), config, index, style, rotary)
        mlp = GatedMlp(layer.under("mlp"), hidden, config.intermediate_size)
        loaded = pre_norm_layer(layer, attention, mlp, hidden, eps)
        weights.checkpoint.refuse_unused(layer.prefix)
        return loaded

    return Transformer(
        weights,
        embedding=embedding,
        head=head,
        residual=PlainResidual(body, "norm", hidden, eps),
        load_layer=load_layer,
        own_layers=mesh.layers(config.num_hidden_layers),
        layer_count=config.num_hidden_layers,
        max_context=max_context,
    )
