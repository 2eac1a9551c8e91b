"""Measures how long one client's schemas make another client's stream pause.

Run it against a deployment of your own: `python -m benchmarks.grammar_load http://127.0.0.1:8000`.
"""

import argparse
import asyncio
import itertools
import time
from collections import Counter
from typing import Any

import aiohttp

Json = dict[str, Any]

_CHAT = "/v1/chat/completions"
_MESSAGES = [{"role": "user", "content": "Tell a long story."}]
_PLAIN = {"ignore_eos": True}


def _having(name: str, kind: str) -> Json:
    return {"type": "object", "properties": {name: {"type": kind}}}


def _product(factors: int) -> Json:
    return {
        "allOf": [
            {"anyOf": [_having(f"a{i}", "string"), _having(f"b{i}", "integer")]} for i in range(factors)
        ]
    }


def _format(schema: Json) -> Json:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}}


_CONSTRAINED = _format({"type": "string", "minLength": 100_000})
_LOADS = {
    "no schema": _PLAIN,
    "128 alternatives": _format(_product(7)),
    "512 alternatives": _format(_product(9)),
    "8,192 alternatives": _format(_product(13)),
    "512 optional keys": _format({"type": "object", "properties": {f"p{i}": {} for i in range(512)}}),
    "ambiguous pattern": _format({"type": "string", "pattern": r"^(\w{1,30}\s?){20,50}$"}),
}


async def _watch(session: aiohttp.ClientSession, fields: Json, times: list[float]) -> None:
    """Notes when each chunk arrives, through as many streams as it takes."""
    body = {"messages": _MESSAGES, "stream": True, "max_tokens": 900, "return_token_ids": True} | fields
    while True:
        async with session.post(_CHAT, json=body) as response:
            response.raise_for_status()
            async for _ in response.content.iter_any():
                times.append(time.perf_counter())


async def _measure(session: aiohttp.ClientSession, name: str, options: argparse.Namespace) -> None:
    times: list[list[float]] = [[], []]
    watchers = [
        asyncio.create_task(_watch(session, *each))
        for each in zip((_PLAIN, _CONSTRAINED), times, strict=True)
    ]

    async def load(seed: int) -> int:
        body = {"messages": _MESSAGES, "n": options.n, "max_tokens": options.tokens, "seed": seed}
        async with session.post(_CHAT, json=body | _LOADS[name]) as response:
            return response.status

    await asyncio.sleep(1)
    began = time.perf_counter()
    statuses = Counter(await asyncio.gather(*map(load, range(options.requests))))
    seconds = time.perf_counter() - began
    await asyncio.sleep(1)
    ended = time.perf_counter()
    for watcher in watchers:
        if not watcher.cancel():
            watcher.result()
    plain, constrained = (
        max(b - a for a, b in itertools.pairwise([began, *(at for at in own if at > began), ended]))
        for own in times
    )
    print(
        f"| {name} | {dict(statuses)} | {seconds:.1f} | {1000 * plain:.0f} | {1000 * constrained:.0f} |",
        flush=True,
    )


async def _main(options: argparse.Namespace) -> None:
    print("| load | statuses | its seconds | a plain stream's longest pause, ms | a constrained stream's |")
    print("|---|---|---|---|---|")
    async with aiohttp.ClientSession(options.url, timeout=aiohttp.ClientTimeout(total=300)) as session:
        for name in _LOADS:
            await _measure(session, name, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--n", type=int, default=128, help="choices in each request of the load")
    parser.add_argument("--requests", type=int, default=1, help="that the load sends at once")
    parser.add_argument("--tokens", type=int, default=8, help="in each choice")
    asyncio.run(_main(parser.parse_args()))
