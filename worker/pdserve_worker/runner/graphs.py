"""Replays passes from recordings, where Python's cost for each op would otherwise show."""

import functools
from collections.abc import Callable
from typing import Generic, TypeVar

from pdserve_kernels.interface import Ops
from pdserve_worker.runner.shapes import Shape

Result = TypeVar("Result")

_MOST_GRAPHS = 256  # more than padded replay ever has


class Graphs(Generic[Result]):
    """Runs `function` for a shape. A result is valid until the next run of any graph."""

    def __init__(self, function: Callable[[Shape], Result], ops: Ops) -> None:
        self._function = function
        self._graph = functools.lru_cache(_MOST_GRAPHS)(lambda shape: ops.capture(lambda: function(shape)))

    @property
    def count(self) -> int:
        return self._graph.cache_info().currsize

    def run(self, shape: Shape) -> Result:
        result: Result = self._graph(shape)() if shape.is_graph else self._function(shape)
        return result
