"""How reserved pages get their context: from a prefill worker, or from this worker's own engine."""

from typing import Protocol

from pdserve_api._wire import ReturnCause
from pdserve_worker._metrics import Metrics
from pdserve_worker._scheduling.chunks import ChunkQueue
from pdserve_worker._sequence import Chunk, Sample, Sequence


class FillListener(Protocol):
    """Each fill ends with exactly one of these calls, once nothing can write its pages any more."""

    def filled(self, sequence: Sequence, first_token: Sample | None) -> None: ...

    def fill_failed(self, sequence: Sequence, cause: ReturnCause, detail: str) -> None: ...

    def requests_naming(self, prefill_url: str) -> int: ...


class Filler(Protocol):
    def start(self, sequence: Sequence, prefill_url: str) -> None: ...

    def cancel(self, sequence: Sequence, prefill_url: str) -> None: ...

    def begin_step(self) -> list[Chunk]:
        """What this worker's engine has to compute."""

    def commit(self, chunks: list[Chunk], first_tokens: list[Sample | None]) -> None: ...


class LocalFiller:
    """Colocated mode: chunks share each step with the decoding sequences, and no byte is copied."""

    def __init__(self, listener: FillListener, chunk_tokens: int, metrics: Metrics) -> None:
        self._listener = listener
        self._chunk_tokens = chunk_tokens
        self._metrics = metrics
        self._queue = ChunkQueue()
        self._cancelled_by_stepping: dict[Sequence, bool] = {}

    def start(self, sequence: Sequence, prefill_url: str) -> None:
        self._queue.add(sequence)

    def cancel(self, sequence: Sequence, prefill_url: str) -> None:
        self._queue.discard(sequence)
        if sequence in self._cancelled_by_stepping:
            self._cancelled_by_stepping[sequence] = True
        else:
            self._listener.fill_failed(sequence, "prefill_unavailable", "cancelled")

    def begin_step(self) -> list[Chunk]:
        chunks = self._queue.take(self._chunk_tokens)
        self._cancelled_by_stepping = {chunk.sequence: False for chunk in chunks}
        return chunks

    def commit(self, chunks: list[Chunk], first_tokens: list[Sample | None]) -> None:
        for chunk, first_token in zip(chunks, first_tokens, strict=True):
            self._metrics.count_prefill(chunk.stop - chunk.start, resumed=chunk.sequence.emitted > 0)
            if self._cancelled_by_stepping.pop(chunk.sequence):
                self._listener.fill_failed(chunk.sequence, "prefill_unavailable", "cancelled")
            elif chunk.is_last:
                self._listener.filled(chunk.sequence, first_token)
