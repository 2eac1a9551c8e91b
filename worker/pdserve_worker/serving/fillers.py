"""Fills reserved pages with a context's KV, from a prefill worker or from this worker's own engine."""

from collections import Counter
from typing import Protocol

from pdserve_api.wire import FillReport, ReturnCause
from pdserve_worker.engine.worker import Worker
from pdserve_worker.scheduling.chunks import ChunkQueue
from pdserve_worker.sequence import Chunk, Sample, Sequence, Step
from pdserve_worker.serving.fill_meter import FillMeter
from pdserve_worker.serving.images import PromptImages
from pdserve_worker.serving.metrics import Metrics


class FillListener(Protocol):
    """Hears how fills end.

    Each fill ends with exactly one of these calls, once nothing can write its pages any more.
    """

    is_draining: bool

    def filled(self, sequence: Sequence, first_token: Sample | None, report: FillReport) -> None: ...

    def fill_failed(self, sequence: Sequence, cause: ReturnCause, detail: str) -> None: ...

    def requests_assigned_to(self, prefill_url: str) -> int: ...


class Filler(Protocol):
    """Gets a sequence's context computed into its pages."""

    def start(self, sequence: Sequence, prefill_url: str) -> None: ...

    def cancel(self, sequence: Sequence, prefill_url: str) -> None: ...

    def begin_step(self, *, with_decodes: bool) -> list[Step]:
        """What this worker's engine has to compute."""

    def commit(self, chunks: list[Chunk], first_tokens: list[Sample | None]) -> None: ...


class LocalFiller:
    """Prefills on a colocated worker: chunks share each step with the decodes, and nothing is copied."""

    def __init__(
        self, listener: FillListener, worker: Worker, metrics: Metrics, images: PromptImages | None = None
    ) -> None:
        self._images = images
        self._listener = listener
        self._metrics = metrics
        self._queues = [ChunkQueue(each, worker.engine.limits.chunk_tokens) for each in worker.allocators]
        self._mixed_chunk_tokens = worker.limits.mixed_chunk_tokens
        self._meters: dict[Sequence, FillMeter] = {}
        self._stepping = Counter[Sequence]()  # their chunks that are not committed
        # Those of `_stepping` that cannot go on.
        self._cancelled: dict[Sequence, tuple[ReturnCause, str]] = {}

    def start(self, sequence: Sequence, prefill_url: str) -> None:
        self._meters[sequence] = FillMeter(self._metrics)
        self._queues[sequence.group].add(sequence)
        if self._images:
            self._images.add(sequence, self._fail)

    def cancel(self, sequence: Sequence, prefill_url: str) -> None:
        self._fail(sequence, "prefill_unavailable", "cancelled")

    def begin_step(self, *, with_decodes: bool) -> list[Step]:
        if self._images:
            self._images.begin_step(with_decodes=with_decodes)
        steps = [queue.take(self._mixed_chunk_tokens if with_decodes else None) for queue in self._queues]
        for chunk in (chunk for step in steps for chunk in step.chunks):
            self._stepping[chunk.sequence] += 1
            self._meters[chunk.sequence].begin(chunk)
        return [*steps, self._images.end_step(Step())] if self._images else steps

    def commit(self, chunks: list[Chunk], first_tokens: list[Sample | None]) -> None:
        for chunk, first_token in zip(chunks, first_tokens, strict=True):
            sequence = chunk.sequence
            self._meters[sequence].commit(chunk)
            self._queues[sequence.group].commit(chunk)
            self._stepping[sequence] -= 1
            if self._stepping[sequence]:
                continue
            del self._stepping[sequence]
            if sequence in self._cancelled:
                self._fail(sequence, *self._cancelled.pop(sequence))
            elif chunk.is_last:
                self._listener.filled(sequence, first_token, self._end(sequence).report(sequence))

    def _fail(self, sequence: Sequence, cause: ReturnCause, detail: str) -> None:
        self._queues[sequence.group].discard(sequence)
        if sequence in self._stepping:
            self._cancelled.setdefault(sequence, (cause, detail))
        else:
            self._end(sequence)
            self._listener.fill_failed(sequence, cause, detail)

    def _end(self, sequence: Sequence) -> FillMeter:
        if self._images:
            self._images.discard(sequence)
        return self._meters.pop(sequence)
