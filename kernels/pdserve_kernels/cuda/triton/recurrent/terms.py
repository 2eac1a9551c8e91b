"""Finds the blocks that a step passes through, has their terms computed, and writes the rings."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.recurrent.block import WIDE, across, down, store_terms
from pdserve_kernels.cuda.triton.recurrent.filters import DECAYS
from pdserve_kernels.cuda.triton.recurrent.positions import (
    BLOCK,
    OF_A_STEP,
    block_start,
    locate,
    old_end_of,
    place_of_block,
)
from pdserve_kernels.cuda.triton.waiting import bring_to_l2

_RECORDED_AT_ONCE = tl.constexpr(4)
_RECORDS = tl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [1, 1], [1, 0]))
_LANES = tl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


@gluon.jit
def _record(rows, raw, inputs, records, is_input, is_kept, shape: tl.constexpr):
    """Writes some positions to the two rings."""
    width: tl.constexpr = shape[0]
    column = across(shape[1], _RECORDS)
    inside, loaded = is_kept & (column < width), ()
    sources = (raw[0], raw[1], raw[2], rows[1], rows[2], rows[3] + DECAYS)
    for part in tl.static_range(5 + shape[2]):
        loaded += (tl.load(sources[part] + column, inside),)  # type: ignore[assignment]
    gate = DECAYS * (not shape[2])
    strengths, decays = tl.load(rows[3], is_kept), tl.load(rows[3] + gate, is_kept)
    targets = (
        inputs,
        inputs + width,
        inputs + 2 * width,
        records,
        records + width,
        records + (2 * width + DECAYS),
    )
    for part in tl.static_range(5 + shape[2]):
        tl.store(targets[part] + column, loaded[part], inside & is_input if part < 3 else inside)
    tl.store(records + 2 * width, strengths, is_kept)
    tl.store(records + 2 * width + gate, decays, is_kept)


@triton.jit
def _units(rows, head, heads, key_heads, width):
    """A head's query, key and value in some rows."""
    key_head = head // (heads // key_heads)
    return (
        rows + key_head * width,
        rows + (key_heads + key_head) * width,
        rows + (2 * key_heads + head) * width,
    )


@triton.jit
def _of_rows(row, filtered, gates, head, heads, key_heads, width, columns):
    queries, keys, values = _units(
        filtered + row * (2 * key_heads + heads) * width, head, heads, key_heads, width
    )
    return queries, keys, values, gates + (row * heads + head) * (columns - 2 * width)


@gluon.jit(do_not_specialize=[*OF_A_STEP, "row_sequences", "sequences", "recorders"])
def delta_terms_kernel(
    qkv,  # with the stride of its rows
    filtered,
    gates,
    inputs,  # with the strides of its slots and heads, as is the other ring
    ring,
    row_sequences,
    sequences,
    recorders,  # as many as the sequences, or none
    terms,
    is_short,  # else the scan would start on only some multiprocessors
    row_starts,
    lengths,
    request_slots,
    ends,
    ends_stride,
    end_stride,
    heads: tl.constexpr,
    lag: tl.constexpr,
    width: tl.constexpr,
    tile_width: tl.constexpr,
    by_column: tl.constexpr,
    key_heads: tl.constexpr,
    input_rows: tl.constexpr,
    columns: tl.constexpr,  # of the ring
    chained: tl.constexpr,
):
    """A head has a *leader* for each sequence, perhaps a *recorder*, and a program for every `BLOCK`th row.

    That program takes the block after its row's, and the leader all before those. The recorder writes the
    rings. If there is none, or it would overwrite what the leader reads, the leader does so afterwards.
    """
    shape: tl.constexpr = (width, tile_width, by_column)
    ring_rows: tl.constexpr = lag + BLOCK - 1
    task, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    # The kernel before this one has waited for all others, and writes only `filtered` and `gates`.
    own_row = (task - sequences - recorders) * BLOCK
    sequence = tl.where(own_row < 0, task % sequences, tl.load(row_sequences + own_row, own_row >= 0, 0))
    start, first, length, slot = locate(sequence, row_starts, lengths, request_slots)
    origin, records = start - first, ring[0] + slot * ring[1] + head * ring[2]
    old_end = old_end_of(ends + slot * ends_stride + head * end_stride, first, lag)
    if own_row < 0:
        lowest, beyond = old_end, first + (-start & BLOCK - 1).to(tl.int32) + 1
        beyond = tl.where((task < sequences) & (first < length), beyond, 0)
    else:
        lowest = block_start((own_row - origin).to(tl.int32)) + BLOCK
        beyond = lowest + 1
    if chained:  # noqa: SIM102 (the outer test is the compiler's)
        if task < sequences:
            line = gl.arange(0, 128, _LANES)
            earlier = tl.maximum(tl.minimum(old_end + line // 8, first - 1), 0)
            bring_to_l2(records + earlier % ring_rows * columns + line % 8 * (columns - 1) // 7)
    wait_for_previous(chained)
    if is_short:
        let_next_start(chained)

    for position in range(lowest, tl.minimum(beyond, length), BLOCK):
        at = position + down(BLOCK, WIDE)
        own = _of_rows(origin + at, filtered, gates, head, heads, key_heads, width, columns)
        rows, record = (own[0],), records + at % ring_rows * columns
        for part in tl.static_range(3):
            rows += (tl.where(at >= first, own[1 + part], record + part * width),)  # type: ignore[assignment]
        place = place_of_block(position, sequence, start, first, lag) * heads + head
        store_terms(terms, place, rows, at < length, at >= first, position + BLOCK < length, shape)

    tl.debug_barrier()  # every thread has read the ring
    is_writer = task == sequence + tl.where(length - old_end <= ring_rows, recorders, 0)
    for position in range(
        tl.maximum(first, length - ring_rows), tl.where(is_writer, length, 0), _RECORDED_AT_ONCE
    ):
        kept = position + down(_RECORDED_AT_ONCE, _RECORDS)
        _record(
            _of_rows(origin + kept, filtered, gates, head, heads, key_heads, width, columns),
            _units(qkv[0] + (origin + kept) * qkv[1], head, heads, key_heads, width),
            inputs[0] + slot * inputs[1] + head * inputs[2] + kept % input_rows * (3 * width),
            records + kept % ring_rows * columns,
            kept >= length - input_rows,
            kept < length,
            shape,
        )
