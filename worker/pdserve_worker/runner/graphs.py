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

    def __init__(self, function: Callable[[Shape], Result], ops: Ops, *, uses_torch: bool = False) -> None:
        """The native ops record only their own calls, so with them a function that `uses_torch` is rerun."""
        self._function = function
        self._can_replay = not (uses_torch and ops.name == "native")
        self._graph = functools.lru_cache(_MOST_GRAPHS)(lambda shape: ops.capture(lambda: function(shape)))

    @property
    def count(self) -> int:
        return self._graph.cache_info().currsize

    def run(self, shape: Shape) -> Result:
        is_replayed = shape.is_graph and self._can_replay
        result: Result = self._graph(shape)() if is_replayed else self._function(shape)
        return result
