"""Runs a job's choices side by side, whether or not the client keeps up with them."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Container
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from pdserve_api.wire import Output, Request
from pdserve_router.budget import Account
from pdserve_router.fleet.failover import Generation, ModelGoneError
from pdserve_router.fleet.fleet import Fleet
from pdserve_router.generation.admission import wait_for_pairs
from pdserve_router.generation.job import Job, PromptInfo, Update
from pdserve_router.generation.lane import Lane
from pdserve_router.generation.queue import QueuePlaces
from pdserve_router.generation.sizes import INTEGER, token_bytes, update_bytes
from pdserve_router.generation.thinking_budget import ThinkingBudget
from pdserve_router.metrics import Metrics, RequestMeter
from pdserve_router.request_log import RequestLog
from pdserve_router.text.chat import Chat
from pdserve_router.text.detokenizer import Delta, Detokenizer
from pdserve_router.timeouts import Timeouts

_MAX_UPDATES_AT_ONCE = 64  # so that a backlog takes turns with the other streams
_PROMPT_TOKENS_AT_ONCE = 16_384  # of choices that are dispatched in one turn of the loop
_TOKENS_PER_CHOICE = 1024  # that each counts for beside its prompt
_TOKENS_COUNTED_AT_ONCE = 32
_new_update: Callable[[tuple[int, Delta, PromptInfo | None]], Update] = partial(tuple.__new__, Update)

# Takes an update in the middle of a choice at once, or returns False to have it queued. It runs in the link's
# task, which spares each token a change of task, and must count whatever it keeps.
Shortcut = Callable[[Update], bool]


@dataclass(frozen=True)
class Services:
    """What every request's choices share."""

    fleet: Fleet
    metrics: Metrics
    timeouts: Timeouts
    rendering: Lane


