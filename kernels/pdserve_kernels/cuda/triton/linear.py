"""Products with packed weights. One kernel serves linear layers, grouped ones and stacks of experts.

The weights are the left operand, so they fill a tensor core's height even for one row, and can enter it
from the registers in which they were unpacked. A *line* is one row on its way through one matrix.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.formats import load_weights, weight_layout
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.tiles import patches, span, splits_for
from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.interface import Routing

_MOST_SPLITS = 16
_LEAST_SPLIT_INPUTS = 512


class Grouping(NamedTuple):
    """Which lines each matrix of a stack takes."""

    order: Tensor  # [lines], sorted by matrix
    starts: Tensor  # [matrices + 1], in `order`


class _Tiling(NamedTuple):
    lines: int
    outputs: int
    inputs: int
    warps: int
    stages: int


@triton.jit
def _find_tile(starts, matrices, tile_lines, tile_matrices):
    """Each matrix owns as many tiles as its lines need. Returns this one's matrix and its part of `order`."""
    matrix, tile = tl.arange(0, tile_matrices), tl.program_id(1)
    start = tl.load(starts + matrix, matrix < matrices, 0)
    stop = tl.load(starts + matrix + 1, matrix < matrices, 0)
    tiles = tl.cdiv(stop - start, tile_lines)
    first = start + (tile - tl.cumsum(tiles, 0) + tiles) * tile_lines
    owns = (start <= first) & (first < stop)
    return (
        tl.sum(tl.where(owns, matrix, 0)),
        tl.sum(tl.where(owns, first, 0)),
        tl.sum(tl.where(owns, stop, 0)),
    )


