"""Splits the sums of a weight with too few outputs to fill the GPU.

The places depend on the weight alone, so they hold for every batch. In a small batch each split has a
program, which leaves its part in memory, and the last to end adds them up in order. In a large one, a program
takes them in turn.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.products.slabs import LONGEST_STEP

_LEAST_STEPS = 2
_MOST_SPLITS = 8
_ENOUGH_OUTPUTS = 264 * 64  # for two programs on each multiprocessor
_MOST_TILES = 2**10  # that programs share


@dataclass(frozen=True, slots=True)
class Splits:
    count: int
    inputs: int  # of each but the last
    arrivals: Tensor | None  # int32, a counter for each tile, which is zero between launches

    @classmethod
    def of(cls, outputs: int, inputs: int, device: torch.device) -> Self:
        """`outputs` counts those of all matrices of a stack."""
        steps = -(-inputs // LONGEST_STEP)
        each = -(-steps // max(1, min(_MOST_SPLITS, _ENOUGH_OUTPUTS // outputs, steps // _LEAST_STEPS)))
        count = -(-steps // each)
        return cls(
            count,
            each * LONGEST_STEP,
            torch.zeros(_MOST_TILES, dtype=torch.int32, device=device) if count > 1 else None,
        )

    def arguments(self, tiles: int, tile_values: int, shares: int) -> dict[str, Any]:
        """A tile has `shares` programs: one, or one for each split."""
        parts, arrivals = None, None
        if self.arrivals is not None:
            parts = self.arrivals.new_empty(tiles * shares * tile_values, dtype=torch.float32)
            arrivals = self.arrivals if shares > 1 else None
        return {"parts": parts, "arrivals": arrivals, "split_inputs": self.inputs, "splits": shares}


@triton.jit
def is_last_to_arrive(arrivals, splits: tl.constexpr):
    tl.debug_barrier()  # every thread has stored its share of the part
    is_last = tl.atomic_add(arrivals, 1, sem="acq_rel") == splits - 1
    tl.store(arrivals, 0, is_last)
    return is_last


@triton.jit
def sum_of_parts(parts, size: tl.constexpr, splits: tl.constexpr):
    total = tl.load(parts, cache_modifier=".cg")
    for split in tl.static_range(1, splits):
        total += tl.load(parts + split * size, cache_modifier=".cg")
    return total
