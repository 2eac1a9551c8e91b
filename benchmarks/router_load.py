"""`python -m benchmarks.router_load`: the router alone on one core, streaming what a stand-in worker recites.

The stand-in and the clients share the other core. Each step gives every stream one token, and waits until
half of the previous step's have arrived, so that the router cannot gain by joining tokens into one write.
"""

import argparse
import asyncio
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import msgspec
import psutil
import uvloop
from aiohttp import web

from pdserve_api import link, wire
from pdserve_api.hub import fetch_checkpoint
from pdserve_api.identity import Compatibility, ModelIdentity
from pdserve_api.launch import LAUNCH_VARIABLE, SECRET_VARIABLE, Listener, RouterLaunch, WorkerAddress
from pdserve_api.layout import StateLayout
from pdserve_worker.checkpoint.tokenizer_files import read_tokenizer_files

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WORDS = range(1000, 1100)  # token ids, each of whole characters
_CONTEXT = 2**20
_ROUNDS = 5


class StandIn:
    def __init__(self, files: wire.TokenizerFiles) -> None:
        self.attempts: list[int] = []
        self.app = web.Application()
        self.app.router.add_get(wire.ROUTER_LINK_PATH, self._serve_link)
        self.app.router.add_get(wire.TOKENIZER_PATH, self._serve_tokenizer)
        self._files = files

    def step(self, token: int) -> None:
        self._link.send(wire.Outputs([wire.Output(each, [token], None, None) for each in self.attempts]))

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
        async with link.accept(request, websocket := link.server_socket(), wire.ToWorker) as self._link:
            self._link.send(wire.Hello(info, "ready"))
            self._link.start_heartbeats()
            with contextlib.suppress(link.LinkError):
                while True:
                    if isinstance(message := await self._link.receive(), wire.Generate):
                        self.attempts.append(message.attempt)
        return websocket


class Clients(asyncio.Protocol):
    """Counts the events of all connections."""

    def __init__(self) -> None:
        self._events = self._wanted = 0
        self._enough = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self._events += data.count(b'"content":') - data.count(b'"content":""')
        if self._events >= self._wanted:
            self._enough.set()

    async def open(self, port: int) -> None:
        body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "stream": True})
        transport, _ = await asyncio.get_running_loop().create_connection(lambda: self, "127.0.0.1", port)
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
        transport.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    async def wait_for(self, events: int) -> None:
        self._wanted = events
        self._enough.clear()
        if self._events < events:
            await asyncio.wait_for(self._enough.wait(), 30)


@contextlib.contextmanager
def _router(listener: socket.socket, worker_port: int, core: int) -> Iterator[psutil.Process]:
    launch = RouterLaunch(
        listener=Listener(host="127.0.0.1", port=listener.getsockname()[1], descriptor=listener.fileno()),
        served_name=_MODEL,
        workers=[WorkerAddress(role="colocated", url=f"http://127.0.0.1:{worker_port}")],
        max_queue=4096,
    )
    environment = {LAUNCH_VARIABLE: msgspec.json.encode(launch).decode(), SECRET_VARIABLE: "unchecked"}
    command = [sys.executable, "-m", "pdserve_router"]
    with subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()]) as process:
        try:
            os.sched_setaffinity(process.pid, {core})
            yield psutil.Process(process.pid)
        finally:
            process.kill()


async def _measure(streams: int, steps: int) -> None:
    router_core, own_core, *_ = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {own_core})
    worker, clients = StandIn(read_tokenizer_files(fetch_checkpoint(_MODEL))), Clients()
    front, back = (socket.create_server(("127.0.0.1", 0), backlog=2048) for _ in range(2))
    await (runner := web.AppRunner(worker.app, access_log=None)).setup()
    await web.SockSite(runner, back).start()
    with _router(front, back.getsockname()[1], router_core) as router:
        async with asyncio.timeout(60):
            for count in range(1, streams + 1):
                await clients.open(front.getsockname()[1])
                while len(worker.attempts) < count:  # noqa: ASYNC110
                    await asyncio.sleep(0.001)
        sent, speeds, costs = 0, [], []
        for _ in range(_ROUNDS):
            started, used = time.perf_counter(), sum(router.cpu_times()[:2])
            for step in range(steps):
                worker.step(_WORDS[step % len(_WORDS)])
                sent += streams
                await clients.wait_for(sent - streams // 2 if step + 1 < steps else sent)
            speeds.append(streams * steps / (time.perf_counter() - started))
            costs.append(1e6 * (sum(router.cpu_times()[:2]) - used) / (streams * steps))
    print(
        f"{streams} streams: {statistics.median(speeds):,.0f} tokens/s ({min(speeds):,.0f} to "
        f"{max(speeds):,.0f}), and {statistics.median(costs):.1f} us of the router's CPU a token"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=60_000, help="in each round")
    arguments = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2 or not 1 <= arguments.streams <= min(4096, arguments.tokens):
        parser.error("it needs two cores, and 1 to 4,096 streams with a token each")
    uvloop.run(_measure(arguments.streams, arguments.tokens // arguments.streams))


if __name__ == "__main__":
    main()
