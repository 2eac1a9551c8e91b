"""What every product kernel is asked, how it finds its tile, and how it ends.

A *line* is one row on its way through one matrix of a stack. Every kernel sums over the inputs in an
order that the weight alone decides. So tiles may follow the number of rows, and a row's bits do not.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.activations import Gating, opened

_BAND = tl.constexpr(8)  # tiles of rows that pass over the weight together, and so share it in L2
ENTRY = tl.constexpr(3)
MANY_ROWS = 2048  # all sizes above this share one tiling, so that warming up one of them compiles for all


class LineTiles(NamedTuple):
    """Lines sorted by matrix, and cut into tiles."""

    entries: Tensor  # int32 [tiles, ENTRY]: a matrix, and where the tile's lines start and stop
    height: int  # the most lines of a tile
    settled: bool = False  # the previous kernel waited for the entries, so they may be read at once


class Choices(NamedTuple):
    chosen: Tensor  # int32 [rows, choices]: matrices of a stack, or any other number for none
    matrices: int


@dataclass(frozen=True, slots=True)
class Job:
    """Computes `gating(x @ weight.T + biases + addend)`."""

    x: Tensor
    dtype: torch.dtype  # of the result
    addend: Tensor | None = (
        None  # may be one row for all; with `gating`, all of the gates' columns come first
    )
    gating: Gating | None = None  # each gate's output comes before the one that it gates
    biases: Tensor | None = None  # float32 [matrices, outputs]
    tiles: LineTiles | None = None  # lines in no tile get junk
    places: Tensor | None = None  # int32 [rows, choices]: the lines that each row of `x` becomes, or -1
    late: bool = False  # `x` was complete before the previous kernel let this start, so only the addend waits
    unsorted: Choices | None = None  # spreading `x` first sorts these, and so fills in `places` and `tiles`

    @property
    def lines(self) -> int:
        return len(self.x) if self.places is None else self.places.numel()

    @property
    def has_one_row(self) -> bool:
        """Then every tile has that row as its only line, so `x` need not be spread."""
        return len(self.x) == 1 and (self.tiles is None or self.tiles.height == 1)

    def empty_result(self, outputs: int) -> Tensor:
        return self.x.new_empty(self.lines, outputs // 2 if self.gating else outputs, dtype=self.dtype)

    def programs(self, outputs: int, groups: int, tile_rows: int, tile_outputs: int) -> int:
        down = -(-self.lines // tile_rows) if self.tiles is None else len(self.tiles.entries)
        return down * groups * -(-outputs // (groups * tile_outputs))

    def arguments(self, result: Tensor, factors: Tensor | None, outputs: int, groups: int) -> dict[str, Any]:
        """Those that all product kernels have. `factors` is float32 `[matrices, outputs]`."""
        addend = self.addend
        return {
            "entries": self.tiles and self.tiles.entries,
            "factors": factors,
            "biases": self.biases,
            "addend": addend,
            "result": result,
            "addend_stride": addend.stride(0) if addend is not None and addend.dim() == 2 else 0,
            "rows": len(result),
            "outputs": outputs,
            "width": result.shape[1],
            "group_outputs": outputs // groups if groups > 1 else None,
            "gating": self.gating,
        }


class Product(Protocol):
    """A weight together with the kernel that multiplies by it. It is a `Matrix`'s data."""

    @property
    def nbytes(self) -> int: ...

    def __call__(self, job: Job) -> Tensor: ...


@triton.jit
def tiles_across(outputs, group_outputs, tile_outputs: tl.constexpr):
    if group_outputs is None:
        across = tl.cdiv(outputs, tile_outputs)
    else:
        across = outputs // group_outputs * tl.cdiv(group_outputs, tile_outputs)
    return across


@triton.jit
def locate(
    number, entries, rows, outputs, group_outputs, tile_rows: tl.constexpr, tile_outputs: tl.constexpr
):
    """Returns a tile: its matrix, the start and the limit of its rows and of its outputs, and its group."""
    across = tiles_across(outputs, group_outputs, tile_outputs)
    if entries is None:
        band, within = number // (_BAND * across) * _BAND, number % (_BAND * across)
        height = tl.minimum(tl.cdiv(rows, tile_rows) - band, _BAND)
        # The copy engine is slow past the last row. So the last tile repeats rows, with the same bits.
        first_row = tl.maximum(tl.minimum((band + within % height) * tile_rows, rows - tile_rows), 0)
        matrix, stop, column = 0, rows, within // height
    else:
        entry, column = entries + number // across * ENTRY, number % across
        matrix, first_row, stop = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if group_outputs is None:
        group, first_output, end = 0, column * tile_outputs, outputs
    else:
        in_group = tl.cdiv(group_outputs, tile_outputs)
        group = column // in_group
        first_output = group * group_outputs + column % in_group * tile_outputs
        end = (group + 1) * group_outputs
    return matrix, first_row, stop, first_output, end, group


@triton.jit
def scaled(total, tile, output, outputs, factors, biases):
    """Takes float32 sums `[rows, len(output)]`."""
    if factors is not None:
        total *= tl.load(factors + tile[0] * outputs + output, output < tile[4], 0.0)[None, :]
    if biases is not None:
        total += tl.load(biases + tile[0] * outputs + output, output < tile[4], 0.0)[None, :]
    return total


@triton.jit
def gates_and_ups(total):
    return tl.split(tl.reshape(total, [total.shape[0], total.shape[1] // 2, 2]))


@triton.jit
def added(total, addend, stride, row, column, stop, end):
    if addend is not None:
        inside = (row < stop)[:, None] & (column < end)[None, :]
        total += tl.load(addend + row.to(tl.int64)[:, None] * stride + column[None, :], inside, 0.0).to(
            tl.float32
        )
    return total


@triton.jit
def gated(gates, ups, addend, stride, row, column, stop, width, gating: tl.constexpr):
    gates = added(gates, addend, stride, row, column, stop, width)
    return opened(gates, added(ups, addend, stride, row, width + column, stop, 2 * width), gating)


@triton.jit
def store(total, result, width, row, column, stop, end):
    inside = (row < stop)[:, None] & (column < end)[None, :]
    tl.store(result + row.to(tl.int64)[:, None] * width + column[None, :], total, inside)


@triton.jit
def finish(total, tile, outputs, width, factors, biases, addend, addend_stride, result, gating: tl.constexpr):
    """Stores a tile's sums `[rows, outputs]`."""
    _, first_row, stop, first_output, end, _ = tile
    row, column = first_row + tl.arange(0, total.shape[0]), first_output + tl.arange(0, total.shape[1])
    total = scaled(total, tile, column, outputs, factors, biases)
    if gating is None:
        store(
            added(total, addend, addend_stride, row, column, stop, end), result, width, row, column, stop, end
        )
    else:
        column = first_output // 2 + tl.arange(0, total.shape[1] // 2)
        total = gated(*gates_and_ups(total), addend, addend_stride, row, column, stop, width, gating)
        store(total, result, width, row, column, stop, width)
