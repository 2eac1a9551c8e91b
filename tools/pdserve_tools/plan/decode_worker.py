"""Simulates a decode or colocated worker. Steps in which nothing changes are taken together, as one run."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pdserve_tools.plan.clock import Clock
from pdserve_tools.plan.costs import Costs
from pdserve_tools.plan.prefill_worker import Port, PrefillWorker, spans
from pdserve_tools.plan.schedulers import DecodeScheduling, PromptWork, WorkerSize, set_emitted
from pdserve_tools.plan.traffic import Images, Job
from pdserve_worker.sequence import Chunk, Sequence


@dataclass(slots=True, eq=False)
class Stream:
    """A request on a decode or colocated worker."""

    job: Job
    sequence: Sequence
    prefill: PrefillWorker | None
    on_first_token: Callable[[], None]
    on_finish: Callable[[Job], None]
    emitted_at: float = 0.0  # its latest token, while it is not in the batch
    last_step: int = 0  # while it is in the batch, the worker's step count at which it finishes
    first_run: int = 0
    is_filled: bool = False


@dataclass(slots=True, eq=False)
class _Run:
    start: float
    steps: int
    step_seconds: float
    chunks: list[Chunk]


class DecodeWorker:
    def __init__(
        self, clock: Clock, costs: Costs, size: WorkerSize, cached: int, stride: int, images: Images
    ) -> None:
        self.streams: dict[Sequence, Stream] = {}
        self.retractions = 0
        self._clock = clock
        self._costs = costs
        self._cached = cached
        self._stride = stride
        self._depth = size.steps_in_flight
        self._scheduling = DecodeScheduling(size, stride, images)
        self._port = Port()
        self._steps = self._extended_at = 0
        self._run: _Run | None = None
        self._step_seconds: list[float] = []  # of each run so far
        self._arriving: deque[tuple[int, Stream]] = deque()  # each with the first step that it can be in
        self._joining: list[Stream] = []
        self._filling: set[Stream] = set()  # here
        self._batch: dict[Stream, None] = {}
        self._context = 0  # the batch's tokens
        self._endings: list[tuple[int, int, Stream]] = []  # a heap, by last step
        self._delay = 0.0  # of the next step, by KV that arrived during the last
        self._order = itertools.count()

    def add(self, stream: Stream) -> None:
        self.streams[stream.sequence] = stream
        self._scheduling.add(stream.sequence)
        self._admit()
        self._start()

    def _admit(self) -> None:
        for sequence in self._scheduling.admit():
            (stream := self.streams[sequence]).is_filled = False
            if stream.prefill is None:
                self._arrive(stream)
            else:
                stream.prefill.fill(sequence, self._port, partial(self._handed_over, stream))

    def _handed_over(self, stream: Stream) -> None:
        if self._run is not None:
            self._delay += self._costs.receiving(stream.sequence.context_length)
        if self._filled(stream):
            self._arrive(stream)
        self._admit()
        self._start()

    def _filled(self, stream: Stream) -> bool:
        """Returns whether it has tokens left to decode."""
        self._scheduling.filled(stream.sequence)
        stream.is_filled = True
        if not stream.sequence.emitted:
            set_emitted(stream.sequence, 1)
            stream.emitted_at = self._clock.now
            stream.job.first_token = self._clock.now + self._costs.round_trip
            stream.on_first_token()
        if not stream.sequence.remaining:
            self._finish(stream)
        return stream.sequence.remaining > 0

    def _arrive(self, stream: Stream) -> None:
        """It must wait for the steps that are already in flight."""
        first_step = self._steps
        if run := self._run:
            wait = int((self._clock.now - run.start) / run.step_seconds) + self._depth
            first_step += wait
            if wait < run.steps:
                self._begin(_Run(run.start, wait, run.step_seconds, run.chunks))
        self._arriving.append((first_step, stream))

    def _start(self) -> None:
        if self._run is not None:
            return
        if self._steps >= self._extended_at + self._stride:
            self._extend()
        while self._arriving and (self._arriving[0][0] <= self._steps or not (self._batch or self._filling)):
            if (stream := self._arriving.popleft()[1]).is_filled:
                self._join(stream)
            else:
                self._filling.add(stream)
                self._scheduling.fill_here(stream.sequence)
        count, delay, self._delay = len(self._batch), self._delay, 0.0
        work = self._scheduling.take_work(with_decodes=count > 0) if self._filling else PromptWork([])
        if work:
            steps, chunks = 1, spans(work.chunks, self._cached)
            seconds = self._costs.mixed(count, self._context, chunks) + work.tower_seconds
        elif count:
            arrival = self._arriving[0][0] if self._arriving else math.inf
            steps = int(min(self._endings[0][0], self._extended_at + self._stride, arrival)) - self._steps
            steps = 1 if delay else steps
            seconds = self._costs.decode(count, self._context + count * steps / 2) + delay
        else:
            return
        for stream in self._joining:
            stream.job.pause = max(stream.job.pause, self._clock.now + seconds - stream.emitted_at)
        self._joining.clear()
        self._step_seconds.append(seconds)
        self._begin(_Run(self._clock.now, steps, seconds, work.chunks))

    def _begin(self, run: _Run) -> None:
        self._run = run
        self._clock.call_at(run.start + run.steps * run.step_seconds, self._end, run)

    def _end(self, run: _Run) -> None:
        if run is not self._run:  # it was cut short
            return
        self._steps += run.steps
        self._context += run.steps * len(self._batch)
        self._run, before = None, (len(self.streams), len(self._filling))
        while self._endings and self._endings[0][0] <= self._steps:
            self._leave(stream := heapq.heappop(self._endings)[2])
            self._finish(stream)
        for chunk in run.chunks:
            self._scheduling.commit(chunk)
            if chunk.is_last:
                self._filling.remove(stream := self.streams[chunk.sequence])
                if self._filled(stream):
                    self._arriving.append((self._steps + self._depth - 1, stream))
        if before != (len(self.streams), len(self._filling)):
            self._admit()
        self._start()

    def _join(self, stream: Stream) -> None:
        stream.last_step, stream.first_run = self._steps + stream.sequence.remaining, len(self._step_seconds)
        self._batch[stream] = None
        self._context += self._cached + len(stream.sequence.tokens)
        self._joining.append(stream)
        heapq.heappush(self._endings, (stream.last_step, next(self._order), stream))

    def _leave(self, stream: Stream) -> None:
        job = stream.job
        del self._batch[stream]
        self._context -= job.prompt + job.output - (stream.last_step - self._steps)
        if stream.first_run < len(self._step_seconds):
            job.pause = max(job.pause, *self._step_seconds[stream.first_run :])
            stream.emitted_at = self._clock.now

    def _finish(self, stream: Stream) -> None:
        self._scheduling.finish(stream.sequence)
        del self.streams[stream.sequence]
        stream.job.last_token = self._clock.now + self._costs.round_trip
        stream.on_finish(stream.job)

    def _extend(self) -> None:
        """Gives the batch pages for the next stride, for which some may have to leave."""
        self._extended_at = self._steps
        for stream in self._batch:
            set_emitted(stream.sequence, stream.job.output - (stream.last_step - self._steps))
        retracted, recalled = self._scheduling.extend()
        # A remote fill is left to finish, and its sequence is retracted in the next stride.
        local = [each for each in recalled if self.streams[each].prefill is None]
        if not (leaving := {self.streams[each] for each in retracted + local}):
            return
        for sequence in local:
            self._scheduling.drop_fill(sequence)
        for stream in leaving & self._batch.keys():
            self._leave(stream)
        self.retractions += len(leaving)
        self._filling -= leaving
        self._joining = [each for each in self._joining if each not in leaving]
        self._arriving = deque(each for each in self._arriving if each[1] not in leaving)
        self._endings = sorted(each for each in self._endings if each[2] not in leaving)
        self._admit()
