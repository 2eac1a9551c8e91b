"""Loads gpt-oss: attention with sinks, a window in every other layer, and experts with biases."""

from dataclasses import replace
from typing import Annotated

from msgspec import Meta, structs
from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.interface import Experts
from pdserve_worker.models.layers.attention import AttentionStyle
from pdserve_worker.models.layers.decoder import Decoder, Site
from pdserve_worker.models.layers.decoder_config import DecoderConfig, Size, require
from pdserve_worker.models.layers.expert_weights import PROJECTIONS, ExpertShape, Share, as_stack
from pdserve_worker.models.layers.model_config import read_model_config
from pdserve_worker.models.layers.moe import RoutedMlp
from pdserve_worker.models.layers.rotary import RotaryConfig
from pdserve_worker.models.layers.routing import SoftmaxRouter
from pdserve_worker.models.layers.stack import DecoderLayer
from pdserve_worker.models.layers.weights import Weights

_ALPHA = 1.702
_YARN = RotaryConfig(rope_type="yarn", factor=32.0, truncate=False, original_max_position_embeddings=4096)


class GptOssConfig(DecoderConfig, frozen=True, kw_only=True):
    max_position_embeddings: Size = 131_072
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-5
    attention_bias: bool = True
    rope_theta: Annotated[float, Meta(gt=1)] = 150_000.0
    sliding_window: Size | None = 128
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_alpha: float = _ALPHA
    swiglu_limit: Annotated[float, Meta(gt=0)] = 7.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            {
                f"swiglu_alpha must be {_ALPHA}": self.swiglu_alpha == _ALPHA,
                "num_experts_per_tok must be at most num_local_experts": self.num_experts_per_tok
                <= self.num_local_experts,
            }
        )

    def window(self, layer: int) -> int | None:
        if self.layer_types is None:
            return None if layer % 2 else self.sliding_window
        return super().window(layer)


def load_gpt_oss(weights: Weights, max_context: int | None) -> Decoder:
    config = read_model_config(weights.checkpoint, GptOssConfig)
    if not any(weights.checkpoint.config.get(key) for key in ("rope_scaling", "rope_parameters")):
        config = structs.replace(config, rope_parameters=_YARN)
    hidden, has_bias = config.hidden_size, config.attention_bias
    style = AttentionStyle(qkv_bias=has_bias, output_bias=has_bias, sinks=True)
    shape = ExpertShape(PROJECTIONS, hidden, config.intermediate_size, config.swiglu_limit)

    def load_layer(site: Site) -> DecoderLayer[Tensor]:
        mlp = site.weights.under("mlp")
        router = SoftmaxRouter(
            mlp, "router", hidden, config.num_local_experts, top=config.num_experts_per_tok, has_bias=True
        )
        return site.pre_norm(site.attention(style), RoutedMlp(mlp, router, shape, _read_experts))

    return Decoder(weights, config, max_context, load_layer)


def _read_experts(layer: Weights, shape: ExpertShape, share: Share) -> Experts:
    """A gate's outputs alternate with the up projection's."""
    weights, hidden, width, own = layer.under("experts"), shape.hidden, shape.width, share.columns
    experts, gates, ups = (
        slice(share.experts.start, share.experts.stop),
        *(slice(2 * own.start + first, 2 * own.stop, 2) for first in (0, 1)),
    )
    gate_up, down = (
        _stack(weights, "gate_up_proj", share, 2 * width, hidden),
        _stack(weights, "down_proj", share, hidden, width),
    )
    if own.start % down.block[1] or own.stop % down.block[1]:
        raise UserError(
            f"the experts in {weights.checkpoint.folder} are quantised in blocks of {down.block[1]}, which "
            f"shares of {len(own)} would cut; lower tp, or raise ep"
        )
    gate_up_bias = weights.tensor("gate_up_proj_bias", share.total, 2 * width)[experts]
    down_bias = weights.tensor("down_proj_bias", share.total, hidden)[experts]
    return Experts(
        _part(weights, gate_up, gates, range(hidden)),
        _part(weights, gate_up, ups, range(hidden)),
        _part(weights, down, slice(None), own),
        shape.limit,
        activation="swigluoai",
        # Of the ranks that split an expert's width, only the first adds the last bias.
        biases=(
            gate_up_bias[:, gates].contiguous(),
            gate_up_bias[:, ups].contiguous(),
            down_bias * (own.start == 0),
        ),
    )


def _stack(weights: Weights, name: str, share: Share, outputs: int, inputs: int) -> PackedMatrix:
    checkpoint, name = weights.checkpoint, weights.prefix + name
    if checkpoint.quantisation.quant_method == "mxfp4":
        return checkpoint.mxfp4_stack(name, share.total, outputs, inputs, share.experts)
    return PackedMatrix(checkpoint.weight(name, share.total, inputs, outputs, part=(share.experts,)).mT)


def _part(weights: Weights, stack: PackedMatrix, rows: slice, columns: range) -> PackedMatrix:
    if stack.scales is None:
        return as_stack(weights, stack.values[:, rows], columns)
    values, scales = (
        each[:, rows, columns.start // step : columns.stop // step].contiguous()
        for each, step in ((stack.values, 2), (stack.scales, stack.block[1]))
    )
    return replace(stack, values=values, scales=scales).to(weights.ops.device)
