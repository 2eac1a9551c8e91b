"""Simulates a prefill worker, and the links over which it hands KV to decode workers."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from pdserve_tools.plan.clock import Clock
from pdserve_tools.plan.costs import Costs
from pdserve_tools.plan.schedulers import PrefillScheduling, WorkerSize
from pdserve_tools.plan.traffic import Images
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
    def __init__(self, clock: Clock, costs: Costs, size: WorkerSize, cached: int, images: Images) -> None:
        self._cached = cached
        self._clock = clock
        self._costs = costs
        self._scheduling = PrefillScheduling(size, images)
        self._port = Port()
        self._fills: dict[Sequence, tuple[Port, Callable[[], None]]] = {}
        self._depth = size.steps_in_flight
        self._in_flight: deque[tuple[list[Chunk], float]] = deque()  # with their seconds; the first runs
        self._is_computing = False

    def fill(self, sequence: Sequence, receiver: Port, on_filled: Callable[[], None]) -> None:
        self._fills[self._scheduling.add(sequence)] = receiver, on_filled
        self._launch()

    def _launch(self, writing: float = 0.0) -> float:
        """A step that begins beside `writing` seconds of writes contends with them. Returns the delay."""
        while len(self._in_flight) < self._depth and (work := self._scheduling.take_work()):
            seconds = self._costs.mixed(0, 0, spans(work.chunks, self._cached)) + work.tower_seconds
            self._in_flight.append((work.chunks, seconds))
        if self._is_computing or not self._in_flight:
            return 0.0
        self._is_computing, (_, seconds) = True, self._in_flight[0]
        stall = self._costs.handoff.stall(writing, seconds)
        self._clock.call_at(self._clock.now + seconds + stall, self._collect)
        return stall

    def _collect(self) -> None:
        self._is_computing, (chunks, _) = False, self._in_flight.popleft()
        writes = [
            (chunk.sequence, self._costs.handoff.seconds(tokens))
            for chunk in chunks
            if (tokens := self._scheduling.commit(chunk))
        ]
        now, writing = self._clock.now, sum(seconds for _, seconds in writes)
        stall = self._launch(writing)
        for sequence, seconds in writes:
            slowed = seconds * (1 + stall / writing) if stall else seconds
            ends = max(port.occupy(now, slowed) for port in (self._port, self._fills[sequence][0]))
            self._clock.call_at(ends, self._sent, sequence)

    def _sent(self, sequence: Sequence) -> None:
        for done in self._scheduling.sent(sequence):
            _, on_filled = self._fills.pop(done)
            self._clock.call_at(self._clock.now + self._costs.fill_delay, on_filled)
        self._launch()
