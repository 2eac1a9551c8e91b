"""Replays small steps from recordings, where Python's cost for each op would otherwise show."""

import functools
from collections.abc import Callable
from typing import TypeVar

from pdserve_kernels._ops import Ops
from pdserve_worker._buffers import BatchShape

Result = TypeVar("Result")

_MOST_ROWS = 64
_MOST_GRAPHS = 128


def replayed(ops: Ops, function: Callable[[BatchShape], Result]) -> Callable[[BatchShape], Result]:
    """A result is valid until the next call of any replayed function."""

    @functools.lru_cache(_MOST_GRAPHS)
    def graph(shape: BatchShape) -> Callable[[], Result]:
        return ops.capture(lambda: function(shape))

    return lambda shape: graph(shape)() if shape.rows <= _MOST_ROWS else function(shape)
