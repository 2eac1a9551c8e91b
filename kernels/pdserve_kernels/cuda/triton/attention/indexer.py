"""Launches the indexer: scores, and then each row's choice among them.

The host does not know how long a context is, so a row's scores have room for the whole page table. Only so
many rows are scored at once that this memory stays bounded. Loops run over the visible entries alone.
"""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from pdserve_kernels.cuda.triton.attention import index_hopper
from pdserve_kernels.cuda.triton.attention.index_choice import index_choice_kernel, rate_blocks_kernel
from pdserve_kernels.cuda.triton.attention.index_scores import index_scores_kernel
from pdserve_kernels.cuda.triton.formats import row_layout
from pdserve_kernels.cuda.triton.launch import capability, launch
from pdserve_kernels.cuda.triton.tiles import splits_for
from pdserve_kernels.errors import KernelError
from pdserve_kernels.formats.rows import FP8, MXFP4
from pdserve_kernels.interface import Batch, Blocks, Candidates, RowCache

_MOST_KEPT, _LARGEST_BLOCK = 4096, 128
_MOST_SCORE_BYTES = 2**29
_ROWS_TOGETHER = 16  # keeps the slices of a batch aligned
_ANY_COUNT = 2**31 - 1
_RATED_SCORES = 4096  # at once


_TILE_LINES = 128  # heads, of as many rows as fit
_REGISTERS = 168  # so that three of Hopper's programs share a multiprocessor
_PROGRAMS = 12  # for each multiprocessor
_CHOICE_TILE = 4096  # scores


class Indexer:
    """Implements `Ops.indexer`."""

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
        blocks = nominate or Blocks(1, 0)
        if (kept := max(topk, blocks.count)) > _MOST_KEPT or blocks.size > _LARGEST_BLOCK:
            raise KernelError(
                f"the triton indexer keeps at most {_MOST_KEPT} entries, "
                f"or blocks of up to {_LARGEST_BLOCK}, not {kept} of {blocks.size}: "
                "set PDSERVE_KERNELS=reference"
            )
        rows, entries = len(head_weights), batch.page_table.shape[1] * keys.rows.shape[1]
        candidate_entries = within.blocks.shape[1] * within.size if within else _ANY_COUNT
        width = _padded(min(entries, candidate_entries))
        at_once = max(1, _MOST_SCORE_BYTES // (4 * width * _ROWS_TOGETHER)) * _ROWS_TOGETHER
        scores = queries.new_empty(min(rows, at_once), width, dtype=torch.int32)
        chosen, nominated = (batch.positions.new_empty(rows, keep) for keep in (topk, blocks.count))
        queries, shares_keys = queries.contiguous(), batch.most_rows > 1
        for first in range(0, rows, at_once):
            own = slice(first, first + at_once)
            part = _Rows(queries[own], head_weights[own], keys, batch, own, ratio, scores)
            own_within = within and Candidates(within.blocks[own].contiguous(), within.size)
            # A row whose candidates are all of its blocks shares keys with its neighbours.
            least = min(topk, blocks.count * blocks.size) if nominate else topk
            part.score(least, candidate_entries, _TILE_LINES if shares_keys else 0)
            if own_within:
                part.score(candidate_entries, _ANY_COUNT, 0, own_within)
            part.choose(scores, chosen[own], within=own_within)
            if nominate:
                part.choose(part.rate(nominate), nominated[own], unit=nominate.size)
        return chosen, Candidates(nominated, nominate.size) if nominate else None


@dataclass(frozen=True, slots=True)
class _Rows:
    """Rows that are scored at once."""

    queries: Tensor
    head_weights: Tensor
    keys: RowCache
    batch: Batch
    own: slice
    ratio: int
    scores: Tensor

    def score(self, least: int, most: int, tile_lines: int, within: Candidates | None = None) -> None:
        (rows, heads), keys, table = self.head_weights.shape, self.keys.rows, self.batch.page_table
        layout = row_layout(self.keys.row_format, self.keys.width)
        tile_heads = max(16, triton.next_power_of_2(heads))
        tile_rows = 1 if layout.element == "float32" else max(1, tile_lines // tile_heads)
        tiles, width = triton.cdiv(rows, tile_rows), self.scores.shape[1]
        is_published = self.keys.row_format in (FP8, MXFP4) and layout.width == index_hopper.WIDTH.value
        is_hopper = capability(keys.device) == 90 and is_published and tile_heads <= _TILE_LINES
        launch(
            index_hopper.hopper_index_scores_kernel if is_hopper else index_scores_kernel,
            (tiles, splits_for(tiles, min(256, triton.cdiv(width, index_hopper.KEYS.value)), _PROGRAMS)),
            *(self.queries, self.head_weights, keys, within and within.blocks, self.scores),
            *(self.batch.positions[self.own], self.batch.row_sequences[self.own], table),
            *(width, table.stride(0), keys.stride(0), self.head_weights.stride(0), rows, heads, self.ratio),
            *(least, most, within.blocks.shape[1] if within else 0, keys.shape[1], layout),
            *(within.size if within else 1, tile_rows, tile_heads, index_hopper.KEYS.value),
            maxnreg=_REGISTERS if is_hopper else None,
        )

    def rate(self, blocks: Blocks) -> Tensor:
        rows, width, tile_block = len(self.queries), self.scores.shape[1], triton.next_power_of_2(blocks.size)
        ratings = self.scores.new_empty(rows, _padded(triton.cdiv(width, blocks.size)))
        launch(
            rate_blocks_kernel,
            (rows, splits_for(rows, min(32, triton.cdiv(width, _RATED_SCORES)))),
            *(self.scores, ratings, self.batch.positions[self.own], width, ratings.shape[1], self.ratio),
            *(blocks.count, blocks.size, tile_block, _RATED_SCORES // tile_block),
        )
        return ratings

    def choose(self, scores: Tensor, chosen: Tensor, unit: int = 1, within: Candidates | None = None) -> None:
        rows, keep = chosen.shape
        tile = triton.next_power_of_2(max(2 * keep, min(8 * keep, _CHOICE_TILE), 16))
        launch(
            index_choice_kernel,
            (rows,),
            *(scores, within and within.blocks, scores.new_empty(rows, 2, tile), chosen),
            *(self.batch.positions[self.own], scores.shape[1], self.ratio, keep),
            *(
                within.blocks.shape[1] if within else 0,
                unit,
                within.size if within else 1,
                triton.next_power_of_2(keep),
                tile,
            ),
            num_warps=8,
            maxnreg=128,
        )


def _padded(width: int) -> int:
    return -(-max(1, width) // 16) * 16