@triton.jit(do_not_specialize=["matrix_factors", "lines", "lines_per_row", "matrices"])
def product_kernel(
    x,
    values,
    scales,
    matrix_factors,
    biases,
    result,
    parts,  # float32 [splits, lines, outputs]
    order,
    starts,
    x_stride,
    lines,
    lines_per_row,
    matrices,
    outputs,
    group_outputs,
    inputs,
    stored,  # the length of a row of `values`
    layout: tl.constexpr,
    tile_lines: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_matrices: tl.constexpr,
):
    if order is None:
        matrix, line = 0, span(1, tile_lines)
        row, is_line = line, line < lines
    else:
        matrix, first, stop = _find_tile(starts, matrices, tile_lines, tile_matrices)
        if first == stop:
            return
        place = first + tl.arange(0, tile_lines)
        is_line = place < stop
        line = tl.load(order + place, is_line, 0)
        matrix, row, line = matrix.to(tl.int64), (line // lines_per_row).to(tl.int64), line.to(tl.int64)
    group_tiles = tl.cdiv(group_outputs, tile_outputs)
    group = (tl.program_id(0) // group_tiles).to(tl.int64)
    output = tl.program_id(0) % group_tiles * tile_outputs + tl.arange(0, tile_outputs)
    output, is_output = group * group_outputs + output, output < group_outputs

    split, splits, steps = tl.program_id(2), tl.num_programs(2), tl.cdiv(inputs, layout.tile)
    sources = (x + row * x_stride + group * inputs)[None, :]
    total = tl.zeros([tile_outputs, tile_lines], tl.float32)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        column = step * layout.tile + tl.arange(0, layout.tile)[:, None]
        factors = tl.load(sources + column, is_line[None, :] & (column < inputs), 0.0)
        weights = load_weights(
            values, scales, matrix, output, is_output, step, outputs, stored, layout, factors.dtype
        )
        total = tl.dot(weights, factors, total, input_precision="tf32x3")
    if matrix_factors is not None:
        total *= tl.load(matrix_factors + matrix)
    if biases is not None:
        total += tl.load(biases + matrix * outputs + output, is_output & (split == 0), 0.0)[:, None]

    target, inside = line[None, :] * outputs + output[:, None], is_line[None, :] & is_output[:, None]
    if splits == 1:
        tl.store(result + target, total, inside)
    else:
        tl.store(parts + split.to(tl.int64) * lines * outputs + target, total, inside)


@triton.jit
def summed(parts, splits, lines, width, line, column, inside):
    total = tl.zeros(inside.shape, tl.float32)
    for _ in range(splits):
        total += tl.load(parts + line * width + column, inside, 0.0).to(tl.float32)
        line += lines
    return total


@triton.jit(do_not_specialize=["splits", "rows", "top", "experts"])
def sum_products_kernel(
    parts,
    chosen,
    weights,
    residual,
    result,
    residual_stride,
    splits,
    rows,
    top,
    experts,
    width,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
):
    row, column = span(0, tile_rows)[:, None], span(1, tile_width)[None, :]
    inside = (row < rows) & (column < width)
    if chosen is None:
        total = summed(parts, splits, rows, width, row, column, inside)
    else:
        total = tl.zeros(inside.shape, tl.float32)
        for choice in range(top):
            line = row * top + choice
            expert = tl.load(chosen + line, row < rows, -1)
            is_here = (expert >= 0) & (expert < experts)
            product = summed(parts, splits, rows * top, width, line, column, inside & is_here)
            total += product * tl.load(weights + line, is_here, 0.0)
    if residual is not None:
        total += tl.load(residual + row * residual_stride + column, inside, 0.0).to(tl.float32)
    tl.store(result + row * width + column, total, inside)


@dataclass(frozen=True, slots=True)
class TritonLinear:
    """Multiplies by a weight in the checkpoint's format."""

    weight: PackedMatrix
    groups: int = 1

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def linear(self, x: Tensor, addend: Tensor | None, *, late: bool = False) -> Tensor:
        residual = None if addend is None else addend.expand(len(x), -1)
        return sum_products(x, partial_products(x, self.weight, groups=self.groups), residual=residual)

    def logits(self, x: Tensor, addend: Tensor | None) -> Tensor:
        return self.linear(x.float(), addend)


def partial_products(
    x: Tensor,
    weight: PackedMatrix,
    grouping: Grouping | None = None,
    groups: int = 1,
    biases: Tensor | None = None,
) -> Tensor:
    """`[splits, lines, outputs]`, still to be summed. Lines that no matrix takes hold junk."""
    lines, matrices = (len(x), 1) if grouping is None else (len(grouping.order), len(weight.values))
    tiling = _tiling(lines // matrices, x.dtype)
    # No routing needs more tiles than this. Those that it leaves unused end at once.
    line_tiles = min(lines, triton.cdiv(lines, tiling.lines) + matrices - 1)
    output_tiles = groups * triton.cdiv(weight.outputs // groups, tiling.outputs)
    # A row's experts fill the GPU between them, so their sums stay whole, and the same in any batch.
    most_splits = min(_MOST_SPLITS, weight.inputs // _LEAST_SPLIT_INPUTS) if grouping is None else 1
    splits = splits_for(line_tiles * output_tiles, most_splits)
    result = x.new_empty(int(splits == 1), lines, weight.outputs)
    parts = x.new_empty(splits if splits > 1 else 0, lines, weight.outputs, dtype=torch.float32)
    launch(
        product_kernel,
        (output_tiles, line_tiles, splits),
        *(x, weight.values, weight.scales, weight.factor, biases, result, parts, *(grouping or (None, None))),
        *(x.stride(0), lines, lines // max(1, len(x)), matrices),
        *(weight.outputs, weight.outputs // groups, weight.inputs, weight.values.shape[-1]),
        *(weight_layout(weight, tiling.inputs), tiling.lines, tiling.outputs),
        triton.next_power_of_2(matrices),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return result if splits == 1 else parts


def sum_products(
    x: Tensor, parts: Tensor, routing: Routing | None = None, experts: int = 1, residual: Tensor | None = None
) -> Tensor:
    splits, _, width = parts.shape
    if splits == 1 and routing is None and residual is None:
        return parts[0]
    result = x.new_empty(len(x), width)
    chosen, weights = (None, None) if routing is None else (routing.experts, routing.weights)
    grid, tiles = patches(*result.shape)
    launch(
        sum_products_kernel,
        grid,
        *(parts, chosen, weights, residual, result, 0 if residual is None else residual.stride(0)),
        *(splits, len(x), 1 if chosen is None else chosen.shape[1], experts, width),
        **tiles,
    )
    return result


def _tiling(mean_lines: int, dtype: torch.dtype) -> _Tiling:
    if mean_lines <= 16 or dtype == torch.float32:
        return _Tiling(16, 64, 128, 4, 3)
    if mean_lines <= 64:
        return _Tiling(64, 64, 128, 4, 3)
    return _Tiling(128, 128, 128, 8, 3)
