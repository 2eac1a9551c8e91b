"""Takes each head's matrix through a step's positions, in registers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.recurrent.positions import locate, old_end_of

OF_A_STEP = ["row_starts", "lengths", "request_slots", "ends", "ends_stride", "heads", "lag"]
_PREFETCHED = tl.constexpr(6)  # positions


class _Tiling(NamedTuple):
    """One for all batches, since the compiler fuses multiply-adds by the tile."""

    values: int  # rows of a matrix, for each warp
    warps: int
    prefetched_bytes: int  # of later sequences' matrices, on their way to L2
    eviction: str = ""
    registers: int | None = None


_TILING = _Tiling(16, 1, 2**23)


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
def _prefetch(addresses):
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [addresses], tl.int32, False, 1)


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
    lead,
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
    layouts: tl.constexpr,
    eviction: tl.constexpr,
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
    value = part * tile_values + gl.arange(0, tile_values, layouts.by_value)
    key = gl.arange(0, tile_width, layouts.by_key)[None, :]
    thread = gl.arange(0, layouts.threads, layouts.by_thread)
    inside = (value < width)[:, None] & (key < width)
    stored = matrices + slot * slot_stride + (head * width + value[:, None]) * width + key
    matrix = tl.load(stored, inside & (first > 0), 0.0, eviction_policy=eviction)
    if chained and width % tile_values == 0:
        later = matrices + later_slot * slot_stride + (head * width + part * tile_values) * width
        _prefetch_run(later, 4 * tile_values * width, (thread == 0) & (sequence + lead < tl.num_programs(1)))
    old_end, new_end = old_end_of(ends + slot * ends_stride, first, lag), tl.maximum(first, length - lag)
    line = terms + ((start - first + old_end + (sequence + 1) * lag) * heads + head) * columns
    wait_for_previous(chained)
    let_next_start(chained)
    ahead = _terms(line, key, value, width, by_column)
    for position in range(old_end, length):
        if new_end == position:
            tl.store(stored, matrix, inside, eviction_policy=eviction)
        queries, keys, values, decays, strength = ahead
        line += tl.where(position + 1 < length, heads * columns, 0)
        ahead = _terms(line, key, value, width, by_column)
        if chained:
            distance = tl.maximum(tl.minimum(length - position - 2, _PREFETCHED), 0)
            _prefetch(line + distance * heads * columns + tl.minimum(thread * 32, columns - 1))
        matrix *= decays
        matrix += (strength * (values - tl.sum(matrix * keys, 1)))[:, None] * keys
        target = result + ((start - first + position) * heads + head) * width + value
        tl.store(target, tl.sum(matrix * queries, 1) * scale, (value < width) & (first <= position))


@dataclass(frozen=True)
class _Layouts:
    threads: int
    by_value: gl.SliceLayout
    by_key: gl.SliceLayout
    by_thread: gl.BlockedLayout


def scan(terms: Tensor, result: Tensor, matrices: Tensor, sequences: int, step: tuple[Any, ...]) -> None:
    (_, heads, width, _), (values, warps, prefetched_bytes, eviction, registers) = matrices.shape, _TILING
    matrix = gl.BlockedLayout([1, 4], [4, 8], [warps, 1], [1, 0])
    slices = (gl.SliceLayout(1, matrix), gl.SliceLayout(0, matrix))
    launch(
        delta_scan_kernel,
        (heads * triton.cdiv(width, warps * values), sequences),
        *(terms, result, matrices, matrices.stride(0), width**-0.5),
        *(triton.cdiv(prefetched_bytes, 4 * heads * width * width), *step, warps * values),
        _Layouts(32 * warps, *slices, gl.BlockedLayout([1], [32], [warps], [0])),
        eviction,
        num_warps=warps,
        maxnreg=registers,
        enable_fp_fusion=True,  # every position takes the same instructions
    )
