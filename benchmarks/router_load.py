"""`python -m benchmarks.router_load`: the router alone on one core, before a stand-in worker.

The stand-in and the clients share the other core. `tokens` gives every stream one token in each step, and
waits until half of the previous step's have arrived, so that the router cannot gain by joining tokens into
one write. `latency` sends one request at a time. `turns` times the tokenising of a conversation that grows.
"""

import argparse
import asyncio
import contextlib
import inspect
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tarfile
import time
import typing
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil
import uvloop
from aiohttp import web
from tokenizers import Tokenizer

from pdserve_api import link, wire
from pdserve_api.hub import fetch_checkpoint
from pdserve_api.identity import Compatibility, ModelIdentity
from pdserve_api.launch import LAUNCH_VARIABLE, SECRET_VARIABLE, Listener, RouterLaunch, WorkerAddress
from pdserve_api.layout import StateLayout
from pdserve_router.text.chat import Chat, Turn
from pdserve_router.text.codec import Codec
from pdserve_router.text.memo import Memo, Shelf
from pdserve_worker.checkpoint.tokenizer_files import read_tokenizer_files

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SENTENCE = " The quick brown fox jumps over the lazy dog again today"  # each token starts with a space
_CONTEXT = 2**20
_ROUNDS = 5
_LONE_REQUESTS = 300
_SOURCES = (argparse, inspect, tarfile, typing, subprocess)
_TURNS, _TURN_CHARACTERS = 197, 2000


class _Route(NamedTuple):
    path: str
    field: str  # of the prompt
    mark: bytes  # stands once in each event with a token's text
    extra: dict[str, object]


_TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]
_LENGTH: dict[str, object] = {"max_tokens": 100_000}
_ROUTES = {
    "chat": _Route("/v1/chat/completions", "messages", b'"content":" ', {}),
    "chat-with-tools": _Route("/v1/chat/completions", "messages", b'"content":" ', {"tools": _TOOLS}),
    "completions": _Route("/v1/completions", "prompt", b'"text":" ', _LENGTH),
    "responses": _Route("/v1/responses", "input", b'"delta":" ', {}),
    "messages": _Route("/v1/messages", "messages", b'"text":" ', _LENGTH),
}


class StandIn:
    """Plays a worker whose steps take no time."""

    def __init__(self, files: wire.TokenizerFiles) -> None:
        self.attempts: dict[link.Link[wire.ToWorker], list[int]] = {}  # each process has its own link
        self.arrivals = asyncio.Queue[float]()
        self.words = Tokenizer.from_str(files.tokenizer_json).encode(_SENTENCE).ids
        self.app = web.Application()
        self.app.router.add_get(wire.ROUTER_LINK_PATH, self._serve_link)
        self.app.router.add_get(wire.TOKENIZER_PATH, self._serve_tokenizer)
        self._files = files

    def step(self, token: int) -> None:
        for own, attempts in self.attempts.items():
            own.send(wire.Outputs([wire.Output(each, [token], None, None) for each in attempts]))

    def finish(self) -> None:
        for own, attempts in self.attempts.items():
            own.send(wire.Outputs([wire.Output(each, [], None, "stop") for each in attempts]))
            attempts.clear()

    async def _serve_tokenizer(self, request: web.Request) -> web.Response:
        return web.Response(body=msgspec.msgpack.encode(self._files))

    async def _serve_link(self, request: web.Request) -> web.WebSocketResponse:
        compatibility = Compatibility(
            model=ModelIdentity(weights="none", tokenizer=self._files.fingerprint, dtype="float32"),
            layout=StateLayout(page_size=16, components=()),
            transfer_backend="mooncake",
            transfer_protocol="tcp",
        )
        info = wire.WorkerInfo(
            role="colocated",
            pid=0,
            incarnation="",
            compatibility=compatibility,
            vocab_size=2**16,
            max_context=_CONTEXT,
            pool_tokens=_CONTEXT,
        )
        async with link.accept(request, websocket := link.server_socket(), wire.ToWorker) as own:
            own.send(wire.Hello(info, "ready"))
            own.start_heartbeats()
            attempts = self.attempts[own] = []
            with contextlib.suppress(link.LinkError):
                while True:
                    if isinstance(message := await own.receive(), wire.Generate):
                        attempts.append(message.attempt)
                        self.arrivals.put_nowait(time.perf_counter())
        return websocket


