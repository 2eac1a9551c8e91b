"""Loads DeepSeek V4.1's tower."""

from typing import Annotated

import torch
from msgspec import Meta, Struct

from pdserve_api.image_processors import DeepseekV41, ImageProcessor
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.layers.decoder_config import Size
from pdserve_worker.models.vision.config import Positive, Small, TokenId, require_heads, vision_config
from pdserve_worker.models.vision.parts import Mlp, TowerWeights
from pdserve_worker.models.vision.positions import Rotary
from pdserve_worker.models.vision.tower import Layer, Merger, Tower

_EPS = 1e-6


class _Config(Struct, frozen=True):
    image_token_id: TokenId = 129_264


class _Vision(Struct, frozen=True, kw_only=True):
    hidden_size: Size = 1024
    intermediate_size: Size = 2816
    num_hidden_layers: Small = 32
    num_attention_heads: Small = 16
    patch_size: Small = 14
    rope_theta: Positive = 10_000.0
    downsample_ratio: Small = 3
    max_image_tokens: Annotated[int, Meta(ge=4, le=8192)] = 1024
    min_pixels: Annotated[int, Meta(ge=0, le=2**24)] = 295_936
    max_wh_ratio: Annotated[float, Meta(ge=1)] | None = None

    def __post_init__(self) -> None:
        require_heads(self.hidden_size, self.num_attention_heads)


def read_processor(checkpoint: Checkpoint) -> ImageProcessor:
    config = vision_config(checkpoint, _Vision)
    return DeepseekV41(
        token_id=checkpoint.parse_config(_Config).image_token_id,
        patch=config.patch_size,
        merge=config.downsample_ratio,
        least_pixels=config.min_pixels,
        most_tokens=config.max_image_tokens,
        most_aspect=config.max_wh_ratio,
    )


def load_tower(weights: TowerWeights, processor: ImageProcessor, width: int) -> Tower:
    config = vision_config(weights.checkpoint, _Vision)
    hidden, wide = config.hidden_size, config.intermediate_size

    def load_layer(own: TowerWeights) -> Layer:
        up, down = (
            own.linear("mlp.w1", 2 * wide, hidden, bias=False),
            own.linear("mlp.w2", hidden, wide, bias=False),
        )
        return Layer(
            attention_norm=own.norm("norm1", hidden, _EPS, centres=False),
            qkv=own.linear("attn.wqkv", 3 * hidden, hidden),
            output=own.linear("attn.wo", hidden, hidden),
            mlp_norm=own.norm("norm2", hidden, _EPS, centres=False),
            mlp=Mlp(up, down, "silu", is_gated=True),
        )

    first = weights.linear("aligner.w1", width, hidden * processor.merge**2)
    return Tower(
        ops=weights.ops,
        processor=processor,
        heads=config.num_attention_heads,
        head_width=hidden // config.num_attention_heads,
        patches=weights.linear("vision.patch_embed.proj", hidden, 3 * processor.patch**2),
        rotary=Rotary("halves", config.rope_theta),
        layers=[load_layer(weights.under(f"vision.blocks.{at}")) for at in range(config.num_hidden_layers)],
        norm=weights.norm("vision.norm", hidden, _EPS, centres=False),
        projector=Merger(Mlp(first, weights.linear("aligner.w2", width, width), "gelu"), by_channel=True),
        marks=torch.stack([weights.tensor(f"image_{mark}", width) for mark in ("start", "newline", "end")]),
    )
