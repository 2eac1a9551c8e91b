"""Runs experts: groups their rows, activates between the products, and sums the results."""

import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.activations import gelu
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.linear import Grouping, partial_products, sum_products, summed
from pdserve_kernels.cuda.triton.moe.routing import Router
from pdserve_kernels.cuda.triton.tiles import patches, span
from pdserve_kernels.interface import Experts, Routing

_LINES_AT_ONCE = tl.constexpr(1024)


@triton.jit(do_not_specialize=["lines"])
def group_lines_kernel(chosen, order, starts, lines):
    """A stable counting sort, with a program for each expert. It leaves out those beyond the stack."""
    expert, lane = tl.program_id(0), tl.arange(0, _LINES_AT_ONCE)
    earlier = tl.zeros([_LINES_AT_ONCE], tl.int32)
    for first in range(0, lines, _LINES_AT_ONCE):
        choice = tl.load(chosen + first + lane, first + lane < lines, -1)
        earlier += ((choice >= 0) & (choice < expert)).to(tl.int32)
    place = tl.sum(earlier)
    tl.store(starts + expert, place)
    if expert < tl.num_programs(0) - 1:  # the last program only marks the end
        for first in range(0, lines, _LINES_AT_ONCE):
            takes = (tl.load(chosen + first + lane, first + lane < lines, -1) == expert).to(tl.int32)
            tl.store(order + place + tl.cumsum(takes, 0) - 1, first + lane, takes != 0)
            place += tl.sum(takes)


@triton.jit
def _softly_limited(x, limit):
    """`limit * tanh(x / limit)`. Near zero, where the quotient would cancel, a series takes over."""
    x /= limit
    square = x * x
    series = x * (1 - square * (1 / 3 - square * (2 / 15 - square * (17 / 315))))
    return limit * tl.where(square < 0.04, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit(do_not_specialize=["gate_splits", "up_splits", "lines"])
def swiglu_kernel(
    gates,
    ups,
    result,
    gate_splits,
    up_splits,
    lines,
    width,
    limit,
    soft_gate_limit,  # None for plain SwiGLU
    soft_up_limit,
    activation: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
):
    line, column = span(0, tile_rows)[:, None], span(1, tile_width)[None, :]
    inside = (line < lines) & (column < width)
    gate = summed(gates, gate_splits, lines, width, line, column, inside)
    up = summed(ups, up_splits, lines, width, line, column, inside)
    gate = tl.where(gate > limit, limit, gate)  # unlike `tl.minimum`, this keeps NaN
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if soft_gate_limit is not None:
        opened = (
            _softly_limited(gate, soft_gate_limit) * tl.sigmoid(gate) * _softly_limited(up, soft_up_limit)
        )
    elif activation == "gelu":
        opened = gelu(gate) * up
    elif activation == "swigluoai":
        opened = gate * tl.sigmoid(1.702 * gate) * (up + 1)
    else:
        opened = gate * tl.sigmoid(gate) * up
    tl.store(result + line * width + column, opened, inside)


class Moe(Router):
    """Implements `Ops.moe`."""

    def pack(self, experts: Experts) -> Experts:
        return experts

    def experts(
        self, x: Tensor, experts: Experts, routing: Routing | None = None, *, residual: Tensor | None = None
    ) -> Tensor:
        count = len(experts.gate.values)
        if routing is not None:
            routing = Routing(routing.experts.contiguous(), routing.weights.contiguous())
        grouping = None if routing is None else _group_lines(routing.experts, count)
        gate_bias, up_bias, down_bias = experts.biases or (None, None, None)
        gates = partial_products(x, experts.gate, grouping, biases=gate_bias)
        ups = partial_products(x, experts.up, grouping, biases=up_bias)
        _, lines, width = gates.shape
        activated = x.new_empty(lines, width)
        grid, tiles = patches(lines, width)
        launch(
            swiglu_kernel,
            grid,
            *(gates, ups, activated, len(gates), len(ups), lines, width, float(experts.limit)),
            *((None, None) if experts.soft_limits is None else map(float, experts.soft_limits)),
            experts.activation,
            **tiles,
        )
        products = partial_products(activated, experts.down, grouping, biases=down_bias)
        return sum_products(x, products, routing, count, residual)


def _group_lines(chosen: Tensor, experts: int) -> Grouping:
    lines = chosen.numel()
    grouping = Grouping(chosen.new_empty(lines), chosen.new_empty(experts + 1))
    launch(group_lines_kernel, (experts + 1,), chosen, *grouping, lines)
    return grouping
