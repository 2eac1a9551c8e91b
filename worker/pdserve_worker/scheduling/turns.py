"""Keeps one owner's long contexts from lengthening the steps of others: its sequences decode in turns."""

from collections import defaultdict
from typing import NamedTuple

from pdserve_worker.scheduling.owners import Owner, RequestKey, owners_of, request_of
from pdserve_worker.sequence import Sequence


class _Request(NamedTuple):
    owners: tuple[Owner, ...]
    sequences: list[Sequence]
    tokens: int


class Turns:
    """Chooses who decodes in a step.

    An owner is *heavy* if its contexts have over `most_tokens` together. Beside an owner that is not, the
    heavy ones share that many tokens of each step.
    """

    def __init__(self, most_tokens: float) -> None:
        self._most_tokens = most_tokens

    def choose(self, ready: list[Sequence]) -> list[Sequence]:
        """Keeps their order."""
        if _tokens(ready) <= self._most_tokens:
            return ready
        by_request = defaultdict[RequestKey, list[Sequence]](list)
        for sequence in ready:
            by_request[request_of(sequence)].append(sequence)
        requests = [_Request(owners_of(each[0]), each, _tokens(each)) for each in by_request.values()]
        resting = self._resting(self._limited(requests, 0))
        return [each for each in ready if each not in resting]

    def _limited(self, requests: list[_Request], level: int) -> list[_Request]:
        """Returns the requests of heavy owners that have a light one of their rank or better beside them."""
        if level == len(requests[0].owners):
            return []
        parts = defaultdict[Owner, list[_Request]](list)
        for request in requests:
            parts[request.owners[level]].append(request)
        heavy = {
            owner: part
            for owner, part in parts.items()
            if sum(each.tokens for each in part) > self._most_tokens
        }
        light = min(parts.keys() - heavy.keys(), default=None)
        return [
            request
            for owner, part in heavy.items()
            for request in (part if light and light.rank <= owner.rank else self._limited(part, level + 1))
        ]

    def _resting(self, limited: list[_Request]) -> set[Sequence]:
        """The smallest requests keep up to half of the tokens. The longest rested sequences get the rest."""
        left, queue = self._most_tokens, list[Sequence]()
        for request in sorted(limited, key=lambda each: each.tokens):
            if left - request.tokens >= self._most_tokens / 2:
                left -= request.tokens
            else:
                queue += request.sequences
        queue.sort(key=lambda each: each.last_step)
        for index, sequence in enumerate(queue):
            if (left := left - len(sequence.tokens)) < 0:
                return set(queue[max(1, index) :])
        return set()


def _tokens(sequences: list[Sequence]) -> int:
    return sum([len(each.tokens) for each in sequences])
