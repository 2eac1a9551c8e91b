"""Multiplies by a bfloat16 weight with few outputs, such as a router's.

One chain of tensor-core steps through all inputs would take longer than reading the weight. So each *block*
of inputs is summed on its own, and the blocks' sums are added in order. For a few rows, each warp takes
other blocks. Many rows take `tiled_product_kernel`, which adds the same sums.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import capability, launch, multiprocessors
from pdserve_kernels.cuda.triton.products.job import Job, added, scaled, store
from pdserve_kernels.cuda.triton.products.rings import places
from pdserve_kernels.cuda.triton.products.tiled import BLOCK, TiledProduct
from pdserve_kernels.cuda.triton.tiles import BRIEF_WARPS

_MOST_OUTPUTS, _INPUTS = 384, range(1024, 4096 + 1, 16)
_MOST_WAVES = 3  # beyond them, `TiledProduct` is as fast
_SIDE = gl.constexpr(8)  # rows of a tile, and outputs
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))


@gluon.jit
def _blocks(matrix, stride, first, count, first_block, inputs: gl.constexpr, warps: gl.constexpr):
    """A block of some rows for each warp."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 2, 16], [warps, 1, 1], [2, 1, 0])
    block = gl.arange(0, warps, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None, None]
    row = first + gl.arange(0, _SIDE, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :, None]
    column = gl.arange(0, BLOCK, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, None, :]
    column = column + (first_block + block) * BLOCK
    return gl.load(matrix + row.to(gl.int64) * stride + column, (row < count) & (column < inputs), 0.0)


@gluon.jit(do_not_specialize=["rows"])
def narrow_product_kernel(
    x,
    weight,
    biases,
    addend,
    result,
    x_stride,
    addend_stride,
    rows,
    outputs,
    inputs: gl.constexpr,
    warps: gl.constexpr,
    chained: gl.constexpr,
):
    let_next_start(chained)
    first_output, first_row = gl.program_id(0) * _SIDE, gl.program_id(1) * _SIDE
    rounds: gl.constexpr = (inputs - 1) // (warps * BLOCK) + 1
    by_block: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])
    total = gl.zeros([_SIDE, _SIDE], gl.float32, gl.BlockedLayout([1, 1], [4, 8], [warps, 1], [1, 0]))
    row, output = places(first_row, first_output, total)
    weights, lines = (), ()
    for each in gl.static_range(rounds):
        own = _blocks(weight, inputs, first_output, outputs, each * warps, inputs, warps)
        weights += (gl.convert_layout(gl.permute(own, (0, 2, 1)), gl.DotOperandLayout(1, by_block, 2)),)  # type: ignore[assignment]
    wait_for_previous(chained)
    for each in gl.static_range(rounds):
        lines += (_blocks(x, x_stride, first_row, rows, each * warps, inputs, warps),)  # type: ignore[assignment]
    room = gl.allocate_shared_memory(gl.float32, [rounds, warps, _SIDE, _SIDE], _PLAIN)
    for each in gl.static_range(rounds):
        own = gl.convert_layout(lines[each], gl.DotOperandLayout(0, by_block, 2))
        zeros = gl.zeros([warps, _SIDE, _SIDE], gl.float32, by_block)
        room.index(each).store(ampere.mma_v2(own, weights[each], zeros))
    sums = room._reinterpret(
        gl.float32, [rounds * warps, _SIDE, _SIDE], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    )
    for block in gl.static_range((inputs - 1) // BLOCK + 1):
        total += sums.index(block).load(total.type.layout)
    total = scaled(total, (0, 0, 0, 0, outputs), output, outputs, None, biases)
    total = added(total, addend, addend_stride, row, output, rows, outputs)
    store(total, result, outputs, row, output, rows, outputs)


def is_narrow(weight: Tensor, activation_dtype: torch.dtype) -> bool:
    count, outputs, inputs = weight.shape
    is_hopper = capability(weight.device) == 90 and activation_dtype == weight.dtype == torch.bfloat16
    return is_hopper and count == 1 and outputs <= _MOST_OUTPUTS and inputs in _INPUTS


@dataclass(frozen=True, slots=True)
class NarrowProduct(TiledProduct):
    def __call__(self, job: Job) -> Tensor:
        _, outputs, inputs = self.weight.shape
        grid = (-(-outputs // _SIDE.value), -(-job.lines // _SIDE.value))
        if job.tiles or job.gating or grid[0] * grid[1] > _MOST_WAVES * multiprocessors(job.x.device):
            return TiledProduct.__call__(self, job)
        result, addend = job.empty_result(outputs), job.addend
        launch(
            narrow_product_kernel,
            grid,
            *(job.x, self.weight, job.biases, addend, result, job.x.stride(0)),
            addend.stride(0) if addend is not None and addend.dim() == 2 else 0,
            *(job.lines, outputs, inputs, BRIEF_WARPS),
            num_warps=BRIEF_WARPS,
        )
        return result
