"""A request's life on the decode side: wait, reserve pages, have them filled, run, perhaps retract."""

import bisect
from typing import Literal, NamedTuple

from pdserve_worker._cache.allocator import PageAllocator
from pdserve_worker._sequence import Limits, Sample, Sequence

MAX_PENDING_FILLS = 32
_HEADROOM_TOKENS = 32  # left for each active request to grow into, so that admission rarely causes retraction


class Emission(NamedTuple):
    samples: list[Sample]
    finish: Literal["stop", "length"] | None


class DecodeScheduler:
    """A fill or a step may still write a cancelled request's pages, so they are freed when that ends."""

    def __init__(self, allocator: PageAllocator, limits: Limits) -> None:
        self._allocator = allocator
        self._limits = limits
        self._waiting: list[Sequence] = []  # by priority; they own no pages
        self._filling: set[Sequence] = set()
        self._running: list[Sequence] = []  # oldest first
        self._stepping: set[Sequence] = set()  # those of `_running` that the engine has now
        self._cancelled: set[Sequence] = set()  # those of `_filling` and `_stepping` that nobody wants

    @property
    def waiting(self) -> int:
        return len(self._waiting) + len(self._filling)

    @property
    def running(self) -> int:
        return len(self._running)

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self._waiting, sequence, key=Sequence.priority)

    def cancel(self, sequence: Sequence) -> bool:
        """Returns whether a fill is under way, which the caller should ask to stop."""
        if sequence in self._filling or sequence in self._stepping:
            self._cancelled.add(sequence)
        elif sequence.pages:
            self._retire(sequence)
        else:
            self._waiting.remove(sequence)
        return sequence in self._filling

    def admit(self) -> list[Sequence]:
        """Reserves pages. Each sequence returned must get exactly one `filled` or `fill_failed`."""
        admitted = []
        while self._waiting and self._has_room_for(sequence := self._waiting[0]):
            del self._waiting[0]
            sequence.pages = self._allocator.allocate(self._pages_to_step(sequence))
            self._filling.add(sequence)
            admitted.append(sequence)
        return admitted

    def filled(self, sequence: Sequence, first_token: Sample | None) -> Emission | None:
        self._filling.remove(sequence)
        bisect.insort(self._running, sequence, key=Sequence.age)
        return self._advance(sequence, [first_token] if first_token else [])

    def fill_failed(self, sequence: Sequence) -> None:
        """Only to be called once no write to the sequence's pages can land any more."""
        self._filling.remove(sequence)
        self._release(sequence)

    def begin_step(self) -> tuple[list[Sequence], list[Sequence]]:
        """Returns the sequences to step, each of which must be committed, and those it retracted."""
        ready: list[Sequence] = []
        retracted: list[Sequence] = []
        while len(ready) < len(self._running):
            sequence = self._running[len(ready)]
            missing = self._pages_to_step(sequence) - len(sequence.pages)
            if missing <= self._allocator.available:
                sequence.pages += self._allocator.allocate(missing)
                ready.append(sequence)
            elif len(self._running) == 1:
                break  # pending fills hold the pages; the oldest waits for them, and never gives way
            else:
                retracted.append(youngest := self._running[-1])
                self._retire(youngest)
                self.add(youngest)
        self._stepping = set(ready)
        return ready, retracted

    def commit(self, sequence: Sequence, samples: list[Sample]) -> Emission | None:
        """Rolling back is free: rows past the sequence's new length are simply never read."""
        self._stepping.remove(sequence)
        return self._advance(sequence, samples)

    def _advance(self, sequence: Sequence, samples: list[Sample]) -> Emission | None:
        if sequence in self._cancelled:
            self._retire(sequence)
            return None
        for count, sample in enumerate(samples, start=1):
            sequence.tokens.append(sample.token)
            stopped = sample.token in sequence.request.stop_token_ids
            if stopped or not sequence.remaining:
                self._retire(sequence)
                return Emission(samples[:count], "stop" if stopped else "length")
        return Emission(samples, None) if samples else None

    def _has_room_for(self, sequence: Sequence) -> bool:
        active = len(self._filling) + len(self._running)
        headroom = self._allocator.pages_for(active * _HEADROOM_TOKENS)
        return (
            len(self._filling) < MAX_PENDING_FILLS
            and active < self._limits.running
            and self._pages_to_step(sequence) + headroom <= self._allocator.available
        )

    def _pages_to_step(self, sequence: Sequence) -> int:
        tokens = sequence.context_length + 1 + self._limits.lookahead
        return self._allocator.pages_for(min(tokens, self._limits.tokens))

    def _retire(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._cancelled.discard(sequence)
        self._allocator.free(sequence.pages)
        sequence.pages = []
