"""Says whether a checkpoint has a vision tower. Some are cut down to their text model, config aside."""

from pdserve_worker.checkpoint.empty import EmptyCheckpoint
from pdserve_worker.checkpoint.reader import Checkpoint

# Gemma 3's published name for it, and those that releases of transformers write.
GEMMA3_TOWERS = [f"{outer}vision_tower{inner}" for outer in ("", "model.") for inner in (".vision_model", "")]

_ONE_TENSOR_OF_EACH = (
    "model.vision_model.post_layernorm.weight",
    "vision.norm.weight",
    "vision_tower.encoder.final_layernorm.weight",
    "model.visual.merger.norm.weight",
    *(f"{tower}.post_layernorm.weight" for tower in GEMMA3_TOWERS),
    "model.vision_tower.patch_embedder.position_embedding_table",
)


def has_tower(checkpoint: Checkpoint) -> bool:
    is_stored = isinstance(checkpoint, EmptyCheckpoint) or any(
        name in checkpoint for name in _ONE_TENSOR_OF_EACH
    )
    return is_stored and bool(checkpoint.config.get("vision_config"))
