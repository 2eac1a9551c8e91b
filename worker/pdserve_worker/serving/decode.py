"""Serves routers' requests, on a decode or a colocated worker."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from msgspec import Struct, structs

from pdserve_api import wire
from pdserve_api.worker_load import WorkerLoad
from pdserve_worker.engine.worker import Worker
from pdserve_worker.scheduling.decode import DecodeScheduler, Emission, Plan
from pdserve_worker.scheduling.dp_schedulers import DpSchedulers
from pdserve_worker.sequence import Sample, Sequence, Step, StepResult
from pdserve_worker.serving.fillers import Filler, FillListener
from pdserve_worker.serving.masks import Masks
from pdserve_worker.serving.metrics import Metrics
from pdserve_worker.serving.request_log import log_arrival


class RouterLink(Protocol):
    """Sends messages to one router."""

    def send(self, message: Struct) -> None: ...


@dataclass(slots=True)
class _Attempt:
    router: RouterLink
    number: int
    prefill_url: str
    arrived_at: float
    queued_at: float
    emitted_at: float | None = None
    decoding_since: float = 0.0  # its latest fill or emission
    queue_seconds: float = 0.0  # these three are what the router has not been told yet
    retractions: int = 0
    report: wire.FillReport | None = None


class DecodeService:
    """Takes routers' requests, has their contexts filled, decodes them, and sends their outputs."""

    def __init__(
        self,
        worker: Worker,
        metrics: Metrics,
        wake: Callable[[], None],
        filler: Callable[[FillListener], Filler],
    ) -> None:
        self.scheduler = DpSchedulers(
            DecodeScheduler(each, worker.engine.limits, worker.limits.turn_tokens)
            for each in worker.allocators
        )
        self.is_draining = False
        self._worker = worker
        self._metrics = metrics
        self._wake = wake
        self._filler = filler(self)
        self.masks = Masks(worker, wake)
        self._attempts: dict[Sequence, _Attempt] = {}  # those that a router still waits for
        self._sequences: dict[tuple[RouterLink, int], Sequence] = {}

    @property
    def is_needed(self) -> bool:
        return bool(self._attempts)

    def requests(self) -> list[wire.Request]:
        return [sequence.request for sequence in self._attempts]

    def with_requests(self, load: WorkerLoad) -> WorkerLoad:
        """Adds the requests that this worker holds now."""
        queued = [len(each.tokens) for each, attempt in self._attempts.items() if attempt.emitted_at is None]
        running, places = (
            self.scheduler.running,
            self._worker.engine.limits.running * len(self._worker.allocators),
        )
        usage = max(self._worker.kv_usage, running / places)
        return structs.replace(
            load, usage=usage, running=running, queued=len(queued), queued_tokens=sum(queued)
        )

    def generate(self, router: RouterLink, message: wire.Generate) -> None:
        log_arrival((sequence := Sequence.received(message)).request)
        if error := self._worker.validate(sequence):
            router.send(
                wire.Returned(
                    message.attempt,
                    "adapter_missing" if self._worker.lacks_adapter(message.request) else "invalid",
                    error,
                )
            )
            return
        self._sequences[router, message.attempt] = sequence
        sequence.source, now = message.prefill_url or "", time.monotonic()
        self._attempts[sequence] = _Attempt(router, message.attempt, sequence.source, now, now)
        self.masks.hold(sequence, partial(self._enqueue, sequence))

    def cancel(self, router: RouterLink, attempt: int) -> None:
        if sequence := self._sequences.get((router, attempt)):
            self._cancel([sequence])

    def router_left(self, router: RouterLink) -> None:
        self._cancel([sequence for sequence, attempt in self._attempts.items() if attempt.router is router])

    def hand_over(self) -> None:
        for attempt in self._attempts.values():
            attempt.router.send(wire.Returned(attempt.number, "draining", "the worker is shutting down"))
        self._cancel(list(self._attempts))

    def begin_step(self) -> Step:
        decoding: list[Sequence] = []
        self._admit()
        for scheduler in self.scheduler:
            while preempted := scheduler.retract_for_fairness():
                self._note_evictions(preempted)
                self._admit()
            self._note_evictions(plan := scheduler.begin_step())
            decoding += plan.decoding
        self._admit()
        with_decodes = any(scheduler.is_decoding for scheduler in self.scheduler)
        return Step.joined([Step(decoding), *self._filler.begin_step(with_decodes=with_decodes)])

    def commit(self, step: Step, result: StepResult) -> None:
        emissions, schedulers, all_proposed, accepted = {}, list(self.scheduler), 0, []
        for sequence, decoded in zip(step.decoding, result.decoded, strict=True):
            if emission := schedulers[sequence.group].commit(sequence, decoded.samples):
                emissions[sequence] = emission, decoded.proposed
                if decoded.proposed and emission.samples:
                    all_proposed += decoded.proposed
                    accepted.append(len(emission.samples) - 1)
        if accepted:
            self._metrics.count_verifications(all_proposed, accepted)
        self._emit(emissions)
        self._filler.commit(step.chunks, result.first_tokens)

    def filled(self, sequence: Sequence, first_token: Sample | None, report: wire.FillReport) -> None:
        if attempt := self._attempts.get(sequence):
            attempt.report, attempt.decoding_since = _combined(attempt, report), time.monotonic()
            attempt.queue_seconds, attempt.retractions = 0.0, 0
        if emission := self.scheduler[sequence].filled(sequence, first_token):
            self._emit({sequence: (emission, 0)})
        self._wake()

    def fill_failed(self, sequence: Sequence, cause: wire.ReturnCause, detail: str) -> None:
        if self.scheduler[sequence].fill_failed(sequence):
            self._count_retraction(sequence)  # only now, since a fill may finish before its recall arrives
        elif sequence in self._attempts:
            attempt = self._forget(sequence)
            attempt.router.send(wire.Returned(attempt.number, cause, detail))
        self._wake()

    def requests_assigned_to(self, prefill_url: str) -> int:
        return sum(attempt.prefill_url == prefill_url for attempt in self._attempts.values())

    def _enqueue(self, sequence: Sequence) -> None:
        self.scheduler.place(sequence).add(sequence)
        self._admit()
        self._wake()  # last, so that a fill is sent first

    def _note_evictions(self, plan: Plan) -> None:
        for sequence in plan.retracted:
            self._count_retraction(sequence)
        for sequence in plan.recalled:
            self._filler.cancel(sequence, self._attempts[sequence].prefill_url)

    def _count_retraction(self, sequence: Sequence) -> None:
        self._metrics.retractions.inc()
        self._attempts[sequence].retractions += 1
        self._attempts[sequence].queued_at = time.monotonic()

    def _admit(self) -> None:
        for sequence in [each for scheduler in self.scheduler for each in scheduler.admit()]:
            attempt = self._attempts[sequence]
            self._metrics.queue_time.observe(waited := time.monotonic() - attempt.queued_at)
            attempt.queue_seconds += waited
            self._filler.start(sequence, attempt.prefill_url)

    def _cancel(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            was_held, attempt = self.masks.drop(sequence), self._forget(sequence)
            if not was_held and self.scheduler[sequence].cancel(sequence):
                self._filler.cancel(sequence, attempt.prefill_url)
        self._wake()

    def _emit(self, emissions: dict[Sequence, tuple[Emission, int]]) -> None:
        """Each emission comes with the number of tokens that were proposed for it."""
        now, generated = time.monotonic(), 0
        outputs: dict[RouterLink, list[wire.Output]] = defaultdict(list)
        gaps: dict[float, int] = defaultdict(int)  # most sequences last emitted in the same step
        constrained = []
        for sequence, ((samples, finish, fault), proposed) in emissions.items():
            request = sequence.request
            if not finish and (fault or request.grammar is not None):
                constrained.append((sequence, fault))
            if not samples:
                continue
            attempt = self._forget(sequence) if finish else self._attempts[sequence]
            logprobs = None
            if request.logprobs is not None:
                logprobs = [sample.logprobs for sample in samples if sample.logprobs is not None] or None
            tokens, seconds = sequence.tokens[-len(samples) :], now - attempt.decoding_since
            output = wire.Output(attempt.number, tokens, logprobs, finish, proposed, seconds, attempt.report)
            outputs[attempt.router].append(output)
            generated += len(tokens)
            if attempt.emitted_at is not None:
                gaps[now - attempt.emitted_at] += 1
            elif not request.emitted:
                self._metrics.time_to_first_token.observe(now - attempt.arrived_at)
            attempt.emitted_at, attempt.decoding_since, attempt.report = now, now, None
        for router, items in outputs.items():
            router.send(wire.Outputs(items))
        self._metrics.inter_token_latency.observe_each(gaps)
        self._metrics.generated_tokens.inc(generated)
        self.masks.request([sequence for sequence, fault in constrained if not fault])
        for sequence, fault in constrained:
            if fault:
                attempt = self._forget(sequence)
                attempt.router.send(wire.Returned(attempt.number, "invalid", fault))

    def _forget(self, sequence: Sequence) -> _Attempt:
        self.masks.drop(sequence)
        attempt = self._attempts.pop(sequence)
        del self._sequences[attempt.router, attempt.number]
        return attempt


def _combined(attempt: _Attempt, report: wire.FillReport) -> wire.FillReport:
    """A resume may be retracted again before it emits, so that an earlier report is still unsent."""
    unsent = attempt.report or wire.FillReport()
    return structs.replace(
        report,
        queue_seconds=report.queue_seconds + unsent.queue_seconds + attempt.queue_seconds,
        prefill_seconds=report.prefill_seconds + unsent.prefill_seconds,
        transfer_seconds=report.transfer_seconds + unsent.transfer_seconds,
        retractions=unsent.retractions + attempt.retractions,
    )
