"""Takes each head's matrix through a step's positions, in registers."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.recurrent.positions import locate, old_end_of
from pdserve_kernels.cuda.triton.waiting import bring_to_l2

OF_A_STEP = ["row_starts", "lengths", "request_slots", "ends", "ends_stride", "heads", "lag"]
_PREFETCHED = tl.constexpr(6)  # positions
_PREFETCHED_BYTES = 2**22  # of later sequences' matrices
_MATRIX = gl.BlockedLayout([1, 4], [4, 8], [1, 1], [1, 0])
_BY_VALUE, _BY_KEY = tl.constexpr(gl.SliceLayout(1, _MATRIX)), tl.constexpr(gl.SliceLayout(0, _MATRIX))
_BY_LANE = tl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


@triton.jit
def _terms(line, key, value, width: tl.constexpr, by_column: tl.constexpr):
    """A position's query, key, value, decays and strength."""
    is_key = key < width
    return (
        tl.load(line + key, is_key, 0.0),
        tl.load(line + width + key, is_key, 0.0),
        tl.load(line + 2 * width + value, value < width, 0.0),
        tl.load(line + 3 * width + key, is_key, 0.0) if by_column else tl.load(line + 3 * width),
        tl.load(line + 4 * width),
    )


@triton.jit
def _prefetch_run(address, size, is_issuer):
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r,r",
        [address, size, is_issuer.to(tl.int32)],
        tl.int32,
        False,
        1,
    )


@gluon.jit(do_not_specialize=[*OF_A_STEP, "lead"])
def delta_scan_kernel(
    terms,
    result,
    matrices,
    slot_stride,
    scale,
    lead,  # how many sequences further on it prefetches
    row_starts,
    lengths,
    request_slots,
    ends,
    ends_stride,
    heads,
    lag,
    width: tl.constexpr,
    columns: tl.constexpr,
    tile_width: tl.constexpr,
    by_column: tl.constexpr,
    tile_values: tl.constexpr,
    chained: tl.constexpr,
):
    """A matrix's rows never meet, so each warp keeps a few in registers.

    It is in Gluon only to set their layout: with 16 keys of a row for each thread, the arithmetic outweighs
    the loads and the sums between threads. So prompts need no second formula, and keep decoding's bits.
    """
    parts: tl.constexpr = (width + tile_values - 1) // tile_values
    sequence, head, part = tl.program_id(1), tl.program_id(0) // parts, tl.program_id(0) % parts
    # The kernel before this one has waited for all others, and writes only `terms`.
    start, first, length, slot = locate(sequence, row_starts, lengths, request_slots)
    later_slot = tl.load(request_slots + tl.minimum(sequence + lead, tl.num_programs(1) - 1)).to(tl.int64)
    if first == length:
        return
    value = part * tile_values + gl.arange(0, tile_values, _BY_VALUE)
    key = gl.arange(0, tile_width, _BY_KEY)[None, :]
    lane = gl.arange(0, 32, _BY_LANE)
    inside = (value < width)[:, None] & (key < width)
    stored = matrices + slot * slot_stride + (head * width + value[:, None]) * width + key
    matrix = tl.load(stored, inside & (first > 0), 0.0)
    if chained and width % tile_values == 0:
        later = matrices + later_slot * slot_stride + (head * width + part * tile_values) * width
        _prefetch_run(later, 4 * tile_values * width, (lane == 0) & (sequence + lead < tl.num_programs(1)))
    old_end, new_end = old_end_of(ends + slot * ends_stride, first, lag), tl.maximum(first, length - lag)
    line = terms + ((start - first + old_end + (sequence + 1) * lag) * heads + head) * columns
    wait_for_previous(chained)
    let_next_start(chained)
    ahead = _terms(line, key, value, width, by_column)
    for position in range(old_end, length):
        if new_end == position:
            tl.store(stored, matrix, inside)
        queries, keys, values, decays, strength = ahead
        line += tl.where(position + 1 < length, heads * columns, 0)
        ahead = _terms(line, key, value, width, by_column)
        if chained:
            distance = tl.maximum(tl.minimum(length - position - 2, _PREFETCHED), 0)
            bring_to_l2(line + distance * heads * columns + tl.minimum(lane * 32, columns - 1))
        matrix *= decays
        matrix += (strength * (values - tl.sum(matrix * keys, 1)))[:, None] * keys
        target = result + ((start - first + position) * heads + head) * width + value
        tl.store(target, tl.sum(matrix * queries, 1) * scale, (value < width) & (first <= position))


def scan(
    terms: Tensor, result: Tensor, matrices: Tensor, sequences: int, step: tuple[Any, ...], *, by_column: bool
) -> None:
    """A model has one tile for all batches, since the compiler fuses multiply-adds by the tile."""
    _, heads, width, _ = matrices.shape
    tile_values = 8 if by_column else 16  # a decay for each column takes registers
    launch(
        delta_scan_kernel,
        (heads * triton.cdiv(width, tile_values), sequences),
        *(terms, result, matrices, matrices.stride(0), width**-0.5),
        *(triton.cdiv(_PREFETCHED_BYTES, 4 * heads * width * width), *step, tile_values),
        num_warps=1,
        enable_fp_fusion=True,  # every position takes the same instructions
    )
