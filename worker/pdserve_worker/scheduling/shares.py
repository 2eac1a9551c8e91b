"""Shares a worker between tenants, and a tenant's part between its requests.

A request with several choices arrives as several sequences. Together they count as one.
"""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from pdserve_worker.sequence import Sequence

RequestKey = tuple[str, float]  # the tenant, and when the request arrived


def request_of(sequence: Sequence) -> RequestKey:
    return sequence.request.tenant, sequence.request.arrived


def least_work_first(tokens: Mapping[Sequence, int]) -> list[Sequence]:
    """Orders sequences by the tokens that their tenant has left to prefill, and then their request."""
    tenants, requests = Counter[str](), Counter[RequestKey]()
    for sequence, count in tokens.items():
        tenants[sequence.request.tenant] += count
        requests[request_of(sequence)] += count
    return sorted(
        tokens, key=lambda each: (tenants[each.request.tenant], requests[request_of(each)], each.priority())
    )


class TenantUsage:
    """A set of sequences, counted by tenant and request."""

    def __init__(self) -> None:
        self._tenants = Counter[str]()
        self._requests: dict[str, dict[float, set[Sequence]]] = defaultdict(dict)

    def add(self, sequence: Sequence) -> None:
        tenant, arrived = request_of(sequence)
        self._tenants[tenant] += 1
        self._requests[tenant].setdefault(arrived, set()).add(sequence)

    def remove(self, sequence: Sequence) -> None:
        tenant, arrived = request_of(sequence)
        self._tenants[tenant] -= 1
        self._requests[tenant][arrived].remove(sequence)
        if not self._requests[tenant][arrived]:
            del self._requests[tenant][arrived]
        if not self._tenants[tenant]:
            del self._tenants[tenant], self._requests[tenant]

    def held_by(self, sequence: Sequence) -> tuple[int, int]:
        """How many its tenant has here, and how many its request."""
        tenant, arrived = request_of(sequence)
        count = self._tenants[tenant]
        return count, len(self._requests[tenant].get(arrived, ())) if count else 0

    def first_to_leave(self) -> Sequence:
        """The youngest sequence of the largest request of the largest tenant."""
        most = max(self._tenants.values())
        return _youngest_of_largest(
            [each for name, count in self._tenants.items() if count == most for each in self._of(name)]
        )

    def victim_for(self, waiting: Sequence) -> Sequence | None:
        """One that should make way for `waiting`, since its owner would still hold no fewer."""
        of_tenant, of_request = self.held_by(waiting)
        if max(self._tenants.values(), default=0) > of_tenant + 1:
            return self.first_to_leave()
        own = self._of(waiting.request.tenant)
        return _youngest_of_largest(own) if max(map(len, own), default=0) > of_request + 1 else None

    def has_other_tenant(self, sequence: Sequence) -> bool:
        return any(tenant != sequence.request.tenant for tenant in self._tenants)

    def beyond_share(self, waiting: Sequence, leaving: set[Sequence]) -> set[Sequence]:
        """The youngest of each owner that holds too many beside `waiting`, once `leaving` have left."""
        of_tenant, of_request = self.held_by(waiting)
        owners = [(each, of_request) for each in self._of(waiting.request.tenant)]
        owners += [
            (set().union(*self._of(tenant)), of_tenant)
            for tenant in self._tenants
            if tenant != waiting.request.tenant
        ]
        return {each for held, own in owners for each in sorted(held - leaving, key=Sequence.age)[own + 1 :]}

    def _of(self, tenant: str) -> list[set[Sequence]]:
        return list(self._requests.get(tenant, {}).values())


class WaitingQueue:
    """Holds waiting sequences by request, so that finding the next one does not visit every choice."""

    def __init__(self) -> None:
        self._requests: dict[RequestKey, list[Sequence]] = {}
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self._requests.setdefault(request_of(sequence), []), sequence, key=Sequence.priority)
        self._length += 1

    def remove(self, sequence: Sequence) -> None:
        self._requests[key := request_of(sequence)].remove(sequence)
        self._length -= 1
        if not self._requests[key]:
            del self._requests[key]

    def heads(self) -> Iterator[Sequence]:
        """Each request's first sequence."""
        return (sequences[0] for sequences in self._requests.values())


def _youngest_of_largest(requests: Iterable[set[Sequence]]) -> Sequence:
    largest = max(requests, key=lambda each: (len(each), next(iter(each)).request.arrived))
    return max(largest, key=Sequence.age)
