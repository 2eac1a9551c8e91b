"""Names the owners of a sequence, who share a worker: its tenant, its client and its request.

Each part is divided only among its own members, so no choice of `user` or `priority` enlarges it.
A request with several choices arrives as several sequences. Together they count as one.
"""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from pdserve_worker.sequence import Sequence

RequestKey = tuple[str, float]  # the tenant, and when the request arrived


class Owner(NamedTuple):
    """One of those who divide a part. A lower rank takes all that it needs, and equal ranks share equally."""

    rank: int
    name: str | float


def request_of(sequence: Sequence) -> RequestKey:
    return sequence.request.tenant, sequence.request.arrived


def client_of(sequence: Sequence) -> tuple[str, str, str]:
    return sequence.request.tenant, sequence.request.address, sequence.request.user


def owners_of(sequence: Sequence) -> tuple[Owner, ...]:
    """From the tenant down to the request.

    A request may put itself behind all of its tenant's others, but ahead of only its own client's.
    """
    request = sequence.request
    return (
        Owner(-request.tenant_priority, request.tenant),
        Owner(max(request.priority, 0), ""),
        Owner(0, request.address),
        Owner(0, request.user),
        Owner(request.priority, request.arrived),
    )


class TokenLedger:
    """Counts how many tokens each tenant has been served ahead of the least served.

    A lead is capped, so a tenant that was alone for a while is not shut out when others come.
    """

    def __init__(self, max_lead: int) -> None:
        self.leads = Counter[str]()
        self._max_lead = max_lead

    def charge(self, sequence: Sequence, tokens: int) -> None:
        self.leads[sequence.request.tenant] += tokens

    def settle(self, tenants: Collection[Owner]) -> None:
        """Counts from the least served of those who compete now."""
        first = min(tenants, default=Owner(0, ""))
        least = min((self.leads[str(name)] for rank, name in tenants if rank == first.rank), default=0)
        self.leads = Counter(
            {name: min(lead - least, self._max_lead) for name, lead in self.leads.items() if lead > least}
        )
