"""Measures a profile through the HTTP API of deployments that serve nothing else."""

import asyncio
import contextlib
import io
import random
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from PIL import Image

from pdserve_api.errors import UserError
from pdserve_api.spec import Topology
from pdserve_tools.plan.client import Client
from pdserve_tools.plan.profile import SCREENSHOT, BurstTime, PromptTime, StepTime
from pdserve_tools.plan.schedulers import WorkerSize

Time = TypeVar("Time", PromptTime, StepTime)

# The larger counts lie halfway between the sizes that a GPU pads to, so they have the mean padding.
_STREAMS = (1, 2, 4, 7, 14, 28, 40, 56, 80, 112, 160, 224, 320, 448)
_MOST_CPU_STREAMS = 28
_CPU_MIXED_TOKENS = 32  # in a longer chunk's noise, what a few streams add would be lost
_LONG_STREAMS, _LONG_TOKENS = {True: 56, False: 4}, {True: 2048, False: 512}  # by whether on a GPU
_SHORT_TOKENS = 16
_ROOM = 384  # tokens of the cache for each short stream
_WAVE = 128  # requests that wait together; a router queues 256 by default
_MOST_OUTPUT = 8192
_REPEATS, _REPEAT_SECONDS = 5, 1.0  # a measurement ends at whichever comes first
_LEAST_PROMPT_REPEATS = 3  # the cost of attention is a small difference between the two longest prompts
_CPU_ROUNDS = 3  # of all steps, since a shared machine's speed changes from second to second
_BURST = 6
_SPAN = 4  # steps that are timed together, since tokens do not arrive evenly
_TRANSFER_SECONDS = "pdserve_kv_transfer_time_seconds_sum"


async def check_deployment(client: Client, topology: Topology) -> list[str]:
    """Refuses a deployment that would give wrong times. Returns the URLs of its prefill workers."""
    workers = await client.get("/workers")
    roles = sorted(worker["role"] for worker in workers)
    if roles != (wanted := ["colocated"] if topology == "colocated" else ["decode", "prefill"]):
        raise UserError(
            f"to measure {topology}, {client.url} must have one {' and one '.join(wanted)} worker; "
            f"it has {', '.join(roles) or 'none'}"
        )
    usage = (await client.complete(_SHORT_TOKENS, _SHORT_TOKENS))["usage"]  # it also warms the deployment up
    if usage.get("completion_tokens_details", {}).get("speculative_steps"):
        raise UserError(f"{client.url} speculates, and a profile is measured without that")
    return [worker["url"] for worker in workers if worker["role"] == "prefill"]


async def time_round_trip(client: Client) -> float:
    return await _median(partial(_timed, partial(client.get, "/health")))


async def time_prompts(
    client: Client, longest: int, prefill_urls: list[str], *, one_round: bool
) -> list[PromptTime]:
    """Halves the length down to a few tokens."""
    longest = min(longest, client.max_length - 1)
    lengths = [longest >> shift for shift in range(longest.bit_length()) if longest >> shift >= _SHORT_TOKENS]

    async def transferred() -> float:
        return sum([await client.worker_metric(url, _TRANSFER_SECONDS) for url in prefill_urls])

    async def once(tokens: int) -> PromptTime:
        before = await transferred()
        seconds = await _timed(partial(client.complete, tokens, 1))
        return PromptTime(tokens, round(seconds, 6), round(await transferred() - before, 6))

    runs = {tokens: list[PromptTime]() for tokens in reversed(lengths)}
    for _ in range(1 if one_round else _REPEATS):  # in rounds, so that a slow moment does not bend the curve
        for tokens, own in runs.items():
            if len(own) < _LEAST_PROMPT_REPEATS or sum(each.seconds for each in own) < _REPEAT_SECONDS:
                own.append(await once(tokens))
    return list(map(_middle, runs.values()))


