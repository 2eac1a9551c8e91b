"""Sparse attention on Hopper. The gathering warpgroup also decodes the rows."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pdserve_kernels.cuda.triton.attention import shared_rows_hopper as shared
from pdserve_kernels.cuda.triton.attention.shared_rows_hopper import (
    BY_LINE,
    IN_MEMORY,
    KEYS,
    LINES,
    LOADER_REGISTERS,
    UNSEEN,
    WIDTH,
)
from pdserve_kernels.cuda.triton.attention.sparse_kernel import CHANGING, from_sinks, row_of, window_rows
from pdserve_kernels.cuda.triton.attention.splits import keys_of, segments_in
from pdserve_kernels.cuda.triton.chain import wait_for_previous
from pdserve_kernels.cuda.triton.formats import (
    as_pointers,
    decode_e2m1,
    decode_e4m3,
    decode_row_scales,
    load_row_scales,
)

LEAST_SEGMENT = gl.constexpr(256)
TAIL = gl.constexpr(64)  # bfloat16 values at the end of a row, if it has any
RUN = gl.constexpr(16)  # neighbouring values that one thread decodes, with one scale
_ROWS = gl.constexpr(16)  # decoded at once


@gluon.jit
def _runs(length: gl.constexpr):
    """Numbers the runs of a row, and what a run is stored in."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1, length], [4, 8, 1], [4, 1, 1], [2, 1, 0])
    run = gl.arange(0, WIDTH // RUN, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :]
    return run, gl.arange(0, length, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, None, :]


@gluon.jit
def _load_runs(rows, is_row, runs: gl.constexpr, length: gl.constexpr):
    """`[rows, all runs, length]`, with zeros after the first `runs`."""
    run, item = _runs(length)
    by_row: gl.constexpr = gl.SliceLayout(1, run.type.layout)
    rows, is_row = gl.convert_layout(rows, by_row)[:, None], gl.convert_layout(is_row, by_row)[:, None]
    return gl.load((rows + run * length)[:, :, None] + item, (is_row & (run < runs))[:, :, None], 0.0)


@gluon.jit
def _load_tail(rows, is_row):
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    by_row: gl.constexpr = gl.SliceLayout(1, layout)
    rows, is_row = gl.convert_layout(rows, by_row)[:, None], gl.convert_layout(is_row, by_row)[:, None]
    return gl.load(
        as_pointers(rows, gl.bfloat16) + gl.arange(0, TAIL, gl.SliceLayout(0, layout))[None, :], is_row, 0.0
    )


@gluon.jit
def _fetch(cache, address, layout: gl.constexpr):
    """Rows as they are stored: values, and perhaps scales and a tail. The window's `cache` is longer."""
    runs: gl.constexpr = (WIDTH - layout.tail) // RUN
    rows = row_of(cache, address, layout) if len(cache) == 4 else window_rows(cache, address, layout)
    is_row = address >= 0
    if layout.element == "bfloat16":
        return (_load_runs(as_pointers(rows, gl.bfloat16), is_row, runs, RUN),)
    else:  # noqa: RET505 (Triton compiles what follows a return)
        group = _runs(RUN)[0] * RUN // layout.group
        codes = _load_runs(rows, is_row, runs, RUN // 2 if layout.element == "e2m1" else RUN)
        scales = load_row_scales(rows[:, None], group, is_row[:, None] & (group < layout.groups), layout)
        return (
            (codes, scales, _load_tail(rows + layout.tail_offset, is_row)) if layout.tail else (codes, scales)
        )


@gluon.jit
def _decode(stored, target, layout: gl.constexpr):
    """As `load_rows` does."""
    values = stored[0]
    if layout.element != "bfloat16":
        values = decode_e2m1(values) if layout.element == "e2m1" else decode_e4m3(values)
        values = gl.convert_layout(values, _runs(RUN)[1].type.layout)
        values = (values * decode_row_scales(stored[1], layout)[:, :, None]).to(gl.bfloat16)
    target.store(gl.reshape(values, [_ROWS, WIDTH]))
    if layout.tail:
        tl.debug_barrier()
        target.slice(WIDTH - TAIL, TAIL, dim=1).store(stored[2])


@gluon.jit
def _gather(keys, ring, listed, start, stop, count, cache, layout: gl.constexpr):
    """While some rows are decoded, the next ones are on their way, and so are the addresses after those."""
    by_row: gl.constexpr = gl.SliceLayout(1, _runs(RUN)[0].type.layout)
    lane, all_lanes = gl.arange(0, _ROWS, by_row), gl.arange(0, KEYS, gl.BlockedLayout([1], [32], [4], [0]))
    address = gl.load(listed + start + _ROWS + lane, start + _ROWS + lane < stop, -1)
    ahead = _fetch(cache, gl.load(listed + start + lane, start + lane < stop, -1), layout)
    for first in range(start, stop, KEYS):
        addresses = gl.load(listed + first + all_lanes, first + all_lanes < stop, -1)
        stage = shared.claim(ring, count)
        for part in gl.static_range(KEYS // _ROWS):
            stored, following = ahead, first + (part + 2) * _ROWS + lane
            ahead = _fetch(cache, address, layout)
            address = gl.load(listed + following, following < stop, -1)
            _decode(stored, keys.index(stage).slice(part * _ROWS, _ROWS), layout)
        shared.hand_over(ring, stage, gl.where(addresses >= 0, 0, UNSEEN))
        count += 1
    return count


@gluon.jit
def _load(keys, ring, listed, entries, stop, pages, window, layouts: gl.constexpr):
    """The window's keys start a new tile."""
    gap, count = (KEYS - entries % KEYS) % KEYS, 0
    for segment in range(gl.program_id(1), segments_in(stop + gap, LEAST_SEGMENT), gl.num_programs(1)):
        low, high = keys_of(segment, stop + gap, LEAST_SEGMENT)
        if layouts[1] is not None:
            count = _gather(keys, ring, listed, low, gl.minimum(high, entries), count, pages, layouts[1])
        count = _gather(
            keys, ring, listed, gl.maximum(low - gap, entries), high - gap, count, window, layouts[0]
        )


@gluon.jit
def _compute(keys, ring, queries, sinks, span, scale, outputs):
    query, heads = shared.tile(WIDTH), span[2]
    head = gl.arange(0, LINES, gl.SliceLayout(1, IN_MEMORY))[:, None]
    column = gl.arange(0, WIDTH, gl.SliceLayout(0, IN_MEMORY))[None, :]
    query.store(gl.load(queries + head * WIDTH + column, head < heads, 0.0))
    line = gl.arange(0, LINES, BY_LINE)
    peak, total = from_sinks(sinks, line, heads)
    shared.attend((query,), (keys,), ring, line * 0, peak, total, scale, span, LEAST_SEGMENT, outputs)


@gluon.jit(do_not_specialize=[*CHANGING, "segments"])
def hopper_sparse_attention_kernel(
    queries, own, ring, compressed, addresses, topk_lengths, lengths, sinks, result, query_stride,
    slot_stride, page_stride, address_stride, ring_base, ring_rows, entry_base, page_rows, heads, scale,
    window_layout: gl.constexpr, entry_layout: gl.constexpr, parts, sums, counts, segments,
    chained: gl.constexpr,
):  # fmt: skip
    keys, stages = shared.tiles(WIDTH), shared.new_ring()
    wait_for_previous(chained)
    head_tiles = gl.cdiv(heads, LINES)
    row, head = (gl.program_id(0) // head_tiles).to(gl.int64), gl.program_id(0) % head_tiles * LINES
    entries, stop = gl.load(topk_lengths + row), gl.load(lengths + row)
    span = (gl.cdiv(entries, KEYS) * KEYS + stop - entries, row * heads + head, heads - head)
    queries += row * query_stride + head * WIDTH
    pages = (ring if compressed is None else compressed, entry_base, page_rows, page_stride)
    window = (ring, ring_base, ring_rows, slot_stride, own)
    layouts: gl.constexpr = (window_layout, None if compressed is None else entry_layout)
    gl.warp_specialize(
        [
            (
                _compute,
                (keys, stages, queries, sinks + head, span, scale, (result, (parts, sums, counts, segments))),
            ),
            (_load, (keys, stages, addresses + row * address_stride, entries, stop, pages, window, layouts)),
        ],
        [4],
        [LOADER_REGISTERS],
    )
