"""Spreads attention to chosen rows over Hopper's multiprocessors, for a batch too small to fill them.

A first kernel has a program for each `SHARE` of a query's keys, which leaves their scores and decoded rows.
A second shares out the lines and the columns. Its programs take the whole softmax in the usual order, so the
bits are those of a large batch. Given each tile's top scores, their warps weigh a *round* of tiles at once.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from pdserve_kernels.cuda.triton.attention import shared_rows_hopper as shared
from pdserve_kernels.cuda.triton.attention.shared_rows_hopper import IN_MEMORY, KEYS, LINES, SWIZZLED, WIDTH
from pdserve_kernels.cuda.triton.attention.softmax import finish, weigh
from pdserve_kernels.cuda.triton.attention.sparse_kernel import from_sinks
from pdserve_kernels.cuda.triton.attention.splits import LEAST_PEAK, MOST_PART_BYTES
from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.interface import Rotation

SHARE = gl.constexpr(32)  # keys
TURNED = gl.constexpr(64)  # values at the end of a line that these kernels can rotate
_SHARES = gl.constexpr(KEYS.value // SHARE.value)  # of a tile
_OWN_LINES, _COLUMNS = gl.constexpr(16), TURNED  # of a program that mixes
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_BY_KEY = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SHARE.value, 16]))
_ROUND = 4  # tiles
_MOST_TILES = 8  # of lines


class Spread(NamedTuple):
    """What the first kernel leaves for each tile of lines."""

    scores: Tensor  # float32 [tiles, room, LINES, KEYS]
    tops: Tensor  # float32 [tiles, LINES, shares]: the highest scaled score in each
    values: Tensor  # bfloat16 [tiles, room, KEYS, WIDTH]
    counts: Tensor  # int32 [tiles]: of tiles of keys
    room: int

    @property
    def shares(self) -> int:
        return self.tops.shape[2]


def plan_spread(tiles: int, keys: int, like: Tensor) -> Spread | None:
    """None if so many tiles of lines fill the GPU well enough."""
    room = -(-keys // (_ROUND * KEYS.value)) * _ROUND
    tile_bytes = KEYS.value * (4 * LINES.value + 2 * WIDTH.value)
    if tiles > _MOST_TILES or tiles * room * tile_bytes > MOST_PART_BYTES:
        return None
    return Spread(
        like.new_empty(tiles, room, LINES.value, KEYS.value, dtype=torch.float32),
        like.new_empty(tiles, LINES.value, room * _SHARES.value, dtype=torch.float32),
        like.new_empty(tiles, room, KEYS.value, WIDTH.value),
        like.new_empty(tiles, dtype=torch.int32),
        room,
    )


def finish_spread(
    spread: Spread, result: Tensor, scale: float, sinks: Tensor | None = None, back: Rotation | None = None
) -> None:
    """The scale includes log2(e). The result is rotated `back`."""
    launch(
        hopper_mix_values_kernel,
        (len(spread.counts), LINES.value // _OWN_LINES.value, WIDTH.value // _COLUMNS.value),
        *(*spread, sinks, back and back.rotary, back and back.positions, result),
        *(result.shape[1] // WIDTH.value, scale),
        num_warps=_ROUND,
    )


@gluon.jit
def leave(spread, count, queries, keys, is_key, scale):
    """Scores this program's share of `count` tiles of keys, whose copies may still be on their way."""
    scores, tops, values, counts, room = spread
    number, share = gl.program_id(0).to(gl.int64), gl.program_id(1)
    gl.store(counts + number, count, share == 0)
    is_key = gl.convert_layout(is_key, gl.SliceLayout(0, _BY_KEY))[None, :]
    shared.await_copies()
    scoring = shared.start_scoring(queries, keys, _BY_KEY)
    key, column = shared.in_memory(0, WIDTH, SHARE)
    values += (number * room * KEYS + share * SHARE) * WIDTH
    gl.store(values + key[:, None] * WIDTH + column, keys[len(keys) - 1].load(IN_MEMORY))
    raw = gl.where(is_key, hopper.warpgroup_mma_wait(0, deps=[scoring]), -float("inf"))
    line, own = (
        gl.arange(0, LINES, gl.SliceLayout(1, _BY_KEY)),
        gl.arange(0, SHARE, gl.SliceLayout(0, _BY_KEY)),
    )
    scores += (number * room + share // _SHARES) * (LINES * KEYS) + share % _SHARES * SHARE
    gl.store(scores + line[:, None] * KEYS + own[None, :], raw)
    gl.store(tops + (number * LINES + line) * room * _SHARES + share, gl.max(raw, 1) * scale)


@gluon.constexpr_function
def in_pairs(warps=4):
    return gl.BlockedLayout([1, 2], [1, 32], [warps, 1], [1, 0])


@gluon.jit
def load_angles(rotary):
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0])
    cosines = rotary + gl.arange(0, TURNED // 2, gl.SliceLayout(0, layout))[None, :]
    return gl.load(cosines), gl.load(cosines + TURNED // 2)


@gluon.jit
def turned(tails, angles, direction: gl.constexpr):
    """As `rotate_tails_kernel` does it."""
    even, odd = gl.split(gl.reshape(tails.to(gl.float32), [tails.shape[0], TURNED // 2, 2]))
    cos, sin = angles[0], angles[1] * direction
    even, odd = gl.convert_layout(even, cos.type.layout), gl.convert_layout(odd, cos.type.layout)
    both = gl.reshape(gl.join(even * cos - odd * sin, odd * cos + even * sin), tails.shape)
    return gl.convert_layout(both.to(tails.dtype), tails.type.layout)


@gluon.jit
def _fetch_round(sources, staged, first, is_wanted):
    """Tiles beyond the last hold junk, which no other tile's result depends on."""
    scores, tops, values = sources
    async_copy.async_copy_global_to_shared(staged, values + first * (KEYS * WIDTH), is_wanted)
    async_copy.commit_group()
    return gl.load(scores + first * (LINES * KEYS), is_wanted), gl.load(tops + first * _SHARES, is_wanted)


@gluon.jit(do_not_specialize=["positions", "room", "heads"])
def hopper_mix_values_kernel(
    scores, tops, values, counts, room, sinks, rotary, positions, result, heads, scale, chained: gl.constexpr
):
    """A round has a tile for each warp."""
    warps: gl.constexpr = gl.num_warps()
    by_tile: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [warps, 1], [16, 8])
    by_column: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [1, warps], [16, 8])
    in_memory: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])
    number, head_tiles = gl.program_id(0).to(gl.int64), gl.cdiv(heads, LINES)
    first_line, first_column = gl.program_id(1) * _OWN_LINES, gl.program_id(2) * _COLUMNS
    row, head = number // head_tiles, number % head_tiles * LINES + first_line
    lane = gl.arange(0, warps * _OWN_LINES, gl.SliceLayout(1, by_tile))
    tile, line = (lane // _OWN_LINES)[:, None], (first_line + lane % _OWN_LINES)[:, None]
    own = gl.arange(0, _OWN_LINES, gl.SliceLayout(1, by_column))
    if sinks is None:
        peak, total = gl.full_like(lane, LEAST_PEAK, dtype=gl.float32), gl.zeros_like(own, dtype=gl.float32)
    else:
        peak = from_sinks(sinks + head, lane % _OWN_LINES, heads - head)[0]
        total = from_sinks(sinks + head, own, heads - head)[1]
    if rotary is not None:  # the first kernel has waited for the positions
        angles = load_angles(rotary + gl.load(positions + row, cache_modifier=".cg").to(gl.int64) * TURNED)

    share = gl.arange(0, warps * _SHARES, gl.SliceLayout(0, by_tile))[None, :]
    key = gl.arange(0, warps * KEYS, gl.SliceLayout(1, in_memory))[:, None]
    sources = (
        scores
        + number * room * (LINES * KEYS)
        + ((tile * LINES + line) * KEYS + gl.arange(0, KEYS, gl.SliceLayout(0, by_tile))[None, :]),
        tops + (number * LINES + line) * room * _SHARES + share,
        values
        + number * room * (KEYS * WIDTH)
        + first_column
        + (key * WIDTH + gl.arange(0, _COLUMNS, gl.SliceLayout(0, in_memory))[None, :]),
    )
    staged = gl.allocate_shared_memory(gl.bfloat16, [2 * warps, KEYS, _COLUMNS], SWIZZLED)
    rounds = staged._reinterpret(gl.bfloat16, [2, warps * KEYS, _COLUMNS], SWIZZLED)
    weights = gl.allocate_shared_memory(gl.bfloat16, [warps, _OWN_LINES, KEYS], SWIZZLED)
    states = gl.allocate_shared_memory(gl.float32, [2 * warps, _OWN_LINES], _FLAT)
    all_weights = weights._reinterpret(gl.bfloat16, [warps * _OWN_LINES, KEYS], SWIZZLED)
    all_states = states._reinterpret(gl.float32, [2, warps * _OWN_LINES], _FLAT)
    mixed = gl.zeros([_OWN_LINES, _COLUMNS], gl.float32, by_column)
    wait_for_previous(chained)
    let_next_start(chained)
    count = gl.load(counts + number)
    ahead = _fetch_round(sources, rounds.index(0), 0, None)
    for first in range(0, count, warps):
        raw, top = ahead
        stage = first // warps % 2
        ahead = _fetch_round(sources, rounds.index(1 - stage), first + warps, first + warps < count)
        before = gl.maximum(peak, gl.max(gl.where(share // _SHARES < tile, top, LEAST_PEAK), 1))
        peak = gl.maximum(peak, gl.max(top, 1))
        weighed, decay, _, added = weigh(raw, scale, before, gl.zeros_like(peak))
        all_weights.store(weighed.to(gl.bfloat16))
        all_states.index(0).store(decay)
        all_states.index(1).store(added)
        async_copy.wait_group(1)
        tl.debug_barrier()
        for step in range(gl.minimum(warps, count - first)):
            left = weights.index(step).load(gl.DotOperandLayout(0, by_column, 2))
            right = staged.index(stage * warps + step).load(gl.DotOperandLayout(1, by_column, 2))
            own_decay = states.index(step).load(own.type.layout)
            total = gl.fma(total, own_decay, states.index(warps + step).load(own.type.layout))
            mixed = ampere.mma_v2(left, right, mixed * own_decay[:, None])
        tl.debug_barrier()
    async_copy.wait_group(0)

    layout: gl.constexpr = in_pairs(warps)
    finished = gl.convert_layout(finish(total, mixed).to(gl.bfloat16), layout)
    if rotary is not None:
        finished = gl.where(first_column == WIDTH - TURNED, turned(finished, angles, -1.0), finished)
    down = gl.arange(0, _OWN_LINES, gl.SliceLayout(1, layout))[:, None]
    across = first_column + gl.arange(0, _COLUMNS, gl.SliceLayout(0, layout))[None, :]
    gl.store(result + (row * heads + head + down) * WIDTH + across, finished, down < heads - head)
