"""Linear layers with LoRA. Rows are sorted into tiles of one adapter, once a step.

`shrink` and `expand` compute an addend for the base product. With few rows they are short and wait mostly for
memory. So both start early and load their weights before they wait, and the product starts once `shrink` has
ended. It waits for `expand` just before it reads the addend.

Tiles have one shape, and a weight's inputs are split at the same places for any number of rows.
"""

import itertools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.activations import Gating
from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch, multiprocessors
from pdserve_kernels.cuda.triton.products.job import MANY_ROWS, Job, Product
from pdserve_kernels.interface import Activation, Batch, Matrix, adapters
from pdserve_kernels.interface.adapters import ADAPTER_SLOTS, MAX_PARTS, MAX_RANK, Field, LowRank

_TILE = tl.constexpr(16)  # rows, and ranks
_SLOTS, _MAX_RANK = tl.constexpr(ADAPTER_SLOTS), tl.constexpr(MAX_RANK)
_FIELDS, _ALIGNMENT = tl.constexpr(len(Field)), tl.constexpr(adapters.ALIGNMENT)
_RANK, _DOWN, _UP = (tl.constexpr(int(field)) for field in Field)
_PLAN_ROWS = tl.constexpr(128)

_TILE_INPUTS = 512
_TILE_OUTPUTS = 256
_MOST_SPLITS = 32
_FEW_ROWS = 128  # beyond them, the kernels are long, and nothing starts early
_SHRINK_PROGRAMS, _EXPAND_PROGRAMS = 4, 8  # the most for each multiprocessor


@dataclass(slots=True)
class Plan:
    used: Tensor  # [1]: how many tiles
    slots: Tensor  # [tiles]
    rows: Tensor  # [tiles, _TILE], and -1 where a tile has no more
    settled: bool = False  # a kernel has waited for these, so later ones may read them at once


@triton.jit
def _slots_of(row, rows, row_sequences, request_slots, slots, slot_stride):
    request = tl.load(request_slots + tl.load(row_sequences + row, row < rows, 0))
    return tl.where(row < rows, tl.load(slots + request.to(tl.int64) * slot_stride), -1)


