"""Model families. Each is written once, against the ops."""

from pdserve_api._errors import UserError
from pdserve_kernels._ops import Ops
from pdserve_worker._checkpoint import Checkpoint
from pdserve_worker._models.interface import Model
from pdserve_worker._models.llama import Llama
from pdserve_worker._models.weights import Weights

_FAMILIES = {"llama": Llama, "qwen2": Llama, "qwen3": Llama}


def load_model(checkpoint: Checkpoint, ops: Ops, dtype: str, max_context: int | None = None) -> Model:
    """`dtype` is that of the weights, as `ops` packs them, and of the cache."""
    architecture = checkpoint.config.get("model_type")
    if not isinstance(architecture, str) or architecture not in _FAMILIES:
        raise UserError(f"model_type {architecture!r} is not supported; these are: {', '.join(_FAMILIES)}")
    if checkpoint.config.get("quantization_config"):
        raise UserError(f"{checkpoint.folder} is quantised, which is not supported for {architecture}")
    return _FAMILIES[architecture](Weights(checkpoint, ops, dtype), max_context)
