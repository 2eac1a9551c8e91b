"""Multiplies by packed weights of any format and size, on any GPU, as their checkpoint stores them.

The weights are the left operand, so they fill a tensor core's height even for one row, and can enter it
from the registers in which they were unpacked.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.chain import wait_for_previous
from pdserve_kernels.cuda.triton.formats import load_weights, weight_layout, weight_parts
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.products.inputs import lines_of
from pdserve_kernels.cuda.triton.products.job import Job, finish, locate
from pdserve_kernels.formats import PackedMatrix

_TILE_INPUTS = 128
_FLOAT32_TILE_INPUTS = 64


class Tiling(NamedTuple):
    lines: int
    outputs: int
    warps: int


# Each has 64 outputs of a weight for a warpgroup, so all use the same instruction.
_TILINGS = (Tiling(16, 64, 4), Tiling(64, 64, 4), Tiling(128, 128, 8))


@triton.jit
def _add_step(total, x, weight, place, step, layout: tl.constexpr):
    weights = load_weights(weight[0], *place[:3], step, place[3], weight[1], layout, x.dtype)
    return tl.dot(weights, x, total, input_precision="tf32x3")


@triton.jit(do_not_specialize=["rows"])
def general_product_kernel(
    x,
    weight,  # its parts, and the length of a row of its values
    ups,  # the same of the weight that it gates
    entries,
    factors,
    biases,
    addend,
    result,
    x_stride,
    addend_stride,
    rows,
    outputs,
    width,  # of the result
    group_outputs,
    inputs,
    gating: tl.constexpr,
    layout: tl.constexpr,
    up_layout: tl.constexpr,
    tile_lines: tl.constexpr,
    tile_outputs: tl.constexpr,  # of each weight
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    weights: tl.constexpr = 1 if ups is None else 2
    tile = locate(tl.program_id(0), entries, rows, outputs, group_outputs, tile_lines, weights * tile_outputs)
    matrix, first_line, stop, first_output, end, group = tile
    if first_line >= stop:
        return
    line = (first_line + tl.arange(0, tile_lines)).to(tl.int64)[None, :]
    output = first_output // weights + tl.arange(0, tile_outputs)
    place = (tl.cast(matrix, tl.int64), output, output < end // weights, outputs // weights)
    total = tl.zeros([tile_outputs, tile_lines], tl.float32)
    up_total = tl.zeros([tile_outputs, tile_lines], tl.float32)
    for step in range(tl.cdiv(inputs, layout.tile)):
        column = step * layout.tile + tl.arange(0, layout.tile)[:, None]
        values = tl.load(
            x + line * x_stride + group * inputs + column, (line < stop) & (column < inputs), 0.0
        )
        total = _add_step(total, values, weight, place, step, layout)
        if ups is not None:
            up_total = _add_step(up_total, values, ups, place, step, up_layout)
    sums = total.T if ups is None else tl.interleave(total.T, up_total.T)
    finish(sums, tile, outputs, width, factors, biases, addend, addend_stride, result, gating)


class GeneralProduct:
    """Takes a stack, or a gate's and the one that it gates."""

    def __init__(self, weights: tuple[PackedMatrix, ...], groups: int) -> None:
        self._weights = weights
        self._groups = groups
        self._factors = None
        if any(weight.factor is not None for weight in weights):
            self._factors = torch.stack([_factors(weight) for weight in weights], dim=2).flatten(1)

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self._weights)

    def __call__(self, job: Job) -> Tensor:
        x, first, count = lines_of(job), self._weights[0], len(self._weights)
        result = job.empty_result(outputs := count * first.outputs)
        if job.tiles is not None:
            tiling = next(each for each in _TILINGS if each.lines >= job.tiles.height)
        else:
            tiling = _TILINGS[0 if x.dtype == torch.float32 else (len(x) > 16) + (len(x) > 64)]
        tile_outputs = tiling.outputs if count == 1 else _TILINGS[0].outputs
        tile_inputs = _FLOAT32_TILE_INPUTS if x.dtype == torch.float32 else _TILE_INPUTS
        stored = [(weight_parts(weight), weight.values.shape[-1]) for weight in self._weights]
        launch(
            general_product_kernel,
            (job.programs(outputs, self._groups, tiling.lines, count * tile_outputs),),
            *(x, stored[0], stored[1] if count > 1 else None),
            **job.arguments(result, self._factors, outputs, self._groups),
            x_stride=x.stride(0),
            inputs=first.inputs,
            layout=weight_layout(first, tile_inputs),
            up_layout=weight_layout(self._weights[-1], tile_inputs),
            tile_lines=tiling.lines,
            tile_outputs=tile_outputs,
            num_warps=tiling.warps,
            num_stages=2 if x.dtype == torch.float32 else 3,
        )
        return result


def _factors(weight: PackedMatrix) -> Tensor:
    ones = weight.values.new_ones(weight.values.shape[:2], dtype=torch.float32)
    return ones if weight.factor is None else ones * weight.factor.view(len(ones), -1)