class Clients(asyncio.Protocol):
    """Counts the events with text, of all connections."""

    def __init__(self, route: _Route) -> None:
        self.events = self._wanted = 0
        self._route = route
        self._enough = asyncio.Event()
        self._transports: list[asyncio.Transport] = []

    def data_received(self, data: bytes) -> None:
        self.events += data.count(self._route.mark)
        if self.events >= self._wanted:
            self._enough.set()

    async def connect(self, port: int) -> None:
        transport, _ = await asyncio.get_running_loop().create_connection(lambda: self, "127.0.0.1", port)
        self._transports.append(transport)

    def ask(self, text: str) -> None:
        """Sends a request on the latest connection."""
        prompt = [{"role": "user", "content": text}] if self._route.field == "messages" else text
        body = json.dumps({"model": _MODEL, "stream": True, self._route.field: prompt} | self._route.extra)
        head = f"POST {self._route.path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
        self._transports[-1].write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    async def wait_for(self, events: int) -> None:
        self._wanted = events
        self._enough.clear()
        if self.events < events:
            async with asyncio.timeout(30):
                await self._enough.wait()

    def close(self) -> None:
        for transport in self._transports:
            transport.abort()


@contextlib.asynccontextmanager
async def _router(worker: StandIn, cores: list[int]) -> AsyncIterator[tuple[psutil.Process, int]]:
    """Starts a router with a process for each of `cores`, and yields it with its port."""
    front, back = (socket.create_server(("127.0.0.1", 0), backlog=2048) for _ in range(2))
    await (runner := web.AppRunner(worker.app, access_log=None, shutdown_timeout=0.01)).setup()
    await web.SockSite(runner, back).start()
    port = front.getsockname()[1]
    launch = RouterLaunch(
        listener=Listener(host="127.0.0.1", port=port, descriptor=front.fileno()),
        served_name=_MODEL,
        workers=[WorkerAddress(role="colocated", url=f"http://127.0.0.1:{back.getsockname()[1]}")],
        max_queue=4096,
        processes=len(cores),
    )
    environment = {
        LAUNCH_VARIABLE: msgspec.json.encode(launch).decode(),
        SECRET_VARIABLE: "unchecked",
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
    }
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "pdserve_router"),
        env=environment,
        pass_fds=[front.fileno()],
        stderr=subprocess.DEVNULL,
    )
    try:
        os.sched_setaffinity(process.pid, cores)
        async with asyncio.timeout(60):
            while len(worker.attempts) < len(cores):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        await asyncio.sleep(1)  # for their tokenizers
        yield psutil.Process(process.pid), port
    finally:
        process.kill()
        await process.wait()
        await runner.cleanup()
        front.close()


async def _cost(
    route: _Route, files: wire.TokenizerFiles, cores: list[int], streams: int, steps: int
) -> tuple[float, float]:
    """Returns the router's CPU time for each token, and that of its busiest process, in microseconds."""
    worker, clients = StandIn(files), Clients(route)
    async with _router(worker, cores) as (router, port):
        for _ in range(streams):
            await clients.connect(port)
            clients.ask("Hi")
            await asyncio.wait_for(worker.arrivals.get(), 20)
        sent, costs, processes = 0, [], [router, *router.children()]
        for _ in range(_ROUNDS):
            before = [sum(each.cpu_times()[:2]) for each in processes]
            for step in range(steps):
                worker.step(worker.words[step % len(worker.words)])
                sent += streams
                await clients.wait_for(sent - streams // 2 if step + 1 < steps else sent)
            used = [sum(each.cpu_times()[:2]) - then for each, then in zip(processes, before, strict=True)]
            costs.append((sum(used), max(used)))
        clients.close()
    whole, busiest = (1e6 * statistics.median(each) / (streams * steps) for each in zip(*costs, strict=True))
    return whole, busiest


def _cost_of(checkout: Path, streams: int, tokens: int) -> float:
    """Runs another checkout's own benchmark, since its router may speak another version of the wire."""
    command = [
        ".venv/bin/python",
        "-m",
        "benchmarks.router_load",
        f"--streams={streams}",
        f"--tokens={tokens}",
    ]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    printed = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, check=True).stdout
    return float(re.findall(rb"([\d.]+) us of", printed)[0])


