"""Ops that fill the caches of latent and sparse attention, where all heads share one row.

- A ring is written after the step has read it, because a chunk may be longer than the ring. So an op
  takes positions before a sequence's first row from the ring, and the others from its own input.
- An *entry* `j` of a cache with ratio `r` covers positions `j * r` to `j * r + r - 1`. A row at position
  `t` sees the entries below `(t + 1) // r`. It *closes* an entry if `(t + 1) % r == 0`.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from pdserve_kernels.formats import RowFormat
from pdserve_kernels.interface.batch import Batch
from pdserve_kernels.interface.rowwise import Norm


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


class CacheOps(Protocol):
    def rotate(
        self,
        x: Tensor,
        rotary: Tensor,
        positions: Tensor,
        *,
        width: int,
        norm: Norm | None = None,
        ratio: int = 1,
        row_format: RowFormat | None = None,
    ) -> Tensor:
        """Normalises each head of `[rows, heads * width]`, then rotates its last values in adjacent pairs.

        `rotary` is float32 `[max_positions, rotated width]`: cosines, then sines. The angle is that of
        `position - position % ratio`. With a `row_format`, each head is rounded to float32 and encoded,
        and the result is uint8 `[rows, heads * row bytes]`.
        """

    def rotate_tails(
        self, x: Tensor, rotary: Tensor, positions: Tensor, *, width: int, inverse: bool = False
    ) -> None:
        """Only rotates, as `rotate` does but in place. The angle is negated if `inverse`."""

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
