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
    mask_bits: bytes = b""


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
            bits = b"" if (mask := sequence.mask) is None else mask.bits
            if mask is not None and bits == sent.mask_bits:  # as it mostly is inside a string
                mask = mask._replace(bits=b"")
            self._sent[sequence] = _Sent(
                sent.key, len(sequence.tokens), sent.pages, len(sequence.pages), bits
            )
            tokens, pages = sequence.tokens[sent.tokens :], sequence.pages[sent.page_count :]
            return Update(sent.key, request, tokens, pages, sequence.slot, sequence.group, mask)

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
            if (mask := update.mask) is not None:
                sequence.mask = mask._replace(bits=mask.bits or (sequence.mask or mask).bits)
            self._copies[update.key] = sequence
            return sequence

        chunks = [Chunk(copy(update), start, stop) for update, start, stop in command.chunks]
        return Step(list(map(copy, command.decoding)), chunks, command.restores, command.saves)
