"""Shares a decode batch between owners: who is admitted next, and who makes way."""

import bisect
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

from pdserve_worker.scheduling.owners import Owner, TokenLedger, client_of, owners_of
from pdserve_worker.sequence import Sequence

_LEAD_PER_SEQUENCE = 16  # tokens


class _Part:
    """The sequences of one owner, in order, and the parts into which they divide."""

    def __init__(self) -> None:
        self.sequences: list[Sequence] = []
        self.parts: dict[Owner, _Part] = {}

    def add(self, sequence: Sequence, order: Callable[[Sequence], tuple[Any, ...]]) -> None:
        part = self
        for owner in owners_of(sequence):
            part = part.parts.get(owner) or part.parts.setdefault(owner, _Part())
            bisect.insort(part.sequences, sequence, key=order)

    def remove(self, sequence: Sequence) -> None:
        for owner, own, siblings in self.path(sequence):
            own.sequences.remove(sequence)
            if not own.sequences:
                del siblings[owner]

    def path(self, sequence: Sequence) -> Iterator[tuple[Owner, "_Part", dict[Owner, "_Part"]]]:
        """Each of its owners, with that owner's part and all the parts of that level."""
        part = self
        for owner in owners_of(sequence):
            siblings, part = part.parts, part.parts.get(owner, _NOTHING)
            yield owner, part, siblings


_NOTHING = _Part()


def _surplus(holder: Owner, held: int, waiter: Owner, waiter_holds: int) -> int:
    """How many of its sequences `holder` has beyond its fair share, while `waiter` wants one more."""
    if holder.rank == waiter.rank:
        return max(0, held - waiter_holds - 1)
    return held if holder.rank > waiter.rank else 0


