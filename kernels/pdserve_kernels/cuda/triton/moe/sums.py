"""Adds up each row's experts."""

import triton
import triton.language as tl

from pdserve_kernels.cuda.triton.chain import let_next_start, load_settled, wait_for_previous
from pdserve_kernels.cuda.triton.tiles import span

SUM_WIDTH = tl.constexpr(1024)


@triton.jit
def sum_of_experts(
    routed, residual, residual_stride, row, is_row, column, width, top: tl.constexpr, chained: tl.constexpr
):
    """`routed` has the lines' products, and each row's places and weights. Only the products wait."""
    products, places, weights = routed
    choices = ()
    for choice in tl.static_range(top):
        at = row * top + choice
        choices += ((load_settled(places + at, is_row), load_settled(weights + at, is_row)),)  # type: ignore[assignment]
    wait_for_previous(chained)
    inside, total = is_row & (column < width), (0 * (row + column)).to(tl.float32)
    for choice in tl.static_range(top):
        line, weight = choices[choice]  # type: ignore[var-annotated]
        product = tl.load(products + line.to(tl.int64) * width + column, inside & (line >= 0), 0.0)
        total += product.to(tl.float32) * tl.where(line >= 0, weight, 0.0)
    if residual is not None:
        total += tl.load(residual + row * residual_stride + column, inside, 0.0).to(tl.float32)
    return total


@triton.jit
def sum_experts_kernel(
    result, routed, residual, residual_stride, width, top: tl.constexpr, chained: tl.constexpr
):
    let_next_start(chained)
    row, column = tl.program_id(0).to(tl.int64), span(1, SUM_WIDTH)
    total = sum_of_experts(routed, residual, residual_stride, row, row >= 0, column, width, top, chained)
    tl.store(result + row * width + column, total, column < width)
