"""Gives a `TiledProduct`'s batches of a few lines to Hopper's streaming kernel, and chooses its tiling."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from pdserve_kernels.cuda.triton.launch import capability, launch, multiprocessors
from pdserve_kernels.cuda.triton.products.inputs import can_copy, fp8_lines_of, lines_to_copy
from pdserve_kernels.cuda.triton.products.job import Job
from pdserve_kernels.cuda.triton.products.streaming_hopper import CHUNK, streaming_product_kernel
from pdserve_kernels.cuda.triton.products.tiled import BLOCK, BRIEF_BYTES, TiledProduct, is_brief

_BLOCK: int = BLOCK.value
_NARROW = 1024  # outputs, too few for the tiles of `TiledProduct` to fill the GPU
_BRIEF_INPUTS = 2048  # of one line
_MOST_INPUTS = 2**15  # the scales of their blocks stay in shared memory
_MOST_ROUNDED = 2**13  # inputs; each takes 8 bytes of shared memory


class Tiling(NamedTuple):
    lines: int
    outputs: int
    blocks: int  # of a stage
    kib: int  # of shared memory for the stages
    registers: int  # the mean of the threads that compute and of as many that load
    rounds: bool = False  # a tile has one line, which its program rounds to FP8


_DEEP = Tiling(64, 64, 2, 192, 128)  # fetches much of a brief weight before its lines arrive


@functools.lru_cache(4096)
def choose(height: int, all_outputs: int, rounded: int, processors: int) -> Tiling:
    """As measured on an H200. Counts the outputs of all tiles of lines, and the inputs that programs round.

    Few programs get narrow tiles and long stages. Many get less shared memory, so that several run at once.
    """
    lines, waves = max(8, 1 << (height - 1).bit_length()), all_outputs / (64 * processors)
    if lines == 64:
        return Tiling(lines, 64, 2, 96, 128)
    if lines == 32:
        return Tiling(lines, 32, 4, 96, 96) if waves <= 0.25 else Tiling(lines, 64, 2, 96, 96)
    if waves <= 0.5:
        return Tiling(lines, 32, 4, 64 if rounded else 96, 64, rounded > 0)
    if waves <= 1:
        return Tiling(lines, 64, 4, 128 if rounded else 160, 64, rounded > 0)
    if 0 < rounded <= _MOST_ROUNDED // 2:
        return Tiling(lines, 64 if waves <= 2 else 128, 2, 64, 64, rounds=True)
    rounds = 0 < rounded <= 3 * _MOST_ROUNDED // 4  # more would leave no room for a second program
    return Tiling(lines, 64, 2, 48 if rounds or waves > 2 else 96, 64, rounds)


def can_stream(weight: Tensor, activation_dtype: torch.dtype) -> bool:
    is_hopper = capability(weight.device) == 90 and activation_dtype == torch.bfloat16
    has_kind = weight.dtype in (torch.bfloat16, torch.float8_e4m3fn)
    return is_hopper and has_kind and weight.shape[2] <= _MOST_INPUTS and can_copy(weight.flatten(0, 1))


@dataclass(frozen=True, slots=True)
class StreamingProduct(TiledProduct):
    def __call__(self, job: Job) -> Tensor:
        height, down = (job.lines, 1) if job.tiles is None else (job.tiles.height, len(job.tiles.entries))
        _, outputs, inputs = self.weight.shape
        if job.tiles is None and self._suits_deep_tiling(height):
            return _multiply(self, job, _DEEP, brief=True)
        if height > self._most_lines(is_stack=job.tiles is not None) or not job.lines * outputs:
            return TiledProduct.__call__(self, job)
        rounded = inputs if height == 1 and self.weight.itemsize == 1 and inputs <= _MOST_ROUNDED else 0
        tiling = choose(height, down * outputs, rounded, multiprocessors(job.x.device))
        brief = 0 < rounded <= _BRIEF_INPUTS and down * outputs * inputs <= BRIEF_BYTES
        return _multiply(self, job, tiling, brief=brief)

    def _suits_deep_tiling(self, lines: int) -> bool:
        """Its programs must take most multiprocessors, in one wave."""
        share = self.weight.shape[1] / _DEEP.outputs / multiprocessors(self.weight.device)
        return lines > _DEEP.lines // 2 and is_brief(self.weight, lines) and 0.5 < share <= 1

    def _most_lines(self, *, is_stack: bool) -> int:
        """Beyond them, `TiledProduct` is as fast."""
        if self.weight.itemsize == 1:
            return 32 if is_stack or self.block_scales is None else 64
        if is_stack:
            return 1
        return 32 if self.weight.shape[1] <= _NARROW else 0


def _multiply(product: TiledProduct, job: Job, tiling: Tiling, *, brief: bool) -> Tensor:
    (_, outputs, inputs), weight, groups = product.weight.shape, product.weight.flatten(0, 1), product.groups
    result, block = job.empty_result(outputs), _BLOCK // weight.itemsize
    if tiling.rounds:
        x, x_scales = job.x, None
    elif weight.itemsize == 1:
        x, x_scales = fp8_lines_of(job, None if product.block_scales is None else _BLOCK)
    else:
        x, x_scales = lines_to_copy(job), None

    def tiles(matrix: Tensor, height: int) -> TensorDescriptor:
        layout = gl.NVMMASharedLayout(_BLOCK, 8 * matrix.itemsize)
        return TensorDescriptor.from_tensor(matrix, [height, block], layout)

    stage_bytes = tiling.blocks * _BLOCK * (tiling.outputs + (0 if tiling.rounds else tiling.lines))
    has_chunks = tiling.rounds or product.block_scales is not None
    launch(
        streaming_product_kernel,
        (job.programs(outputs, groups, tiling.lines, tiling.outputs),),
        *((x, None) if tiling.rounds else (None, tiles(x, tiling.lines))),
        *(tiles(weight, tiling.outputs), x_scales, product.block_scales),
        **job.arguments(result, product.factors, outputs, groups),
        x_stride=x.stride(0) if len(x) > 1 else 0,
        inputs=inputs,
        lines=tiling.lines,
        blocks=tiling.blocks,
        chunks=-(-inputs // (CHUNK.value * block)) if has_chunks else 0,
        stages=min(tiling.kib * 1024 // stage_bytes, -(-inputs // (tiling.blocks * block))),
        settled=job.tiles is None or job.tiles.settled,
        late=job.late and x is job.x,
        brief=brief,
        maxnreg=tiling.registers,
    )
    return result
