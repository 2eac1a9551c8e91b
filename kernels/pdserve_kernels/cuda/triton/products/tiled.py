"""Multiplies by weights that tensor cores take as they are: unquantised ones, and FP8 ones by FP8 inputs."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import capability, is_real_gpu, launch, multiprocessors
from pdserve_kernels.cuda.triton.products.inputs import can_copy, fp8_lines_of, lines_of
from pdserve_kernels.cuda.triton.products.job import Job, finish, locate, tiles_across
from pdserve_kernels.cuda.triton.products.tilings import Tiling, choose, choose_for_stack

BLOCK = tl.constexpr(128)  # the side of a block of FP8 values that share a scale
BRIEF_BYTES = 30_000_000  # of weights, which take about 10 us to read
_BRIEF_ROWS = 64


@triton.jit
def _tile(source, tiles, stride, count, inputs, first, first_input, height, width):
    """Reads through the copy engine if there are `tiles`. What lies outside is zero."""
    if tiles is None:
        row = (first + tl.arange(0, height)).to(tl.int64)[:, None]
        column = first_input + tl.arange(0, width)[None, :]
        return tl.load(source + row * stride + column, (row < count) & (column < inputs), 0.0)
    else:  # noqa: RET505 (Triton compiles what follows a return)
        return tiles.load([first, first_input])


@triton.jit
def _scales(by_row, rows, is_row, by_block, step, steps, gating: tl.constexpr):
    """Of each row, and of the even outputs and the odd ones."""
    step = tl.minimum(step, steps - 1)
    even = tl.load(by_block + step)
    return (
        tl.load(by_row + step * rows, is_row, 0.0),
        even,
        even if gating is None else tl.load(by_block + steps + step),
    )


@triton.jit
def _compute_with_tail(
    number, left, right, tail_tiles, factors, biases, addend, sums, gating: tl.constexpr,
    tile_rows: tl.constexpr, tile_outputs: tl.constexpr, tile_inputs: tl.constexpr,
    transposed: tl.constexpr, tail: tl.constexpr, waits: tl.constexpr,
):  # fmt: skip
    """A tile whose wide side is no power of two is two products, which share their tall operand."""
    outputs, width, addend_stride, result = sums
    _, row, stop, output, _, _ = locate(number, None, left[3], outputs, None, tile_rows, tile_outputs)
    output = tl.maximum(tl.minimum(output, outputs - tile_outputs), 0)
    height: tl.constexpr = tile_outputs if transposed else tile_rows
    head: tl.constexpr = (tile_rows if transposed else tile_outputs) - tail
    if transposed:
        tall, wide, top, start = right, left, output, row
    else:
        tall, wide, top, start = left, right, row, output
    first, second = tl.zeros([height, head], tl.float32), tl.zeros([height, tail], tl.float32)
    for at in range(0, right[4], tile_inputs):
        shared = _tile(*tall, top, at, height, tile_inputs).to(left[0].dtype.element_ty)
        first = tl.dot(shared, _tile(*wide, start, at, head, tile_inputs).to(shared.dtype).T, first, "ieee")
        rest = _tile(wide[0], tail_tiles, wide[2], wide[3], wide[4], start + head, at, tail, tile_inputs)
        second = tl.dot(shared, rest.to(shared.dtype).T, second, "ieee")
    wait_for_previous(waits)
    for part in tl.static_range(2):
        total, at = second if part else first, start + part * head
        tile = (0, at, stop, top, outputs, 0) if transposed else (0, top, stop, at, outputs, 0)
        total = total.T if transposed else total
        finish(total, tile, outputs, width, factors, biases, addend, addend_stride, result, gating)


@triton.jit
def _compute_tile(
    number, left, right, x_scales, block_scales, entries, group_outputs, factors, biases, addend, sums,
    gating: tl.constexpr, tile_rows: tl.constexpr, tile_outputs: tl.constexpr, tile_inputs: tl.constexpr,
    transposed: tl.constexpr, in_blocks: tl.constexpr, waits: tl.constexpr,
):  # fmt: skip
    rows, inputs = left[3], right[4]
    outputs, width, addend_stride, result = sums
    tile = locate(number, entries, rows, outputs, group_outputs, tile_rows, tile_outputs)
    matrix, first_row, stop, first_output, _, group = tile
    if entries is not None and first_row >= stop:
        return
    row, steps = first_row + tl.arange(0, tile_rows), tl.cdiv(inputs, tile_inputs)
    if block_scales is not None:
        weights: tl.constexpr = 1 if gating is None else 2
        block = matrix * tl.cdiv(outputs, weights * BLOCK) + first_output // (weights * BLOCK)
        by_row, by_block = (
            x_scales + group * steps * rows + row,
            block_scales + block * weights * steps,
        )
        ahead = _scales(by_row, rows, row < stop, by_block, 0, steps, gating)

    if transposed:
        total = tl.zeros([tile_outputs, tile_rows], tl.float32)
    else:
        total = tl.zeros([tile_rows, tile_outputs], tl.float32)
    for step in range(steps):
        x = _tile(*left, first_row, group * inputs + step * tile_inputs, tile_rows, tile_inputs)
        weight = _tile(*right, matrix * outputs + first_output, step * tile_inputs, tile_outputs, tile_inputs)
        weight = weight.to(x.dtype)
        if in_blocks:  # the compiler would fold a plain sum into the product
            total = tl.fma(tl.dot(x, weight.T), 1.0, total)
        elif block_scales is None:
            if transposed:
                total = tl.dot(weight, x.T, total, input_precision="ieee")
            else:
                total = tl.dot(x, weight.T, total, input_precision="ieee")
        else:
            scale, even, odd = ahead
            ahead = _scales(by_row, rows, row < stop, by_block, step + 1, steps, gating)
            by_output = tl.where(tl.arange(0, tile_outputs) % 2 == 0, even, odd)
            if transposed:
                total = tl.fma(tl.dot(weight, x.T), by_output[:, None] * scale[None, :], total)
            else:
                total = tl.fma(tl.dot(x, weight.T), scale[:, None] * by_output[None, :], total)
    if transposed:
        total = total.T
    if x_scales is not None and block_scales is None:
        total *= tl.load(x_scales + row, row < stop, 0.0)[:, None]
    wait_for_previous(waits)
    finish(total, tile, outputs, width, factors, biases, addend, addend_stride, result, gating)


@triton.jit(do_not_specialize=["rows"])
def tiled_product_kernel(
    x,
    weight,
    x_tiles,
    weight_tiles,
    tail_tiles,
    x_scales,
    block_scales,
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
    all_outputs,  # of a stack
    inputs,
    all_inputs,  # of all groups
    gating: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
    transposed: tl.constexpr,
    tail: tl.constexpr,
    persistent: tl.constexpr,
    in_blocks: tl.constexpr,
    late: tl.constexpr,
    brief: tl.constexpr,
    chained: tl.constexpr,
):
    waits: tl.constexpr = chained and late
    wait_for_previous(chained and not late)
    let_next_start(chained and brief and not late)
    left, right = (
        (x, x_tiles, x_stride, rows, all_inputs),
        (weight, weight_tiles, inputs, all_outputs, inputs),
    )
    sums = (outputs, width, addend_stride, result)
    if tail:
        _compute_with_tail(
            tl.program_id(0), left, right, tail_tiles, factors, biases, addend, sums, gating, tile_rows,
            tile_outputs, tile_inputs, transposed, tail, waits,
        )  # fmt: skip
    elif persistent:
        tiles = tl.cdiv(rows, tile_rows) * tiles_across(outputs, group_outputs, tile_outputs)
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _compute_tile(
                tile, left, right, x_scales, block_scales, entries, group_outputs, factors, biases, addend,
                sums, gating, tile_rows, tile_outputs, tile_inputs, transposed, in_blocks, waits,
            )  # fmt: skip
    else:
        _compute_tile(
            tl.program_id(0), left, right, x_scales, block_scales, entries, group_outputs, factors, biases,
            addend, sums, gating, tile_rows, tile_outputs, tile_inputs, transposed, in_blocks, waits,
        )  # fmt: skip


@dataclass(frozen=True, slots=True)
class TiledProduct:
    """Multiplies by a stack in float32, 16 bits or FP8. An FP8 one has either `factors` or `block_scales`."""

    weight: Tensor  # [matrices, outputs, inputs]; when gated, each gate's row comes before the one it gates
    tilings: tuple[Tiling, ...]
    groups: int = 1
    factors: Tensor | None = None  # float32 [matrices, outputs]
    block_scales: Tensor | None = None  # float32 [matrices, blocks down, 1 or the 2 of a gate, blocks across]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.weight, self.factors, self.block_scales) if part is not None)

    def __call__(self, job: Job) -> Tensor:
        (_, outputs, inputs), weight, groups = self.weight.shape, self.weight.flatten(0, 1), self.groups
        result, device = job.empty_result(outputs), weight.device
        if not result.numel():
            return result
        if weight.itemsize == 1:
            x, x_scales = fp8_lines_of(job, None if self.block_scales is None else BLOCK.value)
        else:
            x, x_scales = lines_of(job), None
        if job.tiles is None:
            tiling = choose(self.tilings, len(x), outputs, groups, multiprocessors(device))
        else:
            tiling = choose_for_stack(self.tilings, job.tiles.height)

        tiles: list[TensorDescriptor | None] = [None, None, None]
        heights = [(x, tiling.rows), (weight, tiling.outputs)]
        if tiling.tail:
            wide, both = heights[not tiling.transposed]
            heights[not tiling.transposed] = (wide, both - tiling.tail)
            heights.append((wide, tiling.tail))
        is_copied = all(each.itemsize < 4 and can_copy(each) for each, _ in heights)
        if tiling.copy_engine and capability(device) >= 90 and is_copied:
            for at, (each, height) in enumerate(heights):
                tiles[at] = TensorDescriptor.from_tensor(each, [height, tiling.inputs])
        programs = job.programs(outputs, groups, tiling.rows, tiling.outputs)
        # A persistent program stages its results beside the next tile's inputs, where float32 would not fit.
        persistent = tiling.persistent and tiles[0] is not None and result.itemsize < 4 and job.tiles is None
        launch(
            tiled_product_kernel,
            (min(programs, multiprocessors(device)) if persistent else programs,),
            *(x, weight, *tiles, x_scales, self.block_scales),
            **job.arguments(result, self.factors, outputs, groups),
            x_stride=x.stride(0),
            all_outputs=len(weight),
            inputs=inputs,
            all_inputs=groups * inputs,
            tile_rows=tiling.rows,
            tile_outputs=tiling.outputs,
            tile_inputs=tiling.inputs,
            transposed=tiling.transposed,
            tail=tiling.tail,
            persistent=persistent,
            in_blocks=tiling.in_blocks,
            late=job.late and x is job.x and not persistent,
            brief=job.tiles is None and is_brief(weight, len(x)),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        return result

    def with_tilings(self, *tilings: Tiling) -> Self:
        return replace(self, tilings=tilings)


def is_brief(weight: Tensor, rows: int) -> bool:
    """Whether the next kernel should start beside a product. That is unmeasured for smaller weights."""
    has_size = 2 * BRIEF_BYTES // 3 < weight.nbytes <= BRIEF_BYTES
    return has_size and weight.itemsize == 2 and rows <= _BRIEF_ROWS


def agreeing_tilings(product: TiledProduct, x: Tensor) -> tuple[Tiling, ...]:
    """The tilings that give the first one's bits on this GPU.

    That tensor cores of every shape add up in one order is observed, not promised, so it is tried out.
    """
    tilings = product.tilings
    if not is_real_gpu(x.device) or len(tilings) == 1:
        return tilings
    results = [product.with_tilings(tiling)(Job(x, torch.float32)).cpu() for tiling in tilings]
    return tuple(tiling for tiling, result in zip(tilings, results, strict=True) if result.equal(results[0]))
