"""Loads SmolVLM's tower."""

from msgspec import Struct

from pdserve_api.errors import UserError
from pdserve_api.image_processors import LANCZOS, Idefics3, ImageProcessor
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.layers.decoder_config import Size
from pdserve_worker.models.vision.config import (
    Preprocessing,
    Resample,
    Side,
    Small,
    TokenId,
    preprocessing,
    vision_config,
)
from pdserve_worker.models.vision.parts import TowerWeights
from pdserve_worker.models.vision.siglip import SiglipConfig, load_siglip
from pdserve_worker.models.vision.tower import Merger, Tower


class _Config(Struct, frozen=True):
    image_token_id: TokenId = 128_257
    scale_factor: Small = 2


class _Siglip(SiglipConfig, frozen=True, kw_only=True):
    hidden_size: Size = 1152
    num_attention_heads: Small = 16
    patch_size: Small = 32


class _Edge(Struct, frozen=True):
    longest_edge: Side


class _Preprocessing(Preprocessing, frozen=True, kw_only=True):
    resample: Resample = LANCZOS
    size: _Edge | None = None
    max_image_size: _Edge | None = None
    do_image_splitting: bool = True


def read_processor(checkpoint: Checkpoint) -> ImageProcessor:
    config, vision = checkpoint.parse_config(_Config), vision_config(checkpoint, _Siglip)
    settings, tile = preprocessing(checkpoint, _Preprocessing), vision.image_size
    if settings.max_image_size not in (None, _Edge(tile)) or vision.patches_across % config.scale_factor:
        raise UserError(
            f"{checkpoint.folder} is not supported: max_image_size must be the tower's image_size, "
            "and scale_factor must divide its patches"
        )
    return Idefics3(
        token_id=config.image_token_id,
        patch=vision.patch_size,
        merge=config.scale_factor,
        longest_side=settings.size.longest_edge if settings.size else 4 * tile,
        tile=tile,
        splits=settings.do_image_splitting,
        **settings.shared,
    )


def load_tower(weights: TowerWeights, processor: ImageProcessor, width: int) -> Tower:
    config = vision_config(weights.checkpoint, _Siglip)
    merged = config.hidden_size * processor.merge**2
    projection = weights.linear("model.connector.modality_projection.proj", width, merged, bias=False)
    return load_siglip(weights.under("model.vision_model"), config, processor, Merger(projection))
