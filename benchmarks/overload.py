"""`python -m benchmarks.overload MANIFEST`: ten times too many requests, and input past each limit.

It exits with 1 if less than 90% of the throughput is kept, or if the client could not send so many.
"""

import argparse
import asyncio
import contextlib
import gzip
import io
import itertools
import json
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks.servers import PdServe, running
from pdserve_cli.bench import allow_open_files

_TEXT, _CHAT = "/v1/completions", "/v1/chat/completions"
_OVERLOAD = 10
_LEAST_KEPT = 0.9  # of the peak throughput
_RETRY_SECONDS = 0.1
_CONNECTIONS = 8192  # as many as a router's process keeps


class Load:
    def __init__(
        self, session: aiohttp.ClientSession, prompt_tokens: int, reply_tokens: int, seed: int
    ) -> None:
        self.seconds: dict[int, list[float]] = defaultdict(list)  # of each answer, by its status
        self.sent = 0
        self._session = session
        self._prompt_tokens, self._reply_tokens = prompt_tokens, reply_tokens
        self._random = random.Random(seed)

    async def request(self) -> int:
        """Returns the status."""
        prompt = self._random.choices(range(20, 250), k=self._prompt_tokens)  # so that none is cached
        body = {"prompt": prompt, "max_tokens": self._reply_tokens, "temperature": 0, "ignore_eos": True}
        started = time.perf_counter()
        self.sent += 1
        async with self._session.post(_TEXT, json=body) as response:
            await response.read()
        self.seconds[response.status].append(time.perf_counter() - started)
        return response.status

    async def one_after_another(self) -> None:
        while True:
            if await self.request() != 200:
                await asyncio.sleep(_RETRY_SECONDS)

    async def at_rate(self, per_second: float) -> None:
        due = time.perf_counter()
        async with asyncio.TaskGroup() as requests:
            while True:
                await asyncio.sleep(due - time.perf_counter())
                while due <= time.perf_counter():  # the loop's clock is too coarse for one at a time
                    due += self._random.expovariate(per_second)
                    requests.create_task(self.request())

    async def tokens_per_second(self, warm_up: float, seconds: float) -> float:
        await asyncio.sleep(warm_up)
        before, started = await self._tokens(), time.perf_counter()
        await asyncio.sleep(seconds)
        return (await self._tokens() - before) / (time.perf_counter() - started)

    async def _tokens(self) -> float:
        async with self._session.get("/metrics") as response:
            text = await response.text()
        return float(text.partition("\npdserve_router_completion_tokens_total ")[2].split()[0])


@contextlib.asynccontextmanager
async def _meanwhile(*tasks: asyncio.Task[None]) -> AsyncIterator[None]:
    yield
    for task in tasks:
        task.cancel()
    for task in tasks:
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def _with_clients(load: Load, clients: int, seconds: float) -> float:
    async with _meanwhile(*(asyncio.create_task(load.one_after_another()) for _ in range(clients))):
        return await load.tokens_per_second(seconds * min(0.2 + clients / 256, 1), seconds)


async def _overload(session: aiohttp.ClientSession, options: argparse.Namespace) -> bool:
    """Rounds alternate between the best number of clients and the flood, since a machine's speed drifts."""
    load, flood = (Load(session, options.prompt_tokens, options.reply_tokens, seed) for seed in range(2))
    seconds = options.seconds
    speeds = {clients: await _with_clients(load, clients, seconds) for clients in options.clients}
    best = max(speeds, key=speeds.__getitem__)
    print(", ".join(f"{clients} clients: {speed:.0f} tokens/s" for clients, speed in speeds.items()))
    rate, ratios, rates = _OVERLOAD * speeds[best] / options.reply_tokens, [], []
    for _ in range(options.rounds):
        peak = await _with_clients(load, best, seconds)
        sent, started = flood.sent, time.perf_counter()
        async with _meanwhile(asyncio.create_task(flood.at_rate(rate))):
            speed = await flood.tokens_per_second(seconds, 1.5 * seconds)
            rates.append((flood.sent - sent) / (time.perf_counter() - started))
        ratios.append(speed / peak)
        print(f"{best} clients: {peak:.0f} tokens/s; {rates[-1]:.0f} requests/s: {speed:.0f} tokens/s")
    kept, offered = statistics.median(ratios), _OVERLOAD * statistics.median(rates) / rate
    print(f"at {offered:.1f}x its capacity: {kept:.2f}x the peak ({min(ratios):.2f} to {max(ratios):.2f})")
    for status, times in sorted(flood.seconds.items()):
        median, longest = statistics.median(times), max(times)
        print(f"  status {status}: {len(times)} answers, median {median:.3f} s, longest {longest:.3f} s")
    # Arrivals are random, so a client that keeps up may still send a little less.
    return kept >= _LEAST_KEPT and offered >= _OVERLOAD - 1 and flood.seconds.keys() <= {200, 429}


