"""Orders logits for top-k and top-p without sorting them.

A token's *sort key* is one int64 that orders it by logit, then by lower column. No two are equal.

So the best tokens are those at or above some sort key, which takes no sort to find, and knows no ties.
"""

import triton
import triton.language as tl

_COLUMN_BITS = tl.constexpr(30)
_LAST_COLUMN = tl.constexpr(2**30 - 1)
BELOW_ALL = tl.constexpr(-(2**61))
ABOVE_ALL = tl.constexpr(2**61)


def tiling(columns: int) -> dict[str, int]:
    """One program walks a whole row, so it is as wide as its registers allow."""
    tile = min(4096, max(128, triton.next_power_of_2(columns)))
    return {"tile": tile, "num_warps": max(1, tile // 256)}


@triton.jit
def order_of(logit):
    """An int32 that sorts as the float does. NaN sorts as minus infinity."""
    bits = tl.where(logit == logit, logit, -float("inf")).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # equal for both zeros


@triton.jit
def sort_key_of(logit, column):
    return (order_of(logit).to(tl.int64) << _COLUMN_BITS) | (column ^ _LAST_COLUMN)


@triton.jit
def read(row, first, columns, tile):
    """A tile of logits, with minus infinity for NaN and beyond the row, and their sort keys."""
    column = first + tl.arange(0, tile)
    logit = tl.load(row + column, column < columns, -float("inf"))
    return tl.where(logit == logit, logit, -float("inf")), sort_key_of(logit, column)


@triton.jit
def column_of(sort_key):
    return (~sort_key & _LAST_COLUMN).to(tl.int32)


@triton.jit
def logit_of(sort_key):
    return float_of((sort_key >> _COLUMN_BITS).to(tl.int32))


@triton.jit
def float_of(order):
    size = tl.abs(order).to(tl.float32, bitcast=True)
    return tl.where(order < 0, -size, size)


@triton.jit
def best_in_lanes(row, columns, below, tile):
    """The highest sort key under `below` in each lane, which is every `tile`-th column."""
    best = tl.full([tile], BELOW_ALL, tl.int64)
    for first in tl.range(0, columns, tile, num_stages=3):
        _, sort_key = read(row, first, columns, tile)
        best = tl.where((sort_key > best) & (sort_key < below), sort_key, best)
    return best


@triton.jit
def weight_from(row, columns, floor, peak, temperature, tile):
    """The sum of `exp((logit - peak) / temperature)` over the sort keys from `floor` up."""
    total = tl.zeros([tile], tl.float32)
    for first in tl.range(0, columns, tile, num_stages=3):
        logit, sort_key = read(row, first, columns, tile)
        total += tl.where(sort_key >= floor, tl.exp((logit - peak) / temperature), 0.0)
    return tl.sum(total)


@triton.jit
def _count_from(row, columns, floor, tile):
    count = tl.zeros([tile], tl.int32)
    for first in tl.range(0, columns, tile, num_stages=3):
        _, sort_key = read(row, first, columns, tile)
        count += (sort_key >= floor).to(tl.int32)
    return tl.sum(count)


@triton.jit
def floor_of_best(row, columns, wanted, lane_best, tile):
    """A sort key with just `wanted` tokens from it up, by bisection. `wanted` is in [1, columns).

    It first bisects among each lane's best, which takes no pass over the row. That is the answer unless
    two of the wanted tokens share a lane, and otherwise a close lower bound.
    """
    floor, ceiling = tl.full([], BELOW_ALL, tl.int64), tl.max(lane_best) + 1
    low, high, count = floor, ceiling, tl.maximum(wanted, tile)
    while count != wanted:
        floor = (low + high) >> 1
        count = tl.sum((lane_best >= floor).to(tl.int32))
        low, high = tl.where(count > wanted, floor, low), tl.where(count > wanted, high, floor)

    low, high, count = floor, ceiling, _count_from(row, columns, floor, tile)
    while count != wanted:
        floor = (low + high) >> 1
        count = _count_from(row, columns, floor, tile)
        low, high = tl.where(count > wanted, floor, low), tl.where(count > wanted, high, floor)
    return floor
