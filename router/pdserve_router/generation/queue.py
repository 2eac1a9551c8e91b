"""Bounds the choices that wait for their first token, wherever they wait.

Workers bound what they run, so under overload only this number could grow.
"""

import contextlib
from collections.abc import Iterator

from pdserve_router.errors import ApiError
from pdserve_router.fleet.fleet import Fleet
from pdserve_router.shared import Shared, Tally


class Queue:
    """Counts the choices that wait for their first token, and refuses requests when there are too many.

    All of a router's processes have one queue.
    """

    def __init__(self, fleet: Fleet, places_per_worker: int, shared: Shared) -> None:
        self._fleet = fleet
        self._places_per_worker = places_per_worker
        self._shared = shared
        self.choices, self.requests = shared.tally("queued choices"), shared.tally("queued requests")
        self.holders: set[QueuePlaces] = set()
        self._tenants: dict[str, Tally] = {}  # the places of each one that any process has seen
        self._introduce = shared.channel("queued tenant", str, self._places_of)

    @property
    def length(self) -> int:
        return self.choices.total

    def refuse_if_full(self, tenant: str, choices: int = 1) -> None:
        """One free place admits any number of choices, or small requests would starve large ones.

        Places that another request or tenant holds beyond what this one would hold count as free.
        """
        workers = self._fleet.count_ready("decode") + self._fleet.count_ready("colocated")
        places = self._places_per_worker * max(1, workers)
        if self.length < places:
            return
        if self.requests.elsewhere + sum(min(len(each.held), choices) for each in self.holders) < places:
            return
        own = self._tenants[tenant].total if tenant in self._tenants else 0
        if sum(min(held.total, own + 1) for held in self._tenants.values()) >= places:
            raise ApiError(
                f"the deployment is overloaded: all {places} places in its queue are taken",
                status=429,
                code="queue_full",
            )

    @contextlib.contextmanager
    def enter(self, tenant: str, choices: int) -> Iterator["QueuePlaces"]:
        self.refuse_if_full(tenant, choices)
        if tenant not in self._tenants:
            self._introduce(tenant)
        self.holders.add(places := QueuePlaces(self, self._places_of(tenant), choices))
        try:
            yield places
        finally:
            for choice in range(choices):
                places.leave(choice)

    def _places_of(self, tenant: str) -> Tally:
        return self._tenants.setdefault(tenant, self._shared.tally(f"queued choices of {tenant}"))


class QueuePlaces:
    """One request's places in the queue. Each choice leaves its own with its first token."""

    def __init__(self, queue: Queue, tenant: Tally, choices: int) -> None:
        self.held = set(range(choices))
        self._queue = queue
        self._tenant = tenant
        queue.requests.add(1)
        queue.choices.add(choices)
        tenant.add(choices)

    def leave(self, choice: int) -> None:
        if choice in self.held:
            self.held.remove(choice)
            self._queue.choices.add(-1)
            self._tenant.add(-1)
            if not self.held:
                self._queue.requests.add(-1)
                self._queue.holders.remove(self)
