"""Products with unquantised weights.

Every tiling sums over the inputs in one order, with no split. So tiles may follow the number of rows, and
a row's bits do not.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from pdserve_kernels.cuda.triton.activations import gelu
from pdserve_kernels.cuda.triton.chain import wait_for_previous
from pdserve_kernels.cuda.triton.dense_tilings import Tiling, choose, tilings_for
from pdserve_kernels.cuda.triton.launch import capability, is_real_gpu, launch, multiprocessors

_BAND = tl.constexpr(8)  # tiles of rows that pass over the weight together, and so share it in L2
_GELU = tl.constexpr(2)  # as `gated`, where 1 is SiLU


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
def _compute_tile(
    tile, left, right, sums, gated: tl.constexpr, tile_rows: tl.constexpr, tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr, transposed: tl.constexpr, waits: tl.constexpr,
):  # fmt: skip
    rows, outputs, inputs = left[3], right[3], right[4]
    addend, addend_stride, result, width = sums
    in_band = _BAND * tl.cdiv(outputs, tile_outputs)
    band, within = tile // in_band * _BAND, tile % in_band
    height = tl.minimum(tl.cdiv(rows, tile_rows) - band, _BAND)
    first_row, first_output = (band + within % height) * tile_rows, within // height * tile_outputs

    if transposed:
        total = tl.zeros([tile_outputs, tile_rows], tl.float32)
    else:
        total = tl.zeros([tile_rows, tile_outputs], tl.float32)
    for step in range(tl.cdiv(inputs, tile_inputs)):
        x = _tile(*left, first_row, step * tile_inputs, tile_rows, tile_inputs)
        weight = _tile(*right, first_output, step * tile_inputs, tile_outputs, tile_inputs).to(x.dtype)
        if transposed:
            total = tl.dot(weight, x.T, total, input_precision="ieee")
        else:
            total = tl.dot(x, weight.T, total, input_precision="ieee")
    if transposed:
        total = total.T

    row = (first_row + tl.arange(0, tile_rows)).to(tl.int64)[:, None]
    if gated:
        total, up = tl.split(tl.reshape(total, [tile_rows, tile_outputs // 2, 2]))
        column = first_output // 2 + tl.arange(0, tile_outputs // 2)[None, :]
    else:
        column = first_output + tl.arange(0, tile_outputs)[None, :]
    inside = (row < rows) & (column < width)
    wait_for_previous(waits)
    if addend is not None:
        total += tl.load(addend + row * addend_stride + column, inside, 0.0).to(tl.float32)
        if gated:
            up += tl.load(addend + row * addend_stride + width + column, inside, 0.0).to(tl.float32)
    if gated:
        total = gelu(total) * up if gated == _GELU else total / (1 + tl.exp(-total)) * up
    tl.store(result + row * width + column, total, inside)


@triton.jit(do_not_specialize=["rows"])
def dense_kernel(
    x,
    weight,
    x_tiles,
    weight_tiles,
    addend,
    result,
    x_stride,
    addend_stride,
    rows,
    outputs,
    width,  # of the result
    inputs,
    gated: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
    transposed: tl.constexpr,
    persistent: tl.constexpr,
    late: tl.constexpr,
    chained: tl.constexpr,
):
    waits: tl.constexpr = chained and late and not persistent
    wait_for_previous(chained and not waits)
    left, right = (x, x_tiles, x_stride, rows, inputs), (weight, weight_tiles, inputs, outputs, inputs)
    sums = (addend, addend_stride, result, width)
    if persistent:
        tiles = tl.cdiv(rows, tile_rows) * tl.cdiv(outputs, tile_outputs)
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _compute_tile(
                tile, left, right, sums, gated, tile_rows, tile_outputs, tile_inputs, transposed, waits
            )
    else:
        tile = tl.program_id(0)
        _compute_tile(tile, left, right, sums, gated, tile_rows, tile_outputs, tile_inputs, transposed, waits)


def product(
    x: Tensor,
    weight: Tensor,
    addend: Tensor | None,
    dtype: torch.dtype,
    tiling: Tiling,
    *,
    gated: bool | str,
    late: bool = False,
) -> Tensor:
    """`gated` may name its activation, which is otherwise SiLU. See `LinearKernel` for the addend."""
    rows, (outputs, inputs) = len(x), weight.shape
    result = x.new_empty(rows, outputs // 2 if gated else outputs, dtype=dtype)
    if not result.numel():
        return result
    tiles: list[TensorDescriptor | None] = [None, None]
    if tiling.copy_engine and capability(x.device) >= 90 and _can_copy(x) and _can_copy(weight):
        heights = ((x, tiling.rows), (weight, tiling.outputs))
        tiles = [TensorDescriptor.from_tensor(each, [height, tiling.inputs]) for each, height in heights]
    programs = triton.cdiv(rows, tiling.rows) * triton.cdiv(outputs, tiling.outputs)
    # A persistent program stages its results beside the next tile's inputs, and float32 ones would not fit.
    persistent = tiling.persistent and tiles[0] is not None and dtype == x.dtype
    launch(
        dense_kernel,
        (min(programs, multiprocessors(x.device)) if persistent else programs,),
        *(x, weight, *tiles, addend, result, x.stride(0)),
        0 if addend is None else addend.expand(rows, -1).stride(0) * (addend.dim() == 2),
        *(rows, outputs, result.shape[1], inputs, _GELU.value if gated == "gelu" else bool(gated)),
        *(tiling.rows, tiling.outputs, tiling.inputs, tiling.transposed, persistent, late),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        enable_fp_fusion=False,
    )
    return result


def _can_copy(matrix: Tensor) -> bool:
    """The copy engine needs rows that start at multiples of 16 bytes."""
    return matrix.itemsize == 2 and matrix.storage_offset() % 8 == 0 and matrix.stride(0) % 8 == 0


@dataclass(frozen=True, slots=True)
class DenseLinear:
    """Multiplies by a weight in float32 or 16 bits."""

    weight: Tensor  # [outputs, inputs]; for `gated`, each gate's row comes before the row that it gates
    tilings: tuple[Tiling, ...]

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def linear(self, x: Tensor, addend: Tensor | None, *, late: bool = False) -> Tensor:
        return product(x, self.weight, addend, x.dtype, self._tiling(x), gated=False, late=late)

    def logits(self, x: Tensor, addend: Tensor | None) -> Tensor:
        return product(x, self.weight, addend, torch.float32, self._tiling(x), gated=False)

    def gated(
        self, x: Tensor, activation: str, addend: Tensor | None = None, *, late: bool = False
    ) -> Tensor:
        return product(x, self.weight, addend, x.dtype, self._tiling(x), gated=activation, late=late)

    def _tiling(self, x: Tensor) -> Tiling:
        return choose(self.tilings, len(x), len(self.weight), multiprocessors(x.device))


def agreeing_tilings(device: torch.device, dtype: torch.dtype) -> tuple[Tiling, ...]:
    """The tilings that give the first one's bits on this GPU.

    That tensor cores of every shape add up in one order is observed, not promised, so it is tried out.
    """
    tilings = tilings_for(device, dtype)
    if not is_real_gpu(device) or len(tilings) == 1:
        return tilings
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 1024, generator=generator).to(dtype).to(device) for rows in (144, 272))
    results = [product(x, weight, None, torch.float32, tiling, gated=False).cpu() for tiling in tilings]
    return tuple(tiling for tiling, result in zip(tilings, results, strict=True) if result.equal(results[0]))
