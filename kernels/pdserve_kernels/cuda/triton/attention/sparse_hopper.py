"""Sparse attention on Hopper. The loader also decodes the rows."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pdserve_kernels.cuda.triton.attention import shared_rows_hopper as shared
from pdserve_kernels.cuda.triton.attention import spread_hopper
from pdserve_kernels.cuda.triton.attention.shared_rows_hopper import BY_LINE, HALF, KEYS, LINES, UNSEEN, WIDTH
from pdserve_kernels.cuda.triton.attention.sparse_kernel import CHANGING, from_sinks, row_of, window_rows
from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.formats import as_pointers, decode_row_scales, load_row_scales
from pdserve_kernels.cuda.triton.waiting import bring_to_l2

TAIL = gl.constexpr(64)  # bfloat16 values at the end of a row, if it has any
RUN = gl.constexpr(16)  # neighbouring values that one thread decodes, with one scale
_ROWS = gl.constexpr(32)  # decoded at once
_MIXER_REGISTERS, _LOADER_REGISTERS = gl.constexpr(160), gl.constexpr(136)


@gluon.jit
def _runs(length: gl.constexpr):
    """Numbers the runs of a row, and what a run is stored in. Four threads to a row meet no bank conflict."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1, length], [8, 4, 1], [4, 1, 1], [2, 1, 0])
    run = gl.arange(0, WIDTH // RUN, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :]
    return run, gl.arange(0, length, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, None, :]


@gluon.jit
def _load_runs(rows, is_row, runs: gl.constexpr, length: gl.constexpr):
    """`[rows, all runs, length]`, with zeros after the first `runs`."""
    run, item = _runs(length)
    by_row: gl.constexpr = gl.SliceLayout(1, run.type.layout)
    rows, is_row = gl.convert_layout(rows, by_row)[:, None], gl.convert_layout(is_row, by_row)[:, None]
    return gl.load((rows + run * length)[:, :, None] + item, (is_row & (run < runs))[:, :, None], 0)


@gluon.jit
def _load_tail(rows, is_row):
    layout: gl.constexpr = gl.BlockedLayout([1, RUN], [8, 4], [4, 1], [1, 0])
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
        words = _load_runs(
            as_pointers(rows, gl.uint32), is_row, runs, RUN // (8 if layout.element == "e2m1" else 4)
        )
        scales = load_row_scales(rows[:, None], group, is_row[:, None] & (group < layout.groups), layout)
        return (
            (words, scales, _load_tail(rows + layout.tail_offset, is_row)) if layout.tail else (words, scales)
        )


@gluon.jit
def _couple(first, second, bytes_from: gl.constexpr, factor: gl.constexpr, mask: gl.constexpr):
    """Widens two bytes with their signs, and moves their codes to the low end of two bfloat16s' exponents."""
    operands = [first, second, gl.full_like(first, bytes_from)]
    both = gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, gl.uint32, True, 1)
    return both * factor & mask