async def time_screenshot(client: Client) -> PromptTime:
    """Each image is new to the worker."""
    tokens = 0

    async def once() -> float:
        nonlocal tokens
        blocks = Image.frombytes("RGB", (64, 36), random.randbytes(3 * 64 * 36))
        blocks.resize(SCREENSHOT, Image.Resampling.NEAREST).save(file := io.BytesIO(), "PNG")
        start, reply = time.perf_counter(), await client.describe(file.getvalue())
        tokens = reply["usage"]["prompt_tokens"]
        return time.perf_counter() - start

    await once()  # the first also starts the process that decodes images
    seconds = await _median(once)
    return PromptTime(tokens, seconds)


async def time_burst(client: Client, tokens: int) -> BurstTime:
    """Each prompt travels while the next is computed, so this shows what the two take from each other."""

    async def burst() -> None:
        await asyncio.gather(*(client.complete(tokens, 1) for _ in range(_BURST)))

    return BurstTime(_BURST, await _median(partial(_timed, burst)))


async def time_steps(
    client: Client, size: WorkerSize, *, on_gpu: bool, one_round: bool
) -> tuple[list[StepTime], list[StepTime]]:
    """Returns decode steps, and steps that also hold a chunk."""
    chunk = min(size.mixed_chunk_tokens, client.max_length - 1)
    chunk = chunk if on_gpu else min(chunk, _CPU_MIXED_TOKENS)
    most = min(size.streams - 1, (size.pages * size.page_tokens - chunk) // _ROOM)
    counts = [each for each in _STREAMS if each <= most and (on_gpu or each <= _MOST_CPU_STREAMS)]
    if len(counts) < 2:
        raise UserError(
            "the worker runs too few streams to be measured; raise kvCacheTokens or maxBatchTokens"
        )
    repeats = 1 if on_gpu or one_round else min(_CPU_ROUNDS, _REPEATS)
    rounds = [await _sweep(client, counts, chunk, on_gpu=on_gpu) for _ in range(repeats)]
    decode, mixed = (list(map(_middle, zip(*kind, strict=True))) for kind in zip(*rounds, strict=True))
    return decode, mixed


async def _sweep(
    client: Client, counts: list[int], chunk: int, *, on_gpu: bool
) -> tuple[list[StepTime], list[StepTime]]:
    """Starts many streams, and then ends some.

    A CPU's are all streamed, since a router that shares its cores takes time from each step for each stream.
    """
    decode, mixed = [], []
    async with _Batch.open(client) as batch:
        await (batch.add_unwatched if on_gpu else batch.add_watched)(counts[-1] - 1, _SHORT_TOKENS)
        for index, count in enumerate(reversed(counts)):
            await batch.shrink(count)
            decode.append(step := await batch.time_step())
            if index % 3 == 0 or count == 1:
                seconds = await _median(partial(batch.time_mixed_step, chunk, step.seconds))
                mixed.append(StepTime(count, step.context, round(seconds, 6), chunk))
    return decode[::-1], mixed[::-1]


async def time_long_step(client: Client, size: WorkerSize, *, on_gpu: bool) -> StepTime:
    room = size.pages * size.page_tokens
    tokens = min(_LONG_TOKENS[on_gpu], client.max_length // 2, room // 4)
    count = max(1, min(_LONG_STREAMS[on_gpu], size.streams - 1, room * 2 // 3 // tokens - 1))
    async with _Batch.open(client) as batch:
        await batch.add_watched(count, tokens)
        await batch.shrink(count + 1)
        return await batch.time_step()


class _Batch:
    """Keeps streams running. The first one's tokens mark the worker's steps."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._tasks: list[asyncio.Task[None]] = []
        self._offsets: list[int] = []  # each stream's length, less `_steps`
        self._steps = 0
        self._stepped_at = 0.0
        self._changed = asyncio.Event()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, client: Client) -> AsyncIterator["_Batch"]:
        batch = cls(client)
        try:
            batch._add(client.stream(_SHORT_TOKENS, batch._output(_SHORT_TOKENS), batch._note), _SHORT_TOKENS)
            await batch._wait(1)
            yield batch
        finally:
            for task in batch._tasks:
                task.cancel()
            await asyncio.gather(*batch._tasks, return_exceptions=True)

    async def add_unwatched(self, count: int, tokens: int) -> None:
        """These are not streamed, so the router's speed does not count."""
        for first in range(0, count, _WAVE):
            for _ in range(min(_WAVE, count - first)):
                self._add(self._client.complete(tokens, self._output(tokens)), tokens)
            # Equal prompts start in the order of arrival. The first of these may overtake some on the way.
            for _ in range(2):
                await self._client.complete(tokens, 1)

    async def add_watched(self, count: int, tokens: int) -> None:
        started: set[int] = set()

        def note(index: int, _: int) -> None:
            if index not in started:
                started.add(index)
                self._offsets[index] = tokens - self._steps

        for index in range(len(self._tasks), len(self._tasks) + count):
            self._add(self._client.stream(tokens, self._output(tokens), partial(note, index)), tokens)
        while len(started) < count:
            await self._wait(1)

    async def shrink(self, count: int) -> None:
        leaving, self._tasks, self._offsets = self._tasks[count:], self._tasks[:count], self._offsets[:count]
        for task in leaving:
            task.cancel()
        await asyncio.gather(*leaving, return_exceptions=True)
        await self._wait(_SPAN + len(leaving) // 16)  # until the worker has heard of it

    async def time_step(self) -> StepTime:
        async def span() -> float:
            steps, start = self._steps, self._stepped_at
            await self._wait(_SPAN)
            return (self._stepped_at - start) / (self._steps - steps)

        before, seconds = self._steps, await _median(span)
        context = sum(self._offsets) + len(self._offsets) * (before + self._steps) // 2
        return StepTime(len(self._tasks), context, round(seconds, 6))

    async def time_mixed_step(self, chunk: int, plain_seconds: float) -> float:
        """One step in the window holds the chunk, and the others take `plain_seconds`."""
        steps, start = self._steps, self._stepped_at
        await self._client.complete(chunk, 1)
        await self._wait(2)
        return max(plain_seconds, self._stepped_at - start - (self._steps - steps - 1) * plain_seconds)

    def _output(self, prompt: int) -> int:
        return min(_MOST_OUTPUT, self._client.max_length - prompt)

    def _add(self, request: Awaitable[None], tokens: int) -> None:
        self._tasks.append(task := asyncio.ensure_future(request))
        self._offsets.append(tokens - self._steps)
        task.add_done_callback(lambda _: self._changed.set())

    def _note(self, count: int) -> None:
        self._steps, self._stepped_at = self._steps + count, time.perf_counter()
        self._changed.set()

    async def _wait(self, steps: int) -> None:
        goal = self._steps + steps
        while self._steps < goal:
            for task in filter(asyncio.Task.done, self._tasks):
                task.result()
                raise UserError(
                    f"a stream ended while it was timed: a context of {self._client.max_length:,} is too "
                    f"short, or the worker cannot run {len(self._tasks)} streams at once"
                )
            self._changed.clear()
            await self._changed.wait()


def _middle(times: Sequence[Time]) -> Time:
    return sorted(times, key=lambda each: each.seconds)[(len(times) - 1) // 2]


async def _timed(call: Callable[[], Awaitable[object]]) -> float:
    start = time.perf_counter()
    await call()
    return time.perf_counter() - start


async def _median(measure: Callable[[], Awaitable[float]]) -> float:
    deadline, values = time.perf_counter() + _REPEAT_SECONDS, [await measure()]
    while len(values) < _REPEATS and time.perf_counter() < deadline:
        values.append(await measure())
    return round(statistics.median_low(values), 6)
