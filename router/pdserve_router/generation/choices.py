"""Runs a job's choices side by side, whether or not the client keeps up with them."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from pdserve_api.wire import Output
from pdserve_router.fleet.failover import Generation, ModelGoneError
from pdserve_router.fleet.fleet import Fleet
from pdserve_router.generation.admission import wait_for_pairs
from pdserve_router.generation.job import Job, Opening, Update
from pdserve_router.generation.queue import Places
from pdserve_router.metrics import Metrics, RequestMeter
from pdserve_router.request_log import RequestLog
from pdserve_router.text.detokenizer import Detokenizer, Piece
from pdserve_router.timeouts import Patience

_MOST_UPDATES_AT_ONCE = 64  # so that a backlog takes turns with the other streams


@dataclass(frozen=True)
class Services:
    fleet: Fleet
    metrics: Metrics
    patience: Patience


class Choices:
    """`movable`: a choice without a token raises `ModelGoneError` rather than wait for its own model."""

    def __init__(
        self, job: Job, places: Places, log: RequestLog, services: Services, *, movable: bool
    ) -> None:
        self._job = job
        self._places = places
        self._log = log
        self._services = services
        self._movable = movable
        # Unbounded, so that a slow client holds up neither a link nor a stop string. `max_tokens` limits it.
        self._updates = deque[Update | Exception]()
        self._news: asyncio.Future[None] | None = None  # an `asyncio.Queue` costs each token more
        self._opened = [asyncio.Event() for _ in job.records]
        self._generations = [self._generation(index) for index in range(len(job.records))]
        log.begin([generation.statistics for generation in self._generations])

    async def updates(self) -> AsyncGenerator[list[Update]]:
        """Until every choice has finished, or one has failed. Closing the generator cancels them all."""
        tasks = [asyncio.create_task(self._run(index)) for index in range(len(self._generations))]
        unfinished, queue = len(tasks), self._updates
        try:
            while unfinished:
                if not queue:
                    self._news = asyncio.Future()
                    await self._news
                batch, item = [], queue.popleft()
                while isinstance(item, Update):
                    batch.append(item)
                    unfinished -= item.piece.finish is not None
                    if not queue or len(batch) == _MOST_UPDATES_AT_ONCE:
                        break
                    item = queue.popleft()
                if batch:
                    yield batch
                if isinstance(item, Exception):
                    raise item
                if queue:
                    await asyncio.sleep(0)
        finally:
            if running := [task for task in tasks if task.cancel()]:
                await asyncio.wait(running)

    def _put(self, item: Update | Exception) -> None:
        self._updates.append(item)
        if self._news is not None and not self._news.done():
            self._news.set_result(None)

    def _generation(self, index: int) -> Generation:
        services = self._services
        return Generation(
            self._job.records[index],
            services.fleet,
            services.metrics,
            services.patience,
            open_ended=self._job.call.max_tokens is None,
            movable=self._movable,
        )

    async def _run(self, index: int) -> None:
        try:
            await self._wait_to_start(index)
            await self._generate(index)
        except Exception as error:
            self._put(error)

    async def _wait_to_start(self, index: int) -> None:
        """On return, and until the caller next waits, the job's model has a ready pair."""
        record, fleet = self._job.records[index], self._services.fleet
        choice = record.sampling.choice
        if choice and self._job.call.scores_prompt:  # the prompt's first choice brings its logprobs
            await self._opened[index - choice].wait()
        if not fleet.ready_pairs(record.model):
            await wait_for_pairs(fleet, self._services.patience)
            if not fleet.ready_pairs(record.model):
                raise ModelGoneError

    async def _generate(self, index: int) -> None:
        job, call, record = self._job, self._job.call, self._job.records[index]
        text = Detokenizer(
            job.codec.vocabulary,
            call.stops,
            record.stop_token_ids,
            opens_text=call.is_chat,
            layout=job.layout,
            min_tokens=record.min_tokens,
        )
        prompt_tokens = 0 if record.sampling.choice else len(record.prompt)  # a prompt counts once
        meter = RequestMeter(self._services.metrics, self._log.started, prompt_tokens)

        def receive(output: Output) -> bool:
            piece = Piece(finish="length") if call.max_tokens == 0 else text.push(output)
            meter.record(time.perf_counter(), len(piece.tokens), piece.finish is not None)
            opening = None if self._opened[index].is_set() else self._open(index)
            self._log.count(piece, prompt_tokens if opening else 0)
            self._put(Update(index, piece, opening))
            return piece.finish is None

        await self._generations[index].run(receive)

    def _open(self, index: int) -> Opening:
        self._opened[index].set()
        self._places.leave(index)
        first = self._generations[index - self._job.records[index].sampling.choice]
        return Opening(self._generations[index].statistics.cached_tokens, first.prompt_logprobs or [])
