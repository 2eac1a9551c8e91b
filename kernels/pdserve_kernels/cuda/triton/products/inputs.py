"""Gives a product's inputs the form that its kernel reads: in the order of lines, and perhaps in FP8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.products.job import Job
from pdserve_kernels.cuda.triton.products.sorting import few_lines, sort_line
from pdserve_kernels.formats.elements import LARGEST

_LARGEST = tl.constexpr(LARGEST["e4m3"])
_TILE = 2048
_WARP_TILE = 512
WIDEST_BLOCK = 2**16  # a program holds a whole one


@triton.jit
def magnitudes(values):
    """Compared as integers, NaN is the largest, so it reaches the scale."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scales_for(largest):
    """Takes the largest of some `magnitudes`."""
    largest = largest.to(tl.float32, bitcast=True)
    return tl.div_rn(tl.where(largest < 1e-20, 1e-20, largest), _LARGEST)


@triton.jit
def quotients(values, scales):
    """Equals `div_rn` for bfloat16 values, without its branch for each of them."""
    inverses = tl.div_rn(1.0, scales)
    rough = values * inverses
    return tl.fma(tl.fma(-rough, scales, values), inverses, rough)


@triton.jit
def _rounded(values):
    """The FP8 codes of `[blocks, block]`, and each block's scale."""
    values = values.to(tl.float32)
    scale = scales_for(tl.max(magnitudes(values), 1))
    return quotients(values, scale[:, None]).to(tl.float8e4nv), scale


@triton.jit(do_not_specialize=["choices", "lines"])
def spread_kernel(
    x,
    places,
    result,
    scales,
    x_stride,
    choices,
    lines,
    inputs,
    tile_blocks: tl.constexpr,
    tile_block: tl.constexpr,
    chained: tl.constexpr,
):
    let_next_start(chained)
    wait_for_previous(chained)
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile_blocks + tl.arange(0, tile_blocks)
    column = block[:, None] * tile_block + tl.arange(0, tile_block)[None, :]
    values = tl.load(x + row * x_stride + column, column < inputs, 0.0)
    if scales is not None:
        values, scale = _rounded(values)
    for choice in range(choices):
        line = row if places is None else tl.load(places + row * choices + choice).to(tl.int64)
        tl.store(result + line * inputs + column, values, (column < inputs) & (line >= 0))
        if scales is not None:
            blocks = tl.cdiv(inputs, tile_block)
            tl.store(scales + block * lines + line, scale, (block < blocks) & (line >= 0))


@triton.jit(do_not_specialize=["choices", "tiles", "height", "matrices"])
def sort_and_spread_kernel(
    x,
    chosen,
    places,
    entries,
    result,
    scales,
    x_stride,
    choices,
    tiles,
    height,
    matrices,
    inputs,
    tile_blocks: tl.constexpr,
    tile_block: tl.constexpr,
    tile_lines: tl.constexpr,
    chained: tl.constexpr,
):
    """Has programs for each line, not for each row."""
    wait_for_previous(chained)
    let_next_start(chained)
    own, block = tl.program_id(0), tl.program_id(1) * tile_blocks + tl.arange(0, tile_blocks)
    column = block[:, None] * tile_block + tl.arange(0, tile_block)[None, :]
    values = tl.load(x + (own // choices).to(tl.int64) * x_stride + column, column < inputs, 0.0)
    sizes = (tl.num_programs(0), tiles, height, matrices)
    line = sort_line(own, chosen, places, entries, *sizes, tl.program_id(1) == 0, tile_lines)
    if scales is not None:
        values, scale = _rounded(values)
        blocks = tl.cdiv(inputs, tile_block)
        tl.store(scales + block * tl.num_programs(0) + line, scale, (block < blocks) & (line >= 0))
    tl.store(result + line * inputs + column, values, (column < inputs) & (line >= 0))


def can_copy(matrix: Tensor) -> bool:
    """The copy engine needs rows that start at multiples of 16 bytes."""
    return (matrix.storage_offset() | matrix.stride(0)) * matrix.itemsize % 16 == 0


def lines_of(job: Job) -> Tensor:
    return job.x if job.places is None else _spread(job, job.x.dtype, None, _WARP_TILE)


def lines_to_copy(job: Job) -> Tensor:
    """The lines, where the copy engine can read them. A single row stands for all of its lines."""
    if (job.places is None or job.has_one_row) and can_copy(job.x):
        return job.x
    return _spread(job, job.x.dtype, None, _WARP_TILE)


def fp8_lines_of(job: Job, block: int | None) -> tuple[Tensor, Tensor]:
    """The codes of `quantise_inputs`, and its scales as `[blocks, lines]`. With no `block`, a line is one."""
    block = block or 1 << (job.x.shape[1] - 1).bit_length()
    scales = job.x.new_empty(-(-job.x.shape[1] // block), job.lines, dtype=torch.float32)
    return _spread(job, torch.float8_e4m3fn, scales, block), scales


def _spread(job: Job, dtype: torch.dtype, scales: Tensor | None, block: int) -> Tensor:
    (rows, inputs), tile = job.x.shape, max(_TILE if job.unsorted is None else _WARP_TILE, block)
    result = job.x.new_empty(job.lines, inputs, dtype=dtype)
    if job.unsorted is not None:
        assert job.tiles is not None
        (chosen, matrices), entries = job.unsorted, job.tiles.entries
        launch(
            sort_and_spread_kernel,
            (job.lines, -(-inputs // tile)),
            *(job.x, chosen, job.places, entries, result, scales, job.x.stride(0), chosen.shape[1]),
            *(len(entries), job.tiles.height, matrices, inputs, tile // block, block),
            triton.next_power_of_2(few_lines(chosen.shape[1])),
            num_warps=min(32, tile // _WARP_TILE),
        )
        return result
    launch(
        spread_kernel,
        (rows, -(-inputs // tile)),
        *(job.x, job.places, result, scales, job.x.stride(0)),
        *(1 if job.places is None else job.places.shape[1], job.lines, inputs, tile // block, block),
        num_warps=min(32, max(4, tile // 1024)),
    )
    return result
