"""The tilings of `TiledProduct`, and which one suits a shape."""

import functools
from typing import Literal, NamedTuple

import torch

from pdserve_kernels.cuda.triton.launch import capability
from pdserve_kernels.cuda.triton.products.job import MANY_ROWS

Scaling = Literal["row", "block"]  # of FP8 weights and inputs


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    speed: float = 1.0  # of a full wave, against other tilings for as many rows
    least_rows: int = 0
    most_rows: int = 2**31
    transposed: bool = False  # the weight is the tall operand, which a few rows could not fill
    persistent: bool = False  # a program takes many tiles, and loads the next while it stores the last
    copy_engine: bool = True
    in_blocks: bool = False  # each step's inputs are summed on their own, which gives other bits

    @property
    def tail(self) -> int:
        """What the wide side has beyond a power of two. Stacks and groups take no such tiling."""
        wide = self.rows if self.transposed else self.outputs
        return wide - (1 << wide.bit_length() - 1)


# Measured on an H200. Up to 128 rows memory sets the pace, and beyond them the tensor cores do.
_HOPPER = (
    Tiling(128, 256, 64, 8, 4, 1.0, 129, persistent=True),
    Tiling(128, 128, 64, 4, 5, 0.94, 129, MANY_ROWS, persistent=True),
    Tiling(192, 128, 64, 8, 5, 0.87, 192, 768, transposed=True),
    Tiling(160, 128, 64, 8, 3, 0.82, 160, 160, transposed=True),
    Tiling(64, 192, 64, 4, 7, 0.74, 129, 384),
    Tiling(128, 128, 64, 4, 3, 1.0, 65, 128),
    Tiling(128, 64, 64, 4, 8, 0.72, 65),
    Tiling(64, 128, 64, 4, 4, 1.0, 33, 64),
    Tiling(64, 128, 64, 4, 8, 0.73, 65, 256),
    Tiling(64, 64, 128, 4, 6, 0.6, 33, 192),
    Tiling(64, 32, 256, 4, 4, 0.55, 33, 64),
    Tiling(32, 128, 64, 4, 5, 1.0, 17, 32, transposed=True),
    Tiling(32, 64, 128, 4, 5, 0.9, 17, 32, transposed=True),
    Tiling(32, 32, 256, 4, 6, 0.8, 17, 32),
    Tiling(16, 128, 128, 4, 3, 1.0, 0, 16, transposed=True),
    Tiling(16, 64, 128, 4, 5, 0.9, 0, 16, transposed=True),
    Tiling(16, 32, 256, 4, 6, 0.8, 0, 16, copy_engine=False),
)
# All have a side of at least 64, so that all take the same kind of instruction.
_FP8: dict[Scaling, tuple[Tiling, ...]] = {
    "row": (
        Tiling(128, 256, 128, 8, 4, 1.0, 129, persistent=True),
        Tiling(128, 128, 128, 4, 5, 0.9, 129, MANY_ROWS, persistent=True),
        Tiling(128, 64, 128, 4, 8, 0.62, 65, MANY_ROWS),
        Tiling(64, 128, 128, 4, 4, 1.0, 33, 64),
        Tiling(64, 64, 256, 4, 6, 0.6, 33, 192),
        Tiling(32, 128, 128, 4, 5, 1.0, 17, 32, transposed=True),
        Tiling(32, 64, 256, 4, 8, 0.85, 17, 32, transposed=True),
        Tiling(16, 128, 256, 4, 3, 1.0, 0, 16, transposed=True),
        Tiling(16, 64, 256, 4, 8, 0.85, 0, 16, transposed=True),
    ),
    # For the few weights and results that Hopper's own kernels cannot take.
    "block": (Tiling(128, 128, 128, 8, 5, 1.0, 33), Tiling(16, 64, 128, 4, 6, 0.2, 0, 32, transposed=True)),
}
NARROW = (
    Tiling(128, 128, 128, 8, 3, 1.0, 1025, in_blocks=True),
    Tiling(64, 64, 128, 4, 3, 0.6, in_blocks=True),
    Tiling(64, 32, 128, 4, 6, 0.4, in_blocks=True),
)
_ANY_GPU = (
    Tiling(128, 128, 64, 8, 3, 1.0, 65),
    Tiling(64, 64, 64, 4, 4, 0.6, 17),
    Tiling(16, 32, 128, 4, 5, 1.0, 0, 16),
)
_FLOAT32 = (Tiling(32, 64, 16, 4, 3),)
_INTERPRETED = (Tiling(128, 256, 256, 4, 1, 1.0, 65), Tiling(64, 256, 256, 4, 1, 1.0, 0, 64))
_INTERPRETED_FP8 = (Tiling(128, 128, 128, 4, 1),)


def tilings_for(
    device: torch.device, dtype: torch.dtype, scaling: Scaling | None = None
) -> tuple[Tiling, ...]:
    """Takes the dtype of the activations."""
    if device.type == "cpu":
        return _INTERPRETED_FP8 if scaling else _INTERPRETED
    if scaling:
        return _FP8[scaling]
    if dtype == torch.float32:
        return _FLOAT32
    return _HOPPER if capability(device) == 90 else _ANY_GPU


@functools.lru_cache(4096)
def choose(tilings: tuple[Tiling, ...], rows: int, outputs: int, groups: int, multiprocessors: int) -> Tiling:
    """The fastest, given how much of its tiles and of its last wave is wasted."""

    def merit(tiling: Tiling) -> tuple[bool, float]:
        tiles = -(-rows // tiling.rows) * groups * -(-outputs // (groups * tiling.outputs))
        waves = max(1, -(-tiles // multiprocessors))
        suits = tiling.least_rows <= rows <= tiling.most_rows
        return suits, tiling.speed / (waves * tiling.rows * tiling.outputs)

    return max((tiling for tiling in tilings if groups == 1 or not tiling.tail), key=merit)


@functools.cache
def choose_for_stack(tilings: tuple[Tiling, ...], height: int) -> Tiling:
    """The lowest that holds a tile of lines. A stack has tiles enough for the widest."""
    fitting = (tiling for tiling in tilings if tiling.rows >= height and not tiling.tail)
    return min(fitting, key=lambda tiling: (tiling.rows, -tiling.outputs))
