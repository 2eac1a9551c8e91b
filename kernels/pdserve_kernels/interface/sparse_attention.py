"""Attention over a window of recent rows, plus chosen entries of a compressed cache."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from pdserve_kernels.interface.batch import Batch
from pdserve_kernels.interface.caches import RowCache
from pdserve_kernels.interface.rowwise import Norm


@dataclass(frozen=True, slots=True)
class Selection:
    """What each query attends to: first a span of entries, then its window.

    An address counts rows through three regions, back to back: the step's own rows, the ring's
    `[slots, n]`, and the compressed cache's `[pages, n]`. So it holds for every layer whose caches have
    the same shapes. A -1 is skipped.
    """

    addresses: Tensor  # [queries, any width]; -1 from `lengths` on
    topk_lengths: Tensor  # [queries]: the span of entries, holes included
    lengths: Tensor  # [queries]: that span and the window together


@dataclass(frozen=True, slots=True)
class Rotation:
    """How queries are rotated, as by `CacheOps.rotate`. The rows are values too, so the result carries a
    rotation, which is taken back.
    """

    rotary: Tensor
    positions: Tensor  # [queries]
    norm: Norm | None = None  # of each head of a query


class SparseAttention(Protocol):
    """Attention whose plan is a `Selection`, which layers share until an indexer chooses anew."""

    def plan(
        self,
        batch: Batch,
        topk_indices: Tensor | None,
        query_pos: Tensor,
        query_sequences: Tensor,
        *,
        ring: RowCache,
        window: int,
        compressed: RowCache | None = None,
        ratio: int = 1,
        causal: bool = True,
    ) -> Selection:
        """Joins chosen entries and the sliding window into one list of addresses for each query.

        The queries may be any of the batch's rows, in any order: `query_pos` has their absolute positions.
        The caches give only their shapes. For a query at `t`, the span of entries is the first
        `min((t + 1) // ratio, topk)` of its `topk_indices [queries, topk]`, where a -1 stays -1. Without
        `topk_indices` it is every visible entry, and without `compressed` it is empty.

        The window is the positions from `max(0, t - window + 1)` to `t`, ascending. If not `causal`, as
        in a draft's block, it is the `window` positions before the sequence's first row, or as many as
        there are, and then all of the sequence's rows.
        """

    def run(
        self,
        queries: Tensor,
        own: Tensor,
        ring: RowCache,
        compressed: RowCache | None,
        selection: Selection,
        *,
        sinks: Tensor,
        scale: float,
        rotation: Rotation | None = None,
    ) -> Tensor:
        """One softmax over the selected rows, each of which is key and value for every head.

        `queries` and the result are `[queries, heads * ring.width]`. `own` is the step's rows,
        uint8 `[rows, row bytes]` in the ring's format. `sinks` is float32 `[heads]`: an unscaled logit that
        joins each softmax and has no value. With a `rotation`, the queries may be overwritten.
        """
