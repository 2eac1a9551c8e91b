"""The loop that feeds the engine."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from pdserve_worker._sequence import Step, StepResult
from pdserve_worker._worker import Worker

STALL_SECONDS = 120.0
_STALL_ROWS = 512  # a larger maxBatchTokens gets time in proportion


class StepSource(Protocol):
    def begin_step(self) -> Step: ...

    def commit(self, step: Step, result: StepResult) -> None: ...


class StallError(Exception):
    """The worker must exit, which ends its heartbeats and hands its requests to others."""


class Stepper:
    """Steps run on their own thread, so that cancels and heartbeats never wait for one."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._work = asyncio.Event()

    def wake(self) -> None:
        self._work.set()

    async def run(self, source: StepSource) -> None:
        loop, engine, cores = asyncio.get_running_loop(), self._worker.engine, self._worker.cores
        thread = ThreadPoolExecutor(1, "engine")
        patience = STALL_SECONDS * max(1, engine.limits.chunk_tokens / _STALL_ROWS)
        while True:
            self._work.clear()
            step = source.begin_step()
            if not step.decoding and not step.chunks:
                cores.release()
                await self._work.wait()
                continue
            try:
                async with asyncio.timeout(patience):
                    result = await loop.run_in_executor(thread, engine.step, step, cores.claim())
            except TimeoutError:
                raise StallError(f"a step has not ended in {patience:g} s") from None
            source.commit(step, result)
