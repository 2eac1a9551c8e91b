"""Runs the loop that takes steps from a scheduler, launches them, and commits their results in order."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from pdserve_worker.engine.batch_limits import CPU_DEFAULTS, GPU_DEFAULTS
from pdserve_worker.engine.codec import Encoded
from pdserve_worker.engine.worker import Worker
from pdserve_worker.ranks.rank_group import RankGroup, Replies
from pdserve_worker.sequence import Sequence, Step, StepResult
from pdserve_worker.serving.load_meter import LoadMeter
from pdserve_worker.serving.masks import Masks
from pdserve_worker.speculation.speculator import Guessing

Result = TypeVar("Result")

STALL_SECONDS = 120.0  # a chunk above the device's default size gets time in proportion


class StepSource(Protocol):
    """Schedules steps, and takes their results. A step may begin before earlier ones are committed."""

    masks: Masks

    def begin_step(self) -> Step: ...

    def commit(self, step: Step, result: StepResult) -> None: ...


class StallError(Exception):
    """A step has timed out. The worker must exit, so that its requests resume on others."""


def stall_seconds(worker: Worker) -> float:
    defaults = CPU_DEFAULTS if worker.engine.ops.device.type == "cpu" else GPU_DEFAULTS
    return STALL_SECONDS * max(1, worker.limits.chunk_tokens / defaults.chunk_tokens)


@dataclass(frozen=True, slots=True)
class _Flight:
    """A step that is launched and not yet committed."""

    encoded: Encoded
    guessing: Guessing
    drafts: Replies | None
    replies: Replies
    launched_at: float


class StepLoop:
    """Runs steps while there is work, and sleeps until it is woken when there is none.

    It keeps a step in each pipeline stage, and where the engine overlaps, one more queued behind them.
    """

    def __init__(self, worker: Worker, rank_group: RankGroup) -> None:
        self.meter = LoadMeter()
        self._worker = worker
        self._engine = worker.engine
        self._ranks = rank_group
        self._work = asyncio.Event()
        self._flights: deque[_Flight] = deque()
        self._calls: deque[Callable[[], None]] = deque()
        self._stall = asyncio.timeout(None)
        self._patience = stall_seconds(worker) * worker.mesh.pipeline.size

    def wake(self) -> None:
        self._work.set()

    def between_steps(self, call: Callable[[], Result]) -> asyncio.Future[Result]:
        """Makes the call once every step that has begun is wholly launched."""
        result = asyncio.Future[Result]()
        self._calls.append(lambda: None if result.done() else result.set_result(call()))
        self.wake()
        return result

    async def run(self, source: StepSource) -> None:
        depth = self._worker.mesh.pipeline.size + self._engine.overlaps
        try:
            async with self._stall:
                while True:
                    self._work.clear()
                    while self._calls:
                        self._calls.popleft()()
                    if self._flights and self._flights[0].replies.are_in:
                        await self._commit_oldest(source)
                    elif len(self._flights) < depth and (step := source.begin_step()):
                        if self._stall.when() is None:
                            self._restart_stall_timer()
                        await self._launch(source, step)
                    else:
                        if not self._flights:
                            self._stall.reschedule(None)
                            self._worker.cores.release()
                        await self._work.wait()
        except TimeoutError:
            raise StallError(f"a step has not ended in {self._patience:g} s") from None

    def _restart_stall_timer(self) -> None:
        self._stall.reschedule(asyncio.get_running_loop().time() + self._patience)

    async def _launch(self, source: StepSource, step: Step) -> None:
        codec, speculator = self._engine.codec, self._engine.speculator
        launched_at, threads = time.monotonic(), self._worker.cores.claim()
        for group, allocator in enumerate(self._worker.allocators):
            if allocator.tier and (moves := allocator.tier.moves_before(step.of_group(group))):
                self._ranks.move(group, moves)
        guessing, drafts = speculator.begin(step.decoding, threads), None
        if guessing.drafting:
            drafts = self._ranks.draft(codec.encode_draft(guessing.drafting), threads)
            if not self._engine.overlaps:
                await self._collect_drafts(guessing, drafts)
        step.guesses.update(speculator.choose(guessing))
        encoded = codec.encode(step)
        if constrained := encoded.constrained_decoding():
            forward = self._ranks.launch(encoded.works, threads)
            masks = await self._masks_during(forward, source, step, constrained, guessing, drafts)
            replies = self._ranks.finish(codec.encode_masks(encoded, masks))
        else:
            replies = self._ranks.launch(encoded.works, threads, codec.encode_masks(encoded, {}))
        replies.notify(self.wake)
        self._flights.append(_Flight(encoded, guessing, drafts, replies, launched_at))

    async def _masks_during(
        self,
        forward: Replies,
        source: StepSource,
        step: Step,
        constrained: list[Sequence],
        guessing: Guessing,
        drafts: Replies | None,
    ) -> dict[Sequence, list[bytes]]:
        """Masks follow from the tokens of the step before, so they are computed while the model runs."""
        while self._flights:
            await self._commit_oldest(source)
        await self._collect_drafts(guessing, drafts)
        started = source.masks.start_drafts(self._engine.speculator.guessed_tokens(guessing, step))
        await forward.outputs()
        return await source.masks.collect(constrained, started)

    async def _collect_drafts(self, guessing: Guessing, drafts: Replies | None) -> None:
        if drafts is not None and guessing.drafted is None:
            outputs, block = await drafts.outputs(), self._engine.verify_width - 1
            guessing.drafted = self._engine.codec.decode_draft(guessing.drafting, outputs, block)

    async def _commit_oldest(self, source: StepSource) -> None:
        flight, speculator = self._flights.popleft(), self._engine.speculator
        step, outputs = flight.encoded.step, await flight.replies.outputs()
        if speculator.policy is not None:
            await self._collect_drafts(flight.guessing, flight.drafts)
        result = self._engine.codec.decode(flight.encoded, outputs)
        speculator.learn(flight.guessing, step, result)
        self.meter.record(step, result, flight.launched_at)
        source.commit(step, result)
        self._restart_stall_timer()
