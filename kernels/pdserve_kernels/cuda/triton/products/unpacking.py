"""Multiplies bfloat16 activations by quantised weights on Hopper, and chooses the tiling for each shape."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from pdserve_kernels.cuda.triton.launch import launch, multiprocessors
from pdserve_kernels.cuda.triton.products.inputs import lines_to_copy
from pdserve_kernels.cuda.triton.products.job import MANY_ROWS, Job
from pdserve_kernels.cuda.triton.products.slabs import SLAB, STRIP, Slabs
from pdserve_kernels.cuda.triton.products.splits import Splits
from pdserve_kernels.cuda.triton.products.unpacking_hopper import unpacking_product_kernel

_SWIZZLED = {bits: gl.NVMMASharedLayout(128, bits) for bits in (16, 32)}
_PLAIN = gl.NVMMASharedLayout(0, 32)
_ALL_KIB = 192  # of a multiprocessor's shared memory, less a margin


class Tiling(NamedTuple):
    lines: int
    blocks: int  # of a slab's outputs each
    inputs: int
    kib: int  # of shared memory for the stages, which sets how many programs a multiprocessor holds
    registers: int  # the mean of the threads that compute and of as many that load
    alone: float  # cycles for a slab of each block, if the program has its multiprocessor to itself
    crowded: float  # and if not


# The cycles are estimated from whole products' times on an H200.
_TILINGS = (
    Tiling(8, 1, 256, 36, 40, 170, 127),
    Tiling(8, 2, 128, 52, 64, 290, 220),
    Tiling(16, 1, 256, 70, 64, 190, 145),
    Tiling(16, 2, 128, 52, 64, 320, 240),
    Tiling(32, 1, 256, 100, 80, 240, 170),
    Tiling(32, 2, 128, 70, 80, 490, 340),
    Tiling(64, 1, 128, 100, 80, 340, 300),
    Tiling(64, 2, 64, 64, 80, 680, 470),
    Tiling(128, 2, 64, 100, 128, 900, 600),
)
_FOR_SMALL_STACKS = Tiling(16, 1, 128, 28, 40, 190, 145)
_SMALL_STACK = 16 * SLAB.value  # outputs for each multiprocessor: two waves of wider tiles


def _cycles(tiling: Tiling, down: int, outputs: int, processors: int) -> float:
    programs = down * -(-outputs // (tiling.blocks * SLAB.value))
    return max(tiling.alone, -(-programs // processors) * tiling.crowded)


@functools.lru_cache(4096)
def choose(rows: int, outputs: int, splits: int, processors: int) -> Tiling:
    if rows > MANY_ROWS:
        return _TILINGS[-1]
    return min(_TILINGS, key=lambda each: _cycles(each, splits * -(-rows // each.lines), outputs, processors))


@functools.lru_cache(4096)
def choose_for_stack(height: int, tiles: int, matrices: int, outputs: int, processors: int) -> Tiling:
    """The lowest that holds a tile of lines. A single row or a small stack has too few for the widest."""
    if height == 1:
        return min(_TILINGS, key=lambda each: _cycles(each, tiles, outputs, processors))
    if height == _FOR_SMALL_STACKS.lines and matrices * outputs < _SMALL_STACK * processors:
        return _FOR_SMALL_STACKS
    fitting = (each for each in _TILINGS if each.lines >= height)
    return min(fitting, key=lambda each: (each.lines, -each.blocks))


def _evenly_placed(tiling: Tiling, programs: int, processors: int) -> Tiling:
    """A row's experts start beside the shared one, and would crowd onto the first multiprocessors to be free.

    So their stages grow until only a fair share of the programs fits.
    """
    share = max(2, -(-programs // processors))
    return tiling._replace(kib=max(tiling.kib, _ALL_KIB // share)) if share <= 3 else tiling


def takes_turns(rows: int, tiles: int, processors: int) -> bool:
    """Whether there are tiles enough for one program to take all of a tile's splits."""
    return rows > MANY_ROWS or tiles >= 2 * processors


@dataclass(frozen=True, slots=True)
class UnpackingProduct:
    slabs: Slabs
    outputs: int
    inputs: int
    groups: int
    splits: Splits

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.slabs[1:] if isinstance(part, Tensor))

    def __call__(self, job: Job) -> Tensor:
        result, (form, codes, scales, zeros, factors) = job.empty_result(self.outputs), self.slabs
        if not result.numel():
            return result
        x = lines_to_copy(job)
        processors = multiprocessors(x.device)
        if job.tiles is None:
            tiling = choose(len(x), self.outputs, self.splits.count, processors)
        else:
            tiling = choose_for_stack(
                job.tiles.height, len(job.tiles.entries), len(codes), self.outputs, processors
            )

        def x_tiles(lines: int) -> TensorDescriptor:
            return TensorDescriptor.from_tensor(x, [lines, SLAB.value], _SWIZZLED[16])

        def strips(part: Tensor, count: int, layout: gl.NVMMASharedLayout = _PLAIN) -> TensorDescriptor:
            return TensorDescriptor.from_tensor(part.view(-1, STRIP.value), [count, STRIP.value], layout)

        code_strips = tiling.inputs // SLAB.value * form.slab_strips
        scale_strips = max(1, tiling.inputs // form.strip_inputs)
        weight_bytes = 4 * STRIP.value * (code_strips + scale_strips * (1 if zeros is None else 2))
        stage_bytes = 2 * tiling.lines * tiling.inputs + tiling.blocks * weight_bytes
        tiles = job.programs(self.outputs, self.groups, tiling.lines, tiling.blocks * SLAB.value)
        shares = 1 if takes_turns(len(x), tiles, processors) else self.splits.count
        if job.tiles is not None and job.tiles.height == 1 and job.gating:
            tiling = _evenly_placed(tiling, tiles * shares, processors)
        has_short_tiles = job.tiles is not None and tiling.lines > _TILINGS[0].lines
        launch(
            unpacking_product_kernel,
            (tiles * shares,),
            *(x_tiles(tiling.lines), x_tiles(tiling.lines // 2) if has_short_tiles else None),
            *(strips(codes, code_strips, _SWIZZLED[32]), strips(scales, scale_strips)),
            None if zeros is None else strips(zeros, scale_strips),
            **job.arguments(result, factors, self.outputs, self.groups),
            **self.splits.arguments(tiles, tiling.lines * tiling.blocks * SLAB.value, shares),
            inputs=self.inputs,
            form=form,
            blocks=tiling.blocks,
            settled=job.tiles is None or job.tiles.settled,
            hands_over=has_short_tiles and tiling.lines == _FOR_SMALL_STACKS.lines,
            maxnreg=tiling.registers,
            stages=max(3, tiling.kib * 1024 // stage_bytes),
        )
        return result
