"""Scores entries and keeps the best as it goes, so no matrix of rows by context ever exists.

Each row has a *list* of sort keys in memory: the best so far, then fresh ones. When it is full it is thinned
to its best. Sort keys stay in the order of their entries, so nothing is sorted. A small batch splits each
context among programs, each with a list of its own, and a second kernel joins the lists in the same way.

What is chosen is a *unit*: an entry, or a block of them when candidates are nominated. Loops run over
the visible units, so a wide page table costs nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.formats import load_rows, row_layout
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.sort_keys import ABOVE_ALL, BELOW_ALL, column_of, sort_key_of
from pdserve_kernels.cuda.triton.tiles import splits_for
from pdserve_kernels.errors import KernelError
from pdserve_kernels.interface import Batch, Blocks, Candidates, RowCache

_TILE_KEYS = tl.constexpr(128)
_TILE_LINES = 128  # heads, of as many rows as fit
_MOST_KEPT = 4096
_MOST_SPLITS = 64
_WARPS = 8


@triton.jit
def _thin(sort_keys, filled, keep, capacity):
    """Leaves the best `keep` of a list's first `filled` at its front, padded with `BELOW_ALL`."""
    place = tl.arange(0, capacity)
    sort_key = tl.load(sort_keys + place, place < filled, BELOW_ALL)
    count = tl.sum((sort_key > BELOW_ALL).to(tl.int32))
    low, high = tl.min(tl.where(sort_key > BELOW_ALL, sort_key, ABOVE_ALL)), tl.max(sort_key) + 1
    floor, wanted = low, tl.minimum(count, keep)
    while count != wanted:
        floor = (low + high) >> 1
        count = tl.sum((sort_key >= floor).to(tl.int32))
        low, high = tl.where(count > wanted, floor, low), tl.where(count > wanted, high, floor)
    tl.debug_barrier()  # every thread has read the list
    tl.store(sort_keys + tl.cumsum((sort_key >= floor).to(tl.int32), 0) - 1, sort_key, sort_key >= floor)
    tl.store(sort_keys + place, BELOW_ALL, (place >= wanted) & (place < keep))


