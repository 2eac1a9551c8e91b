"""Rotates and encodes rows, and stores them in rings and pages."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.attention.compressor import Compressor
from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.formats import row_layout, store_rows
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.rowwise import normalised
from pdserve_kernels.cuda.triton.tiles import BRIEF_WARPS, patches, span, whole_rows
from pdserve_kernels.formats import RowFormat
from pdserve_kernels.interface import Batch, Norm

_TAILS_AT_ONCE = 32


@triton.jit(do_not_specialize=["positions", "lines", "heads", "ratio"])
def rotate_kernel(
    x,
    rotary,
    positions,
    weight,
    result,
    x_stride,
    rotary_stride,
    lines,  # the heads of all rows
    heads,
    ratio,
    eps,
    width: tl.constexpr,
    angles: tl.constexpr,
    layout: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    line, column = span(0, tile_rows), tl.arange(0, tile_width)[None, :]
    is_line, row = line < lines, line // heads
    inside = is_line[:, None] & (column < width)
    if weight is not None:
        scales = tl.load(weight + column, column < width, 0.0)
    wait_for_previous(chained)
    let_next_start(chained)
    position = tl.load(positions + row, is_line, 0) // ratio * ratio
    values = tl.load((x + row * x_stride + line % heads * width)[:, None] + column, inside, 0.0).to(
        tl.float32
    )
    angle = tl.arange(0, tile_width // 2)[None, :] - (width // 2 - angles)
    turns = is_line[:, None] & (angle >= 0) & (angle < angles)
    cosines = (rotary + position.to(tl.int64) * rotary_stride)[:, None] + angle
    cos, sin = tl.load(cosines, turns, 0.0), tl.load(cosines + angles, turns, 0.0)
    if weight is not None:
        values = normalised(values, scales, eps, width)
    even, odd = tl.split(tl.reshape(values, [tile_rows, tile_width // 2, 2]))
    values = tl.interleave(
        tl.where(turns, even * cos - odd * sin, even), tl.where(turns, odd * cos + even * sin, odd)
    )
    if layout is None:
        tl.store(result + line[:, None] * width + column, values, inside)
    else:
        store_rows(result + line * layout.row_bytes, is_line, values, layout)


@triton.jit(do_not_specialize=["positions", "heads"])
def rotate_tails_kernel(
    x,
    rotary,
    positions,
    x_stride,
    rotary_stride,
    heads,
    direction,
    width: tl.constexpr,
    angles: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_angles: tl.constexpr,
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    let_next_start(chained)
    row, head = tl.program_id(0).to(tl.int64), span(1, tile_heads)[:, None]
    angle, column = tl.arange(0, tile_angles)[None, :], tl.arange(0, 2 * tile_angles)[None, :]
    cosines = rotary + tl.load(positions + row).to(tl.int64) * rotary_stride + angle
    tails = x + row * x_stride + head * width + (width - 2 * angles) + column
    inside = (head < heads) & (column < 2 * angles)
    values = tl.load(tails, inside, 0.0).to(tl.float32)
    cos, sin = (
        tl.load(cosines, angle < angles, 0.0),
        tl.load(cosines + angles, angle < angles, 0.0) * direction,
    )
    even, odd = tl.split(tl.reshape(values, [tile_heads, tile_angles, 2]))
    values = tl.interleave(even * cos - odd * sin, odd * cos + even * sin)
    tl.debug_barrier()  # several threads may hold one value
    tl.store(tails, values, inside)


@triton.jit
def _copy(sources, targets, is_copied, words, tile_width):
    word = span(1, tile_width)[None, :]
    inside = is_copied[:, None] & (word < words)
    tl.store(targets[:, None] + word, tl.load(sources[:, None] + word, inside), inside)


_COPY_ARGUMENTS = ["source", "source_stride", "cache_stride", "rows", "size", "words", "positions"]


@triton.jit(do_not_specialize=[*_COPY_ARGUMENTS, "row_sequences", "lengths", "request_slots"])
def write_ring_kernel(
    source,
    cache,
    source_stride,
    cache_stride,
    rows,
    size,
    words,
    positions,
    row_sequences,
    lengths,
    request_slots,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    let_next_start(chained)
    row = span(0, tile_rows)
    position, sequence = tl.load(positions + row, row < rows, 0), tl.load(row_sequences + row, row < rows, 0)
    is_kept = (row < rows) & (position >= tl.load(lengths + sequence) - size)
    targets = cache + tl.load(request_slots + sequence).to(tl.int64) * cache_stride + position % size * words
    _copy(source + row * source_stride, targets, is_kept, words, tile_width)


@triton.jit(do_not_specialize=[*_COPY_ARGUMENTS, "cache_locations", "ratio"])
def write_entries_kernel(
    source,
    cache,
    source_stride,
    cache_stride,
    rows,
    size,
    words,
    positions,
    cache_locations,
    ratio,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    let_next_start(chained)
    row = span(0, tile_rows)
    closes = (row < rows) & (tl.load(positions + row, row < rows, 0) % ratio == ratio - 1)
    entry = tl.load(cache_locations + row, closes, 0) // ratio
    targets = cache + (entry // size).to(tl.int64) * cache_stride + entry % size * words
    _copy(source + row * source_stride, targets, closes, words, tile_width)


@dataclass(frozen=True)
class Caches(Compressor):
    """Implements `Ops.caches`."""

    activation_dtype: torch.dtype

    def rotate(
        self,
        x: Tensor,
        rotary: Tensor,
        positions: Tensor,
        *,
        width: int,
        norm: Norm | None = None,
        ratio: int = 1,
        row_format: RowFormat | None = None,
    ) -> Tensor:
        rows, heads = len(x), x.shape[1] // width
        layout = None if row_format is None else row_layout(row_format, width)
        columns, dtype = (width, self.activation_dtype) if layout is None else (layout.row_bytes, torch.uint8)
        result = x.new_empty(rows, heads * columns, dtype=dtype)
        grid, tiles = whole_rows(rows * heads, width if layout is None else layout.tile)
        if layout is not None:
            tiles["num_warps"] = BRIEF_WARPS
        launch(
            rotate_kernel,
            grid,
            *(x, rotary, positions, norm and norm.weight, result, x.stride(0), rotary.stride(0)),
            *(rows * heads, heads, ratio, float(norm.eps if norm else 0)),
            *(width, rotary.shape[1] // 2, layout),
            **tiles,
        )
        return result

    def rotate_tails(
        self, x: Tensor, rotary: Tensor, positions: Tensor, *, width: int, inverse: bool = False
    ) -> None:
        heads, angles = x.shape[1] // width, rotary.shape[1] // 2
        launch(
            rotate_tails_kernel,
            (len(x), triton.cdiv(heads, _TAILS_AT_ONCE)),
            *(x, rotary, positions, x.stride(0), rotary.stride(0), heads, -1.0 if inverse else 1.0),
            *(width, angles, _TAILS_AT_ONCE, triton.next_power_of_2(angles)),
        )

    def write_ring(self, rows: Tensor, ring: Tensor, batch: Batch) -> None:
        indices = (batch.positions, batch.row_sequences, batch.lengths, batch.request_slots)
        _write(write_ring_kernel, rows, ring, *indices)

    def write_entries(self, rows: Tensor, cache: Tensor, batch: Batch, *, ratio: int) -> None:
        _write(write_entries_kernel, rows, cache, batch.positions, batch.cache_locations, ratio)


def _write(kernel: object, rows: Tensor, cache: Tensor, *where: Tensor | int) -> None:
    """Every format's rows are whole 32-bit words, so one compiled kernel copies them all."""
    source, target = rows.view(torch.int32), cache.view(torch.int32)
    grid, tiles = patches(*source.shape)
    sizes = (source.stride(0), target.stride(0), len(source), *target.shape[1:])
    launch(kernel, grid, source, target, *sizes, *where, **tiles, num_warps=BRIEF_WARPS)
