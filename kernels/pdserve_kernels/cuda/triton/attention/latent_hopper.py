"""Latent attention on Hopper."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from pdserve_kernels.cuda.triton.attention import shared_rows_hopper as shared
from pdserve_kernels.cuda.triton.attention import spread_hopper
from pdserve_kernels.cuda.triton.attention.latent_kernel import (
    CHANGING,
    end_of_choices,
    find_keys,
    find_lines,
    line_starts,
    plan_tile,
)
from pdserve_kernels.cuda.triton.attention.shared_rows_hopper import (
    BY_COLUMN,
    BY_LINE,
    HALF,
    KEYS,
    LINES,
    UNSEEN,
    WIDTH,
)
from pdserve_kernels.cuda.triton.attention.softmax import fold
from pdserve_kernels.cuda.triton.attention.splits import LEAST_PEAK, keys_of, segments_in, store_part
from pdserve_kernels.cuda.triton.attention.spread_hopper import SHARE
from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous

TAIL, LEAST_SEGMENT = gl.constexpr(64), gl.constexpr(512)
_MIXER_REGISTERS, _LOADER_REGISTERS = gl.constexpr(184), gl.constexpr(72)  # the scorer has the rest
_KEPT = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 16], [0, 32], [0, 64], [0, 128], [8, 0]],
        lane_bases=[[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[LINES.value, HALF.value],
    )
)
_CHOICES = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def _gather(memory, count, start, stop, last, chosen, cache, page_rows: gl.constexpr):
    """While a tile is on its way, the next one's rows are looked up."""
    _, keys, ring, _ = memory
    lane = shared.in_memory(0, WIDTH)[0]
    key, is_key, rows = find_keys(start + lane, stop, last, chosen, cache, page_rows, WIDTH + TAIL)
    for first in range(start, stop, KEYS):
        stage, positions = shared.claim(ring, count), gl.where(is_key, key, UNSEEN)
        shared.copy_rows(keys[0].index(stage), rows + WIDTH, is_key)
        shared.copy_rows(keys[1].index(stage), rows, is_key)
        async_copy.commit_group()
        key, is_key, rows = find_keys(first + KEYS + lane, stop, last, chosen, cache, page_rows, WIDTH + TAIL)
        async_copy.wait_group(0)
        ring[0].index(stage).store(positions)
        shared.hand_over(ring, stage)
        count += 1
    return count


@gluon.jit
def _load(memory, cache, chosen, length, last, page_rows: gl.constexpr, is_chosen: gl.constexpr):
    if is_chosen:
        _gather(memory, length * 0, length * 0, length, last, chosen, cache, page_rows)
    else:
        count = 0
        for segment in range(gl.program_id(1), segments_in(length, LEAST_SEGMENT), gl.num_programs(1)):
            start, stop = keys_of(segment, length, LEAST_SEGMENT)
            count = _gather(memory, count, start, stop, last, None, cache, page_rows)


