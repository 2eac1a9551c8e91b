"""Simulates a prefill worker, and the links over which it hands KV to decode workers."""

from collections.abc import Callable
from dataclasses import dataclass

from pdserve_tools.plan.clock import Clock
from pdserve_tools.plan.costs import Costs
from pdserve_tools.plan.schedulers import PrefillScheduling, WorkerSize
from pdserve_worker.sequence import Chunk, Sequence


@dataclass(slots=True)
class Port:
    """One worker's network link, which moves one write at a time."""

    busy_until: float = 0.0

    def occupy(self, now: float, seconds: float) -> float:
        self.busy_until = max(now, self.busy_until) + seconds
        return self.busy_until


def spans(chunks: list[Chunk], cached: int) -> list[tuple[int, int]]:
    """Each chunk's start and stop in its whole prompt."""
    return [(cached + chunk.start, cached + chunk.stop) for chunk in chunks]


class PrefillWorker:
    def __init__(self, clock: Clock, costs: Costs, size: WorkerSize, cached: int) -> None:
        self._cached = cached
        self._clock = clock
        self._costs = costs
        self._scheduling = PrefillScheduling(size)
        self._port = Port()
        self._fills: dict[Sequence, tuple[Port, Callable[[], None]]] = {}
        self._in_flight, self._depth = 0, size.steps_in_flight
        self._busy_until = 0.0

    def fill(self, sequence: Sequence, receiver: Port, on_filled: Callable[[], None]) -> None:
        self._fills[self._scheduling.add(sequence)] = receiver, on_filled
        self._launch()

    def _launch(self) -> None:
        while self._in_flight < self._depth and (chunks := self._scheduling.take_chunks()):
            self._in_flight += 1
            seconds = self._costs.prompts.step(spans(chunks, self._cached))
            self._busy_until = max(self._clock.now, self._busy_until) + seconds
            self._clock.call_at(self._busy_until, self._collect, chunks)

    def _collect(self, chunks: list[Chunk]) -> None:
        self._in_flight -= 1
        for chunk in chunks:
            if tokens := self._scheduling.commit(chunk):
                now, seconds = self._clock.now, self._costs.handoff.seconds(tokens)
                receiver, _ = self._fills[chunk.sequence]
                ends = max(self._port.occupy(now, seconds), receiver.occupy(now, seconds))
                self._clock.call_at(ends, self._sent, chunk.sequence)
        self._launch()

    def _sent(self, sequence: Sequence) -> None:
        for done in self._scheduling.sent(sequence):
            _, on_filled = self._fills.pop(done)
            on_filled()
        self._launch()
