"""Runs experts: sorts their lines, multiplies twice, and sums each row's results."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pdserve_kernels.cuda.triton.activations import Gating
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.moe.routing import LinedRouting, Router
from pdserve_kernels.cuda.triton.moe.sums import SUM_WIDTH, sum_experts_kernel
from pdserve_kernels.cuda.triton.products.job import ENTRY, MANY_ROWS, Choices, Job, LineTiles, Product
from pdserve_kernels.cuda.triton.products.packing import Packer
from pdserve_kernels.cuda.triton.products.sorting import few_lines, sort_lines_kernel
from pdserve_kernels.cuda.triton.rowwise import rms_norm
from pdserve_kernels.interface import Experts, Norm, Routing
from pdserve_kernels.interface.moe import Addend, ready

_HEIGHTS = ((8, 16), (16, 32), (36, 64), (math.inf, 128))  # of tiles, up to each mean of lines for an expert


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
        self, x: Tensor, experts: PackedExperts, routing: Routing | None = None, *, residual: Addend = None
    ) -> Tensor:
        if routing is None:
            gated = experts.gate_up(Job(x, x.dtype, None, experts.gating, experts.gate_up_biases))
            return experts.down(Job(gated, x.dtype, ready(residual), None, experts.down_biases))
        result, terms = _terms(x, experts, routing, residual)
        rows, width = result.shape
        grid = (rows, -(-width // SUM_WIDTH.value))
        launch(sum_experts_kernel, grid, result, *terms, width, routing.experts.shape[1])
        return result

    def experts_and_norm(
        self, x: Tensor, experts: PackedExperts, routing: Routing, norm: Norm, *, residual: Addend = None
    ) -> tuple[Tensor, Tensor]:
        result, terms = _terms(x, experts, routing, residual)
        return result, rms_norm(result, norm, x.dtype, terms)


def _terms(
    x: Tensor, experts: PackedExperts, routing: Routing, residual: Addend
) -> tuple[Tensor, tuple[Any, ...]]:
    """Multiplies. Returns room for the rows' sums, and the first arguments of `sum_of_experts`."""
    places, tiles, unsorted = _lines(routing, experts, x.dtype)
    gated = experts.gate_up(
        Job(x, x.dtype, None, experts.gating, experts.gate_up_biases, tiles, places, unsorted=unsorted)
    )
    products = experts.down(
        Job(gated, x.dtype, None, None, experts.down_biases, tiles._replace(settled=True))
    )
    residual = ready(residual)
    routed = (products, places, routing.weights.contiguous())
    return x.new_empty(len(x), products.shape[1]), (
        routed,
        residual,
        0 if residual is None else residual.stride(0),
    )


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
