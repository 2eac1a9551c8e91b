"""Bounds the choices that wait for their first token, wherever they wait.

Workers bound what they run, so under overload only this number could grow.
"""

import contextlib
from collections.abc import Iterator

from pdserve_router.errors import ApiError
from pdserve_router.fleet.fleet import Fleet


class Queue:
    """Counts the choices that wait for their first token, and refuses requests when there are too many."""

    def __init__(self, fleet: Fleet, places_per_worker: int) -> None:
        self._fleet = fleet
        self._places_per_worker = places_per_worker
        self.length = 0

    def refuse_if_full(self) -> None:
        """One free place admits any number of choices, or small requests would starve large ones."""
        workers = self._fleet.count_ready("decode") + self._fleet.count_ready("colocated")
        places = self._places_per_worker * max(1, workers)
        if self.length >= places:
            raise ApiError(
                f"the deployment is overloaded: all {places} places in its queue are taken",
                status=429,
                code="queue_full",
            )

    @contextlib.contextmanager
    def enter(self, choices: int) -> Iterator["QueuePlaces"]:
        self.refuse_if_full()
        self.length += choices
        places = QueuePlaces(self, choices)
        try:
            yield places
        finally:
            for choice in range(choices):
                places.leave(choice)


class QueuePlaces:
    """One request's places in the queue. Each choice leaves its own with its first token."""

    def __init__(self, queue: Queue, choices: int) -> None:
        self._queue = queue
        self._held = set(range(choices))

    def leave(self, choice: int) -> None:
        if choice in self._held:
            self._held.remove(choice)
            self._queue.length -= 1
