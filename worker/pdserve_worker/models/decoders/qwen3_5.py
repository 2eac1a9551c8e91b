"""Loads the text model of Qwen3.5, dense or with experts: Gated DeltaNet, and some gated attention."""

from typing import Annotated, Literal

from msgspec import Meta, structs
from torch import Tensor

from pdserve_worker.models.layers.attention import AttentionStyle
from pdserve_worker.models.layers.centred_norms import CentredNorms
from pdserve_worker.models.layers.decoder import Decoder, MtpNames, Site, find_body
from pdserve_worker.models.layers.decoder_config import PartlyRotatedConfig, Size, require
from pdserve_worker.models.layers.expert_weights import (
    PROJECTIONS,
    ExpertShape,
    Share,
    in_one_stack,
    read_fused,
    read_one,
)
from pdserve_worker.models.layers.gated_delta_net import DeltaShape, GatedDeltaNet
from pdserve_worker.models.layers.mlp import GatedMlp
from pdserve_worker.models.layers.model_config import read_model_config
from pdserve_worker.models.layers.moe import MixtureOfExperts, RoutedMlp
from pdserve_worker.models.layers.routing import SoftmaxRouter
from pdserve_worker.models.layers.stack import DecoderLayer, Sublayer
from pdserve_worker.models.layers.weights import Weights


class Qwen35Config(PartlyRotatedConfig, frozen=True, kw_only=True):
    """With text alone, the three axes of its rotary positions are equal, so they act as one."""

    intermediate_size: Size = 12_288
    max_position_embeddings: Size = 32_768
    head_dim: Size | None = 256
    partial_rotary_factor: float = 0.25
    attn_output_gate: bool = True
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None  # type: ignore[assignment]
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: Annotated[int, Meta(gt=0, le=8)] = 4
    linear_key_head_dim: Annotated[int, Meta(gt=0, le=256, multiple_of=8)] = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    num_experts: Size = 256
    num_experts_per_tok: Size = 8
    mtp_num_hidden_layers: Annotated[int, Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            {
                "attention_bias must be false": not self.attention_bias,
                "attn_output_gate must be true": self.attn_output_gate,
                "linear_value_head_dim must equal linear_key_head_dim": self.linear_value_head_dim
                == self.linear_key_head_dim,
                "linear_num_key_heads must divide linear_num_value_heads": not self.linear_num_value_heads
                % self.linear_num_key_heads,
                "num_experts_per_tok must be at most num_experts": self.num_experts_per_tok
                <= self.num_experts,
            }
        )

    @property
    def axes(self) -> tuple[int, ...]:
        """Rotated pairs take an image's time, row and column in turn, until an axis has its share."""
        shares = self._rotary.mrope_section or (11, 11, 10)
        return tuple(
            pair % 3 if pair // 3 < shares[pair % 3] else 0 for pair in range(self.rotated_width // 2)
        )

    def window(self, layer: int) -> None:
        return None

    def is_recurrent(self, layer: int) -> bool:
        if layer >= self.num_hidden_layers:
            return False
        if self.layer_types is None:
            return (layer + 1) % self.full_attention_interval != 0
        return self.layer_types[layer] == "linear_attention"


def _experts(weights: Weights, config: Qwen35Config) -> Sublayer:
    """On one rank, a shared expert that is like the others joins their stack, which saves its kernels."""
    hidden, count, top = config.hidden_size, config.num_experts, config.num_experts_per_tok
    shape = ExpertShape(PROJECTIONS, hidden, config.moe_intermediate_size)
    shared = shape._replace(width=config.shared_expert_intermediate_size)
    own, columns = weights.mesh.experts(count, shape.width)
    routed = read_fused(weights, shape, Share(count, own, columns))
    is_alone = weights.mesh.stage.size == 1
    if is_alone and (stack := in_one_stack(routed, read_one(weights.under("shared_expert"), shared))):
        sharing = SoftmaxRouter(weights, "gate", hidden, count, top=top, opener="shared_expert_gate")
        return RoutedMlp(weights, sharing, shape, lambda *_: stack)
    router, opener = (
        SoftmaxRouter(weights, "gate", hidden, count, top=top),
        weights.matrix("shared_expert_gate", 1, hidden),
    )
    return MixtureOfExperts(
        weights, router, shape, shared, read=lambda *_: routed, shared_name="shared_expert", opener=opener
    )


def load_qwen3_5(weights: Weights, max_context: int | None) -> Decoder:
    checkpoint, config = weights.checkpoint, read_model_config(weights.checkpoint, Qwen35Config)
    if checkpoint.config.get("tie_word_embeddings") is True:
        config = structs.replace(config, tie_word_embeddings=True)
    delta = DeltaShape(
        hidden=config.hidden_size,
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        width=config.linear_key_head_dim,
        taps=config.linear_conv_kernel_dim,
        eps=config.rms_norm_eps,
    )

    def load_layer(site: Site) -> DecoderLayer[Tensor]:
        mlp = site.weights.under("mlp")
        return site.pre_norm(
            GatedDeltaNet(site.weights.under("linear_attn"), delta, site.index)
            if config.is_recurrent(site.index)
            else site.attention(AttentionStyle(head_norms=True, output_gate=True, axes=config.axes)),
            _experts(mlp, config)
            if config.model_type == "qwen3_5_moe"
            else GatedMlp(mlp, config.hidden_size, config.intermediate_size),
        )

    parts = ("layers.0", "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    mtp = MtpNames(config.mtp_num_hidden_layers, *(f"mtp.{part}" for part in parts))
    body = find_body(checkpoint, "model.language_model", "model")
    return Decoder(CentredNorms.of(weights), config, max_context, load_layer, body=body, mtp=mtp)