async def _latency(route: _Route, files: wire.TokenizerFiles, core: int) -> tuple[float, float]:
    """Returns the median milliseconds from the client to the worker, and from there to the client."""
    worker, clients, times = StandIn(files), Clients(route), []
    async with _router(worker, [core]) as (_, port):
        await clients.connect(port)
        for count in range(1, _LONE_REQUESTS + 1):
            sent = time.perf_counter()
            clients.ask(f"{count} " + _SENTENCE * 9)
            arrived = await asyncio.wait_for(worker.arrivals.get(), 20)
            stepped = time.perf_counter()
            worker.step(worker.words[0])
            await clients.wait_for(clients.events + 1)
            times.append((arrived - sent, time.perf_counter() - stepped))
            worker.finish()
            await asyncio.sleep(0.01)
        clients.close()
    inward, outward = (1e3 * statistics.median(each) for each in zip(*times, strict=True))
    return inward, outward


def _turns(files: wire.TokenizerFiles) -> None:
    """The conversation is this interpreter's own library source, as a coding agent's would be."""
    source = "".join(Path(module.__file__ or "").read_text("utf-8") for module in _SOURCES)
    turns = [
        Turn(("user", "assistant")[index % 2], [source[start : start + _TURN_CHARACTERS]])
        for index, start in enumerate(range(0, len(source), _TURN_CHARACTERS))
    ]
    codec, firsts, laters = Codec(files), list[float](), list[float]()
    for _ in range(_ROUNDS):
        shelf, times = Shelf(Memo(2**30)), []
        for count in range(_TURNS, _TURNS + 12, 2):
            started = time.process_time()
            tokens = codec.encode_chat(Chat(turns[:count]), _CONTEXT, shelf)
            times.append(1e3 * (time.process_time() - started))
        if tokens != codec.encode_chat(Chat(turns[:count]), _CONTEXT):
            raise RuntimeError("the ids differ")
        firsts, laters = [*firsts, times[0]], laters + times[1:]
    first, later = statistics.median(firsts), statistics.median(laters)
    print(
        f"{len(tokens):,} tokens: {first:.0f} ms at first, and {later:.1f} ms a turn, or {later / first:.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=["tokens", "latency", "turns"], default="tokens")
    parser.add_argument("--routes", nargs="+", choices=_ROUTES, default=list(_ROUTES))
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=60_000, help="in each round")
    parser.add_argument("--processes", type=int, choices=range(1, 17), default=1, metavar="N")
    parser.add_argument("--against", type=Path, help="a checkout with its own .venv, to measure first")
    arguments = parser.parse_args()
    streams, cores = arguments.streams, sorted(os.sched_getaffinity(0))
    if len(cores) < 2 or not 1 <= streams <= min(4096, arguments.tokens):
        parser.error("it needs two cores, and 1 to 4,096 streams with a token each")
    files = read_tokenizer_files(fetch_checkpoint(_MODEL))
    if arguments.what == "turns":
        _turns(files)
        return
    if other := arguments.against and _cost_of(arguments.against, streams, arguments.tokens):
        print(f"{arguments.against}: {other:.1f} us of the router's CPU a token")
    os.sched_setaffinity(0, {cores.pop()})
    cores = (cores * arguments.processes)[: arguments.processes]
    for name in arguments.routes:
        if arguments.what == "latency":
            inward, outward = uvloop.run(_latency(_ROUTES[name], files, cores[0]))
            print(f"{name}: {inward:.2f} ms to the worker, and {outward:.2f} ms back with the first token")
            continue
        cost, busiest = uvloop.run(_cost(_ROUTES[name], files, cores, streams, arguments.tokens // streams))
        ratio = f", {other / cost:.2f} times as many" if other else ""
        print(f"{name}: {cost:.1f} us of the router's CPU a token, or {1e6 / cost:,.0f} a CPU second{ratio}")
        if arguments.processes > 1:
            print(f"{name}: the busiest process took {busiest / cost:.0%} of that")


if __name__ == "__main__":
    main()
