"""Runs callbacks in the order of simulated time."""

import heapq
import itertools
from collections.abc import Callable
from typing import TypeVarTuple

Arguments = TypeVarTuple("Arguments")


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []
        self._order = itertools.count()

    def call_at(self, when: float, callback: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        heapq.heappush(self._events, (when, next(self._order), callback, arguments))

    def run_until(self, end: float) -> None:
        while self._events and self._events[0][0] <= end:
            self.now, _, callback, arguments = heapq.heappop(self._events)
            callback(*arguments)
        self.now = end
