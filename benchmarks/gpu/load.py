"""Times a served row against any OpenAI-compatible server. No prompt is sent twice."""

import asyncio
import json
import random
import statistics
import time
from concurrent.futures import wait
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import aiohttp

from benchmarks.gpu.floors import DenseFloors
from benchmarks.gpu.idle import IdleMeter
from benchmarks.gpu.process import Process
from benchmarks.gpu.rows import Result, ServedRow
from benchmarks.schemas import SCHEMAS, nested_schema

CLIENTS = 4  # processes: one could not read 256 streams as fast as they come

_FIRST_WORD = 300  # the tokenizer's markers and bytes come before it
_ROW_SECONDS = 120


class Event(NamedTuple):
    at: float  # by the monotonic clock, which processes share
    tokens: int


Stream = list[Event]  # the first is the request's departure


def measure_served(
    clients: list[Process],
    url: str,
    row: ServedRow,
    vocab_size: int,
    floors: DenseFloors,
    *,
    idle: bool = False,
) -> Result:
    if row.output == 1:
        streams = [send(url, row, vocab_size)[0] for _ in range(1 + row.repeats)][1:]
        seconds = statistics.median(first.at - sent.at for sent, first, *_ in streams)
        return Result(seconds * 1e3, floors.prefill(row.prompt) * 1e3)
    count = min(len(clients), row.streams)
    with IdleMeter() if idle else nullcontext() as meter:
        sending = [
            clients[at].submit(send, url, row, vocab_size, range(at, row.streams, count))
            for at in range(count)
        ]
        wait(sending)  # even if one fails, the next row must find the server idle
    streams = [stream for each in sending for stream in each.result()]
    return replace(
        decode_result(streams, row, floors), idle=meter.share(*_all_run(streams)) if meter else None
    )


def _all_run(streams: list[Stream]) -> tuple[float, float]:
    return max(stream[1].at for stream in streams), min(stream[-1].at for stream in streams)


def decode_result(streams: list[Stream], row: ServedRow, floors: DenseFloors) -> Result:
    """Takes the time for a token while all streams run, so that it holds no prefill."""
    start, end = _all_run(streams)
    whole = max(stream[-1].at for stream in streams) - min(stream[0].at for stream in streams)
    rate = len(streams) * row.output / whole
    before = sum(event.tokens for stream in streams for event in stream if event.at <= start)
    during = sum(event.tokens for stream in streams for event in stream if start < event.at <= end)
    if not during:
        return Result(tokens_per_s=rate, error="the streams never all ran at once")
    context = len(streams) * row.prompt + before + during / 2
    seconds = (end - start) * len(streams) / during
    return Result(seconds * 1e3, floors.decode(len(streams), context) * 1e3, rate)


def send(url: str, row: ServedRow, vocab_size: int, numbers: range | None = None) -> list[Stream]:
    """Runs the row's streams, or those with these numbers."""
    try:
        return asyncio.run(
            _send(url, [_body(row, vocab_size, each) for each in numbers or range(row.streams)])
        )
    except (aiohttp.ClientError, TimeoutError) as error:  # not all of these can cross processes
        raise RuntimeError(f"{type(error).__name__}: {error}") from None


def _body(row: ServedRow, vocab_size: int, number: int) -> dict[str, Any]:
    prompt = random.choices(range(_FIRST_WORD, vocab_size), k=row.prompt)
    body = {"prompt": prompt, "max_tokens": row.output, "temperature": 0, "stream": True} | row.sampling
    if row.asks_for_ids:
        body["return_token_ids"] = True
    if number >= row.constrained:
        return body | {"ignore_eos": True}
    schema = {"name": "items", "schema": nested_schema(number % SCHEMAS, for_random_weights=True)}
    return body | {"response_format": {"type": "json_schema", "json_schema": schema}}


async def _send(url: str, bodies: list[dict[str, Any]]) -> list[Stream]:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(_ROW_SECONDS)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        async with session.get(f"{url}/v1/models", raise_for_status=True) as response:
            model = (await response.json())["data"][0]["id"]
        return await asyncio.gather(*(_stream(session, url, body | {"model": model}) for body in bodies))


async def _stream(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Stream:
    events = [Event(time.monotonic(), 0)]
    async with session.post(f"{url}/v1/completions", json=body) as response:
        if response.status != 200:
            raise RuntimeError(f"HTTP {response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise RuntimeError(f"the stream failed: {event['error']}")
                for choice in event["choices"]:  # an event may hold several tokens
                    ids = choice.get("token_ids")
                    events.append(Event(time.monotonic(), len(ids) if ids else choice["text"].count(" ")))
    if len(events) == 1:
        raise RuntimeError("the stream had no token")
    if "response_format" in body and (count := sum(event.tokens for event in events)) < body["max_tokens"]:
        raise RuntimeError(f"a constrained stream ended after {count} tokens")
    return events