@triton.jit(do_not_specialize=["rows", "slot_stride"])
def sort_rows_kernel(row_sequences, request_slots, slots, count, tile_slots, tile_rows, rows, slot_stride):
    """Each program lays out the tiles of one slot."""
    own, slot, lane = tl.program_id(0), tl.arange(0, _SLOTS), tl.arange(0, _PLAN_ROWS)
    counts = tl.zeros([_SLOTS], tl.int32)
    for first in range(0, rows, _PLAN_ROWS):
        found = _slots_of(first + lane, rows, row_sequences, request_slots, slots, slot_stride)
        counts += tl.sum((found[None, :] == slot[:, None]).to(tl.int32), 1)
    tiles = (counts + _TILE - 1) // _TILE
    if own == 0:
        tl.store(count, tl.sum(tiles))
    if tl.sum(tl.where(slot == own, counts, 0)) > 0:
        placed = tl.sum(tl.where(slot < own, tiles, 0)) * _TILE
        for first in range(0, rows, _PLAN_ROWS):
            is_own = _slots_of(first + lane, rows, row_sequences, request_slots, slots, slot_stride) == own
            place = placed + tl.cumsum(is_own.to(tl.int32), 0) - 1
            tl.store(tile_rows + place, first + lane, is_own)
            tl.store(tile_slots + place // _TILE, own, is_own & (place % _TILE == 0))
            placed += tl.sum(is_own.to(tl.int32))
        tl.store(tile_rows + placed + lane, -1, placed + lane < tl.cdiv(placed, _TILE) * _TILE)


@triton.jit
def _share(values, index, tile_slots, tile, part, field):
    """The rank of the tile's adapter in this part, and where one of its two matrices starts."""
    entry = index + (tl.load(tile_slots + tile) + part * _SLOTS) * _FIELDS
    return tl.load(entry + _RANK).to(tl.int32), values + tl.multiple_of(tl.load(entry + field), _ALIGNMENT)


@triton.jit(do_not_specialize=["settled"])
def shrink_kernel(
    x, values, index, count, tile_slots, tile_rows, shrunk, x_stride, inputs, split_inputs, settled,
    parts: tl.constexpr, stored: tl.constexpr, tile_inputs: tl.constexpr, overlaps: tl.constexpr,
    chained: tl.constexpr,
):  # fmt: skip
    """`shrunk` is `[rows, parts, stored, _MAX_RANK]`. It has each split's sum, or else their total."""
    if settled == 0:
        wait_for_previous(chained)
    let_next_start(chained and overlaps)
    lane = tl.arange(0, _TILE)
    for item in range(tl.program_id(0), tl.load(count) * parts * stored, tl.num_programs(0)):
        tile, part, split = item // (parts * stored), item // stored % parts, item % stored
        row = tl.load(tile_rows + tile * _TILE + lane).to(tl.int64)[:, None]
        ranks, down = _share(values, index, tile_slots, tile, part, _DOWN)
        first = split * split_inputs
        last = inputs if stored == 1 else tl.minimum(first + split_inputs, inputs)
        for first_rank in range(0, ranks, _TILE):
            rank = first_rank + lane
            total = tl.zeros([_TILE, _TILE], tl.float32)
            for start in range(first, last, split_inputs):
                partial = tl.zeros([_TILE, _TILE], tl.float32)
                for step in range(0, split_inputs, tile_inputs):
                    column = tl.multiple_of(start + step, tile_inputs) + tl.arange(0, tile_inputs)[None, :]
                    is_weight = (rank[:, None] < ranks) & (column < inputs)
                    right = tl.load(down + rank[:, None] * inputs + column, is_weight, 0.0)
                    wait_for_previous(chained)
                    left = tl.load(x + row * x_stride + column, (row >= 0) & (column < inputs), 0.0)
                    partial = tl.dot(left, right.T, partial, input_precision="ieee")
                total += partial
            place = ((row * parts + part) * stored + split) * _MAX_RANK + rank[None, :]
            tl.store(shrunk + place, total, row >= 0)
    if tl.program_id(0) == 0:  # even without work, this kernel must not end before the previous one
        wait_for_previous(chained)


@triton.jit
def _up_tile(up, rank, ranks, column, width):
    return tl.load(up + rank[:, None] * width + column, (rank[:, None] < ranks) & (column < width), 0.0)


@triton.jit
def expand_kernel(
    shrunk, values, index, count, tile_slots, tile_rows, residual, result, residual_stride,
    ends: tl.constexpr, stored: tl.constexpr, tile_outputs: tl.constexpr, overlaps: tl.constexpr,
    chained: tl.constexpr,
):  # fmt: skip
    """`ends` has the number of parts, and for each one, the column and the tile of columns where it ends."""
    parts: tl.constexpr = ends[0]
    outputs: tl.constexpr = ends[2 * parts - 1]
    blocks: tl.constexpr = ends[2 * parts]
    lane = tl.arange(0, _TILE)
    for item in range(tl.program_id(0), tl.load(count) * blocks, tl.num_programs(0)):
        tile, block = item // blocks, item % blocks
        part, first, last, first_block = _part_of(block, ends)
        row = tl.load(tile_rows + tile * _TILE + lane).to(tl.int64)[:, None]
        ranks, up = _share(values, index, tile_slots, tile, part, _UP)
        column = (block - first_block) * tile_outputs + tl.arange(0, tile_outputs)[None, :]
        width = last - first
        inside = (row >= 0) & (column < width)
        right = _up_tile(up, lane, ranks, column, width)
        wait_for_previous(chained)
        let_next_start(chained and overlaps)
        if residual is not None:
            before = tl.load(residual + row * residual_stride + first + column, inside, 0.0)
        total = tl.zeros([_TILE, tile_outputs], tl.float32)
        for first_rank in range(0, ranks, _TILE):
            rank = first_rank + lane
            sums = shrunk + (row * parts + part) * stored * _MAX_RANK + rank[None, :]
            # Without this axis, the compiler rearranges each split for the product before it loads the next.
            left = tl.zeros([1, _TILE, _TILE], tl.float32)
            for split in tl.static_range(stored):
                left += tl.load(sums[None] + split * _MAX_RANK, row[None] >= 0, 0.0)
            total = tl.dot(tl.sum(left, 0).to(right.dtype), right, total, input_precision="ieee")
            right = _up_tile(up, rank + _TILE, ranks, column, width)
        if residual is not None:
            total += before.to(tl.float32)
        tl.store(result + row * outputs + first + column, total, inside)
    if tl.program_id(0) == 0:
        wait_for_previous(chained)


@triton.jit
def _part_of(block, ends: tl.constexpr):
    """The part that has this tile of columns, its first and last column, and its first tile."""
    part, first, last, first_block = 0, 0, ends[1], 0
    for before in tl.static_range(ends[0] - 1):
        is_past = block >= ends[2 * before + 2]
        part = tl.where(is_past, before + 1, part)
        first = tl.where(is_past, ends[2 * before + 1], first)
        last = tl.where(is_past, ends[2 * before + 3], last)
        first_block = tl.where(is_past, ends[2 * before + 2], first_block)
    return part, first, last, first_block


class Adapters:
    def plan(self, batch: Batch) -> Plan:
        assert batch.adapter_slots is not None
        rows, empty = len(batch.row_sequences), batch.row_sequences.new_empty
        tiles = min(rows, rows // _TILE.value + ADAPTER_SLOTS)
        plan = Plan(empty(1), empty(tiles), empty(tiles, _TILE.value))
        sources = batch.row_sequences, batch.request_slots, batch.adapter_slots
        targets = plan.used, plan.slots, plan.rows
        launch(sort_rows_kernel, (ADAPTER_SLOTS,), *sources, *targets, rows, batch.adapter_slots.stride(0))
        return plan

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        adapters: LowRank,
        plan: Plan,
        *,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        product: Product = weight.data
        addend = _addend(x, adapters, plan, residual)
        return product(Job(x, x.dtype, addend, biases=bias, late=len(x) <= _FEW_ROWS))

    def gated_linear(
        self, x: Tensor, weight: Matrix, adapters: LowRank, plan: Plan, activation: Activation
    ) -> Tensor:
        product: Product = weight.data
        addend = _addend(x, adapters, plan, None)
        return product(Job(x, x.dtype, addend, Gating(activation), late=len(x) <= _FEW_ROWS))


def _addend(x: Tensor, low_rank: LowRank, plan: Plan, residual: Tensor | None) -> Tensor:
    (rows, inputs), widths = x.shape, low_rank.widths
    assert len(widths) <= MAX_PARTS
    parts = len(widths)
    tile_inputs = min(_TILE_INPUTS * 2 // x.itemsize, max(_TILE.value, triton.next_power_of_2(inputs)))
    split_inputs = triton.cdiv(triton.cdiv(inputs, tile_inputs), _MOST_SPLITS) * tile_inputs
    # With more rows or parts, there is work enough without a program for each split.
    stored = triton.cdiv(inputs, split_inputs) if rows <= (MANY_ROWS if parts == 1 else _FEW_ROWS) else 1
    shrunk = x.new_empty(rows, parts, stored, MAX_RANK, dtype=torch.float32)
    result = x.new_empty(rows, sum(widths))
    blocks = [triton.cdiv(width, _TILE_OUTPUTS) for width in widths]
    ends = parts, *itertools.chain(*zip(*map(itertools.accumulate, (widths, blocks)), strict=True))
    shared = low_rank.values, low_rank.index, plan.used, plan.slots, plan.rows
    programs = multiprocessors(x.device)
    # A pipelined load could come before a wait, and a fused sum would differ from that of stored splits.
    options = {"overlaps": rows <= _FEW_ROWS, "num_stages": 1}
    launch(
        shrink_kernel,
        (min(_SHRINK_PROGRAMS * programs, len(plan.slots) * parts * stored),),
        *(x, *shared, shrunk, x.stride(0), inputs, split_inputs, int(plan.settled)),
        *(parts, stored, tile_inputs),
        **options,
    )
    plan.settled = True
    launch(
        expand_kernel,
        (min(_EXPAND_PROGRAMS * programs, len(plan.slots) * sum(blocks)),),
        *(shrunk, *shared, residual, result, 0 if residual is None else residual.stride(0)),
        *(ends, stored, _TILE_OUTPUTS),
        **options,
    )
    return result
