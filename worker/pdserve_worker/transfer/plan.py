"""Plans which bytes go where, as a pure function of the two workers' layouts."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pdserve_api.layout import StateLayout
from pdserve_api.wire import Inbox
from pdserve_worker.transfer.interface import DESTINATION, LENGTH, SOURCE, Pieces, as_pieces, bytes_in

_SCOPES = (False, True)  # pages, and then slots

_NO_PIECES = as_pieces([])

_Head = tuple[str, int]  # a component's label, and a head counted over the whole model


class Route(NamedTuple):
    """What one rank sends to one other."""

    inbox: Inbox
    runs: list[Pieces]  # for each state pool, with offsets within one page or slot


def plan_routes(senders: Sequence[StateLayout], sender: int, receivers: Sequence[Inbox]) -> list[Route]:
    """The routes of one of `senders`, which together hold a whole request.

    Where several hold copies of a head, the receivers take turns among them.
    """
    routes = [Route(inbox, []) for inbox in receivers]
    for request in _SCOPES:
        holders: dict[_Head, list[int]] = defaultdict(list)
        for index, layout in enumerate(senders):
            for head, _, _ in _heads(layout, request):
                holders[head].append(index)
        sources = {head: offset for head, offset, _ in _heads(senders[sender], request)}
        for turn, (inbox, runs) in enumerate(routes):
            pieces = as_pieces(
                (sources[head], offset, length)
                for head, offset, length in _heads(inbox.layout, request)
                if holders[head][turn % len(holders[head])] == sender
            )
            runs.append(merged(pieces))
    return [route for route in routes if any(map(len, route.runs))]


def plan_pieces(
    route: Route, origins: Sequence[tuple[int, int]], sources: list[list[int]], destinations: list[list[int]]
) -> Pieces:
    """For each state pool, `origins` has the sender's offset and unit size, and the others list units."""
    inbox, parts = route.inbox, [_NO_PIECES]
    targets = [(inbox.pages.offset, inbox.layout.page_bytes), (inbox.slots.offset, inbox.layout.slot_bytes)]
    for runs, (origin, origin_size), (target, target_size), ours, theirs in zip(
        route.runs, origins, targets, sources, destinations, strict=True
    ):
        if len(runs) and ours:
            starts = as_pieces(
                (origin + source * origin_size, target + destination * target_size, 0)
                for source, destination in zip(ours, theirs, strict=True)
            )
            parts.append(merged((starts[:, None] + runs).reshape(-1, 3)))
    return np.concatenate(parts)


def planned_bytes(receivers: Iterable[StateLayout], tokens: int) -> int:
    return sum(
        layout.pages_for(tokens) * layout.offsets(request=False)[-1] + layout.slot_bytes
        for layout in receivers
    )


def share_a_head(first: StateLayout, second: StateLayout) -> bool:
    ours, theirs = (
        {head for request in _SCOPES for head, _, _ in _heads(layout, request)} for layout in (first, second)
    )
    return not ours.isdisjoint(theirs)


def merged(pieces: Pieces) -> Pieces:
    """Joins each piece to the one before, if it continues that on both sides."""
    if len(pieces) < 2:
        return pieces
    gaps = pieces[1:, :LENGTH] - pieces[:-1, :LENGTH] - pieces[:-1, LENGTH:]
    starts = np.ones(len(pieces), bool)
    starts[1:] = gaps[:, SOURCE] | gaps[:, DESTINATION]
    joined: Pieces = pieces[firsts := starts.nonzero()[0]]
    joined[:, LENGTH] = np.add.reduceat(pieces[:, LENGTH], firsts)
    return joined


def frames(pieces: Pieces, size: int) -> Iterator[Pieces]:
    """Cuts the pieces, laid end to end, into frames of `size` bytes. The last may be shorter."""
    ends, total = np.cumsum(pieces[:, LENGTH]), bytes_in(pieces)
    for start, stop in itertools.pairwise([*range(0, total, size), total]):
        first, last = np.searchsorted(ends, (start + 1, stop))
        frame = pieces[first : last + 1].copy()
        skipped = start - (ends[first] - pieces[first, LENGTH])
        frame[0] += (skipped, skipped, -skipped)
        frame[-1, LENGTH] -= ends[last] - stop
        yield frame


def packed(pieces: Pieces, side: int) -> Pieces:
    """The same copies, with their `SOURCE` or their `DESTINATION` side laid end to end in a buffer."""
    assert side in (SOURCE, DESTINATION)
    result = pieces.copy()
    result[:, side] = np.cumsum(pieces[:, LENGTH]) - pieces[:, LENGTH]
    return merged(result)


def _heads(layout: StateLayout, request: bool) -> Iterator[tuple[_Head, int, int]]:
    """Each head, with its offset and its bytes within a slot or a page."""
    tokens = layout.page_tokens
    for component, offset in zip(
        layout.scoped(request=request), layout.offsets(request=request), strict=False
    ):
        size = component.head_bytes(tokens)
        for head in range(component.heads):
            yield (component.label, component.first_head + head), offset + head * size, size
