"""Finds out whether a checkpoint reads images, and loads its tower."""

from typing import NamedTuple, Protocol

from pdserve_api.errors import UserError
from pdserve_api.image_processors import ImageProcessor
from pdserve_kernels.interface import Ops
from pdserve_kernels.select import load_vision_ops
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.interface import Model
from pdserve_worker.models.layers.towers import has_tower
from pdserve_worker.models.vision import deepseek, gemma3, gemma4, idefics3, kimi, qwen3_5
from pdserve_worker.models.vision.parts import TowerWeights
from pdserve_worker.models.vision.tower import Tower


class _Family(Protocol):
    def read_processor(self, checkpoint: Checkpoint) -> ImageProcessor: ...

    def load_tower(self, weights: TowerWeights, processor: ImageProcessor, width: int) -> Tower: ...


_FAMILIES: dict[str, _Family] = {
    "idefics3": idefics3,
    "deepseek_v41": deepseek,
    "kimi_k25": kimi,
    "kimi_k3": kimi,
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": qwen3_5,
    "gemma3": gemma3,
    "gemma4": gemma4,
}


class Vision(NamedTuple):
    """What one rank has of a model that reads images."""

    processor: ImageProcessor
    tower: Tower | None  # only where prompts are embedded


def load_vision(
    checkpoint: Checkpoint, ops: Ops, dtype: str, model: Model, *, with_tower: bool
) -> Vision | None:
    """Returns None for a model that takes only text."""
    family = _FAMILIES.get(checkpoint.config["model_type"])
    if family is None or not has_tower(checkpoint):
        return None
    processor = family.read_processor(checkpoint)
    if processor.token_id >= model.vocab_size:
        raise UserError(
            f"{checkpoint.folder / 'config.json'} is not supported: the image token {processor.token_id} "
            f"is outside the vocabulary of {model.vocab_size}"
        )
    weights = TowerWeights(checkpoint, load_vision_ops(ops), dtype)
    return Vision(processor, family.load_tower(weights, processor, model.hidden_size) if with_tower else None)
