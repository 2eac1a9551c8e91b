"""Spreads the segments of latent attention over programs, and folds their parts together.

Segments are those of `softmax`, scaled. On Hopper a large batch has no parts: a program folds all of its
segments as it goes, with the same bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.attention.softmax import (
    Spacing,
    finish,
    fold,
    length_before,
    segment_count,
)
from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch, multiprocessors

LEAST_PEAK = tl.constexpr(-1e30)  # finite, so a line that sees no key makes no NaN
_PER_DOUBLING = tl.constexpr(8)
MOST_PART_BYTES = 2**29
_MERGED_LINES = tl.constexpr(2)


class Parts(NamedTuple):
    mixed: Tensor  # float32 [lines, segments, width]
    sums: Tensor  # float32 [lines, segments, 2]: peak and total
    counts: Tensor  # int32 [lines]: of the segments that have keys
    segments: int


def most_segments(keys: int, least: int) -> int:
    """Of a context whose first segments have `least` keys."""
    return segment_count(max(1, keys), Spacing(least, _PER_DOUBLING.value))


def lines_that_fit(segments: int, width: int) -> int:
    return MOST_PART_BYTES // (4 * segments * width)


def share(tiles: int, lines: int, segments: int, width: int, like: Tensor) -> tuple[int, Parts]:
    """Among how many programs Hopper shares the segments of each tile of lines, and room for their parts."""
    fits = lines <= lines_that_fit(segments, width)
    programs = max(1, min(segments, multiprocessors(like.device) // max(1, tiles))) if fits else 1
    return programs, new_parts(lines, segments if programs > 1 else 1, width, like)


def new_parts(lines: int, segments: int, width: int, like: Tensor) -> Parts:
    mixed, sums = (like.new_empty(lines, segments, size, dtype=torch.float32) for size in (width, 2))
    return Parts(mixed, sums, like.new_empty(lines, dtype=torch.int32), segments)


@triton.jit
def keys_of(segment, length, least: tl.constexpr):
    start = length_before(segment, _PER_DOUBLING) * least
    return start, tl.minimum(length_before(segment + 1, _PER_DOUBLING) * least, length)


@triton.jit
def segments_in(length, least: tl.constexpr):
    """At least one."""
    last, skipped = tl.maximum(length - 1, 0) // least, 0
    while last >= 2 * _PER_DOUBLING:
        last, skipped = last // 2, skipped + _PER_DOUBLING
    return skipped + last + 1


@triton.jit
def store_part(parts, segment, count, line, is_line, column, width: tl.constexpr, peak, total, mixed):
    place = line * parts[3] + segment
    tl.store(
        parts[0] + place[:, None] * width + column[None, :],
        mixed,
        is_line[:, None] & (column < width)[None, :],
    )
    tl.store(parts[1] + 2 * place, peak, is_line)
    tl.store(parts[1] + 2 * place + 1, total, is_line)
    tl.store(parts[2] + line, count, is_line & (segment == 0))


@triton.jit(do_not_specialize=["lines", "segments"])
def merge_splits_kernel(
    parts,
    sums,
    counts,
    segments,
    result,
    lines,
    width: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    let_next_start(chained)
    line = tl.program_id(0).to(tl.int64) * _MERGED_LINES + tl.arange(0, _MERGED_LINES)
    column, count = tl.arange(0, tile_width)[None, :], tl.load(counts + line, line < lines, 0)
    peak, total = tl.full([_MERGED_LINES], LEAST_PEAK, tl.float32), tl.zeros([_MERGED_LINES], tl.float32)
    mixed = tl.zeros([_MERGED_LINES, tile_width], tl.float32)
    for segment in tl.range(tl.max(count), loop_unroll_factor=4):
        place, has_part = line * segments + segment, segment < count
        part_peak, part_total = (
            tl.load(sums + 2 * place, has_part, LEAST_PEAK),
            tl.load(sums + 2 * place + 1, has_part, 0.0),
        )
        part = tl.load(parts + place[:, None] * width + column, has_part[:, None] & (column < width), 0.0)
        peak, total, mixed = fold(peak, total, mixed, part_peak, part_total, part)
    tl.store(
        result + line[:, None] * width + column,
        finish(total, mixed),
        (line < lines)[:, None] & (column < width),
    )


def merge_splits(parts: Parts, result: Tensor) -> None:
    width = parts.mixed.shape[2]
    lines = result.numel() // width
    launch(
        merge_splits_kernel,
        (-(-lines // _MERGED_LINES.value),),
        *(*parts, result, lines, width, triton.next_power_of_2(width)),
    )
