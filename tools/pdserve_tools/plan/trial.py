"""Tries one fleet at one steady rate, and says whether it meets the targets."""

import itertools
import math
import statistics
from typing import NamedTuple

from pdserve_tools.plan.bounds import estimate
from pdserve_tools.plan.fleet import Counts, Fleet, Setup
from pdserve_tools.plan.fleet_slice import FleetSlice
from pdserve_tools.plan.traffic import Job, Targets, Traffic, draw_jobs

ATTAINMENT = 0.95  # the share of requests that must meet every target

_LEAST_REQUESTS = 600
_WARM_UP, _MEASURED = 1.5, 2  # in lifetimes of a request
_IDLE_REQUESTS, _IDLE_LOAD = 200, 1e-4
# A queue that grows slowly takes many times the target for the first token to show.
_TTFT_TARGETS, _MOST_FOR_WAITS = 20, 1500
_SLICE_WORKERS = 8
_SLICE_STREAMS = 256
_BACKLOG_GROWTH = 0.02  # of the measured requests, beyond chance; more means that the fleet falls behind


class Quantiles(NamedTuple):
    median: float
    p95: float


class Delivery(NamedTuple):
    """What a fleet delivers at one rate."""

    counts: Counts
    rate: float  # requests a second
    attainment: float
    ttft: Quantiles
    itl: Quantiles
    pause: Quantiles


class Trials:
    """Simulates fleets of one topology under one kind of traffic."""

    def __init__(self, setup: Setup, traffic: Traffic, targets: Targets) -> None:
        self.setup = setup
        self.estimate = estimate(setup, traffic, targets)
        self._traffic = traffic
        self._targets = targets

    def run(self, counts: Counts, rate: float) -> Delivery | None:
        """Returns None as soon as the fleet has missed the targets too often, or has fallen behind."""
        if counts.prefill and rate > counts.prefill * self.estimate.prefill_rate:
            return None
        streams = rate * self.estimate.lifetime / counts.decode  # on one worker, at most
        decode = max(1, min(counts.decode, _SLICE_WORKERS, int(_SLICE_STREAMS / streams)))
        waits = min(_MOST_FOR_WAITS, _TTFT_TARGETS * self._targets.ttft * rate * decode / counts.decode)
        measured = math.ceil(max(_LEAST_REQUESTS, _MEASURED * streams * decode, waits))
        part = FleetSlice(self.setup, counts, decode, self._traffic, rate)
        for _ in range(math.ceil(_WARM_UP * streams * decode) + _LEAST_REQUESTS // 20):
            part.submit_next()
        jobs = self._measure(part, measured)
        return self._delivery(counts, rate, jobs) if jobs else None

    def idle(self) -> Delivery:
        """What requests see that have one worker of each role to themselves."""
        counts, rate = Counts(self.setup.topology != "colocated", 1), _IDLE_LOAD / self.estimate.lifetime
        jobs = list(itertools.islice(draw_jobs(self._traffic, rate), _IDLE_REQUESTS))
        Fleet(self.setup, counts, self._traffic).serve(jobs)
        return self._delivery(counts, rate, jobs)

    def _delivery(self, counts: Counts, rate: float, jobs: list[Job]) -> Delivery:
        return Delivery(
            counts,
            rate,
            sum(map(self._targets.are_met, jobs)) / len(jobs),
            _quantiles([job.ttft for job in jobs]),
            _quantiles([job.itl for job in jobs]),
            _quantiles([job.pause for job in jobs]),
        )

    def _measure(self, part: FleetSlice, count: int) -> list[Job] | None:
        """Traffic goes on until `count` more requests have finished."""
        finished: list[Job] = []
        misses, allowed, before = 0, int(count * (1 - ATTAINMENT)), part.fleet.open_requests

        def note(job: Job) -> None:
            nonlocal misses
            finished.append(job)
            misses += not self._targets.are_met(job)

        for _ in range(count):
            part.submit_next(note)
            if misses > allowed:
                return None
        if part.fleet.open_requests - before > _BACKLOG_GROWTH * count + 3 * math.sqrt(before + 1):
            return None
        while len(finished) < count and misses <= allowed:
            part.submit_next()
        return finished if misses <= allowed else None


def _quantiles(values: list[float]) -> Quantiles:
    return Quantiles(statistics.median(values), sorted(values)[math.ceil(ATTAINMENT * len(values)) - 1])
