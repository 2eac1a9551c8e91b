"""The op that chooses which cache entries each row attends to."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from pdserve_kernels.interface.batch import Batch
from pdserve_kernels.interface.caches import RowCache


@dataclass(frozen=True, slots=True)
class Blocks:
    size: int  # entries in a block; block `b` starts at entry `b * size`
    count: int  # blocks to keep


@dataclass(frozen=True, slots=True)
class Candidates:
    blocks: Tensor  # [rows, count]: ascending, then -1
    size: int


class IndexerOps(Protocol):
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
        already holds the entries that these rows close. `within`, which was nominated for the same rows,
        hides the entries of all other blocks.

        `nominate`, which excludes `within`, also returns the best blocks that hold a visible entry. A block
        rates as its best visible entry, and the one with the newest visible entry is always kept.

        Of the batch it reads only `positions`, `row_sequences`, `page_table` and `most_rows`. Its working
        memory has a bound that holds for any number of rows.
        """
