"""What Gemma 3 and 4 share: norms around each sublayer, GELU, and a rotary table for each type of layer."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, ClassVar, Literal

import torch
from msgspec import Meta, Struct, structs
from torch import Tensor

from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.layers.decoder import Decoder, Site
from pdserve_worker.models.layers.decoder_config import DecoderConfig, PartlyRotatedConfig, Size, require
from pdserve_worker.models.layers.residual import PlainResidual, SandwichNorm
from pdserve_worker.models.layers.rotary import PartialRotaryConfig, RotaryConfig
from pdserve_worker.models.layers.stack import DecoderLayer
from pdserve_worker.models.layers.weights import Weights

LayerType = Literal["full_attention", "sliding_attention"]
Positive = Annotated[float, Meta(gt=0)]


class GemmaConfig(Struct, frozen=True, kw_only=True):
    """Published configs leave out whatever equals these defaults."""

    vocab_size: Size = 262_208
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size = 4
    head_dim: Size = 256
    max_position_embeddings: Size = 131_072
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    tie_word_embeddings: bool = True
    is_causal: bool = True
    sliding_window: Size = 4096
    sliding_window_pattern: Size = 6
    layer_types: list[LayerType] | None = None
    rope_parameters: dict[LayerType, PartialRotaryConfig] | None = None
    final_logit_softcapping: Positive | None = None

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