@triton.jit(
    do_not_specialize=[
        *("positions", "row_sequences", "page_table", "table_stride", "weight_stride", "rows", "ratio"),
        *("keep", "candidates", "page_rows"),
    ]
)
def index_kernel(
    queries,
    head_weights,
    keys,
    within,
    lists,  # int64 [rows, splits, capacity]
    list_counts,  # [rows]: how many splits had work
    chosen,
    positions,
    row_sequences,
    page_table,
    table_stride,
    page_stride,
    weight_stride,
    rows,
    heads,
    ratio,
    keep,
    candidates,
    page_rows,  # not a constant, or Triton would take a remainder by it to be more aligned than it is
    layout: tl.constexpr,
    nominates: tl.constexpr,
    block: tl.constexpr,  # entries in a candidate block
    unit_lanes: tl.constexpr,  # a power of two that holds a unit's entries
    capacity: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_heads: tl.constexpr,
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    # The rows of a tile that belong to one sequence share each decoded key. The first one's program works.
    leader, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    sequence = tl.load(row_sequences + leader)
    if tl.load(row_sequences + leader - 1, leader % tile_rows != 0, -1) == sequence:
        return
    row = leader + tl.arange(0, tile_rows)
    is_row = (row < rows) & (row // tile_rows == leader // tile_rows)
    is_row = tl.cumsum((tl.load(row_sequences + row, is_row, -1) != sequence).to(tl.int32), 0) == 0
    row_count = tl.sum(is_row.to(tl.int32))
    visible = (tl.load(positions + row, is_row, -1) + 1) // ratio
    row_units = tl.cdiv(visible, block) if nominates else visible
    units, most_visible = tl.max(row_units), tl.max(visible)
    if within is not None:
        units = tl.minimum(tl.cdiv(units, block), candidates) * block
    elif units <= keep:  # a short context needs no scores
        unit = tl.arange(0, capacity // 2)[None, :]
        is_written = is_row[:, None] & (unit < keep) & (split == 0)
        tl.store(
            chosen + row[:, None] * keep + unit, tl.where(unit < row_units[:, None], unit, -1), is_written
        )
        tl.store(list_counts + row, -1, is_row & (split == 0))
        return

    tile_units: tl.constexpr = _TILE_KEYS // unit_lanes
    fresh = (capacity - keep) // tile_units * tile_units
    share = tl.maximum(tl.cdiv(units, splits * fresh), 1) * fresh
    start, stop = split * share, tl.minimum((split + 1) * share, units)
    tl.store(list_counts + row, tl.cdiv(units, share), is_row & (split == 0))
    if start >= stop:
        return

    line = tl.arange(0, tile_rows * tile_heads)
    line_row, head = leader + line // tile_heads, line % tile_heads
    is_line = (line // tile_heads < row_count) & (head < heads)
    query = load_rows(queries + (line_row * heads + head) * layout.row_bytes, is_line, layout)
    # bfloat16 holds the values of every narrower format exactly.
    query = tl.trans(query.to(tl.float32 if layout.element == "float32" else tl.bfloat16))
    weight = tl.load(head_weights + line_row * weight_stride + head, is_line, 0.0)[None, :]
    pages, lane = page_table + sequence.to(tl.int64) * table_stride, tl.arange(0, _TILE_KEYS)
    row_lists = (lists + (row * splits + split) * capacity)[None, :]
    for batch_start in range(start, stop, fresh):
        held, batch_stop = tl.where(batch_start == start, 0, keep), tl.minimum(batch_start + fresh, stop)
        for first in range(batch_start, batch_stop, tile_units):
            entry = first + lane
            is_entry = entry < stop
            if nominates:
                entry = (first + lane // unit_lanes) * block + lane % unit_lanes
                is_entry = lane % unit_lanes < block
            elif within is not None:
                number = tl.load(within + leader * candidates + entry // block, is_entry, -1)
                entry, is_entry = number * block + entry % block, number >= 0
            is_entry &= entry < most_visible
            page = tl.load(pages + entry // page_rows, is_entry, 0).to(tl.int64)
            key = load_rows(
                keys + page * page_stride + entry % page_rows * layout.row_bytes, is_entry, layout
            )
            matches = tl.dot(key.to(query.dtype), query, input_precision="tf32x3")
            matches = tl.maximum(matches, 0.0, propagate_nan=tl.PropagateNan.ALL) * weight
            score = tl.sum(tl.reshape(matches, [_TILE_KEYS, tile_rows, tile_heads]), 2)
            is_seen = is_entry[:, None] & (entry[:, None] < visible[None, :])
            unit = (first + tl.arange(0, tile_units))[:, None]
            if nominates:
                sort_key = _block_sort_keys(score, is_seen, unit, row_units[None, :], unit_lanes)
            else:
                sort_key = tl.where(is_seen, sort_key_of(score, entry[:, None]), BELOW_ALL)
            tl.store(row_lists + held + (unit - batch_start), sort_key, is_row[None, :])
        tl.debug_barrier()  # other threads read what each has written
        for offset in range(row_count):
            sort_keys = lists + ((leader + offset) * splits + split) * capacity
            _thin(sort_keys, held + batch_stop - batch_start, keep, capacity)
        tl.debug_barrier()


@triton.jit
def _block_sort_keys(score, is_seen, block, visible_blocks, unit_lanes):
    score = tl.where(is_seen & (score == score), score, -float("inf"))
    rating = tl.max(tl.reshape(score, [block.shape[0], unit_lanes, score.shape[1]]), 1)
    rating = tl.where(block == visible_blocks - 1, float("inf"), tl.minimum(rating, 3.4028234e38))
    return tl.where(block < visible_blocks, sort_key_of(rating, block), BELOW_ALL)


@triton.jit(do_not_specialize=["splits", "keep"])
def join_lists_kernel(
    lists, list_counts, chosen, splits, keep, capacity: tl.constexpr, chained: tl.constexpr
):
    wait_for_previous(chained)
    let_next_start(chained)
    row, place = tl.program_id(0).to(tl.int64), tl.arange(0, capacity)
    sort_keys, count = lists + row * splits * capacity, tl.load(list_counts + row)
    if count < 0:  # the choice is already made
        return
    for first in range(keep, count * keep, capacity - keep):
        index, fresh = first + place, tl.minimum(count * keep - first, capacity - keep)
        sort_key = tl.load(sort_keys + index // keep * capacity + index % keep, place < fresh)
        tl.store(sort_keys + keep + place, sort_key, place < fresh)
        tl.debug_barrier()
        _thin(sort_keys, keep + fresh, keep, capacity)
        tl.debug_barrier()
    best = tl.load(sort_keys + place, (place < keep) & (count > 0), BELOW_ALL)
    tl.store(chosen + row * keep + place, tl.where(best > BELOW_ALL, column_of(best), -1), place < keep)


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
        scoring = (queries.contiguous(), head_weights, keys, batch, ratio)
        if nominate is None:
            return _best(*scoring, topk, within), None
        nominated = Candidates(_best(*scoring, nominate.count, block=nominate.size), nominate.size)
        # The best `topk` entries lie in the best `topk` blocks, so with room for the newest block as well,
        # the candidates hold them all, and the whole context need not be scored again.
        return _best(*scoring, topk, nominated if nominate.count > topk else None), nominated


def _best(
    queries: Tensor,
    head_weights: Tensor,
    keys: RowCache,
    batch: Batch,
    ratio: int,
    keep: int,
    within: Candidates | None = None,
    block: int | None = None,
) -> Tensor:
    """Each row's best entries, or with `block` its best blocks of that size."""
    if keep > _MOST_KEPT or (block or 1) > _TILE_KEYS.value:
        raise KernelError(
            f"the triton indexer keeps at most {_MOST_KEPT} entries, or blocks of up to {_TILE_KEYS.value}, "
            f"not {keep} of {block or 1}: set PDSERVE_KERNELS=reference"
        )
    (rows, heads), page_rows = head_weights.shape, keys.rows.shape[1]
    layout, tile_heads = row_layout(keys.row_format, keys.width), max(16, triton.next_power_of_2(heads))
    # Rows with candidates of their own share no keys.
    tile_rows = 1 if within or layout.element == "float32" else max(1, _TILE_LINES // tile_heads)
    capacity = triton.next_power_of_2(max(2 * _TILE_KEYS.value, keep * (4 if keep <= 1024 else 2)))
    candidates = within.blocks.shape[1] if within else 0
    units = candidates * within.size if within else batch.page_table.shape[1] * page_rows // (block or 1)
    splits = splits_for(rows, min(_MOST_SPLITS, triton.cdiv(units, capacity - keep)))
    lists = queries.new_empty(rows, splits, capacity, dtype=torch.int64)
    list_counts, chosen = batch.positions.new_empty(rows), batch.positions.new_empty(rows, keep)
    launch(
        index_kernel,
        (rows, splits),
        *(
            queries,
            head_weights,
            keys.rows,
            within and within.blocks.contiguous(),
            lists,
            list_counts,
            chosen,
        ),
        *(batch.positions, batch.row_sequences, batch.page_table, batch.page_table.stride(0)),
        *(keys.rows.stride(0), head_weights.stride(0), rows, heads, ratio, keep, candidates, page_rows),
        *(layout, block is not None, within.size if within else block or 1),
        *(triton.next_power_of_2(block or 1), capacity, tile_rows, tile_heads),
        num_warps=_WARPS,
    )
    launch(join_lists_kernel, (rows,), lists, list_counts, chosen, splits, keep, capacity, num_warps=_WARPS)
    return chosen
