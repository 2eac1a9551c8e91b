"""Loads MiniMax M2, whose query and key norms span all heads."""

from typing import Annotated, Literal

from msgspec import Meta
from torch import Tensor

from pdserve_worker.models.layers.attention import AttentionStyle
from pdserve_worker.models.layers.decoder import Decoder, Site
from pdserve_worker.models.layers.decoder_config import PartlyRotatedConfig, Size, require
from pdserve_worker.models.layers.expert_weights import ExpertShape
from pdserve_worker.models.layers.model_config import read_model_config
from pdserve_worker.models.layers.moe import RoutedMlp
from pdserve_worker.models.layers.routing import TopKRouter
from pdserve_worker.models.layers.stack import DecoderLayer
from pdserve_worker.models.layers.weights import Weights


class MiniMaxConfig(PartlyRotatedConfig, frozen=True, kw_only=True):
    max_position_embeddings: Size = 196_608
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    rope_theta: Annotated[float, Meta(gt=1)] = 5_000_000.0
    rotary_dim: Size | None = None
    num_local_experts: Size = 256
    num_experts_per_tok: Size = 8
    # transformers ignores these, and the publisher's own code does not.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    qk_norm_type: Literal["per_layer"] = "per_layer"
    use_qk_norm: bool = True
    use_routing_bias: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            {
                "use_qk_norm and use_routing_bias must be true": self.use_qk_norm and self.use_routing_bias,
                "num_experts_per_tok must be at most num_local_experts": self.num_experts_per_tok
                <= self.num_local_experts,
            }
        )

    @property
    def rotated_width(self) -> int:
        if self.rotary_dim and not self._rotary.partial_rotary_factor:
            return self.rotary_dim
        return super().rotated_width

    def window(self, layer: int) -> None:
        return None


def load_minimax_m2(weights: Weights, max_context: int | None) -> Decoder:
    config = read_model_config(weights.checkpoint, MiniMaxConfig)
    shape = ExpertShape(("w1", "w3", "w2"), config.hidden_size, config.intermediate_size)

    def load_layer(site: Site) -> DecoderLayer[Tensor]:
        moe = site.weights.under("block_sparse_moe")
        router = TopKRouter(
            moe,
            config.hidden_size,
            config.num_local_experts,
            top=config.num_experts_per_tok,
            scale=1.0,
            scoring="sigmoid",
            bias_name="e_score_correction_bias",
        )
        return site.pre_norm(site.attention(AttentionStyle(whole_norms=True)), RoutedMlp(moe, router, shape))

    return Decoder(weights, config, max_context, load_layer)
