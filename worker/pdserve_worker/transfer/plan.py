"""Plans which bytes go where, as a pure function of the two workers' layouts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pdserve_api.layout import StateLayout
from pdserve_api.wire import Inbox
from pdserve_worker.transfer.interface import Piece

_SCOPES = (False, True)  # pages, and then slots

_Head = tuple[str, int]  # a component's label, and a head counted over the whole model


class Route(NamedTuple):
    """What one rank sends to one other."""

    inbox: Inbox
    runs: list[list[Piece]]  # for each state pool, with offsets within one page or slot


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
            pieces = (
                Piece(sources[head], offset, length)
                for head, offset, length in _heads(inbox.layout, request)
                if holders[head][turn % len(holders[head])] == sender
            )
            runs.append(_merged(pieces))
    return [route for route in routes if any(route.runs)]


def plan_pieces(
    route: Route, origins: Sequence[tuple[int, int]], sources: list[list[int]], destinations: list[list[int]]
) -> list[Piece]:
    """For each state pool, `origins` has the sender's address and unit size, and the others list units."""
    inbox, pieces = route.inbox, []
    targets = [(inbox.pages.address, inbox.layout.page_bytes), (inbox.slots.address, inbox.layout.slot_bytes)]
    for runs, (origin, origin_size), (target, target_size), ours, theirs in zip(
        route.runs, origins, targets, sources, destinations, strict=True
    ):
        pieces += _merged(
            Piece(origin + source * origin_size + start, target + destination * target_size + end, length)
            for source, destination in zip(ours, theirs, strict=True)
            for start, end, length in runs
        )
    return pieces


def planned_bytes(receivers: Iterable[StateLayout], tokens: int) -> int:
    return sum(
        layout.pages_for(tokens) * layout.offsets(request=False)[-1] + layout.slot_bytes
        for layout in receivers
    )


def _heads(layout: StateLayout, request: bool) -> Iterator[tuple[_Head, int, int]]:
    """Each head, with its offset and its bytes within a slot or a page."""
    tokens = layout.page_tokens
    for component, offset in zip(
        layout.scoped(request=request), layout.offsets(request=request), strict=False
    ):
        size = component.head_bytes(tokens)
        for head in range(component.heads):
            yield (component.label, component.first_head + head), offset + head * size, size


def _merged(pieces: Iterable[Piece]) -> list[Piece]:
    merged: list[Piece] = []
    for piece in pieces:
        if merged and _continues(merged[-1], piece):
            merged[-1] = merged[-1]._replace(length=merged[-1].length + piece.length)
        else:
            merged.append(piece)
    return merged


def _continues(first: Piece, second: Piece) -> bool:
    return second.source - first.source == second.destination - first.destination == first.length