@gluon.jit
def _values(words, element: gl.constexpr):
    """A NaN is left to its scale."""
    if element == "e2m1":
        even, odd = words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F
        first = gl.join(
            _couple(even, odd, 0x8480, 0x1040, 0x81C081C0), _couple(even, odd, 0x8682, 0x1040, 0x81C081C0)
        )
        second = gl.join(
            _couple(even, odd, 0x8581, 0x1040, 0x81C081C0), _couple(even, odd, 0x8783, 0x1040, 0x81C081C0)
        )
        couples = gl.join(first, second)
    else:
        couples = gl.join(
            _couple(words, words, 0x9180, 16, 0x87F087F0), _couple(words, words, 0xB3A2, 16, 0x87F087F0)
        )
    values = gl.join(couples.to(gl.uint16), (couples >> 16).to(gl.uint16)).to(gl.bfloat16, bitcast=True)
    values = gl.convert_layout(gl.reshape(values, [_ROWS, WIDTH // RUN, RUN]), _runs(RUN)[1].type.layout)
    return values * (2.0**126 if element == "e2m1" else 2.0**120)


@gluon.jit
def _decode(stored, target, layout: gl.constexpr):
    """As `load_rows` does."""
    values = stored[0]
    if layout.element != "bfloat16":
        values = (
            _values(values, gl.constexpr(layout.element))
            * decode_row_scales(stored[1], layout).to(gl.bfloat16)[:, :, None]
        )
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
def _task(number, tasks):
    """A tile of lines: its query and first head, and the query's entries, keys and tiles of keys."""
    _, heads, topk_lengths, lengths = tasks
    head_tiles = gl.cdiv(heads, LINES)
    row, head = (number // head_tiles).to(gl.int64), number % head_tiles * LINES
    # With no tile, nothing would keep the second warpgroup from running ahead of the first.
    entries, length = gl.load(topk_lengths + row), gl.maximum(gl.load(lengths + row), 1)
    return row, head, entries, length, gl.cdiv(entries, KEYS) + gl.cdiv(length - entries, KEYS)


@gluon.jit
def _load(memory, tasks, addresses, address_stride, pages, window, layouts: gl.constexpr):
    """The window's keys start a new tile."""
    keys, ring, count = memory[1][0], memory[2], 0
    for number in range(gl.program_id(0), tasks[0], gl.num_programs(0)):
        row, _, entries, length, tiles = _task(number, tasks)
        listed, gap = addresses + row * address_stride, (KEYS - entries % KEYS) % KEYS
        first, stop = spread_hopper.own_tiles(tiles)
        if layouts[1] is not None:
            count = _gather(
                keys, ring, listed, first * KEYS, gl.minimum(stop * KEYS, entries), count, pages, layouts[1]
            )
        start = gl.maximum(first * KEYS - gap, entries)
        count = _gather(
            keys, ring, listed, start, gl.minimum(stop * KEYS - gap, length), count, window, layouts[0]
        )


@gluon.jit
def _compute(half: gl.constexpr, memory, tasks, queries, query_stride, sinks, scale, spread, result):
    done, heads = 0, tasks[1]
    for number in range(gl.program_id(0), tasks[0], gl.num_programs(0)):
        row, head, _, _, tiles = _task(number, tasks)
        lane, column = shared.in_memory(half * HALF, HALF)
        own = queries + row * query_stride + head * WIDTH
        values = gl.load(own + lane[:, None] * WIDTH + column, (lane < heads - head)[:, None], 0.0)
        line = gl.arange(0, LINES, BY_LINE)
        peak, total = from_sinks(sinks + head, line, heads - head)
        shared.stage_queries(half, memory, values, number // gl.num_programs(0))
        if number + gl.num_programs(0) < tasks[0]:
            _prefetch_queries(
                half,
                own + gl.num_programs(0) // gl.cdiv(heads, LINES) * query_stride.to(gl.int64),
                heads - head,
            )
        target = (gl.cast(number, gl.int64), spread, result + (row * heads + head) * WIDTH, heads - head)
        spread_hopper.attend(half, memory, done, tiles, line * 0, peak, total, scale, *target)
        done += tiles


@gluon.jit
def _prefetch_queries(half: gl.constexpr, queries, heads):
    piece = half * (LINES * HALF // 64) + gl.arange(
        0, LINES * HALF // 64, gl.BlockedLayout([1], [32], [4], [0])
    )
    places = queries + gl.minimum(piece * 64, heads * WIDTH - 1)
    bring_to_l2(places)


@gluon.jit(do_not_specialize=[*CHANGING, "room", "tiles"])
def hopper_sparse_attention_kernel(
    queries, own, ring, compressed, addresses, topk_lengths, lengths, sinks, result, query_stride,
    slot_stride, page_stride, address_stride, ring_base, ring_rows, entry_base, page_rows, heads, scale,
    window_layout: gl.constexpr, entry_layout: gl.constexpr, scores, values, counts, room, tiles,
    chained: gl.constexpr,
):  # fmt: skip
    """A program takes many tiles of lines, so that its loader can start on one while the last still ends."""
    memory = ((shared.tile(WIDTH),), (shared.tiles(WIDTH),), shared.new_ring(), shared.new_link())
    wait_for_previous(chained)
    let_next_start(chained and scores is not None)
    tasks = (tiles, heads, topk_lengths, lengths)
    pages = (ring if compressed is None else compressed, entry_base, page_rows, page_stride)
    window, spread = (ring, ring_base, ring_rows, slot_stride, own), (scores, values, counts, room)
    layouts: gl.constexpr = (window_layout, None if compressed is None else entry_layout)
    if scores is None or gl.program_id(1) < _task(gl.program_id(0), tasks)[4]:
        gl.warp_specialize(
            [
                (_compute, (0, memory, tasks, queries, query_stride, sinks, scale, spread, result)),
                (_compute, (1, memory, tasks, queries, query_stride, sinks, scale, spread, result)),
                (_load, (memory, tasks, addresses, address_stride, pages, window, layouts)),
            ],
            [4, 4],
            [_MIXER_REGISTERS, _LOADER_REGISTERS],
        )
