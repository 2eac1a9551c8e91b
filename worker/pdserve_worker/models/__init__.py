"""Finds a checkpoint's family, and loads its model. Each family is written once, against the ops."""

from collections.abc import Callable
from typing import NamedTuple

from pdserve_api.attention_backends import Capability
from pdserve_api.errors import UserError
from pdserve_api.families import architecture_of
from pdserve_api.quantisation import read_quantisation
from pdserve_kernels.interface import Ops
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.distributed.mesh import ONE_RANK, Mesh
from pdserve_worker.models.decoders.gemma3 import load_gemma3
from pdserve_worker.models.decoders.gemma4 import load_gemma4
from pdserve_worker.models.decoders.glm4_moe import load_glm4_moe
from pdserve_worker.models.decoders.gpt_oss import load_gpt_oss
from pdserve_worker.models.decoders.granite import load_granite
from pdserve_worker.models.decoders.minimax_m2 import load_minimax_m2
from pdserve_worker.models.decoders.qwen3_5 import load_qwen3_5
from pdserve_worker.models.decoders.qwen3_moe import load_qwen3_moe
from pdserve_worker.models.deepseek.model import DeepSeek
from pdserve_worker.models.interface import Model
from pdserve_worker.models.kimi.model import load_kimi
from pdserve_worker.models.layers.weights import NO_FP8, Fp8, Weights
from pdserve_worker.models.llama import load_idefics3, load_llama
from pdserve_worker.models.mla.model import Mla


class Family(NamedTuple):
    """How to load one `model_type`, and what is known of it before loading."""

    build: Callable[[Weights, int | None], Model]
    attention_needs: frozenset[Capability] = frozenset()  # these choose its kernels


_MLA = frozenset[Capability](["MLA"])
_DEEPSEEK = Family(DeepSeek, frozenset(["sparse", "sliding window"]))
_FAMILIES = {
    "llama": Family(load_llama),
    "qwen2": Family(load_llama),
    "qwen3": Family(load_llama),
    "qwen3_moe": Family(load_qwen3_moe),
    "qwen3_5": Family(load_qwen3_5, frozenset(["recurrent"])),
    "qwen3_5_moe": Family(load_qwen3_5, frozenset(["recurrent"])),
    "idefics3": Family(load_idefics3),
    "mistral": Family(load_llama),
    "granitemoe": Family(load_granite),
    "glm4_moe": Family(load_glm4_moe),
    "minimax_m2": Family(load_minimax_m2),
    "gpt_oss": Family(load_gpt_oss),
    "gemma3": Family(load_gemma3),
    "gemma3_text": Family(load_gemma3),
    "gemma4": Family(load_gemma4, frozenset(["wide heads"])),
    "deepseek_v4": _DEEPSEEK,
    "deepseek_v41": _DEEPSEEK,
    "deepseek_v3": Family(Mla, _MLA),
    "deepseek_v32": Family(Mla, _MLA | {"sparse"}),
    "kimi_k2": Family(Mla, _MLA),
    "kimi_k25": Family(Mla, _MLA),
    "kimi_k3": Family(load_kimi, _MLA),
    "glm_moe_dsa": Family(Mla, _MLA | {"sparse"}),
}


def family_of(checkpoint: Checkpoint) -> Family:
    architecture = architecture_of(checkpoint.config)
    if not isinstance(architecture, str) or architecture not in _FAMILIES:
        raise UserError(f"model_type {architecture!r} is not supported; these are: {', '.join(_FAMILIES)}")
    read_quantisation(checkpoint.config, checkpoint.folder)
    return _FAMILIES[architecture]


def load_model(
    checkpoint: Checkpoint,
    ops: Ops,
    dtype: str,
    max_context: int | None = None,
    *,
    cache_rounding: bool = True,
    mesh: Mesh = ONE_RANK,
    fp8: Fp8 = NO_FP8,
) -> Model:
    """`dtype` is that of the unquantised weights, as `ops` packs them, and of an unrounded cache."""
    weights = Weights(checkpoint, ops, dtype, cache_rounding=cache_rounding, mesh=mesh, fp8=fp8)
    model = family_of(checkpoint).build(weights, max_context)
    checkpoint.refuse_unused_biases()
    return model