def _bad_inputs() -> dict[str, tuple[str, bytes]]:
    def chat(**fields: object) -> tuple[str, bytes]:
        return _CHAT, json.dumps({"messages": [{"role": "user", "content": "Hi"}]} | fields).encode()

    def schema(value: object) -> tuple[str, bytes]:
        return chat(max_tokens=1, response_format={"type": "json_schema", "json_schema": {"schema": value}})

    wide = {f"field{number}": {"type": "string"} for number in range(30_000)}
    return {
        "100 MB body": (_TEXT, b" " * 10**8),
        "100 MB in gzip": (_TEXT, gzip.compress(b" " * 10**8, 1)),
        "2 million levels": (_TEXT, b'{"metadata": ' + b"[" * 2_000_000),
        "1 million objects": chat(metadata=[{}] * 10**6),
        "1 million token ids": (_TEXT, json.dumps({"prompt": [1] * 10**6}).encode()),
        "4 MB prompt": (_TEXT, json.dumps({"prompt": "word " * 800_000}).encode()),
        "500 kB prompt": (_TEXT, json.dumps({"prompt": "word " * 100_000}).encode()),
        "n of a billion": chat(n=10**9),
        "500,000 stop strings": chat(stop=["ab"] * 500_000),
        "schema of 30,000 fields": schema({"type": "object", "properties": wide}),
        "explosive pattern": schema({"type": "string", "pattern": "((a{1000}){1000}){1000}"}),
    }


async def _refusals(session: aiohttp.ClientSession, router: psutil.Process) -> None:
    arrivals: list[float] = []

    async def stream() -> None:
        body = {"prompt": "Once", "max_tokens": 200, "ignore_eos": True, "stream": True, "logprobs": 0}
        while True:
            async with session.post(_TEXT, json=body) as response:
                async for _ in response.content.iter_any():
                    arrivals.append(time.perf_counter())

    async def longest_pause() -> float:
        await asyncio.sleep(0.3)
        times = [*arrivals, time.perf_counter()]
        del arrivals[:-1]
        return max(later - earlier for earlier, later in itertools.pairwise(times))

    inputs, resident = _bad_inputs(), router.memory_info().rss
    async with _meanwhile(asyncio.create_task(stream())):
        await asyncio.sleep(2)
        print(f"undisturbed: a stream pauses for up to {await longest_pause():.3f} s")
        for name, (route, data) in inputs.items():
            headers, started = {"Content-Encoding": "gzip"} if "gzip" in name else {}, time.perf_counter()
            async with session.post(route, data=io.BytesIO(data), headers=headers) as response:
                took = time.perf_counter() - started
            print(
                f"{name}: {response.status} in {took:.3f} s; the stream paused {await longest_pause():.3f} s"
            )
    peak = int(Path(f"/proc/{router.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024  # noqa: ASYNC240
    print(f"router memory: {resident >> 20} MiB before, {peak >> 20} MiB at most")


async def _measure(url: str, router: psutil.Process, options: argparse.Namespace) -> bool:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        if not options.no_refusals:
            await _refusals(session, router)
        return not options.seconds or await _overload(session, options)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument(
        "--set", action="append", default=[], metavar="PATH=VALUE", help="as for `pdserve up`"
    )
    parser.add_argument("--seconds", type=float, default=10, help="scales the load's phases; 0 skips them")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--clients", type=int, nargs="+", default=[8, 32, 128], help="tried for the peak")
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--reply-tokens", type=int, default=32)
    parser.add_argument("--no-refusals", action="store_true", help="skip the input past the limits")
    arguments = parser.parse_args()
    if min(arguments.rounds, *arguments.clients, arguments.prompt_tokens, arguments.reply_tokens) < 1:
        parser.error("each count must be at least 1")
    allow_open_files(_CONNECTIONS)
    with running(PdServe(arguments.manifest, "shipped", arguments.set)) as server:
        children = psutil.Process(server.pid).children(recursive=True)
        router = next(child for child in children if "pdserve_router" in child.cmdline())
        return 0 if uvloop.run(_measure(server.url, router, arguments)) else 1


if __name__ == "__main__":
    sys.exit(main())
