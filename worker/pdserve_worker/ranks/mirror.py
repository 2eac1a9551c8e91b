"""Sends steps to followers as changes. Each follower keeps copies of the latest step's sequences."""

import itertools
from typing import NamedTuple

from pdserve_worker.ranks.messages import Compute, Update
from pdserve_worker.sequence import Chunk, Sequence, Step


class _Sent(NamedTuple):
    key: int
    tokens: int
    pages: list[int]  # the list itself: a sequence that was retracted has a new one
    page_count: int


class StepWriter:
    """Encodes a step on the leader, as its changes since the step before."""

    def __init__(self) -> None:
        self._keys = itertools.count()
        self._sent: dict[Sequence, _Sent] = {}

    def write(self, step: Step, threads: int) -> Compute:
        before, self._sent = self._sent, {}

        def update(sequence: Sequence) -> Update:
            sent, request = before.get(sequence), None
            if sent is None or sent.pages is not sequence.pages:
                request = sequence.request
                sent = _Sent(next(self._keys), len(request.prompt) + len(request.emitted), sequence.pages, 0)
            self._sent[sequence] = sent._replace(tokens=len(sequence.tokens), page_count=len(sequence.pages))
            tokens, pages = sequence.tokens[sent.tokens :], sequence.pages[sent.page_count :]
            return Update(sent.key, request, tokens, pages, sequence.slot, sequence.group)

        chunks = [(update(sequence), start, stop) for sequence, start, stop in step.chunks]
        return Compute(list(map(update, step.decoding)), chunks, step.restores, step.saves, threads)


class StepReader:
    """Rebuilds a step on a follower.

    A chunk's sequence never changes, so it is safe to read a step while earlier chunks still run.
    """

    def __init__(self) -> None:
        self._copies: dict[int, Sequence] = {}

    def read(self, command: Compute) -> Step:
        before, self._copies = self._copies, {}

        def copy(update: Update) -> Sequence:
            sequence = before[update.key] if update.request is None else Sequence(update.request)
            sequence.tokens += update.tokens
            sequence.pages += update.pages
            sequence.slot, sequence.group = update.slot, update.group
            self._copies[update.key] = sequence
            return sequence

        chunks = [Chunk(copy(update), start, stop) for update, start, stop in command.chunks]
        return Step(list(map(copy, command.decoding)), chunks, command.restores, command.saves)
