"""Simulates a fleet: its workers, and the router's choice among them."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from pdserve_api.spec import Topology
from pdserve_tools.plan.clock import Clock
from pdserve_tools.plan.costs import Costs
from pdserve_tools.plan.decode_worker import DecodeWorker, Stream
from pdserve_tools.plan.prefill_worker import Port, PrefillWorker
from pdserve_tools.plan.schedulers import WorkerSize, new_sequence
from pdserve_tools.plan.traffic import Job, Traffic

REQUEST_COST = 256  # in prompt tokens, as the router weighs a decode worker's requests

_LEAST_STRIDE = 16
_STRIDES_IN_A_CONTEXT = 32  # so a sequence holds under 2% more pages than it needs, on average


class Counts(NamedTuple):
    """The workers of each role. Colocated ones count as decode."""

    prefill: int
    decode: int


class Setup(NamedTuple):
    """One topology of one model on one card, with any number of workers."""

    topology: Topology
    costs: Costs
    prefill: WorkerSize
    decode: WorkerSize
    ranks: Counts  # of one worker

    def gpus(self, counts: Counts) -> int:
        return counts.prefill * self.ranks.prefill + counts.decode * self.ranks.decode


class Fleet:
    def __init__(self, setup: Setup, counts: Counts, traffic: Traffic) -> None:
        self.clock = clock = Clock()
        self._topology = setup.topology
        self._round_trip = setup.costs.round_trip
        self._images = images = traffic.images
        self._cached = cached = setup.decode.cached(traffic.shared_prefix)
        own = int(traffic.prompt.mean + traffic.output.mean) - cached
        stride = max(_LEAST_STRIDE, own // _STRIDES_IN_A_CONTEXT)
        prefill, decode = (
            size._replace(pages=size.pages - cached // size.page_tokens)
            for size in (setup.prefill, setup.decode)
        )
        self.decode = [
            DecodeWorker(clock, setup.costs, decode, cached, stride, images) for _ in range(counts.decode)
        ]
        self._prefill = [
            PrefillWorker(clock, setup.costs, prefill, cached, images) for _ in range(counts.prefill)
        ]
        self._prefill_tokens = Counter[PrefillWorker | DecodeWorker]()
        self._last_chosen = Counter[PrefillWorker | DecodeWorker]()
        self._numbers = itertools.count(1)

    @property
    def open_requests(self) -> int:
        return sum(len(worker.streams) for worker in self.decode)

    def submit(self, job: Job, on_finish: Callable[[Job], None] = lambda job: None) -> None:
        """Runs the fleet until the job arrives, and gives it to the cheapest pair."""
        self.clock.run_until(job.arrival)
        decode, prefill = self._choose()
        self._last_chosen[decode] = number = next(self._numbers)
        on_first_token = self._count_prompt(prefill or decode, job, number)
        sequence = new_sequence(job, number, self._cached, self._images)
        decode.add(Stream(job, sequence, prefill, on_first_token, on_finish))

    def submit_prompt(self, job: Job) -> None:
        """The same for a request whose decode worker is not simulated."""
        self.clock.run_until(job.arrival)
        prefill, number = self._idlest_prefill(), next(self._numbers)
        uncount = self._count_prompt(prefill, job, number)

        def on_filled() -> None:
            job.first_token = self.clock.now + self._round_trip
            uncount()

        prefill.fill(new_sequence(job, number, self._cached, self._images), Port(), on_filled)

    def serve(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self.submit(job)
        self.clock.run_until(math.inf)

    def _choose(self) -> tuple[DecodeWorker, PrefillWorker | None]:
        tokens, turns = self._prefill_tokens, self._last_chosen
        if self._topology == "split":
            return min(self.decode, key=lambda each: (len(each.streams), turns[each])), self._idlest_prefill()
        pairs: Iterable[tuple[DecodeWorker, PrefillWorker | None]]
        pairs = itertools.zip_longest(self.decode, self._prefill)
        return min(
            pairs,
            key=lambda pair: (
                REQUEST_COST * len(pair[0].streams) + tokens[pair[1] or pair[0]],
                turns[pair[0]],
            ),
        )

    def _idlest_prefill(self) -> PrefillWorker:
        return min(self._prefill, key=lambda each: (self._prefill_tokens[each], self._last_chosen[each]))

    def _count_prompt(
        self, worker: PrefillWorker | DecodeWorker, job: Job, number: int
    ) -> Callable[[], None]:
        """Adds the prompt to the worker's load, and returns what takes it off again."""
        tokens = job.prompt - self._cached
        self._prefill_tokens[worker] += tokens
        self._last_chosen[worker] = number
        return lambda: self._prefill_tokens.subtract({worker: tokens})
