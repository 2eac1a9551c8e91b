"""Runs one request on a pair of workers, and resumes it on another after a failure."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec import structs

from pdserve_api.wire import Logprobs, Output, Request
from pdserve_router.errors import ApiError
from pdserve_router.fleet.context import EncodedContext
from pdserve_router.fleet.fleet import Fleet, Pair
from pdserve_router.fleet.prefixes import Held
from pdserve_router.fleet.statistics import Statistics
from pdserve_router.fleet.worker import Failure, Receiver, Worker
from pdserve_router.metrics import DECODE_LOST, Metrics
from pdserve_router.timeouts import Timeouts

MAX_CRASHES = 3
MAX_LOSSES = 10  # also of workers that came back, in case the request is what stalls them
_BACKLOG_POLL_SECONDS = 0.01

# Returns what replaces an output, if anything. The request then resumes after the replacement.
Rewrite = Callable[[Output], Output | None]

logger = logging.getLogger(__name__)


class ModelGoneError(Exception):
    """The request has no output yet, and only another model is served now. It can start again there."""


@dataclass
class _Retries:
    """Records the failures since the request's last token, and the back-off that they cause."""

    deadline: float
    delay: float = 0  # before the next dispatch
    lost: set[Worker] = field(default_factory=set)  # a frozen worker may fail several attempts
    failures: Counter[Worker | Pair] = field(default_factory=Counter)


