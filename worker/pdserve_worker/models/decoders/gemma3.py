"""Loads the text model of Gemma 3: norms around each sublayer, GELU, and two rotary tables."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, ClassVar, Literal

import torch
from msgspec import Meta, Struct, structs
from torch import Tensor

from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.layers.attention import AttentionStyle
from pdserve_worker.models.layers.centred_norms import CentredNorms
from pdserve_worker.models.layers.decoder import Decoder, Site, find_body
from pdserve_worker.models.layers.decoder_config import DecoderConfig, PartlyRotatedConfig, Size, require
from pdserve_worker.models.layers.mlp import GatedMlp
from pdserve_worker.models.layers.residual import PlainResidual, SandwichNorm
from pdserve_worker.models.layers.rotary import PartialRotaryConfig, RotaryConfig
from pdserve_worker.models.layers.stack import DecoderLayer
from pdserve_worker.models.layers.weights import Weights

LayerType = Literal["full_attention", "sliding_attention"]
_Positive = Annotated[float, Meta(gt=0)]


class GemmaConfig(Struct, frozen=True, kw_only=True):
    """What Gemma 3 and 4 share. Published configs leave out whatever equals these defaults."""

    vocab_size: Size = 262_208
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size = 4
    head_dim: Size = 256
    max_position_embeddings: Size = 131_072
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rms_norm_eps: _Positive = 1e-6
    attention_bias: bool = False
    tie_word_embeddings: bool = True
    is_causal: bool = True
    sliding_window: Size = 4096
    sliding_window_pattern: Size = 6
    layer_types: list[LayerType] | None = None
    rope_parameters: dict[LayerType, PartialRotaryConfig] | None = None
    final_logit_softcapping: _Positive | None = None

    def __post_init__(self) -> None:
        require(
            {
                "is_causal must be true": self.is_causal,
                "layer_types must have one entry for each layer": len(self.types) == self.num_hidden_layers,
            }
        )

    @property
    def types(self) -> list[LayerType]:
        return self.layer_types or [
            "sliding_attention" if (layer + 1) % self.sliding_window_pattern else "full_attention"
            for layer in range(self.num_hidden_layers)
        ]

    def as_decoder(
        self, checkpoint: Checkpoint, rotary: RotaryConfig | None = None, **changes: object
    ) -> DecoderConfig:
        """Describes all layers as if they were like one of them."""
        shared = {key: getattr(self, key) for key in GemmaConfig.__struct_fields__}
        stated = rotary and structs.asdict(rotary) | {"factor": rotary.factor or 1.0}
        own = {"layer_types": self.types, "rope_parameters": stated}
        return checkpoint.parse_config(_LayerConfig, shared | own | changes)


class _LayerConfig(PartlyRotatedConfig, frozen=True, kw_only=True):
    widest_head: ClassVar[int] = 512


class Gemma3Config(GemmaConfig, frozen=True, kw_only=True):
    query_pre_attn_scalar: _Positive = 256.0
    attn_logit_softcapping: None = None
    use_bidirectional_attention: bool | None = None
    per_layer_config: None = None
    rope_theta: _Positive = 1_000_000.0
    rope_local_base_freq: _Positive = 10_000.0
    rope_scaling: RotaryConfig | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        shares = {each.partial_rotary_factor for each in (self.rope_parameters or {}).values()}
        require(
            {
                "use_bidirectional_attention must be false": not self.use_bidirectional_attention,
                "partial_rotary_factor must be 1": shares <= {None, 1},
                "rope_scaling and rope_parameters cannot both be given": not (
                    self.rope_scaling and self.rope_parameters
                ),
                "head_dim must be at most 256": self.head_dim <= DecoderConfig.widest_head,
            }
        )

    def of_layer(self, checkpoint: Checkpoint, layer: int) -> DecoderConfig:
        rotary = (self.rope_parameters or {}).get(self.types[layer])
        if self.types[layer] == "sliding_attention":
            return self.as_decoder(checkpoint, rotary, rope_theta=self.rope_local_base_freq)
        return self.as_decoder(checkpoint, rotary or self.rope_scaling, rope_theta=self.rope_theta)


def load_gemma3(plain: Weights, max_context: int | None) -> Decoder:
    weights, checkpoint = CentredNorms.of(plain), plain.checkpoint
    config = checkpoint.parse_config(Gemma3Config, checkpoint.text_config)
    has_bias, scale = config.attention_bias, config.query_pre_attn_scalar**-0.5
    style = AttentionStyle(
        head_norms=True, qkv_bias=has_bias, output_bias=has_bias, scale=scale, whole_images=True
    )

    def load_layer(site: Site) -> DecoderLayer[Tensor]:
        return DecoderLayer(
            mixer=site.attention(style, config.of_layer(checkpoint, site.index)),
            mixer_connection=sandwich(site, "input_layernorm", "post_attention_layernorm"),
            feed_forward=GatedMlp(
                site.weights.under("mlp"), config.hidden_size, config.intermediate_size, "gelu"
            ),
            feed_forward_connection=sandwich(site, "pre_feedforward_layernorm", "post_feedforward_layernorm"),
        )

    bodies = (
        ("language_model.model", "model.language_model") if "text_config" in checkpoint.config else ("model",)
    )
    return gemma(weights, config, max_context, load_layer, find_body(checkpoint, *bodies))


def sandwich(site: Site, before: str | None, after: str, scale: float = 1.0) -> SandwichNorm:
    norm = partial(site.weights.norm, width=site.config.hidden_size, eps=site.config.rms_norm_eps)
    return SandwichNorm(site.weights, norm(before) if before else None, norm(after), scale)


def embedding_scale(hidden: int, dtype: str) -> float:
    """The models were trained with this factor rounded to their dtype."""
    return float(torch.tensor(hidden**0.5, dtype=getattr(torch, dtype), device="cpu"))


def gemma(
    weights: Weights,
    config: GemmaConfig,
    max_context: int | None,
    load_layer: Callable[[Site], DecoderLayer[Tensor]],
    body: str,
) -> Decoder:
    hidden, scale = config.hidden_size, embedding_scale(config.hidden_size, weights.dtype)
    return Decoder(
        weights,
        config.as_decoder(weights.checkpoint),
        max_context,
        load_layer,
        body=body,
        head="language_model.lm_head" if body == "language_model.model" else "lm_head",
        residual=PlainResidual(weights, f"{body}.norm", hidden, config.rms_norm_eps, scale),
        soft_cap=config.final_logit_softcapping or 0.0,
    )
