"""Runs experts: sorts their lines, multiplies twice, and sums each row's results."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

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
        self.normalised = WeakTensorKeyDictionary()  # of a result: its `next_norm`, and what that gave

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
        next_norm: Norm | None = None,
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
        terms = (
            (products, places, routing.weights.contiguous()),
            residual,
            0 if residual is None else residual.stride(0),
        )
        if next_norm is None:
            grid = (len(x), -(-width // SUM_WIDTH.value))
            launch(sum_experts_kernel, grid, result, *terms, width, routing.experts.shape[1])
        else:
            self.normalised[result] = next_norm, rms_norm(result, next_norm, x.dtype, terms)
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
