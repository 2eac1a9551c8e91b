"""Bounds the choices that wait for their first token, wherever they wait.

Workers bound what they run, so under overload only this number could grow.
"""

import contextlib
import zlib
from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from pdserve_router.errors import ApiError
from pdserve_router.fleet.fleet import Fleet
from pdserve_router.shared import Shared, Tally
from pdserve_router.tenants import Sender

_CHEAP_BODY_BYTES = 256 << 10
_CLIENT_TALLIES = 4096  # clients choose their names, so those with one hash share a count between processes
_UNKNOWN = "?"  # no digest equals it


class _Tenant(NamedTuple):
    id: str
    priority: int


class Queue:
    """Counts the choices that wait for their first token, and refuses requests when there are too many.

    All of a router's processes have one queue.
    """

    def __init__(self, fleet: Fleet, places_per_worker: int, shared: Shared) -> None:
        self._fleet = fleet
        self._places_per_worker = places_per_worker
        self._shared = shared
        self._choices = shared.tally("queued choices")
        self._holders: set[QueuePlaces] = set()
        self._tenants: dict[_Tenant, Tally] = {}  # the places of each one that any process has seen
        self._introduce = shared.channel("queued tenant", _Tenant, self._of_tenant)

    @property
    def length(self) -> int:
        return self._choices.total

    def refuse_if_full(self, sender: Sender, choices: int = 1) -> None:
        """One free place admits any number of choices, or small requests would starve large ones."""
        workers = self._fleet.count_ready("decode") + self._fleet.count_ready("colocated")
        places = self._places_per_worker * max(1, workers)
        if self.length >= places and not self._is_owed(sender, choices, self._tenant_share(sender, places)):
            raise ApiError(
                f"the deployment is overloaded: all {places} places in its queue are taken",
                status=429,
                code="queue_full",
            )

    def refuse_unread(self, sender: Sender, body_bytes: int | None) -> None:
        """Refuses before the body is read, at next to no cost, unless the body's `user` may well matter."""
        if (body_bytes or _CHEAP_BODY_BYTES) < _CHEAP_BODY_BYTES or any(
            each.sender.user and each.sender.address == sender.address for each in self._holders
        ):
            sender = sender._replace(user=_UNKNOWN)
        self.refuse_if_full(sender)

    @contextlib.contextmanager
    def enter(self, sender: Sender, choices: int) -> Iterator["QueuePlaces"]:
        self.refuse_if_full(sender, choices)
        if (tenant := _Tenant(sender.tenant, sender.tenant_priority)) not in self._tenants:
            self._introduce(tenant)
        tallies = [self._choices, self._of_tenant(tenant), self._of_client(sender)]
        places = QueuePlaces(sender, choices, tallies, self._holders)
        try:
            yield places
        finally:
            for choice in range(choices):
                places.leave(choice)

    def _tenant_share(self, sender: Sender, places: int) -> int:
        """Places of a lower priority count as free, and those of a higher one as gone."""
        equals = []
        for (tenant, priority), held in self._tenants.items():
            if priority > sender.tenant_priority:
                places -= held.total
            elif priority == sender.tenant_priority and tenant != sender.tenant:
                equals.append(held.total)
        return _share(places, equals)

    def _is_owed(self, sender: Sender, choices: int, places: int) -> bool:
        """Divides the tenant's places between its addresses, their users, and last a user's requests."""
        holders = [
            (each.sender, len(each.held)) for each in self._holders if each.sender.tenant == sender.tenant
        ]
        tally = self._tenants.get(_Tenant(sender.tenant, sender.tenant_priority))
        elsewhere = tally.elsewhere if tally else 0  # other processes tell only whether they are the sender's
        own_elsewhere = min(elsewhere, self._of_client(sender).elsewhere)
        holders += [(sender, 1)] * own_elsewhere + [(Sender(address=_UNKNOWN), elsewhere - own_elsewhere)]
        for owner in attrgetter("address"), attrgetter("user"):
            held = Counter[str]()
            for holder, count in holders:
                held[owner(holder)] += count
            if held.total() < places:
                return True
            held.pop(owner(sender), 0)
            places = _share(places, list(held.values()))
            holders = [each for each in holders if owner(each[0]) == owner(sender)]
        return sum(min(count, choices) for _, count in holders) < places

    def _of_tenant(self, tenant: _Tenant) -> Tally:
        return self._tenants.setdefault(tenant, self._shared.tally(f"queued by {tenant}"))

    def _of_client(self, sender: Sender) -> Tally:
        return self._shared.tally(f"queued by client {zlib.crc32(repr(sender).encode()) % _CLIENT_TALLIES}")


class QueuePlaces:
    """One request's places in the queue. Each choice leaves its own with its first token."""

    def __init__(
        self, sender: Sender, choices: int, tallies: list[Tally], holders: set["QueuePlaces"]
    ) -> None:
        self.sender = sender
        self.held = set(range(choices))
        self._tallies = tallies
        self._holders = holders
        holders.add(self)
        for tally in tallies:
            tally.add(choices)

    def leave(self, choice: int) -> None:
        if choice in self.held:
            self.held.remove(choice)
            for tally in self._tallies:
                tally.add(-1)
            if not self.held:
                self._holders.remove(self)


def _share(places: int, others: list[int]) -> int:
    """What is left for one more, if none of `others` may keep more than it gets."""
    for index, held in enumerate(sorted(others)):
        if held > (share := places // (len(others) - index + 1)):
            return share
        places -= held
    return places
