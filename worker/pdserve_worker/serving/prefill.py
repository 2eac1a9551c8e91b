"""Serves decode workers' fills on a prefill worker. `sender.py` does the I/O."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import astuple

from pdserve_api import wire
from pdserve_api.link import LinkError
from pdserve_worker.engine.batch_limits import staged_chunk_tokens
from pdserve_worker.engine.worker import Worker
from pdserve_worker.ranks import messages
from pdserve_worker.scheduling.dp_schedulers import DpSchedulers
from pdserve_worker.scheduling.prefill import PrefillScheduler, Write
from pdserve_worker.sequence import Sequence, Step, StepResult
from pdserve_worker.serving.fill_meter import FillMeter
from pdserve_worker.serving.images import PromptImages
from pdserve_worker.serving.masks import Masks
from pdserve_worker.serving.metrics import Metrics
from pdserve_worker.serving.request_log import log_arrival


@dataclass(eq=False)
class DecodePeer:
    """A linked decode worker, and the fills that it has asked for."""

    inboxes: list[wire.Inbox]
    send: Callable[[wire.Filled | wire.Dropped], None]
    write: Callable[[Write], None]  # each must get one `write_ended`, even once the peer is lost
    sequences: dict[int, Sequence] = field(default_factory=dict)  # by attempt
    requests: int = 0  # that may still need this worker, to start or to resume
    is_draining: bool = False
    is_staged: bool = False  # its KV travels over TCP
    lost: bool = False  # it is told nothing more: it learns from the link's end, and fences


@dataclass
class _Job:
    peer: DecodePeer
    fill: wire.Fill
    meter: FillMeter
    bytes_written: int = 0
    failure: tuple[str, wire.ReturnCause] = "cancelled", "prefill_unavailable"  # if it is dropped


class PrefillService:
    """Schedules fills, hands their finished pages over for sending, and reports each outcome."""

    def __init__(
        self, worker: Worker, metrics: Metrics, wake: Callable[[], None], images: PromptImages | None = None
    ) -> None:
        self._images = images
        chunk_tokens = worker.engine.limits.chunk_tokens
        self.scheduler = DpSchedulers(PrefillScheduler(each, chunk_tokens) for each in worker.allocators)
        self._staged_chunk_tokens = staged_chunk_tokens(worker.pool.layout, chunk_tokens)
        self._worker = worker
        self._metrics = metrics
        self._wake = wake
        self.masks = Masks(worker, wake)
        self._peers: set[DecodePeer] = set()
        self._jobs: dict[Sequence, _Job] = {}

    @property
    def is_needed(self) -> bool:
        return bool(self._jobs) or any(peer.requests for peer in self._peers)

    @property
    def serves_draining_peer(self) -> bool:
        """Whether a decode worker that is leaving too, and so may have no other partner, needs it."""
        return any(peer.requests and peer.is_draining for peer in self._peers)

    def requests(self) -> list[wire.Request]:
        return [sequence.request for sequence in self._jobs]

    def join(self, peer: DecodePeer) -> None:
        self._peers.add(peer)

    def handle(self, peer: DecodePeer, message: wire.ToPrefill) -> None:
        """After a `LinkError`, the caller must `lose` the peer."""
        match message:
            case wire.Fill() if not peer.lost:
                self._add(peer, message)
            case wire.Cancel(attempt) if attempt in peer.sequences:
                self._cancel([peer.sequences[attempt]])
            case wire.Heartbeat():
                peer.requests, peer.is_draining = message.requests, message.state == "draining"

    def lose(self, peer: DecodePeer) -> None:
        if not peer.lost:
            peer.lost = True
            self._peers.remove(peer)
            self._metrics.transfer_failures.inc(len(peer.sequences))
            self._cancel(list(peer.sequences.values()))

    def begin_step(self) -> Step:
        is_staged = any(peer.is_staged and peer.sequences for peer in self._peers)
        most = self._staged_chunk_tokens if is_staged else None
        step = Step.joined([scheduler.begin_step(most) for scheduler in self.scheduler])
        for chunk in step.chunks:
            if (meter := self._jobs[chunk.sequence].meter).begin(chunk):
                self._metrics.queue_time.observe(meter.queue_seconds)
        return self._images.end_step(step) if self._images else step

    def commit(self, step: Step, result: StepResult) -> None:
        for chunk, first_token in zip(step.chunks, result.first_tokens, strict=True):
            (job := self._jobs[chunk.sequence]).meter.commit(chunk)
            if write := self.scheduler[chunk.sequence].commit(chunk, first_token):
                job.peer.write(write)
        self._report_outcomes()

    def command(self, write: Write, channel: int) -> messages.Write:
        fill, states = self._jobs[write.sequence].fill, self._worker.pool.states
        theirs = slice(write.pages.start - fill.held, write.pages.stop - fill.held)
        return messages.Write(
            channel=channel,
            group=fill.group,
            sources=[
                state.transfer_indices(write.sequence, write.pages, last=write.last) for state in states
            ],
            destinations=[state.transfer_indices(fill, theirs, last=write.last) for state in states],
        )

    def write_ended(self, write: Write, written: int = 0, seconds: float = 0.0) -> None:
        job = self._jobs[write.sequence]
        job.bytes_written += written
        job.meter.transfer_seconds += seconds
        self._metrics.transfer_bytes.inc(written)
        self.scheduler[write.sequence].write_ended(write.sequence)
        self._report_outcomes()

    def _add(self, peer: DecodePeer, fill: wire.Fill) -> None:
        log_arrival((sequence := Sequence.received(fill)).request)
        if error := self._worker.validate(sequence):
            peer.send(wire.Dropped(fill.attempt, error))
            return
        pages = self._worker.pool.layout.pages_for(sequence.context_length)
        inboxes = [inbox for inbox in peer.inboxes if inbox.group == fill.group]
        adds_up = 0 < len(fill.pages) == pages - fill.held <= pages
        if not adds_up or not inboxes or not all(_holds(inbox, fill) for inbox in inboxes):
            raise LinkError(f"it named pages or a slot that do not fit request {fill.request.id!r}")
        peer.requests += 1  # until its next heartbeat
        peer.sequences[fill.attempt] = sequence
        self._jobs[sequence] = _Job(peer, fill, FillMeter(self._metrics))
        if self._images:
            self._images.add(sequence, self._fail)
        if sequence.emitted:  # a resume samples nothing here
            self._enqueue(sequence)
        else:
            self.masks.hold(sequence, partial(self._enqueue, sequence))

    def _enqueue(self, sequence: Sequence) -> None:
        self.scheduler.place(sequence).add(sequence, self._jobs[sequence].fill.held)
        self._wake()

    def _fail(self, sequence: Sequence, cause: wire.ReturnCause, detail: str) -> None:
        self._jobs[sequence].failure = detail, cause
        self._cancel([sequence])

    def _cancel(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if self.masks.drop(sequence):
                self._enqueue(sequence)  # only to get its outcome
            self.scheduler[sequence].cancel(sequence)
        self._wake()  # another may have been waiting for their prefix
        self._report_outcomes()

    def _report_outcomes(self) -> None:
        outcomes = [outcome for scheduler in self.scheduler for outcome in scheduler.take_outcomes()]
        for sequence, cancelled, first_token in outcomes:
            job = self._jobs.pop(sequence)
            if self._images:
                self._images.discard(sequence)
            del job.peer.sequences[attempt := job.fill.attempt]
            if job.peer.lost:
                continue
            if cancelled:
                job.peer.send(wire.Dropped(attempt, *job.failure))
                continue
            token, logprobs, fault = astuple(first_token) if first_token else (None, None, None)
            self._metrics.transfer_time.observe(job.meter.transfer_seconds)
            filled = wire.Filled(
                attempt=attempt,
                bytes_written=job.bytes_written,
                token=token,
                logprobs=logprobs,
                fault=fault,
                report=job.meter.report(sequence),
            )
            job.peer.send(filled)
        if outcomes:
            self._wake()  # last, so that they are sent first; the next one may wait for their pages


def _holds(inbox: wire.Inbox, fill: wire.Fill) -> bool:
    return 0 <= fill.slot < inbox.slots.units and all(0 <= page < inbox.pages.units for page in fill.pages)
