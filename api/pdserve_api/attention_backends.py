"""Attention backends, what each can do, and how a model or draft gets one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pdserve_api.errors import UserError

Capability = Literal["cpu", "cuda", "sliding window", "non-causal block", "MLA", "sparse"]

# These drafts keep their context in the target's cache layout.
_FAMILIES_THAT_INHERIT = frozenset({"deepseek_v4", "deepseek_v41"})


@dataclass(frozen=True)
class Backend:
    kernels: str  # the set of ops whose attention it is
    capabilities: frozenset[Capability]
    emulated: frozenset[Capability] = frozenset()  # those that work, but too slowly to be chosen first


_MASKS = frozenset[Capability]({"sliding window", "non-causal block"})
_LATENT = frozenset[Capability]({"cpu", "cuda", "MLA", "sparse"})

# In order of preference.
BACKENDS: dict[str, Backend] = {
    "native": Backend("native", _MASKS | {"cpu"}),
    "triton": Backend("triton", _MASKS | {"cpu", "cuda", "sparse"}, emulated=frozenset({"cpu"})),
    "reference": Backend("reference", _MASKS | {"cpu", "cuda", "sparse"}),
    "triton-mla": Backend("triton", _LATENT, emulated=frozenset({"cpu"})),
    "reference-mla": Backend("reference", _LATENT),
}


def device_capability(device_type: str) -> Capability:
    return "cuda" if device_type == "cuda" else "cpu"


def select_backend(
    needs: frozenset[Capability],
    *,
    explicit: str = "auto",
    kernels: str | None = None,
    backends: Mapping[str, Backend] = BACKENDS,
) -> str:
    """The explicit choice if there is one, or else the best that will do, preferably from `kernels`."""
    if explicit == "auto":
        ranks = {
            name: (each.kernels != kernels, bool(needs & each.emulated)) for name, each in backends.items()
        }
        for name in sorted(ranks, key=ranks.__getitem__):
            if needs <= backends[name].capabilities:
                return name
        raise UserError(f"no attention backend offers all of: {', '.join(sorted(needs))}")
    if explicit not in backends:
        raise UserError(f"there is no attention backend {explicit!r}; choose from {', '.join(backends)}")
    if missing := needs - backends[explicit].capabilities:
        raise UserError(
            f"attention backend {explicit!r} lacks: {', '.join(sorted(missing))}; use attentionBackend: auto"
        )
    return explicit


def select_draft_backend(
    needs: frozenset[Capability],
    *,
    family: str,
    explicit: str,
    target_backend: str,
    backends: Mapping[str, Backend] = BACKENDS,
) -> str:
    if explicit == "auto" and family in _FAMILIES_THAT_INHERIT:
        explicit = target_backend
    kernels = backends[target_backend].kernels
    return select_backend(needs, explicit=explicit, kernels=kernels, backends=backends)
