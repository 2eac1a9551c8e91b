"""The ops of sparse, mixture-of-experts models, under the same rules as `_ops.py`.

Beyond those rules:

- Every row of a batch belongs to a sequence. A sequence may have no rows, and then length 0. Padding
  sequences share a scratch page and slot: their results may be anything, NaN included, but no value in
  a cache or an activation may make an op index out of bounds, or reach another sequence's results.
- A ring is written after the step has read it, because a chunk may be longer than the ring. So an op
  takes positions before a sequence's first row from the ring, and the others from its own input.
- An *entry* `j` of a cache with ratio `r` covers positions `j * r` to `j * r + r - 1`. A row at position
  `t` sees the entries below `(t + 1) // r`. It *closes* an entry if `(t + 1) % r == 0`.
- Rankings compare float32 values. The lower index wins a tie, and NaN counts as minus infinity.
- Only the reference reads values on the host, so that it costs what the live context costs.
"""

from typing import Protocol

from pdserve_kernels.interface.latent_attention import LatentOps
from pdserve_kernels.interface.moe import ONE_GROUP, ExpertGroups, ExpertOps, Experts, Routing, Scoring
from pdserve_kernels.interface.recurrent import DeltaOps
from pdserve_kernels.interface.residual import Mix, Mixer, NgramHash, StreamOps
from pdserve_kernels.interface.sparse_attention import (
    Blocks,
    Candidates,
    Pooling,
    RowCache,
    Selection,
    SparseAttentionOps,
)

__all__ = [
    "ONE_GROUP",
    "Blocks",
    "Candidates",
    "ExpertGroups",
    "Experts",
    "Mix",
    "Mixer",
    "NgramHash",
    "Pooling",
    "Routing",
    "RowCache",
    "Scoring",
    "Selection",
    "SparseOps",
]


class SparseOps(SparseAttentionOps, LatentOps, DeltaOps, ExpertOps, StreamOps, Protocol):
    """Goes with one `Ops`: it has the same device and activation dtype, and `Ops.capture` records it."""