@gluon.jit
def _swapped(x):
    """Reorders the columns so that each thread has four neighbours. No value changes its thread."""
    x = gl.reshape(gl.permute(gl.reshape(x, [LINES, HALF // 16, 2, 4, 2]), [0, 1, 3, 2, 4]), [LINES, HALF])
    return gl.convert_layout(x, _KEPT)


@gluon.jit
def _unswapped(x):
    x = gl.reshape(gl.permute(gl.reshape(x, [LINES, HALF // 16, 4, 2, 2]), [0, 1, 3, 2, 4]), [LINES, HALF])
    return gl.convert_layout(x, BY_COLUMN)


@gluon.jit
def _mix_segments(half: gl.constexpr, memory, length, first_line, lines, outputs):
    """A program that has all segments folds them itself. Its registers are full, so what it has so far
    is kept in its lines' one part.
    """
    result, parts = outputs
    segments, count = segments_in(length, LEAST_SEGMENT), 0
    old_peak = gl.zeros([LINES], gl.float32, gl.SliceLayout(1, BY_COLUMN))
    old_total = old_peak
    for segment in range(gl.program_id(1), segments, gl.num_programs(1)):
        steps = _tiles_of(segment, length)
        peak, total, mixed = shared.mix_tiles(half, memory, count, steps)
        count += steps
        is_whole = (gl.num_programs(1) == 1) & (segment == segments - 1)
        shared.release(memory[2], count - 1, ~is_whole)
        if gl.num_programs(1) > 1:
            line = gl.arange(0, LINES, gl.SliceLayout(1, BY_COLUMN))
            column = half * HALF + gl.arange(0, HALF, gl.SliceLayout(0, BY_COLUMN))
            store_part(
                parts, segment, segments, first_line + line, line < lines, column, WIDTH, peak, total, mixed
            )
        else:
            lane = gl.arange(0, LINES, gl.SliceLayout(1, _KEPT))[:, None]
            kept = parts[0] + first_line * WIDTH + half * HALF + lane * WIDTH
            places = gl.arange(0, HALF, gl.SliceLayout(0, _KEPT))[None, :]
            if segment > 0:
                old = _unswapped(gl.load(kept + places, lane < lines))
                peak, total, mixed = fold(old_peak, old_total, old, peak, total, mixed)
            old_peak, old_total = peak, total
            if is_whole:
                shared.store_lines(half, memory, count - 1, result + first_line * WIDTH, lines, total, mixed)
            else:
                gl.store(kept + places, _swapped(mixed), lane < lines)


@gluon.jit
def _tiles_of(segment, length):
    start, stop = keys_of(segment, length, LEAST_SEGMENT)
    return gl.cdiv(stop - start, KEYS)


@gluon.jit
def _mix(half: gl.constexpr, memory, outputs, first_line, lines, length, is_chosen: gl.constexpr):
    if is_chosen:
        steps = gl.cdiv(length, KEYS)
        _, total, mixed = shared.mix_tiles(half, memory, 0, steps)
        shared.store_lines(half, memory, steps - 1, outputs[0] + first_line * WIDTH, lines, total, mixed)
    else:
        _mix_segments(half, memory, length, first_line, lines, outputs)


@gluon.jit
def _copy_queries(queries, inputs, line, is_line):
    for part in gl.static_range(len(queries)):
        shared.copy_rows(queries[part], line_starts(inputs[part], line), is_line)


@gluon.jit
def _score(memory, inputs, batch, tile, scale, is_chosen: gl.constexpr):
    leader, first_line, lines, length = tile
    lane, own = shared.in_memory(0, WIDTH)[0], gl.arange(0, LINES, BY_LINE)
    _copy_queries(memory[0], inputs, find_lines(leader, first_line + lane, batch), lane < lines)
    position = gl.load(batch[0] + find_lines(leader, first_line + own, batch)[0], own < lines, -1)
    peak, total = gl.full([LINES], LEAST_PEAK, gl.float32, BY_LINE), gl.zeros([LINES], gl.float32, BY_LINE)
    shared.await_copies()
    if is_chosen:
        shared.weigh_tiles(memory, 0, gl.cdiv(length, KEYS), position, peak, total, scale)
    else:
        count = 0
        for segment in range(gl.program_id(1), segments_in(length, LEAST_SEGMENT), gl.num_programs(1)):
            steps = _tiles_of(segment, length)
            shared.weigh_tiles(memory, count, steps, position, peak, total, scale)
            count += steps


@gluon.jit(do_not_specialize=CHANGING)
def hopper_latent_attention_kernel(
    folded, tails, cache, chosen, parts, sums, counts, segments, positions, row_sequences, page_table,
    folded_stride, folded_head_stride, tail_stride, tail_head_stride, page_stride, table_stride,
    chosen_stride, choices, rows, heads, head_tiles, scale, page_rows: gl.constexpr, result,
    chained: gl.constexpr,
):  # fmt: skip
    """Chosen keys are one softmax, which needs no `parts`."""
    wait_for_previous(chained)
    batch, lane = (positions, row_sequences, rows, heads, head_tiles), gl.arange(0, LINES, _CHOICES)
    plan = plan_tile(batch, lane, chosen, chosen_stride, choices, gl.arange(0, 2048, _CHOICES))
    works, leader, sequence, first_line, lines, last, length = plan
    is_chosen: gl.constexpr = chosen is not None
    length = gl.maximum(length, 1)
    if works & (gl.program_id(1) < segments_in(length, LEAST_SEGMENT)):
        queries, keys = (shared.tile(TAIL), shared.tile(WIDTH)), (shared.tiles(TAIL), shared.tiles(WIDTH))
        memory = (queries, keys, shared.new_ring(), shared.new_link(keys[0]))
        inputs = ((tails, tail_stride, tail_head_stride), (folded, folded_stride, folded_head_stride))
        outputs, place = (result, (parts, sums, counts, segments)), leader * heads + first_line
        paged = (cache, page_stride, page_table + sequence * table_stride)
        listed = positions if chosen is None else chosen + leader * chosen_stride
        gl.warp_specialize(
            [
                (_score, (memory, inputs, batch, (leader, first_line, lines, length), scale, is_chosen)),
                (_mix, (0, memory, outputs, place, lines, length, is_chosen)),
                (_mix, (1, memory, outputs, place, lines, length, is_chosen)),
                (_load, (memory, paged, listed, length, last, page_rows, is_chosen)),
            ],
            [4, 4, 4],
            [_MIXER_REGISTERS, _MIXER_REGISTERS, _LOADER_REGISTERS],
        )


@gluon.jit(do_not_specialize=[*(name for name in CHANGING if name != "segments"), "room"])
def hopper_latent_scores_kernel(
    folded, tails, cache, chosen, scores, tops, values, counts, room, positions, row_sequences, page_table,
    folded_stride, folded_head_stride, tail_stride, tail_head_stride, page_stride, table_stride,
    chosen_stride, choices, rows, heads, head_tiles, scale, page_rows: gl.constexpr, chained: gl.constexpr,
):  # fmt: skip
    """Fills a `Spread` from chosen keys."""
    row, head = (gl.program_id(0) // head_tiles).to(gl.int64), gl.program_id(0) % head_tiles * LINES
    lane, key = shared.in_memory(0, WIDTH)[0], gl.program_id(1) * SHARE + shared.in_memory(0, WIDTH, SHARE)[0]
    chosen += row * chosen_stride
    wait_for_previous(chained)
    let_next_start(chained)
    last, pages = (
        gl.load(positions + row),
        page_table + gl.load(row_sequences + row).to(gl.int64) * table_stride,
    )
    _, is_key, starts = find_keys(
        key, choices, last, chosen, (cache, page_stride, pages), page_rows, WIDTH + TAIL
    )
    count = gl.cdiv(gl.maximum(end_of_choices(chosen, choices, gl.arange(0, 2048, _CHOICES)), 1), KEYS)
    if gl.program_id(1) * SHARE < count * KEYS:
        queries = (shared.tile(TAIL), shared.tile(WIDTH))
        keys = (shared.tile(TAIL, SHARE), shared.tile(WIDTH, SHARE))
        shared.copy_rows(keys[0], starts + WIDTH, is_key)
        shared.copy_rows(keys[1], starts, is_key)
        inputs = ((tails, tail_stride, tail_head_stride), (folded, folded_stride, folded_head_stride))
        _copy_queries(queries, inputs, (row, (head + lane).to(gl.int64)), head + lane < heads)
        spread_hopper.leave((scores, tops, values, counts, room), count, queries, keys, is_key, scale)
