"""Loads Llama, and Qwen2 and Qwen3, which differ from it only in biases and per-head norms."""

from torch import Tensor

from pdserve_worker.models.interface import context_within
from pdserve_worker.models.layers.attention import AttentionStyle, GroupedQueryAttention
from pdserve_worker.models.layers.decoder_config import DecoderConfig
from pdserve_worker.models.layers.mlp import GatedMlp
from pdserve_worker.models.layers.residual import PlainResidual, pre_norm_layer
from pdserve_worker.models.layers.stack import DecoderLayer, Transformer
from pdserve_worker.models.layers.weights import Weights


def load_llama(weights: Weights, max_context: int | None) -> Transformer[Tensor]:
    config, mesh, body = weights.checkpoint.parse_config(DecoderConfig), weights.mesh, weights.under("model")
    hidden, eps = config.hidden_size, config.rms_norm_eps
    max_context = context_within(config.context_limit, max_context)
    style = AttentionStyle(
        head_norms=config.model_type == "qwen3",
        qkv_bias=config.attention_bias or config.model_type == "qwen2",
        output_bias=config.attention_bias and config.model_type != "qwen2",
    )
    # The largest tensors go first, while their unpacked copies add least to the peak of memory.
    tied, sizes = config.tie_word_embeddings, (config.vocab_size, hidden)
    embeds = mesh.is_first_stage or (tied and mesh.is_last_stage)
    embedding = body.vocabulary("embed_tokens", *sizes, needed=embeds)
    head = embedding if tied else weights.vocabulary("lm_head", *sizes, needed=mesh.is_last_stage)
    rotary = config.rotary_table(max_context).to(weights.ops.device)

    def load_layer(index: int) -> DecoderLayer[Tensor]:
        layer = body.under(f"layers.{index}")
        attention = GroupedQueryAttention(layer.under("self_attn"), config, index, style, rotary)
        mlp = GatedMlp(layer.under("mlp"), hidden, config.intermediate_size)
        return pre_norm_layer(layer, attention, mlp, hidden, eps)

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
