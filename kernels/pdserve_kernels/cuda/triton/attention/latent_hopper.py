"""Latent attention on Hopper."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from pdserve_kernels.cuda.triton.attention import shared_rows_hopper as shared
from pdserve_kernels.cuda.triton.attention import spread_hopper
from pdserve_kernels.cuda.triton.attention.latent_kernel import (
    CHANGING,
    find_keys,
    find_lines,
    load_lines,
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
from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous

TAIL, LEAST_SEGMENT = gl.constexpr(64), gl.constexpr(512)
_MIXER_REGISTERS, _LOADER_REGISTERS = gl.constexpr(192), gl.constexpr(80)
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
    lane, column = shared.in_memory(0, WIDTH)
    tail_column = shared.in_memory(WIDTH, TAIL)[1]
    key, is_key, rows = find_keys(start + lane, stop, last, chosen, cache, page_rows, WIDTH + TAIL)
    for first in range(start, stop, KEYS):
        stage, positions = shared.claim(ring, count), gl.where(is_key, key, UNSEEN)
        async_copy.async_copy_global_to_shared(keys[0].index(stage), rows + tail_column, is_key[:, None])
        async_copy.async_copy_global_to_shared(keys[1].index(stage), rows + column, is_key[:, None])
        async_copy.commit_group()
        key, is_key, rows = find_keys(first + KEYS + lane, stop, last, chosen, cache, page_rows, WIDTH + TAIL)
        async_copy.wait_group(0)
        shared.hand_over(ring, stage, positions)
        count += 1
    return count


@gluon.jit
def _load(memory, cache, chosen, length, last, page_rows: gl.constexpr, is_chosen: gl.constexpr):
    if is_chosen:
        first, stop = spread_hopper.own_tiles(gl.cdiv(length, KEYS))
        _gather(
            memory, first * 0, first * KEYS, gl.minimum(stop * KEYS, length), last, chosen, cache, page_rows
        )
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
def _attend_in_segments(
    half: gl.constexpr, memory, length, position, peak, total, scale, first_line, lines, outputs
):
    """A program that has all segments folds them itself. Its registers are full, so what it has so far
    is kept in its lines' one part.
    """
    result, parts = outputs
    segments, count = segments_in(length, LEAST_SEGMENT), 0
    old_peak, old_total = shared.by_column(peak), shared.by_column(total)
    for segment in range(gl.program_id(1), segments, gl.num_programs(1)):
        start, stop = keys_of(segment, length, LEAST_SEGMENT)
        steps = gl.cdiv(stop - start, KEYS)
        new_peak, new_total, mixed = shared.add_tiles(
            half, memory, count, steps, position, peak, total, scale
        )
        count += steps
        if gl.num_programs(1) > 1:
            line = gl.arange(0, LINES, gl.SliceLayout(1, BY_COLUMN))
            column = half * HALF + gl.arange(0, HALF, gl.SliceLayout(0, BY_COLUMN))
            store_part(
                parts, segment, segments, first_line + line, line < lines, column, WIDTH, new_peak, new_total,
                mixed,
            )  # fmt: skip
        else:
            lane = gl.arange(0, LINES, gl.SliceLayout(1, _KEPT))[:, None]
            kept = parts[0] + first_line * WIDTH + half * HALF + lane * WIDTH
            places = gl.arange(0, HALF, gl.SliceLayout(0, _KEPT))[None, :]
            if segment > 0:
                old = _unswapped(gl.load(kept + places, lane < lines))
                new_peak, new_total, mixed = fold(old_peak, old_total, old, new_peak, new_total, mixed)
            old_peak, old_total = new_peak, new_total
            if segment < segments - 1:
                gl.store(kept + places, _swapped(mixed), lane < lines)
            else:
                shared.store_lines(half, memory, result + first_line * WIDTH, lines, new_total, mixed)


@gluon.jit
def _compute(half: gl.constexpr, memory, inputs, outputs, batch, tile, scale, is_chosen: gl.constexpr):
    leader, first_line, lines, length = tile
    lane, column = shared.in_memory(half * HALF, HALF)
    line = find_lines(leader, first_line + lane, batch)
    values = load_lines(inputs[1], line, lane < lines, column, WIDTH)
    if half == 0:
        memory[0][0].store(load_lines(inputs[0], line, lane < lines, shared.in_memory(0, TAIL)[1], TAIL))
    own = gl.arange(0, LINES, BY_LINE)
    position = gl.load(batch[0] + find_lines(leader, first_line + own, batch)[0], own < lines, -1)
    shared.stage_queries(half, memory, values, 0)
    peak, total = gl.full([LINES], LEAST_PEAK, gl.float32, BY_LINE), gl.zeros([LINES], gl.float32, BY_LINE)
    state = (position, peak, total, scale)
    if is_chosen:
        number, result = (
            leader * batch[4] + first_line // LINES,
            outputs[0] + (leader * batch[3] + first_line) * WIDTH,
        )
        spread_hopper.attend(
            half, memory, 0, gl.cdiv(length, KEYS), *state, number, outputs[1], result, lines
        )
    else:
        _attend_in_segments(half, memory, length, *state, leader * batch[3] + first_line, lines, outputs)


@gluon.jit(do_not_specialize=CHANGING)
def hopper_latent_attention_kernel(
    folded, tails, cache, chosen, parts, sums, counts, segments, positions, row_sequences, page_table,
    folded_stride, folded_head_stride, tail_stride, tail_head_stride, page_stride, table_stride,
    chosen_stride, choices, rows, heads, head_tiles, scale, page_rows: gl.constexpr, result,
    chained: gl.constexpr,
):  # fmt: skip
    """With `chosen`, the four from `parts` on are a `Spread`."""
    wait_for_previous(chained)
    let_next_start(chained and chosen is not None and parts is not None)
    batch, lane = (positions, row_sequences, rows, heads, head_tiles), gl.arange(0, LINES, _CHOICES)
    plan = plan_tile(batch, lane, chosen, chosen_stride, choices, gl.arange(0, 2048, _CHOICES))
    works, leader, sequence, first_line, lines, last, length = plan
    is_chosen: gl.constexpr = chosen is not None
    shares = gl.maximum(gl.cdiv(length, KEYS), 1) if is_chosen else segments_in(length, LEAST_SEGMENT)
    if works & (gl.program_id(1) < shares):
        queries, keys = (shared.tile(TAIL), shared.tile(WIDTH)), (shared.tiles(TAIL), shared.tiles(WIDTH))
        memory, tile = (
            (queries, keys, shared.new_ring(), shared.new_link()),
            (leader, first_line, lines, length),
        )
        inputs = ((tails, tail_stride, tail_head_stride), (folded, folded_stride, folded_head_stride))
        outputs = (result, (parts, sums, counts, segments))
        paged = (cache, page_stride, page_table + sequence * table_stride)
        listed = positions if chosen is None else chosen + leader * chosen_stride
        gl.warp_specialize(
            [
                (_compute, (0, memory, inputs, outputs, batch, tile, scale, is_chosen)),
                (_compute, (1, memory, inputs, outputs, batch, tile, scale, is_chosen)),
                (_load, (memory, paged, listed, length, last, page_rows, is_chosen)),
            ],
            [4, 4],
            [_MIXER_REGISTERS, _LOADER_REGISTERS],
        )
