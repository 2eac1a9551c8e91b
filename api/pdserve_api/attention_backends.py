"""Lists what each attention backend can do, and selects one. A backend has the name of its kernels."""

from dataclasses import dataclass
from typing import Literal

from pdserve_api.errors import UserError

Capability = Literal[
    "cpu", "cuda", "sliding window", "non-causal block", "MLA", "sparse", "recurrent", "wide heads"
]


@dataclass(frozen=True)
class Backend:
    """What one implementation of attention can do."""

    capabilities: frozenset[Capability]
    emulated: frozenset[Capability] = frozenset()  # those that work, but too slowly to be chosen first


_DENSE_ON_A_CPU = frozenset[Capability]({"cpu", "sliding window", "non-causal block"})
_EVERYTHING = _DENSE_ON_A_CPU | frozenset[Capability]({"cuda", "MLA", "sparse", "recurrent", "wide heads"})

# In order of preference.
BACKENDS: dict[str, Backend] = {
    "native": Backend(_DENSE_ON_A_CPU),
    "triton": Backend(_EVERYTHING, emulated=frozenset({"cpu"})),
    "reference": Backend(_EVERYTHING),
}
# The docs' names for a backend's latent attention alone. It has no masks, so no draft may choose it.
MLA_BACKENDS = ("triton-mla", "reference-mla")


def device_capability(device_type: str) -> Capability:
    return "cuda" if device_type == "cuda" else "cpu"


def select_backend(
    needs: frozenset[Capability], *, explicit: str = "auto", preferred: str | None = None
) -> str:
    """Returns the explicit choice if there is one, or else `preferred` or the best that meets the needs."""
    if explicit == "auto":
        able = [name for name, backend in BACKENDS.items() if needs <= backend.capabilities]
        return min(able, key=lambda name: (name != preferred, bool(needs & BACKENDS[name].emulated)))
    if explicit not in BACKENDS:
        raise UserError(f"there is no attention backend {explicit!r}; choose from {', '.join(BACKENDS)}")
    if missing := needs - BACKENDS[explicit].capabilities:
        raise UserError(
            f"attention backend {explicit!r} lacks: {', '.join(sorted(missing))}; use attentionBackend: auto"
        )
    return explicit
