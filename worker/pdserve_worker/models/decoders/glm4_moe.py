"""Loads GLM-4.5, 4.6 and 4.7: grouped-query attention, with DeepSeek V3's experts and MTP layer."""

from typing import Annotated

from msgspec import Meta
from torch import Tensor

from pdserve_worker.models.layers.attention import AttentionStyle
from pdserve_worker.models.layers.decoder import Decoder, MtpNames, Site
from pdserve_worker.models.layers.decoder_config import PartlyRotatedConfig, Size, require
from pdserve_worker.models.layers.mlp import GatedMlp
from pdserve_worker.models.layers.model_config import read_model_config
from pdserve_worker.models.layers.moe import grouped_experts
from pdserve_worker.models.layers.stack import DecoderLayer
from pdserve_worker.models.layers.weights import Weights

_Count = Annotated[int, Meta(ge=0, le=2**24)]


class Glm4MoeConfig(PartlyRotatedConfig, frozen=True, kw_only=True):
    max_position_embeddings: Size = 131_072
    num_key_value_heads: Size | None = 8
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-5
    partial_rotary_factor: float = 0.5
    use_qk_norm: bool = False
    first_k_dense_replace: _Count = 1
    moe_intermediate_size: Size = 1408
    n_routed_experts: Size = 128
    num_local_experts: Size | None = None
    n_shared_experts: Size = 1
    num_experts_per_tok: Size = 8
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    num_nextn_predict_layers: _Count = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        group_size, left_over = divmod(self.n_routed_experts, self.n_group)
        require(
            {
                "norm_topk_prob must be true": self.norm_topk_prob,
                "num_local_experts must equal n_routed_experts": self.num_local_experts
                in (None, self.n_routed_experts),
                "n_group must divide n_routed_experts into groups of at least 2": not left_over
                and group_size > 1,
                "topk_group must be at most n_group, and those groups must hold num_experts_per_tok": (
                    self.topk_group <= self.n_group
                    and self.topk_group * group_size >= self.num_experts_per_tok
                ),
            }
        )

    def window(self, layer: int) -> None:
        return None


def load_glm4_moe(weights: Weights, max_context: int | None) -> Decoder:
    config = read_model_config(weights.checkpoint, Glm4MoeConfig)
    style = AttentionStyle(head_norms=config.use_qk_norm, qkv_bias=config.attention_bias)

    def load_layer(site: Site) -> DecoderLayer[Tensor]:
        attention, mlp = site.attention(style), site.weights.under("mlp")
        if site.index < config.first_k_dense_replace:
            return site.pre_norm(attention, GatedMlp(mlp, config.hidden_size, config.intermediate_size))
        return site.pre_norm(attention, grouped_experts(mlp, config))

    mtp = MtpNames.next_n(config.num_nextn_predict_layers, config.num_hidden_layers)
    return Decoder(weights, config, max_context, load_layer, mtp=mtp)
