"""Counts a worker's steps and their times, from which the operator sizes its pool."""

import statistics
import time
from collections import deque

from pdserve_api.worker_load import WorkerLoad
from pdserve_worker.sequence import Step, StepResult

_BASE_STEPS = 15  # the median of so many passes over a step that compiled a kernel


class LoadMeter:
    """Sums the steps since the worker started."""

    def __init__(self) -> None:
        self._started_at = self._ended_at = time.monotonic()
        self._prefill_seconds = self._decode_seconds = 0.0
        self._prompts = self._prompt_tokens = 0
        self._decode_steps = self._stream_steps = self._decoded_tokens = 0
        self._smallest_batch = 2**31
        self._base_steps = deque[float](maxlen=_BASE_STEPS)  # the latest times at about that size

    def record(self, step: Step, result: StepResult, launched_at: float) -> None:
        """Steps overlap, so each is charged only the time since the one before it ended."""
        now = time.monotonic()
        seconds, self._ended_at = now - max(launched_at, self._ended_at), now
        if step.chunks or step.images:
            ended = [chunk.stop for chunk in step.chunks if chunk.is_last]
            self._prefill_seconds += seconds
            self._prompts += len(ended)
            self._prompt_tokens += sum(ended)
            return
        self._decode_seconds += seconds
        self._decode_steps += 1
        self._stream_steps += (batch := len(step.decoding))
        self._decoded_tokens += sum(len(each.samples) for each in result.decoded)
        self._smallest_batch = min(self._smallest_batch, batch)
        if batch <= 2 * self._smallest_batch:
            self._base_steps.append(seconds)

    def load(self) -> WorkerLoad:
        return WorkerLoad(
            seconds=time.monotonic() - self._started_at,
            prefill_seconds=self._prefill_seconds,
            prompts=self._prompts,
            prompt_tokens=self._prompt_tokens,
            decode_seconds=self._decode_seconds,
            decode_steps=self._decode_steps,
            stream_steps=self._stream_steps,
            decoded_tokens=self._decoded_tokens,
            base_step_seconds=statistics.median_low(self._base_steps or [0.0]),
        )
