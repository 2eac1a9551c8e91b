"""Sparse attention on Hopper. The loader also decodes the rows."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pdserve_kernels.cuda.triton.attention import shared_rows_hopper as shared
from pdserve_kernels.cuda.triton.attention import spread_hopper
from pdserve_kernels.cuda.triton.attention.shared_rows_hopper import BY_LINE, KEYS, LINES, UNSEEN, WIDTH
from pdserve_kernels.cuda.triton.attention.sparse_kernel import CHANGING, from_sinks, row_of, window_rows
from pdserve_kernels.cuda.triton.attention.spread_hopper import SHARE, TURNED
from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.formats import as_pointers, decode_row_scales, decode_words, load_row_scales
from pdserve_kernels.cuda.triton.waiting import bring_to_l2

TAIL = gl.constexpr(64)  # bfloat16 values at the end of a row, if it has any
RUN = gl.constexpr(16)  # neighbouring values that one thread decodes, with one scale
_ROWS = SHARE  # decoded at once
_MIXER_REGISTERS, _LOADER_REGISTERS = gl.constexpr(160), gl.constexpr(120)  # the scorer has the rest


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
def _decode(stored, target, layout: gl.constexpr):
    """As `load_rows` does."""
    values = stored[0]
    if layout.element != "bfloat16":
        values = gl.reshape(decode_words(values, gl.constexpr(layout.element)), [_ROWS, WIDTH // RUN, RUN])
        values = gl.convert_layout(values, _runs(RUN)[1].type.layout)
        values *= decode_row_scales(stored[1], layout).to(gl.bfloat16)[:, :, None]
    target.store(gl.reshape(values, [_ROWS, WIDTH]))
    if layout.tail:
        tl.debug_barrier()
        target.slice(WIDTH - TAIL, TAIL, dim=1).store(stored[2])


@gluon.jit
def _among_entries(first, entries):
    """Keys are numbered so that those of the window start a new tile."""
    return first < gl.cdiv(entries, KEYS) * KEYS


@gluon.jit
def _addresses(listed, first, entries, length):
    """Of as many keys as are decoded at once."""
    is_entry = _among_entries(first, entries)
    place = gl.where(is_entry, first, first + entries - gl.cdiv(entries, KEYS) * KEYS)
    place += gl.arange(0, _ROWS, gl.SliceLayout(1, _runs(RUN)[0].type.layout))
    return gl.load(listed + place, place < gl.where(is_entry, entries, length), -1)


@gluon.jit
def _fill(memory, count, cache, addresses, layout: gl.constexpr):
    """The rows arrive in registers while their stage is still in use."""
    stored = (_fetch(cache, addresses[0], layout), _fetch(cache, addresses[1], layout))
    stage = shared.claim(memory[2], count)
    for part in gl.static_range(2):
        positions = memory[2][0].index(stage).slice(part * _ROWS, _ROWS)
        positions.store(gl.where(addresses[part] >= 0, 0, UNSEEN))
        _decode(stored[part], memory[1][0].index(stage).slice(part * _ROWS, _ROWS), layout)
    shared.hand_over(memory[2], stage)


@gluon.jit
def _task(number, tasks):
    """A tile of lines: its query and first head, and the query's entries, keys and tiles (one or more)."""
    _, heads, topk_lengths, lengths = tasks
    head_tiles = gl.cdiv(heads, LINES)
    row, head = (number // head_tiles).to(gl.int64), number % head_tiles * LINES
    entries, length = gl.load(topk_lengths + row), gl.maximum(gl.load(lengths + row), 1)
    return row, head, entries, length, gl.cdiv(entries, KEYS) + gl.cdiv(length - entries, KEYS)


@gluon.jit
def _load(memory, tasks, addresses, address_stride, pages, window, layouts: gl.constexpr):
    done = 0
    for number in range(gl.program_id(0), tasks[0], gl.num_programs(0)):
        row, _, entries, length, tiles = _task(number, tasks)
        listed = addresses + row * address_stride
        ahead = (_addresses(listed, 0, entries, length), _addresses(listed, _ROWS, entries, length))
        for step in range(tiles):
            own, following = ahead, (step + 1) * KEYS
            ahead = (
                _addresses(listed, following, entries, length),
                _addresses(listed, following + _ROWS, entries, length),
            )
            if layouts[1] is not None:  # noqa: SIM102 (this test is the compiler's)
                if _among_entries(step * KEYS, entries):
                    _fill(memory, done + step, pages, own, layouts[1])
            if not _among_entries(step * KEYS, entries):
                _fill(memory, done + step, window, own, layouts[0])
        done += tiles


@gluon.jit
def _score(memory, tasks, queries, query_stride, sinks, scale):
    done, heads = 0, tasks[1]
    lane, line = shared.in_memory(0, WIDTH)[0], gl.arange(0, LINES, BY_LINE)
    for number in range(gl.program_id(0), tasks[0], gl.num_programs(0)):
        row, head, _, _, tiles = _task(number, tasks)
        own = queries + row * query_stride + head * WIDTH
        shared.copy_rows(memory[0][0], own + lane[:, None] * WIDTH, lane < heads - head)
        peak, total = from_sinks(sinks + head, line, heads - head)
        shared.await_copies()
        if number + gl.num_programs(0) < tasks[0]:
            following = own + gl.num_programs(0) // gl.cdiv(heads, LINES) * query_stride.to(gl.int64)
            piece = gl.arange(0, LINES * WIDTH // 64, gl.BlockedLayout([1], [32], [4], [0]))
            bring_to_l2(following + gl.minimum(piece * 64, (heads - head) * WIDTH - 1))
        shared.weigh_tiles(memory, done, tiles, line * 0, peak, total, scale)
        done += tiles


@gluon.jit
def _mix(half: gl.constexpr, memory, tasks, result):
    done, heads = 0, tasks[1]
    for number in range(gl.program_id(0), tasks[0], gl.num_programs(0)):
        row, head, _, _, tiles = _task(number, tasks)
        _, total, mixed = shared.mix_tiles(half, memory, done, tiles)
        done += tiles
        shared.store_lines(
            half, memory, done - 1, result + (row * heads + head) * WIDTH, heads - head, total, mixed
        )


@gluon.jit(do_not_specialize=[*CHANGING, "tiles"])
def hopper_sparse_attention_kernel(
    queries, own, ring, compressed, addresses, topk_lengths, lengths, sinks, result, query_stride,
    slot_stride, page_stride, address_stride, ring_base, ring_rows, entry_base, page_rows, heads, scale,
    window_layout: gl.constexpr, entry_layout: gl.constexpr, tiles, chained: gl.constexpr,
):  # fmt: skip
    """A program takes many tiles of lines, so that its loader can start on one while the last still ends."""
    link = shared.new_link(shared.tiles(KEYS))
    memory = ((shared.tile(WIDTH),), (shared.tiles(WIDTH),), shared.new_ring(), link)
    wait_for_previous(chained)
    tasks = (tiles, heads, topk_lengths, lengths)
    pages = (ring if compressed is None else compressed, entry_base, page_rows, page_stride)
    window = (ring, ring_base, ring_rows, slot_stride, own)
    layouts: gl.constexpr = (window_layout, None if compressed is None else entry_layout)
    gl.warp_specialize(
        [
            (_score, (memory, tasks, queries, query_stride, sinks, scale)),
            (_mix, (0, memory, tasks, result)),
            (_mix, (1, memory, tasks, result)),
            (_load, (memory, tasks, addresses, address_stride, pages, window, layouts)),
        ],
        [4, 4, 4],
        [_MIXER_REGISTERS, _MIXER_REGISTERS, _LOADER_REGISTERS],
    )


@gluon.jit(do_not_specialize=[*CHANGING, "room", "positions"])
def hopper_sparse_scores_kernel(
    queries, own, ring, compressed, addresses, topk_lengths, lengths, sinks, result, query_stride,
    slot_stride, page_stride, address_stride, ring_base, ring_rows, entry_base, page_rows, heads, scale,
    window_layout: gl.constexpr, entry_layout: gl.constexpr, scores, tops, values, counts, room, rotary,
    positions, chained: gl.constexpr,
):  # fmt: skip
    """Fills a `Spread`. With `rotary`, it first rotates the queries."""
    wait_for_previous(chained)
    let_next_start(chained)
    row, head, entries, length, count = _task(gl.program_id(0), (0, heads, topk_lengths, lengths))
    if rotary is not None:
        rotary += gl.load(positions + row).to(gl.int64) * TURNED
    first = gl.program_id(1) * SHARE
    if first < count * KEYS:
        is_entry, staged, keys = _among_entries(first, entries), shared.tile(WIDTH), shared.tile(WIDTH, SHARE)
        address = _addresses(addresses + row * address_stride, first, entries, length)
        lane, queries = shared.in_memory(0, WIDTH)[0], queries + row * query_stride + head * WIDTH
        shared.copy_rows(staged, queries + lane[:, None] * WIDTH, lane < heads - head)
        if rotary is not None:
            angles = spread_hopper.load_angles(rotary)
        if compressed is not None:  # noqa: SIM102 (this test is the compiler's)
            if is_entry:
                pages = (compressed, entry_base, page_rows, page_stride)
                _decode(_fetch(pages, address, entry_layout), keys, entry_layout)
        if not is_entry:
            window = (ring, ring_base, ring_rows, slot_stride, own)
            _decode(_fetch(window, address, window_layout), keys, window_layout)
        if rotary is not None:
            shared.await_copies()
            tails = staged.slice(WIDTH - TURNED, TURNED, dim=1)
            tails.store(spread_hopper.turned(tails.load(spread_hopper.in_pairs()), angles, 1.0))
        spread_hopper.leave(
            (scores, tops, values, counts, room), count, (staged,), (keys,), address >= 0, scale
        )
