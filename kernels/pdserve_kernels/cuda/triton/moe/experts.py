"""Runs experts: sorts their lines, multiplies twice, and sums each row's results."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.activations import Gating
from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.moe.routing import LinedRouting, Router
from pdserve_kernels.cuda.triton.products.job import ENTRY, MANY_ROWS, Choices, Job, LineTiles, Product
from pdserve_kernels.cuda.triton.products.packing import Packer
from pdserve_kernels.cuda.triton.products.sorting import few_lines, sort_lines_kernel
from pdserve_kernels.cuda.triton.tiles import span
from pdserve_kernels.interface import Experts, Routing
from pdserve_kernels.interface.moe import Addend, ready

_HEIGHTS = ((6, 16), (16, 32), (36, 64), (math.inf, 128))  # of tiles, up to each mean of lines for an expert
_SUM_WIDTH = tl.constexpr(1024)


@triton.jit
def sum_experts_kernel(
    products,
    places,
    weights,
    residual,
    result,
    residual_stride,
    width,
    top: tl.constexpr,
    chained: tl.constexpr,
):
    let_next_start(chained)
    wait_for_previous(chained)
    row, column = tl.program_id(0).to(tl.int64), span(1, _SUM_WIDTH)
    total = tl.zeros([_SUM_WIDTH], tl.float32)
    for choice in tl.static_range(top):
        line = tl.load(places + row * top + choice).to(tl.int64)
        product = tl.load(products + line * width + column, (column < width) & (line >= 0), 0.0)
        total += product.to(tl.float32) * tl.load(weights + row * top + choice, line >= 0, 0.0)
    if residual is not None:
        total += tl.load(residual + row * residual_stride + column, column < width, 0.0).to(tl.float32)
    tl.store(result + row * width + column, total, column < width)


@dataclass(frozen=True, slots=True)
class PackedExperts:
    count: int
    gate_up: Product
    down: Product
    gating: Gating
    gate_up_biases: Tensor | None
    down_biases: Tensor | None


class Moe(Router):
    """Implements `Ops.moe`."""

    def __init__(self, packer: Packer) -> None:
        self._packer = packer

    def pack(self, experts: Experts) -> PackedExperts:
        limit = None if experts.limit == math.inf else float(experts.limit)
        gating = Gating(experts.activation, limit, *map(float, experts.soft_limits or ()))
        biases = experts.biases
        return PackedExperts(
            len(experts.gate.values),
            self._packer(experts.gate, experts.up),
            self._packer(experts.down),
            gating,
            biases and torch.stack(biases[:2], dim=2).flatten(1),
            biases and biases[2].contiguous(),
        )

    def experts(
        self,
        x: Tensor,
        experts: PackedExperts,
        routing: Routing | None = None,
        *,
        residual: Addend = None,
    ) -> Tensor:
        places, tiles, unsorted = (None, None, None) if routing is None else _lines(routing, experts, x.dtype)
        gated = experts.gate_up(
            Job(x, x.dtype, None, experts.gating, experts.gate_up_biases, tiles, places, unsorted=unsorted)
        )
        addend = ready(residual) if routing is None else None
        tiles = tiles and tiles._replace(settled=True)
        products = experts.down(Job(gated, x.dtype, addend, None, experts.down_biases, tiles))
        if routing is None:
            return products
        residual = ready(residual)
        result = x.new_empty(len(x), width := products.shape[1])
        launch(
            sum_experts_kernel,
            (len(x), -(-width // _SUM_WIDTH.value)),
            *(products, places, routing.weights.contiguous(), residual, result),
            *(0 if residual is None else residual.stride(0), width, routing.experts.shape[1]),
        )
        return result


def _lines(
    routing: Routing, stack: PackedExperts, dtype: torch.dtype
) -> tuple[Tensor, LineTiles, Choices | None]:
    """The places and the tiles, and the choices if those are few enough to be sorted as rows are spread."""
    chosen, experts = routing.experts.contiguous(), stack.count
    (rows, top), lines = chosen.shape, chosen.numel()
    if rows == 1 and isinstance(routing, LinedRouting) and routing.count == experts:
        return routing.places, LineTiles(routing.entries, 1), None
    mean = (rows if rows <= MANY_ROWS else 2 * MANY_ROWS) * top / experts
    height = (
        1
        if rows == 1
        else next(height for most, height in _HEIGHTS if mean <= most or dtype == torch.float32)
    )
    places, entries = (
        chosen.new_empty(rows, top),
        chosen.new_empty(min(lines, lines // height + experts), ENTRY.value),
    )
    if rows > 1 and lines <= few_lines(top):
        return places, LineTiles(entries, height), Choices(chosen, experts)
    launch(sort_lines_kernel, (experts + 1,), chosen, places, entries, lines, len(entries), height)
    return places, LineTiles(entries, height), None
