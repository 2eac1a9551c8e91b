"""Loads Gemma 3's tower."""

import math
from typing import Literal

from msgspec import Struct

from pdserve_api.errors import UserError
from pdserve_api.image_processors import BILINEAR, Gemma3, ImageProcessor
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.decoders.gemma import embedding_scale
from pdserve_worker.models.layers.towers import GEMMA3_TOWERS
from pdserve_worker.models.vision.config import (
    Preprocessing,
    Resample,
    Side,
    TokenId,
    preprocessing,
    vision_config,
)
from pdserve_worker.models.vision.parts import Norm, TowerWeights
from pdserve_worker.models.vision.pooling import Pooler
from pdserve_worker.models.vision.siglip import SiglipConfig, load_siglip
from pdserve_worker.models.vision.tower import Tower


class _Config(Struct, frozen=True):
    image_token_index: TokenId = 262_144
    mm_tokens_per_image: Side = 256


class _Preprocessing(Preprocessing, frozen=True, kw_only=True):
    resample: Resample = BILINEAR
    do_pan_and_scan: Literal[False] = False


def read_processor(checkpoint: Checkpoint) -> ImageProcessor:
    config, vision = checkpoint.parse_config(_Config), vision_config(checkpoint, SiglipConfig)
    across = math.isqrt(config.mm_tokens_per_image)
    if across**2 != config.mm_tokens_per_image or vision.patches_across % across:
        raise UserError(
            f"{checkpoint.folder / 'config.json'} is not supported: mm_tokens_per_image must be the square "
            f"of a divisor of {vision.patches_across}"
        )
    return Gemma3(
        token_id=config.image_token_index,
        patch=vision.patch_size,
        merge=vision.patches_across // across,
        whole_tokens=config.mm_tokens_per_image,
        side=vision.image_size,
        **preprocessing(checkpoint, _Preprocessing).shared,
    )


def load_tower(weights: TowerWeights, processor: ImageProcessor, width: int) -> Tower:
    config = vision_config(weights.checkpoint, SiglipConfig)
    stored = (body for body in GEMMA3_TOWERS if f"{body}.post_layernorm.weight" in weights.checkpoint)
    body, hidden = next(stored, GEMMA3_TOWERS[0]), config.hidden_size
    own = weights.under(body.partition("vision_tower")[0] + "multi_modal_projector")
    norm = Norm(1 + own.tensor("mm_soft_emb_norm.weight", hidden).float(), None, config.layer_norm_eps)
    projection = own.pack(own.stored("mm_input_projection_weight", hidden, width).T)
    pooler = Pooler(norm, projection, embedding_scale(width, weights.dtype))
    return load_siglip(weights.under(body), config, processor, pooler)
