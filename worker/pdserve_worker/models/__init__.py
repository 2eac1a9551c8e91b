"""Model families. Each is written once, against the ops."""

from collections.abc import Callable
from typing import NamedTuple

from pdserve_api.attention_backends import Capability
from pdserve_api.errors import UserError
from pdserve_kernels.interface.ops import Ops
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.distributed.mesh import ONE_RANK, Mesh
from pdserve_worker.models.deepseek.model import DeepSeek
from pdserve_worker.models.interface import Model
from pdserve_worker.models.kimi.model import Kimi
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.models.llama import Llama
from pdserve_worker.models.mla.model import DENSE_NEEDS, SPARSE_NEEDS, Mla


class Family(NamedTuple):
    build: Callable[[Weights, int | None], Model]
    attention_needs: frozenset[Capability] = frozenset()  # whatever the config, so known before loading
    may_be_quantised: bool = False


_DEEPSEEK = Family(DeepSeek, DeepSeek.attention_needs, may_be_quantised=True)
_FAMILIES = {
    "llama": Family(Llama),
    "qwen2": Family(Llama),
    "qwen3": Family(Llama),
    "deepseek_v4": _DEEPSEEK,
    "deepseek_v41": _DEEPSEEK,
    "deepseek_v3": Family(Mla, DENSE_NEEDS, may_be_quantised=True),
    "kimi_k25": Family(Mla, DENSE_NEEDS, may_be_quantised=True),
    "kimi_k3": Family(Kimi, Kimi.attention_needs, may_be_quantised=True),
    "glm_moe_dsa": Family(Mla, SPARSE_NEEDS, may_be_quantised=True),
}


def family_of(checkpoint: Checkpoint) -> Family:
    architecture = checkpoint.config.get("model_type")
    if not isinstance(architecture, str) or architecture not in _FAMILIES:
        raise UserError(f"model_type {architecture!r} is not supported; these are: {', '.join(_FAMILIES)}")
    if checkpoint.config.get("quantization_config") and not _FAMILIES[architecture].may_be_quantised:
        raise UserError(f"{checkpoint.folder} is quantised, which is not supported for {architecture}")
    return _FAMILIES[architecture]


def load_model(
    checkpoint: Checkpoint,
    ops: Ops,
    dtype: str,
    max_context: int | None = None,
    *,
    cache_rounding: bool = True,
    mesh: Mesh = ONE_RANK,
) -> Model:
    """`dtype` is that of the unquantised weights, as `ops` packs them, and of an unrounded cache."""
    weights = Weights(checkpoint, ops, dtype, cache_rounding=cache_rounding, mesh=mesh)
    return family_of(checkpoint).build(weights, max_context)
