"""Loads Qwen3's mixtures of experts."""

from torch import Tensor

from pdserve_worker.models.layers.attention import AttentionStyle
from pdserve_worker.models.layers.decoder import Decoder, Site
from pdserve_worker.models.layers.decoder_config import DecoderConfig, Size, require
from pdserve_worker.models.layers.expert_weights import PROJECTIONS, ExpertShape
from pdserve_worker.models.layers.mlp import GatedMlp
from pdserve_worker.models.layers.model_config import read_model_config
from pdserve_worker.models.layers.moe import RoutedMlp
from pdserve_worker.models.layers.routing import SoftmaxRouter
from pdserve_worker.models.layers.stack import DecoderLayer, Sublayer
from pdserve_worker.models.layers.weights import Weights


class Qwen3MoeConfig(DecoderConfig, frozen=True, kw_only=True):
    max_position_embeddings: Size = 32_768
    num_key_value_heads: Size | None = 4
    sliding_window: Size | None = 4096
    moe_intermediate_size: Size = 768
    num_experts: Size = 128
    num_local_experts: Size | None = None  # transformers' other name for it
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require({"num_experts_per_tok must be at most num_experts": self.num_experts_per_tok <= self.experts})

    @property
    def experts(self) -> int:
        return self.num_local_experts or self.num_experts

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None


def load_qwen3_moe(weights: Weights, max_context: int | None) -> Decoder:
    config = read_model_config(weights.checkpoint, Qwen3MoeConfig)
    style = AttentionStyle(head_norms=True, qkv_bias=config.attention_bias, output_bias=config.attention_bias)

    def load_layer(site: Site) -> DecoderLayer[Tensor]:
        return site.pre_norm(
            site.attention(style), _feed_forward(site.weights.under("mlp"), config, site.index)
        )

    return Decoder(weights, config, max_context, load_layer)


def _feed_forward(weights: Weights, config: Qwen3MoeConfig, index: int) -> Sublayer:
    hidden = config.hidden_size
    if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
        return GatedMlp(weights, hidden, config.intermediate_size)
    router = SoftmaxRouter(
        weights,
        "gate",
        hidden,
        config.experts,
        top=config.num_experts_per_tok,
        normalise=config.norm_topk_prob,
    )
    return RoutedMlp(weights, router, ExpertShape(PROJECTIONS, hidden, config.moe_intermediate_size))
