"""Simulates a split fleet, request by request, with the step times of an 8B model on an H200.

Prefill computes one prompt at a time, and its transfer overlaps with that. A decode worker's batch changes
once a second. A full cache stops admissions, but nothing is retracted, and no prefix is cached.
"""

import heapq
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from benchmarks.autoscaling.days import Day
from pdserve_api.spec import ROLES, RoleName
from pdserve_api.worker_load import WorkerLoad

TTFT_SECONDS, ITL_SECONDS = 1.0, 0.03

# Rows of `make bench-gpu`, in milliseconds: by prompt tokens, and by streams and the mean tokens of each.
_PREFILL_MS = {1024: 25.5, 8192: 229, 32768: 1320}
_DECODE_MS = {(1, 1152): 4.35, (32, 1216): 5.75, (256, 640): 13.1, (8, 16640): 8.72}
_SQUARE, _LINEAR, _FIXED = (np.polyfit(list(_PREFILL_MS), list(_PREFILL_MS.values()), 2) / 1000).tolist()
_STEP, _STREAM, _TOKEN = (
    np.linalg.lstsq([(1, n, n * each) for n, each in _DECODE_MS], list(_DECODE_MS.values()))[0] / 1000
).tolist()
CACHE_TOKENS = 880_000  # at 128 KiB each, in what the weights and the reserve leave of 140 GiB
_MAX_FILLS, _MAX_QUEUE = 32, 256  # for each decode worker, as in the worker and the router


@dataclass(slots=True, eq=False)
class Worker:
    """One GPU, from the moment when it is asked for until it has drained."""

    name: str
    ready_at: int
    is_draining: bool = False
    busy_seconds: float = 0
    prompts: int = 0
    prompt_tokens: int = 0
    # On prefill:
    free_at: float = 0
    computing: deque[tuple[float, float, int]] = field(default_factory=deque)  # end, seconds and tokens
    # On decode, where a request is known by its place in the day:
    waiting: deque[int] = field(default_factory=deque)
    filling: list[tuple[float, int]] = field(default_factory=list)  # a heap, by the first token's time
    running: list[tuple[float, int, int]] = field(default_factory=list)  # by last step; with the start
    requests: int = 0
    queued_tokens: int = 0
    held_tokens: float = 0
    batch_tokens: float = 0
    steps: float = 0
    stream_steps: float = 0

    def load(self, now: int) -> WorkerLoad:
        if not self.steps and not self.requests:
            busy, prompts, tokens = self.busy_seconds, self.prompts, self.prompt_tokens
            return WorkerLoad(
                seconds=now - self.ready_at, prefill_seconds=busy, prompts=prompts, prompt_tokens=tokens
            )
        return WorkerLoad(
            seconds=now - self.ready_at,
            decode_seconds=self.busy_seconds,
            decode_steps=round(self.steps),
            stream_steps=round(self.stream_steps),
            decoded_tokens=round(self.stream_steps),
            base_step_seconds=_DECODE_MS[1, 1152] / 1000,
            usage=self.held_tokens / CACHE_TOKENS,
            running=len(self.running),
            queued=self.requests - len(self.running),
            queued_tokens=self.queued_tokens,
        )


class Policy(Protocol):
    """Chooses the number of workers."""

    period: int  # in seconds

    def __call__(self, fleet: "Fleet", now: int) -> dict[RoleName, int]: ...


class Result(NamedTuple):
    """How a day went."""

    met: float  # the share of requests within both targets
    gpu_hours: float
    changes: int  # of a pool's size
    reversals: int  # times that a pool grew within ten minutes of shrinking


