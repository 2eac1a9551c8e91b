"""Gives the large batches of an FP8 weight with scales by block to Hopper's persistent kernel."""

import functools
from dataclasses import dataclass, field

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from pdserve_kernels.cuda.triton.launch import launch, multiprocessors
from pdserve_kernels.cuda.triton.products.inputs import fp8_lines_of
from pdserve_kernels.cuda.triton.products.job import MANY_ROWS, Job
from pdserve_kernels.cuda.triton.products.persistent_hopper import (
    PIECE,
    REGISTERS,
    Shape,
    persistent_product_kernel,
)
from pdserve_kernels.cuda.triton.products.rings import LOADER_REGISTERS
from pdserve_kernels.cuda.triton.products.streaming import StreamingProduct
from pdserve_kernels.cuda.triton.products.tiled import BLOCK

_BLOCK: int = BLOCK.value
_WIDEST = Shape(128, 256, 128, 4)
# Nanoseconds for a stage, on an H200.
_COSTS = {_WIDEST: 625, Shape(128, 128, 128, 5): 415, Shape(64, 256, 128, 4): 475, Shape(64, 128, 64, 8): 310}


@functools.lru_cache(4096)
def choose(rows: int, outputs: int, groups: int, processors: int) -> Shape:
    def cost(shape: Shape) -> int:
        tiles = -(-rows // shape.lines) * groups * -(-outputs // (groups * shape.outputs))
        return -(-tiles // processors) * _COSTS[shape]

    return _WIDEST if rows > MANY_ROWS else min((each for each in _COSTS if each.lines <= rows), key=cost)


@dataclass(frozen=True, slots=True)
class PersistentProduct(StreamingProduct):
    tickets: Tensor = field(kw_only=True)  # int32 [1], zero between launches

    def __call__(self, job: Job) -> Tensor:
        outputs, height = self.weight.shape[1], job.lines if job.tiles is None else job.tiles.height
        # The copy engine stores the result, in rows of a multiple of 16 bytes.
        can_store = job.dtype.itemsize == 2 and outputs % 16 == 0
        if height <= self._most_lines(is_stack=job.tiles is not None) or not (
            can_store and job.lines * outputs
        ):
            return StreamingProduct.__call__(self, job)
        processors = multiprocessors(job.x.device)
        return _multiply(
            self, job, choose(height, outputs, self.groups, processors) if job.tiles is None else _WIDEST
        )


def _multiply(product: PersistentProduct, job: Job, shape: Shape) -> Tensor:
    (_, outputs, inputs), groups = product.weight.shape, product.groups
    result, (x, x_scales) = job.empty_result(outputs), fp8_lines_of(job, _BLOCK)

    def tiles(matrix: Tensor, height: int, width: int = _BLOCK) -> TensorDescriptor:
        layout = gl.NVMMASharedLayout(min(_BLOCK, width * matrix.itemsize), 8 * matrix.itemsize)
        return TensorDescriptor.from_tensor(matrix, [height, width], layout)

    count = job.programs(outputs, groups, shape.lines, shape.outputs)
    launch(
        persistent_product_kernel,
        (min(count, multiprocessors(x.device)),),
        *(tiles(x, PIECE.value), tiles(product.weight.flatten(0, 1), shape.own_outputs)),
        tiles(result, PIECE.value, shape.own_outputs // (2 if job.gating else 1)),
        *(x_scales, product.block_scales, job.tiles and product.tickets),
        **job.arguments(result, None, outputs, groups),
        steps=inputs // _BLOCK,
        tiles=count,
        shape=shape,
        maxnreg=(2 * REGISTERS.value + LOADER_REGISTERS.value) // 3,
    )
    return result
