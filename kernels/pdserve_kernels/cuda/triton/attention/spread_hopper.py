"""Spreads attention to chosen rows over Hopper's multiprocessors, for a batch too small to fill them.

The attention kernel's programs then share a query's keys, and only leave their scores and decoded rows.
A second kernel shares out the columns. Each of its programs takes the whole softmax in the usual order, so
the bits are those of a large batch.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from pdserve_kernels.cuda.triton.attention import shared_rows_hopper as shared
from pdserve_kernels.cuda.triton.attention.shared_rows_hopper import (
    BY_KEY,
    BY_LINE,
    IN_MEMORY,
    KEYS,
    LINES,
    WIDTH,
)
from pdserve_kernels.cuda.triton.attention.softmax import finish, weigh
from pdserve_kernels.cuda.triton.attention.sparse_kernel import from_sinks
from pdserve_kernels.cuda.triton.attention.splits import LEAST_PEAK, MOST_PART_BYTES
from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch, multiprocessors

_COLUMNS = KEYS  # of a program, whose sums then have the layout of its scores
_COPIED = gl.constexpr(128)  # columns at once
_LEAST_PROGRAMS = 8  # with fewer, what they leave outgrows the L2 cache


class Spread(NamedTuple):
    """What the attention kernel leaves for each tile of lines. All tensors are None if it does the rest."""

    scores: Tensor | None  # float32 [tiles, room, LINES, KEYS]
    values: Tensor | None  # bfloat16 [tiles, room, KEYS, WIDTH]
    counts: Tensor | None  # int32 [tiles]: of tiles of keys
    room: int


def plan_spread(tiles: int, keys: int, like: Tensor) -> tuple[int, Spread]:
    """Among how many programs the keys of each tile of lines are shared, and room for what they leave."""
    room, programs = -(-keys // KEYS.value), multiprocessors(like.device) // max(1, tiles)
    tile_bytes = KEYS.value * (4 * LINES.value + 2 * WIDTH.value)
    if programs < _LEAST_PROGRAMS or tiles * room * tile_bytes > MOST_PART_BYTES:
        return 1, Spread(None, None, None, 0)
    return min(programs, room), Spread(
        like.new_empty(tiles, room, LINES.value, KEYS.value, dtype=torch.float32),
        like.new_empty(tiles, room, KEYS.value, WIDTH.value),
        like.new_empty(tiles, dtype=torch.int32),
        room,
    )


def finish_spread(spread: Spread, sinks: Tensor | None, result: Tensor, scale: float) -> None:
    """The scale includes log2(e)."""
    if spread.counts is not None:
        grid, heads = (len(spread.counts), WIDTH.value // _COLUMNS.value), result.shape[1] // WIDTH.value
        launch(hopper_mix_values_kernel, grid, *spread, sinks, result, heads, scale)


@gluon.jit
def own_tiles(count):
    """The start and the end of this program's share of a query's tiles of keys."""
    share = gl.cdiv(count, gl.num_programs(1))
    return gl.program_id(1) * share, gl.minimum((gl.program_id(1) + 1) * share, count)


@gluon.jit
def _in_scores():
    line, key = gl.arange(0, LINES, BY_LINE), gl.arange(0, KEYS, gl.SliceLayout(0, BY_KEY))
    return line[:, None] * KEYS + key[None, :]


@gluon.jit
def attend(
    half: gl.constexpr, memory, done, count, position, peak, total, scale, number, spread, result, lines
):
    """Takes `count` tiles of keys for the tile of lines with this `number`, or this program's share.

    So many tiles are `done` before these. A program that has a share takes only one tile of lines.
    """
    if spread[0] is None:
        _, total, mixed = shared.add_tiles(half, memory, done, count, position, peak, total, scale)
        shared.store_lines(half, memory, result, lines, total, mixed)
    else:
        first, stop = own_tiles(count)
        gl.store(spread[2] + number, count, (gl.program_id(1) == 0) & (half == 0))
        for step in range(stop - first):
            place = number * spread[3] + first + step
            if half == 0:
                gl.store(
                    spread[0] + place * (LINES * KEYS) + _in_scores(), shared.score(memory, step, position)
                )
            else:
                values = memory[1][len(memory[1]) - 1].index(shared.take(memory[2], step))
                for part in gl.static_range(WIDTH // _COPIED):
                    key, column = shared.in_memory(part * _COPIED, _COPIED)
                    target = spread[1] + place * (KEYS * WIDTH) + key[:, None] * WIDTH + column
                    gl.store(target, values.slice(part * _COPIED, _COPIED, dim=1).load(IN_MEMORY))
            shared.release(memory[2], step)


@gluon.jit(do_not_specialize=["room", "heads"])
def hopper_mix_values_kernel(
    scores, values, counts, room, sinks, result, heads, scale, chained: gl.constexpr
):
    number, head_tiles = gl.program_id(0).to(gl.int64), gl.cdiv(heads, LINES)
    head, line = number % head_tiles * LINES, gl.arange(0, LINES, BY_LINE)
    if sinks is None:
        peak, total = (
            gl.full([LINES], LEAST_PEAK, gl.float32, BY_LINE),
            gl.zeros([LINES], gl.float32, BY_LINE),
        )
    else:
        peak, total = from_sinks(sinks + head, line, heads - head)
    lane, column = shared.in_memory(0, _COLUMNS)
    in_rows = lane[:, None] * WIDTH + gl.program_id(1) * _COLUMNS + column
    scores, values = scores + number * room * (LINES * KEYS), values + number * room * (KEYS * WIDTH)
    staged_weights, staged_values = shared.tile(KEYS), shared.tile(_COLUMNS)
    mixed = gl.zeros([LINES, _COLUMNS], gl.float32, BY_KEY)
    wait_for_previous(chained)
    let_next_start(chained)
    count, ahead = gl.load(counts + number), (gl.load(scores + _in_scores()), gl.load(values + in_rows))
    for step in range(count):
        staged_values.store(ahead[1])
        raw, following = ahead[0], gl.minimum(step + 1, count - 1)
        ahead = (
            gl.load(scores + following * (LINES * KEYS) + _in_scores()),
            gl.load(values + following * (KEYS * WIDTH) + in_rows),
        )
        weights, decay, peak, total = weigh(raw, scale, peak, total)
        staged_weights.store(weights.to(gl.bfloat16))
        hopper.fence_async_shared()
        tl.debug_barrier()
        mixing = hopper.warpgroup_mma(staged_weights, staged_values, mixed * decay[:, None], is_async=True)
        mixed = hopper.warpgroup_mma_wait(0, deps=[mixing])
        tl.debug_barrier()
    finished = gl.convert_layout(finish(total, mixed).to(gl.bfloat16), IN_MEMORY)
    gl.store(
        result + (number // head_tiles * heads + head) * WIDTH + in_rows,
        finished,
        (lane < heads - head)[:, None],
    )
