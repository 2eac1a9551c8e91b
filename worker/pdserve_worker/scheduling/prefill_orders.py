"""Orders prompts for prefill, fairly between their owners."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from pdserve_worker.scheduling.owners import Owner, TokenLedger, owners_of
from pdserve_worker.sequence import Sequence


class PrefillOrders(NamedTuple):
    by_age: list[Sequence]
    by_work: list[Sequence]


def prefill_orders(tokens: Mapping[Sequence, int], ledger: TokenLedger) -> PrefillOrders:
    """Orders sequences twice: oldest first, and by the `tokens` that their owners have left to prefill.

    Both orders start with the tenant that has been served the least.
    """
    # A sender's sequences have all owners but the last alike.
    by_sender = defaultdict[tuple[object, ...], list[Sequence]](list)
    for each in tokens:
        request = each.request
        by_sender[
            request.tenant, request.tenant_priority, request.address, request.user, request.priority
        ].append(each)
    paths = {owners_of(group[0]): group for group in by_sender.values()}
    ledger.settle({owners[0] for owners in paths})
    work, requests = Counter[tuple[Owner, ...]](), Counter[float]()
    for owners, group in paths.items():
        for each in group:
            requests[each.request.arrived] += tokens[each]
        total = sum(map(tokens.__getitem__, group))
        for depth in range(1, len(owners)):
            work[owners[:depth]] += total
    ages, sizes = {}, {}
    for owners, group in paths.items():
        turn = owners[0].rank, ledger.leads[group[0].request.tenant]
        shares = [
            number for at in range(len(owners) - 1) for number in (owners[at].rank, work[owners[: at + 1]])
        ]
        for each in group:
            ages[each] = *turn, owners[-1].rank, *each.priority()
            sizes[each] = *turn, *shares, owners[-1].rank, requests[each.request.arrived]
    by_age = sorted(tokens, key=ages.__getitem__)
    by_work = sorted(by_age, key=sizes.__getitem__)
    return PrefillOrders(by_age, by_work)
