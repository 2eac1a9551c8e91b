"""Reads a checkpoint's `vision_config`, and the settings of its image processor."""

import math
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from pdserve_api.errors import UserError
from pdserve_api.image_processors import BICUBIC, Colour
from pdserve_worker.checkpoint.empty import EmptyCheckpoint
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.checkpoint.small_files import optional_json
from pdserve_worker.models.layers.decoder_config import require

Config = TypeVar("Config")

MOST_PIXELS = 2**24  # that a tower sees of one image

Side = Annotated[int, Meta(gt=0, le=4096)]
Small = Annotated[int, Meta(gt=0, le=256)]
Positive = Annotated[float, Meta(gt=0)]
TokenId = Annotated[int, Meta(ge=0, lt=2**24)]
Resample = Annotated[int, Meta(ge=0, le=5)]
Gelu = Literal["gelu", "gelu_pytorch_tanh"]


class Preprocessing(Struct, frozen=True, kw_only=True):
    """The settings that all of transformers' image processors have."""

    do_resize: bool = True
    do_rescale: bool = True
    do_normalize: bool = True
    rescale_factor: float = 1 / 255
    image_mean: Colour = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    resample: Resample = BICUBIC

    def __post_init__(self) -> None:
        require(
            {
                "do_resize and do_rescale must be true": self.do_resize and self.do_rescale,
                "image_mean and image_std must be finite": math.isfinite(
                    sum(self.image_mean + self.image_std)
                ),
                "rescale_factor must be 1/255": abs(self.rescale_factor * 255 - 1) < 1e-6,
            }
        )

    @property
    def shared(self) -> dict[str, Any]:
        """As fields of a processor."""
        mean, deviation = (self.image_mean, self.image_std) if self.do_normalize else ((0.0,) * 3, (1.0,) * 3)
        return {"mean": mean, "deviation": deviation, "resample": self.resample}


def vision_config(checkpoint: Checkpoint, kind: type[Config]) -> Config:
    return checkpoint.parse_config(kind, checkpoint.config["vision_config"])


def preprocessing(checkpoint: Checkpoint, kind: type[Config]) -> Config:
    """What is absent or null takes its default, as it all does for a config without files."""
    path, settings = checkpoint.folder / "processor_config.json", dict[str, Any]()
    if not isinstance(checkpoint, EmptyCheckpoint):
        found = optional_json(path).get("image_processor")
        settings = (
            found if isinstance(found, dict) else optional_json(path := path.with_stem("preprocessor_config"))
        )
    if isinstance(inner := settings.get("media_proc_cfg"), dict):  # Kimi's
        settings = inner
    try:
        return msgspec.convert({key: value for key, value in settings.items() if value is not None}, kind)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is not supported: {error}") from None


def require_heads(width: int, heads: int) -> None:
    require({"a vision head's size must be a whole multiple of 4": not width % (4 * heads)})