class Generation:
    """Dispatches one choice, in as many attempts as it takes to finish it."""

    def __init__(
        self,
        request: Request,
        context: EncodedContext,
        fleet: Fleet,
        metrics: Metrics,
        timeouts: Timeouts,
        *,
        movable: bool,
    ) -> None:
        """`movable`: until its first output, it raises `ModelGoneError` rather than wait for its model."""
        self.statistics = Statistics()  # up to the latest output
        self.prompt_logprobs: list[Logprobs] | None = None  # set by the first output, if asked for
        self._request = request
        self._context = context  # of the prompt
        self._fleet = fleet
        self._metrics = metrics
        self._timeouts = timeouts
        self.movable = movable
        self._emitted: list[int] = []
        self._retries: _Retries | None = None
        self._goes_on = False  # the latest attempt ended without a fault, and before the request's end

    async def run(self, receive: Receiver, rewrite: Rewrite | None = None) -> None:
        """It ends with the last output that `receive` wants."""
        pairs = self._with_room(self._fleet.ready_pairs(self._request.model)) or await self._wait_for_room()
        while True:
            failures = self._retries.failures if self._retries else Counter()
            context = self._context.followed_by(self._emitted)
            is_scored = self._request.prompt_logprobs and not self._emitted
            held = {} if is_scored else self._fleet.holders(self._request.model, context)
            pair = self._fleet.choose_pair(
                pairs,
                len(self._request.prompt) + self._request.max_tokens,
                held,
                failures,
                self._request.revision,
            )
            if pair.decode.is_behind:  # a burst of large requests would cost everyone the link
                while pair.decode.is_behind:  # noqa: ASYNC110
                    await asyncio.sleep(_BACKLOG_POLL_SECONDS)
                pairs = await self._wait_for_room()
                continue
            self.statistics.revision = pair.revision
            if not self.statistics.attempts:
                self.statistics.held = {
                    worker.url: tokens for worker, tokens in held.items() if worker.info.role != "decode"
                }
            cached = held.get(pair.prefiller, Held()).usable
            self._fleet.remember(pair, context)
            if failure := await self._attempt(pair, cached, receive, rewrite):
                pairs = await self._wait_to_resume(self._note_failure(pair, failure), failure.detail)
            elif self._goes_on:
                pairs = await self._wait_for_room()
            else:
                return

    async def _attempt(
        self, pair: Pair, cached: int, receive: Receiver, rewrite: Rewrite | None
    ) -> Failure | None:
        """Until its first output, the request counts towards the prefill worker's load."""
        uncached, is_filling = len(self._request.prompt) + len(self._emitted) - cached, True

        def count_as_filling(sign: int) -> None:
            pair.prefiller.prefill_tokens.add(sign * uncached)
            pair.decode.waiting.add(sign)

        statistics, emitted = self.statistics, self._emitted

        def note_and_receive(output: Output) -> bool:
            nonlocal is_filling
            if not (is_filling or output.finish or output.fill or output.proposed or self._retries):
                statistics.decode_seconds += output.seconds
                emitted.extend(output.tokens)
                return receive(output)
            if is_filling:
                is_filling = False
                count_as_filling(-1)
            self._note_output(output)
            if output.finish != "length" or len(self._emitted) >= self._request.max_tokens:
                return receive(output)
            self._goes_on = receive(structs.replace(output, finish=None))
            return False

        def rewrite_and_receive(output: Output) -> bool:
            if rewrite is None or (replacement := rewrite(output)) is None:
                return note_and_receive(output)
            self._goes_on = note_and_receive(replacement)
            return False

        deliver = rewrite_and_receive if rewrite else note_and_receive
        prefill_url, self._goes_on = pair.prefill.url if pair.prefill else None, False
        request, can_move = self._request_for(pair), partial(self._can_leave, pair)
        with pair.decode.attempt(request, self._context, prefill_url, deliver, can_move) as ending:
            count_as_filling(1)
            record = self.statistics.begin_attempt(pair)
            try:
                return await ending
            finally:
                record.ended = time.perf_counter()
                # Here, since the task is often cancelled between the last output and its own next turn.
                if ending.done() and not (ending.cancelled() or ending.exception() or ending.result()):
                    self._fleet.revisions.note_success(pair.revision)
                if is_filling:
                    count_as_filling(-1)

    def _note_output(self, output: Output) -> None:
        self.movable = False
        self.statistics.count(output, first=not self._emitted)
        if output.fill is not None and not self._emitted:
            self.prompt_logprobs = output.fill.prompt_logprobs
        if output.tokens:
            self._emitted += output.tokens
            self._retries = None

    def _room_on(self, pair: Pair) -> int:
        return pair.max_length - len(self._request.prompt)

    def _can_leave(self, pair: Pair) -> bool:
        """Without any ready pair it leaves too, since the replacement may need this worker's GPU."""
        room = min(self._request.max_tokens, self._room_on(pair))
        others = self._with_room(self._fleet.resuming_pairs(self._request.model))
        return any(self._room_on(other) >= room for other in others) or not self._fleet.ready_pairs()

    def _with_room(self, pairs: list[Pair]) -> list[Pair]:
        adapter, emitted = self._request.adapter, len(self._emitted)
        return [pair for pair in pairs if self._room_on(pair) > emitted and pair.has_adapter(adapter)]

    def _request_for(self, pair: Pair) -> Request:
        """A pair that is too small takes the reply as far as it can, since most end before their limit."""
        max_tokens = min(self._request.max_tokens, self._room_on(pair))
        return structs.replace(self._request, emitted=self._emitted, max_tokens=max_tokens)

    def _note_failure(self, pair: Pair, failure: Failure) -> _Retries:
        if failure.cause == "invalid":  # its detail may quote the request
            self._fleet.revisions.note_refusal(
                pair.revision, repr(self._request.prompt[-256:]), "a worker refused it"
            )
            raise ApiError(f"the worker refused the request: {failure.detail}")
        self._metrics.failovers.labels(failure.cause).inc()
        self.statistics.count_failover(failure.cause)
        deadline = asyncio.get_running_loop().time() + self._timeouts.resume
        failed_worker = pair.prefill if pair.prefill and failure.cause.startswith("prefill") else pair.decode
        if failure.cause != "draining" and failed_worker.state == "ready":
            cause = f"{failure.cause} on {failed_worker.name}: {failure.detail}"
            self._fleet.revisions.note_fault(pair.revision, failed_worker.info.incarnation, cause)
        if (retries := self._retries) is None:
            retries = self._retries = _Retries(deadline)
            logger.info(
                "resuming %s after %s on %s: %s",
                self._request.id,
                failure.cause,
                failed_worker,
                failure.detail,
            )
        else:
            retries.delay = min(2 * retries.delay or self._timeouts.first_retry, self._timeouts.longest_retry)
        retries.failures.update([failed_worker, pair])
        if failure.cause in (DECODE_LOST, "prefill_lost") and failed_worker not in retries.lost:
            retries.lost.add(failed_worker)
            retries.deadline = deadline  # the replacement has its own model to load
        crashed = {worker.info.incarnation for worker in retries.lost if not self._fleet.has_returned(worker)}
        if len(crashed) >= MAX_CRASHES or len(retries.lost) >= MAX_LOSSES:
            raise ApiError(
                f"{len(retries.lost)} workers failed this request without a new token: {failure.detail}",
                status=500,
                code="worker_crashes",
            )
        return retries

    async def _wait_for_room(self) -> list[Pair]:
        retries = _Retries(asyncio.get_running_loop().time() + self._timeouts.resume)
        return await self._wait_to_resume(retries, "its workers have left")

    async def _wait_to_resume(self, retries: _Retries, detail: str) -> list[Pair]:
        await asyncio.sleep(retries.delay)
        fleet, model, deadline = self._fleet, self._request.model, retries.deadline

        def candidates() -> list[Pair]:
            others = [pair for pair in fleet.ready_pairs() if pair.model != model] if self.movable else []
            return self._with_room(fleet.resuming_pairs(model)) or others

        if asyncio.get_running_loop().time() < deadline and (
            pairs := await fleet.wait_for(candidates, deadline)
        ):
            if pairs[0].model != model:
                raise ModelGoneError
            return pairs
        own = fleet.resuming_pairs(model)
        if own and not any(pair.has_adapter(self._request.adapter) for pair in own):
            detail = "none has the version of the adapter that it began with"
        elif own and not self._with_room(own):
            needed = len(self._request.prompt) + len(self._emitted) + 1
            detail = (
                f"it needs room for {needed} tokens, and they hold {max(each.max_length for each in own)}"
            )
        raise ApiError(
            f"no worker could resume this request within {self._timeouts.resume:g} s: {detail}",
            status=503,
            code="resume_timeout",
        )
