"""Loads Qwen3.5's tower."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from pdserve_api.image_processors import ImageProcessor, Qwen35
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.layers.decoder_config import Size, require
from pdserve_worker.models.vision.config import (
    MOST_PIXELS,
    Gelu,
    Preprocessing,
    Small,
    TokenId,
    preprocessing,
    require_heads,
    vision_config,
)
from pdserve_worker.models.vision.parts import Mlp, TowerWeights
from pdserve_worker.models.vision.positions import Rotary, StretchedTable
from pdserve_worker.models.vision.tower import Layer, Merger, Tower

_EPS = 1e-6
_Pixels = Annotated[int, Meta(gt=0)]


class _Config(Struct, frozen=True):
    image_token_id: TokenId = 248_056


class _Vision(Struct, frozen=True, kw_only=True):
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    depth: Small = 27
    num_heads: Small = 16
    in_channels: Literal[3] = 3
    hidden_act: Gelu = "gelu_pytorch_tanh"
    patch_size: Small = 16
    temporal_patch_size: Small = 2
    spatial_merge_size: Small = 2
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: list[int] | None = None

    def __post_init__(self) -> None:
        require_heads(self.hidden_size, self.num_heads)
        require({"deepstack_visual_indexes must be empty": not self.deepstack_visual_indexes})


class _Bounds(Struct, frozen=True):
    shortest_edge: _Pixels = 2**16
    longest_edge: _Pixels = MOST_PIXELS


class _Preprocessing(Preprocessing, frozen=True, kw_only=True):
    size: _Bounds = _Bounds()
    min_pixels: _Pixels | None = None
    max_pixels: _Pixels | None = None


def read_processor(checkpoint: Checkpoint) -> ImageProcessor:
    config, settings = vision_config(checkpoint, _Vision), preprocessing(checkpoint, _Preprocessing)
    most = min(settings.max_pixels or settings.size.longest_edge, MOST_PIXELS)
    return Qwen35(
        token_id=checkpoint.parse_config(_Config).image_token_id,
        patch=config.patch_size,
        merge=config.spatial_merge_size,
        least_pixels=min(settings.min_pixels or settings.size.shortest_edge, most),
        most_pixels=most,
        **settings.shared,
    )


def load_tower(weights: TowerWeights, processor: ImageProcessor, width: int) -> Tower:
    config, weights = vision_config(weights.checkpoint, _Vision), weights.under("model.visual")
    hidden, side = config.hidden_size, math.isqrt(config.num_position_embeddings)

    def mlp(own: TowerWeights, inputs: int, wide: int, outputs: int, activation: Gelu) -> Mlp:
        return Mlp(
            own.linear("linear_fc1", wide, inputs), own.linear("linear_fc2", outputs, wide), activation
        )

    def load_layer(own: TowerWeights) -> Layer:
        return Layer(
            attention_norm=own.norm("norm1", hidden, _EPS),
            qkv=own.linear("attn.qkv", 3 * hidden, hidden),
            output=own.linear("attn.proj", hidden, hidden),
            mlp_norm=own.norm("norm2", hidden, _EPS),
            mlp=mlp(own.under("mlp"), hidden, config.intermediate_size, hidden, config.hidden_act),
        )

    table, merged = weights.tensor("pos_embed.weight", side**2, hidden), hidden * processor.merge**2
    return Tower(
        ops=weights.ops,
        processor=processor,
        heads=config.num_heads,
        head_width=hidden // config.num_heads,
        patches=weights.convolution(
            "patch_embed.proj", hidden, processor.patch, frames=config.temporal_patch_size
        ),
        positions=StretchedTable(table.float().view(side, side, hidden), "bilinear", aligns_corners=True),
        rotary=Rotary("halves"),
        layers=[load_layer(weights.under(f"blocks.{at}")) for at in range(config.depth)],
        norm=weights.norm("merger.norm", hidden, _EPS),
        projector=Merger(mlp(weights.under("merger"), merged, merged, width, "gelu")),
    )