class Choices:
    """Runs every choice of a job, detokenises their outputs, and yields them as updates.

    `movable`: a choice without a token raises `ModelGoneError` rather than wait for its own model, unless
    another's tokens have been streamed.
    """

    def __init__(
        self,
        job: Job,
        places: QueuePlaces,
        log: RequestLog,
        account: Account,
        services: Services,
        *,
        movable: bool,
    ) -> None:
        self._job = job
        self._places = places
        self._log = log
        self._account = account
        self._services = services
        self._movable = movable
        self._has_streamed = False
        # Only the account limits it, so that a slow client holds up neither a link nor a stop string.
        self._updates = deque[Update | Exception]()
        self._wakeup: asyncio.Future[None] | None = None  # an `asyncio.Queue` costs each token more
        self._shortcut: Shortcut | None = None  # set while the reader waits with nothing to do
        self._opened = [asyncio.Event() for _ in job.requests]
        self._generations = [self._generation(index) for index in range(len(job.requests))]
        log.begin([generation.statistics for generation in self._generations])

    async def updates(self, shortcut: Shortcut) -> AsyncGenerator[list[Update]]:
        """Yields those that `shortcut` did not take, until every choice has finished or one has failed.

        Closing the generator cancels them all.
        """
        sizes = (_TOKENS_PER_CHOICE + len(request.prompt) for request in self._job.requests[:-1])
        ahead = accumulate(sizes, initial=0)
        tasks = [asyncio.create_task(self._run(index, tokens)) for index, tokens in enumerate(ahead)]
        unfinished, queue = len(tasks), self._updates
        try:
            while unfinished:
                if not queue:
                    self._wakeup, self._shortcut = asyncio.Future(), shortcut
                    await self._wakeup
                batch, item = [], queue.popleft()
                while isinstance(item, Update):
                    batch.append(item)
                    unfinished -= item.delta.finish is not None
                    if not queue or len(batch) == _MAX_UPDATES_AT_ONCE:
                        break
                    item = queue.popleft()
                if batch:
                    yield batch
                if isinstance(item, Exception):
                    raise item
                if queue:
                    await asyncio.sleep(0)
        finally:
            self._shortcut = None
            if running := [task for task in tasks if task.cancel()]:
                await asyncio.wait(running)
            queue.clear()  # an error in it refers back to this object

    def _put(self, item: Update | Exception) -> None:
        self._updates.append(item)
        self._shortcut = None
        if self._wakeup is not None and not self._wakeup.done():
            self._wakeup.set_result(None)

    def _generation(self, index: int) -> Generation:
        services = self._services
        return Generation(
            self._job.requests[index],
            self._job.contexts[index // self._job.call.n],
            services.fleet,
            services.metrics,
            services.timeouts,
            movable=self._movable,
        )

    async def _run(self, index: int, tokens_ahead: int) -> None:
        try:
            for _ in range(tokens_ahead // _PROMPT_TOKENS_AT_ONCE):
                await asyncio.sleep(0)
            await self._wait_to_start(index)
            await self._generate(index)
        except Exception as error:
            self._put(error)

    async def _wait_to_start(self, index: int) -> None:
        """A job that has streamed nothing waits for its model only as long as a new request would."""
        request, fleet = self._job.requests[index], self._services.fleet
        choice = request.sampling.choice
        if choice and self._job.call.prompt_logprobs:  # the prompt's first choice brings its logprobs
            await self._opened[index - choice].wait()
        if not (self._has_streamed or fleet.ready_pairs(request.model)):
            await wait_for_pairs(fleet, self._services.timeouts)
            if not fleet.ready_pairs(request.model):
                raise ModelGoneError

    async def _generate(self, index: int) -> None:
        job, call, request = self._job, self._job.call, self._job.requests[index]
        text = _detokenizer(job, request)
        prompt_tokens = 0 if request.sampling.choice else len(request.prompt)  # a prompt counts once
        meter = RequestMeter(self._services.metrics, self._log.started, prompt_tokens)
        per_token, log, account = token_bytes(job), self._log, self._account
        only_scores, is_open, uncounted = call.max_tokens == 0, False, 0

        def receive(output: Output) -> bool:
            nonlocal is_open, uncounted
            delta = Delta(finish="length") if only_scores else text.push(output)
            tokens, goes_on = len(delta.tokens), delta.finish is None
            meter.record(time.perf_counter(), tokens, not goes_on)
            update = _new_update((index, delta, None if is_open else self._open(index)))
            if is_open and goes_on and (shortcut := self._shortcut) and shortcut(update):
                log.completion_tokens += tokens
                if (uncounted := uncounted + tokens) >= _TOKENS_COUNTED_AT_ONCE:
                    account.add(INTEGER * uncounted)  # a resume needs them
                    uncounted = 0
                return True
            log.count(delta, 0 if is_open else prompt_tokens)
            is_open = True
            self._put(update)
            account.add(update_bytes(update, per_token))
            return goes_on

        rewrite = None
        if call.thinking_budget is not None and job.layout and job.layout.may_reason:
            rewrite = ThinkingBudget(call.thinking_budget, request, job.codec, job.layout).rewrite
        await self._generations[index].run(receive, rewrite)

    def _open(self, index: int) -> PromptInfo:
        if self._job.call.stream and not self._has_streamed:
            self._has_streamed = True
            for generation in self._generations:
                generation.movable = False
        self._opened[index].set()
        self._places.leave(index)
        first = self._generations[index - self._job.requests[index].sampling.choice]
        return PromptInfo(self._generations[index].statistics.cached_tokens, first.prompt_logprobs or [])


def _detokenizer(job: Job, request: Request) -> Detokenizer:
    call, layout, vocabulary = job.call, job.layout, job.codec.vocabulary
    shown: Container[int] = () if call.skip_special_tokens else range(2**31)
    if layout and layout.may_reason and not call.separate_reasoning:
        markers = layout.envelope.think_start + layout.envelope.think_end
        shown = shown or {vocabulary.controls.ids[each] for each in vocabulary.controls.pieces(markers)[1::2]}
        layout = layout.with_reasoning_as_text()
    return Detokenizer(
        vocabulary,
        call.stops,
        request.stop_token_ids,
        opens_text=isinstance(call.prompt, Chat) and not call.prompt.continues,
        layout=layout,
        min_tokens=request.min_tokens,
        shown=shown,
    )
