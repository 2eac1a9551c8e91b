"""Loads Granite's mixtures of experts.

Granite multiplies each sublayer's result by a constant. Here the residual is divided by it instead, once,
which the norms undo.
"""

from functools import partial
from typing import Annotated

from msgspec import Meta, structs
from torch import Tensor

from pdserve_kernels.interface import Norm
from pdserve_worker.models.layers.attention import AttentionStyle
from pdserve_worker.models.layers.decoder import Decoder, Site
from pdserve_worker.models.layers.decoder_config import DecoderConfig, Size, require
from pdserve_worker.models.layers.expert_weights import PROJECTIONS, ExpertShape, read_fused
from pdserve_worker.models.layers.model_config import read_model_config
from pdserve_worker.models.layers.moe import RoutedMlp
from pdserve_worker.models.layers.residual import PlainResidual
from pdserve_worker.models.layers.routing import SoftmaxRouter
from pdserve_worker.models.layers.stack import DecoderLayer
from pdserve_worker.models.layers.weights import Weights

_Positive = Annotated[float, Meta(gt=0)]
_STACKS = ("input_linear.weight", "output_linear.weight")


class GraniteConfig(DecoderConfig, frozen=True, kw_only=True):
    embedding_multiplier: _Positive = 1.0
    residual_multiplier: _Positive = 1.0
    attention_multiplier: _Positive = 1.0
    logits_scaling: _Positive = 1.0
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            {
                "num_experts_per_tok must be at most num_local_experts": self.num_experts_per_tok
                <= self.num_local_experts
            }
        )

    def window(self, layer: int) -> None:
        return None


class _DividedResidual(PlainResidual):
    def __init__(self, weights: Weights, config: GraniteConfig) -> None:
        scale = config.embedding_multiplier / config.residual_multiplier
        super().__init__(weights, "model.norm", config.hidden_size, config.rms_norm_eps, scale)
        self._norm = Norm(self._norm.weight / config.logits_scaling, self._norm.eps)
        self._multiplier = config.residual_multiplier

    def tap(self, state: Tensor) -> Tensor:
        return self._ops.add(state, None, self._multiplier)


def load_granite(weights: Weights, max_context: int | None) -> Decoder:
    stated = read_model_config(weights.checkpoint, GraniteConfig)
    config = structs.replace(stated, rms_norm_eps=stated.rms_norm_eps / stated.residual_multiplier**2)
    hidden, has_bias = config.hidden_size, config.attention_bias
    style = AttentionStyle(qkv_bias=has_bias, output_bias=has_bias, scale=config.attention_multiplier)
    shape = ExpertShape(PROJECTIONS, hidden, config.intermediate_size)

    def load_layer(site: Site) -> DecoderLayer[Tensor]:
        moe = site.weights.under("block_sparse_moe")
        router = SoftmaxRouter(
            moe, "router.layer", hidden, config.num_local_experts, top=config.num_experts_per_tok
        )
        return site.pre_norm(
            site.attention(style), RoutedMlp(moe, router, shape, partial(read_fused, names=_STACKS))
        )

    return Decoder(weights, config, max_context, load_layer, residual=_DividedResidual(weights, config))