def _weight(part: _Part, lead: int) -> int:
    """An owner that is ahead in tokens counts as holding more, up to twice, until the others catch up."""
    return len(part.sequences) + min(len(part.sequences), lead // _LEAD_PER_SEQUENCE)


def _youngest(part: _Part) -> tuple[float, str]:
    return part.sequences[-1].age()


def _last(parts: Mapping[Owner, _Part]) -> Owner:
    """The owner that gives way first: of the latest rank, then the largest, then the youngest."""
    return max(parts, key=lambda each: (each.rank, len(parts[each].sequences), _youngest(parts[each])))


def _first_to_leave(part: _Part) -> Sequence:
    return _first_to_leave(part.parts[_last(part.parts)]) if part.parts else part.sequences[-1]


class TenantUsage:
    """A set of sequences, counted by their owners."""

    def __init__(self, ledger: TokenLedger) -> None:
        self.whole = _Part()
        self.ledger = ledger

    def add(self, sequence: Sequence) -> None:
        self.whole.add(sequence, Sequence.age)

    def remove(self, sequence: Sequence) -> None:
        self.whole.remove(sequence)

    def first_to_leave(self) -> Sequence:
        """The one that gives up its pages when they run out."""
        parts, leads = self.whole.parts, self.ledger.leads
        last = max(
            parts,
            key=lambda each: (each.rank, _weight(parts[each], leads[str(each.name)]), _youngest(parts[each])),
        )
        return _first_to_leave(parts[last])

    def has_other_client(self, sequence: Sequence) -> bool:
        client = client_of(sequence)
        return any(client_of(each) != client for part in self.whole.parts.values() for each in part.sequences)

    def victim_for(self, waiting: Sequence) -> Sequence | None:
        """The first that should make way for `waiting`."""
        for owner, weight, siblings in self._levels(waiting):
            if siblings:
                last = _last(siblings)
                if _surplus(last, len(siblings[last].sequences), owner, weight):
                    return _first_to_leave(siblings[last])
        return None

    def beyond_share(self, waiting: Sequence, leaving: set[Sequence]) -> set[Sequence]:
        """All that should make way for `waiting`, once `leaving` have left."""
        beyond = set[Sequence]()
        for owner, weight, siblings in self._levels(waiting):
            for other, part in siblings.items():
                held = [each for each in part.sequences if each not in leaving] if leaving else part.sequences
                if surplus := _surplus(other, len(held), owner, weight):
                    beyond.update(held[-surplus:])
        return beyond

    def _levels(self, sequence: Sequence) -> Iterator[tuple[Owner, int, dict[Owner, _Part]]]:
        lead = self.ledger.leads[sequence.request.tenant]
        for owner, own, siblings in self.whole.path(sequence):
            yield owner, _weight(own, lead if siblings is self.whole.parts else 0), siblings


def _contenders(
    waiting: _Part, held: _Part, favoured: Sequence | None, skipped: Container[str]
) -> Mapping[Owner, _Part]:
    """Of a client's many requests, only the oldest of the first rank that holds nothing can be next."""
    if next(iter(waiting.parts.values())).parts or len(waiting.parts) == 1:
        return waiting.parts
    rank = min(waiting.parts).rank
    for each in waiting.sequences:
        oldest = Owner(rank, each.request.arrived)
        if each.request.priority == rank and oldest not in held.parts and each.source not in skipped:
            owners = [oldest, owners_of(favoured)[-1]] if favoured else [oldest]
            return {owner: waiting.parts[owner] for owner in owners if owner in waiting.parts}
    return waiting.parts


class _Claim(NamedTuple):
    sequence: Sequence
    is_owed: bool  # another holds more than its share beside it


class WaitingQueue:
    """Holds waiting sequences by their owners, so that finding the next one does not visit every choice."""

    def __init__(self) -> None:
        self._whole = _Part()
        self._length = 0
        self.sources = Counter[str]()  # how many wait for each

    def __len__(self) -> int:
        return self._length

    def add(self, sequence: Sequence) -> None:
        self._whole.add(sequence, Sequence.priority)
        self._length += 1
        self.sources[sequence.source] += 1

    def remove(self, sequence: Sequence) -> None:
        self._whole.remove(sequence)
        self._length -= 1
        self.sources -= Counter([sequence.source])

    def heads(self) -> list[Sequence]:
        """Each request's first sequence."""
        parts = list(self._whole.parts.values())
        while parts and parts[0].parts:
            parts = [inner for part in parts for inner in part.parts.values()]
        return [part.sequences[0] for part in parts]

    def choose(
        self,
        active: TenantUsage,
        *,
        favoured: Sequence | None,
        passed: Sequence | None,
        skipped: Container[str] = (),
    ) -> Sequence:
        """The next to be admitted. At each level, the owner that is owed a place or holds least goes first.

        Among tenants who hold equally many, it is the one that has been served the fewest tokens.
        The client of `passed` is left out, unless no other waits. So are the `skipped` sources, never all.
        """
        active.ledger.settle(self._whole.parts)

        def first(waiting: _Part, held: _Part, leads: Mapping[str, int]) -> _Claim | None:
            if not waiting.parts:
                head = next((each for each in waiting.sequences if each.source not in skipped), None)
                if head is None or (passed and client_of(head) == client_of(passed)):
                    return None
                return _Claim(head, False)
            last, claims = _last(held.parts) if held.parts else None, []
            for owner, part in _contenders(waiting, held, favoured, skipped).items():
                own = held.parts.get(owner, _NOTHING)
                if (inner := first(part, own, {})) is not None:
                    sequence, lead = inner.sequence, leads.get(inner.sequence.request.tenant, 0)
                    count = _weight(own, lead)
                    is_owed = inner.is_owed or bool(
                        last and _surplus(last, len(held.parts[last].sequences), owner, count)
                    )
                    share = owner.rank, not is_owed, count, sequence is not favoured
                    tie = lead, sequence.request.priority, sequence.priority()
                    claims.append(((share, tie), _Claim(sequence, is_owed)))
            return min(claims, key=lambda each: each[0])[1] if claims else None

        claim = first(self._whole, active.whole, active.ledger.leads)
        chosen = claim.sequence if claim else passed
        assert chosen is not None
        return chosen
