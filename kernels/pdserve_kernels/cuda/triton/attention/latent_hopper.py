"""Latent attention on Hopper."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from pdserve_kernels.cuda.triton.attention import shared_rows_hopper as shared
from pdserve_kernels.cuda.triton.attention.latent_kernel import (
    CHANGING,
    find_keys,
    find_lines,
    load_lines,
    plan_tile,
)
from pdserve_kernels.cuda.triton.attention.shared_rows_hopper import (
    BY_LINE,
    IN_MEMORY,
    KEYS,
    LINES,
    LOADER_REGISTERS,
    UNSEEN,
    WIDTH,
)
from pdserve_kernels.cuda.triton.attention.splits import LEAST_PEAK, keys_of, segments_in
from pdserve_kernels.cuda.triton.chain import wait_for_previous

TAIL, LEAST_SEGMENT = gl.constexpr(64), gl.constexpr(512)
_GATHERED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_BY_KEY = gl.constexpr(gl.SliceLayout(1, _GATHERED.value))
_CHOICES = gl.constexpr(gl.BlockedLayout([1], [32], [8], [0]))


@gluon.jit
def _load(keys, ring, cache, chosen, length, last, page_rows: gl.constexpr, is_chosen: gl.constexpr):
    lane, count = gl.arange(0, KEYS, _BY_KEY), 0
    column = gl.arange(0, WIDTH, gl.SliceLayout(0, _GATHERED))[None, :]
    tail_column = WIDTH + gl.arange(0, TAIL, gl.SliceLayout(0, _GATHERED))[None, :]
    for segment in range(gl.program_id(1), segments_in(length, LEAST_SEGMENT), gl.num_programs(1)):
        start, stop = keys_of(segment, length, LEAST_SEGMENT)
        for first in range(start, stop, KEYS):
            key, is_key, rows = find_keys(
                first + lane, stop, last, chosen if is_chosen else None, cache, page_rows, WIDTH + TAIL
            )
            stage = shared.claim(ring, count)
            async_copy.async_copy_global_to_shared(keys[0].index(stage), rows + tail_column, is_key[:, None])
            async_copy.async_copy_global_to_shared(keys[1].index(stage), rows + column, is_key[:, None])
            async_copy.commit_group()
            async_copy.wait_group(0)
            shared.hand_over(ring, stage, gl.where(is_key, key, UNSEEN))
            count += 1


@gluon.jit
def _compute(keys, ring, inputs, outputs, batch, leader, first_line, lines, length, scale):
    queries = (shared.tile(TAIL), shared.tile(WIDTH))
    lane = gl.arange(0, LINES, gl.SliceLayout(1, IN_MEMORY))
    for part in gl.static_range(2):
        column = gl.arange(0, TAIL if part == 0 else WIDTH, gl.SliceLayout(0, IN_MEMORY))[None, :]
        line = find_lines(leader, first_line + lane, batch)
        queries[part].store(load_lines(inputs[part], line, lane < lines, column, WIDTH))
    own = gl.arange(0, LINES, BY_LINE)
    position = gl.load(batch[0] + find_lines(leader, first_line + own, batch)[0], own < lines, -1)
    peak, total = gl.full([LINES], LEAST_PEAK, gl.float32, BY_LINE), gl.zeros([LINES], gl.float32, BY_LINE)
    span = (length, leader * batch[3] + first_line, lines)
    shared.attend(queries, keys, ring, position, peak, total, scale, span, LEAST_SEGMENT, outputs)


@gluon.jit(do_not_specialize=CHANGING)
def hopper_latent_attention_kernel(
    folded, tails, cache, chosen, parts, sums, counts, segments, positions, row_sequences, page_table,
    folded_stride, folded_head_stride, tail_stride, tail_head_stride, page_stride, table_stride,
    chosen_stride, choices, rows, heads, tile_rows, scale, page_rows: gl.constexpr, result,
    chained: gl.constexpr,
):  # fmt: skip
    wait_for_previous(chained)
    batch, lane = (positions, row_sequences, rows, heads, tile_rows), gl.arange(0, LINES, _CHOICES)
    plan = plan_tile(batch, lane, chosen, chosen_stride, choices, gl.arange(0, 1024, _CHOICES))
    works, leader, sequence, first_line, lines, last, length = plan
    if works:
        keys, ring = (shared.tiles(TAIL), shared.tiles(WIDTH)), shared.new_ring()
        inputs = ((tails, tail_stride, tail_head_stride), (folded, folded_stride, folded_head_stride))
        outputs = (result, (parts, sums, counts, segments))
        paged = (cache, page_stride, page_table + sequence * table_stride)
        listed = positions if chosen is None else chosen + leader * chosen_stride
        gl.warp_specialize(
            [
                (_compute, (keys, ring, inputs, outputs, batch, leader, first_line, lines, length, scale)),
                (
                    _load,
                    (keys, ring, paged, listed, length, last, page_rows, gl.constexpr(chosen is not None)),
                ),
            ],
            [4],
            [LOADER_REGISTERS],
        )
