"""Simulates a few of a fleet's workers with their share of its traffic, so that any size takes as long."""

from collections.abc import Callable

from pdserve_tools.plan.fleet import Counts, Fleet, Setup
from pdserve_tools.plan.traffic import Job, Traffic, draw_jobs

_MOST_OTHER_PROMPTS = 4000


class FleetSlice:
    """Holds `decode` decode workers, and the whole prefill workers that they need.

    Those also serve decode workers outside the slice, whose prompts are simulated too. If such prompts are
    many, the simulation stops sending them, and later requests wait as long as those did.
    """

    def __init__(self, setup: Setup, counts: Counts, decode: int, traffic: Traffic, rate: float) -> None:
        prefill = -(-counts.prefill * decode // counts.decode)
        share = prefill / counts.prefill if prefill else decode / counts.decode
        self.fleet = Fleet(setup, Counts(prefill, decode), traffic)
        self._arrivals = draw_jobs(traffic, rate, share)
        self._later_arrivals = draw_jobs(traffic, rate, decode / counts.decode)
        self._own_share = decode / counts.decode / share
        self._credit = 0.0
        self._others: list[Job] = []
        self._later = 0
        self._switched_at = 0.0

    def submit_next(self, on_finish: Callable[[Job], None] = lambda job: None) -> None:
        if len(self._others) >= _MOST_OTHER_PROMPTS:
            self._submit_without_others(on_finish)
            return
        self._credit += self._own_share
        while self._credit < 1:
            self._others.append(other := next(self._arrivals))
            self.fleet.submit_prompt(other)
            self._credit += self._own_share
        self._credit -= 1
        self.fleet.submit(job := next(self._arrivals), on_finish)
        self._switched_at = job.arrival

    def _submit_without_others(self, on_finish: Callable[[Job], None]) -> None:
        job, self._later = next(self._later_arrivals), self._later + 1
        other = self._others[self._later * 7 % len(self._others)]  # spread over all of them
        job.arrival, job.prompt = job.arrival + self._switched_at, other.prompt

        def delay_and_finish(job: Job) -> None:
            if other.first_token <= self.fleet.clock.now and other.ttft > job.ttft:
                job.arrival -= other.ttft - job.ttft
            on_finish(job)

        self.fleet.submit(job, delay_and_finish)
