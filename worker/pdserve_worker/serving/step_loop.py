"""Runs the loop that takes a step from a scheduler, computes it, and commits its result."""

import asyncio
import time
from typing import Protocol

from pdserve_worker.engine.batch_limits import CPU_DEFAULTS, GPU_DEFAULTS
from pdserve_worker.engine.load import Worker
from pdserve_worker.ranks.rank_group import RankGroup
from pdserve_worker.sequence import Step, StepResult
from pdserve_worker.serving.load_meter import LoadMeter

STALL_SECONDS = 120.0  # a chunk above the device's default size gets time in proportion


class StepSource(Protocol):
    """Schedules steps, and takes their results."""

    async def settle(self) -> None:
        """Waits briefly for what the next step needs."""

    def begin_step(self) -> Step: ...

    def commit(self, step: Step, result: StepResult) -> None: ...


class StallError(Exception):
    """A step has timed out. The worker must exit, so that its requests resume on others."""


def stall_seconds(worker: Worker) -> float:
    defaults = CPU_DEFAULTS if worker.engine.ops.device.type == "cpu" else GPU_DEFAULTS
    return STALL_SECONDS * max(1, worker.limits.chunk_tokens / defaults.chunk_tokens)


class StepLoop:
    """Runs steps while there is work, and sleeps until it is woken when there is none."""

    def __init__(self, worker: Worker, rank_group: RankGroup) -> None:
        self.meter = LoadMeter()
        self._worker = worker
        self._rank_group = rank_group
        self._work = asyncio.Event()
        self._in_flight = 0

    def wake(self) -> None:
        self._work.set()

    async def run(self, source: StepSource) -> None:
        """Keeps one step in flight. A pipeline runs it once for each stage."""
        cores, stages = self._worker.cores, self._worker.mesh.pipeline.size
        timeout = stall_seconds(self._worker) * stages
        while True:
            launched_at = time.monotonic()
            await source.settle()
            self._work.clear()
            step = source.begin_step()
            if not step.decoding and not step.chunks:
                if not self._in_flight:
                    cores.release()
                await self._work.wait()
                continue
            self._in_flight += 1
            try:
                async with asyncio.timeout(timeout):
                    result = await self._rank_group.step(step, cores.claim())
            except TimeoutError:
                raise StallError(f"a step has not ended in {timeout:g} s") from None
            self._in_flight -= 1
            self.meter.record(step, result, launched_at)
            source.commit(step, result)
