"""Measures what computing one context took, for the metrics and for the router."""

import time

from pdserve_api.wire import FillReport
from pdserve_worker.sequence import Chunk, Sequence
from pdserve_worker.serving.metrics import Metrics


class FillMeter:
    """Times one fill, and counts its cached and computed tokens."""

    def __init__(self, metrics: Metrics) -> None:
        self.transfer_seconds = 0.0
        self._metrics = metrics
        self._queued_at = self._started_at = self._computed_at = time.monotonic()
        self._cached_tokens: int | None = None

    @property
    def queue_seconds(self) -> float:
        return self._started_at - self._queued_at

    def begin(self, chunk: Chunk) -> bool:
        """Returns whether it is the context's first chunk."""
        if self._cached_tokens is not None:
            return False
        self._started_at, self._cached_tokens = time.monotonic(), chunk.start
        self._metrics.prefix_queried.inc(chunk.sequence.context_length)
        self._metrics.prefix_hit.inc(chunk.start)
        return True

    def commit(self, chunk: Chunk) -> None:
        self._computed_at = time.monotonic()
        self._metrics.count_prefill(chunk.stop - chunk.start, resumed=chunk.sequence.emitted > 0)

    def report(self, sequence: Sequence) -> FillReport:
        return FillReport(
            cached_tokens=self._cached_tokens or 0,
            queue_seconds=self.queue_seconds,
            prefill_seconds=self._computed_at - self._started_at,
            transfer_seconds=self.transfer_seconds,
            prompt_logprobs=sequence.prompt_logprobs if sequence.scores_prompt else None,
        )