class Fleet:
    """Runs a day's requests on the workers that a policy asks for."""

    def __init__(self, day: Day, start_seconds: int) -> None:
        self.start_seconds = start_seconds
        self.workers: dict[RoleName, list[Worker]] = {role: [] for role in ROLES}
        self.replicas = dict.fromkeys(ROLES, 0)
        self._day = day
        self._ready: dict[RoleName, list[Worker]] = {}
        self._next = self._queued = self._missed = self._changes = self._reversals = 0
        self._late = set[int]()
        self._shrunk_at = dict.fromkeys(ROLES, -day.seconds)

    def run(self, policy: Policy, first: dict[RoleName, int], least_met: float = 0) -> Result | None:
        """`first` are ready at midnight. It gives up, with None, once `least_met` is out of reach."""
        self._resize(first, -self.start_seconds)
        gpu_seconds, requests = 0, len(self._day.arrivals)
        for now in range(self._day.seconds):
            if now % policy.period == 0:
                self._resize(policy(self, now), now)
                if self._missed > (1 - least_met) * requests:
                    return None
            for role, workers in self.workers.items():
                self._ready[role] = [
                    each for each in workers if each.ready_at <= now and not each.is_draining
                ]
                gpu_seconds += len(workers)
            self._arrive(now)
            self._prefill(now + 1)
            for worker in self.workers["decode"]:
                if worker.requests:
                    self._decode(worker, now)
        unfinished = sum(
            each.requests for each in self.workers["decode"]
        )  # at midnight; they count as missed
        met = 1 - (self._missed + unfinished - len(self._late)) / requests
        return Result(met, gpu_seconds / 3600, self._changes, self._reversals) if met >= least_met else None

    def _resize(self, wanted: dict[RoleName, int], now: int) -> None:
        """As a ReplicaSet does, it takes away the newest workers."""
        for role, workers in self.workers.items():
            if (more := wanted[role] - self.replicas[role]) and now >= 0:
                self._changes += 1
                self._reversals += more > 0 and now - self._shrunk_at[role] < 600
                self._shrunk_at[role] = now if more < 0 else -self._day.seconds
            workers += [Worker(f"{now}-{each}", now + self.start_seconds) for each in range(more)]
            for worker in [each for each in workers if not each.is_draining][wanted[role] :]:
                worker.is_draining = True
            workers[:] = [each for each in workers if not each.is_draining or each.requests or each.computing]
        self.replicas = dict(wanted)

    def _arrive(self, now: int) -> None:
        """As in the router, a request stays with the decode worker that was least busy when it came."""
        arrivals, prompts, decoders = self._day.arrivals, self._day.prompts, self._ready["decode"]
        for worker in self.workers["decode"]:
            if worker.waiting:
                self._admit(worker, now)
        while self._next < len(arrivals) and arrivals[self._next] < now + 1:
            request, self._next = self._next, self._next + 1
            if self._queued >= _MAX_QUEUE * len(decoders):
                self._missed += 1
                continue
            worker = decoders[(counts := [each.requests for each in decoders]).index(min(counts))]
            worker.waiting.append(request)
            worker.requests += 1
            worker.queued_tokens += prompts[request]
            self._queued += 1
            self._admit(worker, arrivals[request])

    def _admit(self, worker: Worker, now: float) -> None:
        prefills = self._ready["prefill"]
        while worker.waiting and len(worker.filling) < _MAX_FILLS:
            if worker.held_tokens + (tokens := self._day.prompts[worker.waiting[0]]) > CACHE_TOKENS:
                break
            prefill = prefills[(times := [each.free_at for each in prefills]).index(min(times))]
            seconds = _FIXED + tokens * (_LINEAR + tokens * _SQUARE)
            prefill.free_at = max(prefill.free_at, now) + seconds
            prefill.computing.append((prefill.free_at, seconds, tokens))
            worker.held_tokens += tokens
            heapq.heappush(worker.filling, (prefill.free_at, worker.waiting.popleft()))

    def _prefill(self, until: int) -> None:
        for worker in self.workers["prefill"]:
            while worker.computing and worker.computing[0][0] <= until:
                _, seconds, tokens = worker.computing.popleft()
                worker.busy_seconds += seconds
                worker.prompts += 1
                worker.prompt_tokens += tokens

    def _decode(self, worker: Worker, now: int) -> None:
        _, arrivals, prompts, answers = self._day
        if streams := len(worker.running):
            step = _STEP + _STREAM * streams + _TOKEN * worker.batch_tokens
            worker.busy_seconds += 1
            worker.steps += 1 / step
            worker.stream_steps += (grown := streams / step)
            while worker.running and worker.running[0][0] <= worker.steps:
                last_step, request, started = heapq.heappop(worker.running)
                beyond = worker.steps - last_step
                grown -= prompts[request] + answers[request] + beyond
                worker.requests -= 1
                if request in self._late:
                    self._late.remove(request)
                elif now + 1 - beyond * step - started > ITL_SECONDS * answers[request]:
                    self._missed += 1
            worker.batch_tokens += grown
            worker.held_tokens += grown
        while worker.filling and worker.filling[0][0] <= now + 1:
            first_token, request = heapq.heappop(worker.filling)
            if first_token - arrivals[request] > TTFT_SECONDS:
                self._late.add(request)
                self._missed += 1
            heapq.heappush(worker.running, (worker.steps + answers[request], request, now + 1))
            worker.batch_tokens += prompts[request]
            worker.queued_tokens -= prompts[request]
            self._queued -= 1
