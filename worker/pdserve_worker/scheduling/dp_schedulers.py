"""Spreads requests over data-parallel groups, each of which has its own cache and scheduler."""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from pdserve_worker.scheduling.decode import DecodeScheduler
from pdserve_worker.scheduling.prefill import PrefillScheduler
from pdserve_worker.sequence import Sequence

Scheduler = TypeVar("Scheduler", DecodeScheduler, PrefillScheduler)

_AFFINITY_SLACK = 2  # requests that a group may have above the least loaded, and still attract its prefixes


class DpSchedulers(Generic[Scheduler]):
    """Holds one scheduler for each data-parallel group, and assigns requests to them."""

    def __init__(self, schedulers: Iterable[Scheduler]) -> None:
        self._schedulers: list[Scheduler] = list(schedulers)

    def __iter__(self) -> Iterator[Scheduler]:
        return iter(self._schedulers)

    def __getitem__(self, sequence: Sequence) -> Scheduler:
        return self._schedulers[sequence.group]

    @property
    def waiting(self) -> int:
        return sum(scheduler.waiting for scheduler in self)

    @property
    def running(self) -> int:
        return sum(scheduler.running for scheduler in self)

    def place(self, sequence: Sequence) -> Scheduler:
        """Chooses its group for good: of those with few requests, the one with its longest prefix."""
        if len(self._schedulers) > 1:
            loads = [scheduler.waiting + scheduler.running for scheduler in self]
            _, _, sequence.group = min(
                (-self._schedulers[group].allocator.match(sequence).known, load, group)
                for group, load in enumerate(loads)
                if load <= min(loads) + _AFFINITY_SLACK
            )
        return self[sequence]
