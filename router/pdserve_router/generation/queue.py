"""Bounds the choices that wait for their first token, wherever they wait.

Workers bound what they run, so under overload only this number could grow.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator

from pdserve_router.errors import ApiError
from pdserve_router.fleet.fleet import Fleet


class Queue:
    """Counts the choices that wait for their first token, and refuses requests when there are too many."""

    def __init__(self, fleet: Fleet, places_per_worker: int) -> None:
        self._fleet = fleet
        self._places_per_worker = places_per_worker
        self.length = 0
        self.holders: set[QueuePlaces] = set()

    def refuse_if_full(self, tenant: str, choices: int = 1) -> None:
        """One free place admits any number of choices, or small requests would starve large ones.

        Places that another request or tenant holds beyond what this one would hold count as free.
        """
        workers = self._fleet.count_ready("decode") + self._fleet.count_ready("colocated")
        places = self._places_per_worker * max(1, workers)
        if self.length < places or sum(min(len(each.held), choices) for each in self.holders) < places:
            return
        tenants = Counter[str]()
        for each in self.holders:
            tenants[each.tenant] += len(each.held)
        if sum(min(held, tenants[tenant] + 1) for held in tenants.values()) >= places:
            raise ApiError(
                f"the deployment is overloaded: all {places} places in its queue are taken",
                status=429,
                code="queue_full",
            )

    @contextlib.contextmanager
    def enter(self, tenant: str, choices: int) -> Iterator["QueuePlaces"]:
        self.refuse_if_full(tenant, choices)
        self.length += choices
        self.holders.add(places := QueuePlaces(self, tenant, choices))
        try:
            yield places
        finally:
            for choice in range(choices):
                places.leave(choice)


class QueuePlaces:
    """One request's places in the queue. Each choice leaves its own with its first token."""

    def __init__(self, queue: Queue, tenant: str, choices: int) -> None:
        self.tenant = tenant
        self.held = set(range(choices))
        self._queue = queue

    def leave(self, choice: int) -> None:
        if choice in self.held:
            self.held.remove(choice)
            self._queue.length -= 1
            if not self.held:
                self._queue.holders.remove(self)
