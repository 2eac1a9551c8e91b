"""Attention over a window of recent rows, plus chosen entries of a compressed cache."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from pdserve_kernels.formats import RowFormat
from pdserve_kernels.interface.ops import Batch, Norm


@dataclass(frozen=True, slots=True)
class RowCache:
    """One layer's view of the pool. Only the first stride is not contiguous.

    Paged, entry `j` is `rows[page_table[sequence, j // n], j % n]`. In a ring, position `t` is
    `rows[request_slots[sequence], t % n]`. Rows that were never written may hold anything.
    """

    rows: Tensor  # uint8 [pages or slots, n, row bytes]
    row_format: RowFormat
    width: int  # values in a row


@dataclass(frozen=True, slots=True)
class Pooling:
    """How the tokens of a group become one entry."""

    ratio: int
    overlap: bool  # the previous group's tokens take part too
    gate_bias: Tensor | None  # float32 [ratio, columns], by position modulo the ratio
    norm: Norm  # its weight has the entry's width


@dataclass(frozen=True, slots=True)
class Blocks:
    size: int  # entries in a block; block `b` starts at entry `b * size`
    count: int  # blocks to keep


@dataclass(frozen=True, slots=True)
class Candidates:
    blocks: Tensor  # [rows, count]: ascending, then -1
    size: int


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


class SparseAttentionOps(Protocol):
    def rotate(
        self,
        x: Tensor,
        rotary: Tensor,
        positions: Tensor,
        *,
        width: int,
        norm: Norm | None = None,
        ratio: int = 1,
        inverse: bool = False,
        row_format: RowFormat | None = None,
    ) -> Tensor:
        """Normalises each head of `[rows, heads * width]`, then rotates its last values in adjacent pairs.

        `rotary` is float32 `[max_positions, rotated width]`: cosines, then sines. The angle is that of
        `position - position % ratio`, negated if `inverse`. With a `row_format`, each head is rounded to
        float32 and encoded, and the result is uint8 `[rows, heads * row bytes]`.
        """

    def write_ring(self, rows: Tensor, ring: Tensor, batch: Batch) -> None:
        """Copies each sequence's last `n` rows into `[slots, n, columns]`: uint8, float32 or int32."""

    def write_entries(self, rows: Tensor, cache: Tensor, batch: Batch, *, ratio: int) -> None:
        """Copies the rows that close an entry into that entry of uint8 `[pages, n, row bytes]`."""

    def compress(self, projected: Tensor, ring: Tensor, batch: Batch, pooling: Pooling) -> Tensor:
        """Returns `[rows, width]`: the normalised entry that a row closes, or zeros if it closes none.

        `projected` and the ring are float32, `[values | gates]`, each `columns` wide. An entry is the sum
        of its tokens' values under a softmax, taken for each column, of their gates plus `gate_bias`.
        With `overlap`, `columns` is twice the width, and `2 * ratio` tokens are pooled: the first halves
        of the previous group's, if there is one, and the second halves of this group's.
        """

    def index_topk(
        self,
        queries: Tensor,
        head_weights: Tensor,
        keys: RowCache,
        batch: Batch,
        *,
        ratio: int,
        topk: int,
        within: Candidates | None = None,
        nominate: Blocks | None = None,
    ) -> tuple[Tensor, Candidates | None]:
        """Each row's best visible entries, `[rows, topk]`: ascending, then -1.

        `queries` is uint8 `[rows, heads * row bytes]` in the keys' format, and `head_weights` float32
        `[rows, heads]`. An entry's score is the sum over heads of `weight * relu(query . key)`. The cache
        already holds the entries that these rows close. `within` hides the entries of all other blocks.

        `nominate`, which excludes `within`, also returns the best blocks that hold a visible entry. A block
        rates as its best visible entry, and the one with the newest visible entry is always kept.

        Of the batch it reads only `positions`, `row_sequences` and `page_table`. Its working memory must
        not grow as rows times context.
        """

    def combine_topk_swa_indices(
        self,
        topk_indices: Tensor | None,
        query_pos: Tensor,
        query_sequences: Tensor,
        batch: Batch,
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

    def sparse_attention(
        self,
        queries: Tensor,
        own: Tensor,
        ring: RowCache,
        compressed: RowCache | None,
        selection: Selection,
        *,
        sinks: Tensor,
        scale: float,
    ) -> Tensor:
        """One softmax over the selected rows, each of which is key and value for every head.

        `queries` and the result are `[queries, heads * ring.width]`. `own` is the step's rows,
        uint8 `[rows, row bytes]` in the ring's format. `sinks` is float32 `[heads]`: an unscaled logit that
        joins each softmax and has no value.
        """
