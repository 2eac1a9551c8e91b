"""Replays passes from recordings, where Python's cost for each op would otherwise show."""

import functools
from collections.abc import Callable
from typing import Generic, TypeVar

from pdserve_kernels.interface import Ops
from pdserve_worker.runner.shapes import Shape

Result = TypeVar("Result")

_MOST_GRAPHS = 256  # more than padded replay ever has


def records_torch(ops: Ops) -> bool:
    """The native ops record only their own calls."""
    return ops.name != "native"


class Graphs(Generic[Result]):
    """Runs `function` for a shape. A result is valid until the next run of any graph."""

    def __init__(self, function: Callable[[Shape], Result], ops: Ops, *, uses_torch: bool = False) -> None:
        """A function that `uses_torch` is rerun unless the ops record that too."""
        self._function = function
        self._can_replay = records_torch(ops) or not uses_torch
        self._graph = functools.lru_cache(_MOST_GRAPHS)(lambda shape: ops.capture(lambda: function(shape)))

    @property
    def count(self) -> int:
        return self._graph.cache_info().currsize

    def run(self, shape: Shape) -> Result:
        is_replayed = shape.is_graph and self._can_replay
        result: Result = self._graph(shape)() if is_replayed else self._function(shape)
        return result
