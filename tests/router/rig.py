"""A router in the test's own loop, with stand-in workers and clients."""

import asyncio
import contextlib
import json
import socket

import aiohttp
import openai
from prometheus_client.parser import text_string_to_metric_families

from pdserve_api.keys import first_key
from pdserve_api.launch import Listener, RouterLaunch
from pdserve_router.server import open_router
from pdserve_router.timeouts import Timeouts
from tests.router import models
from tests.router.stand_in import SECRET, StandIn

NAME = "org/tiny"
TEXT = "the quick brown fox, 안녕 世界 🙂🙂 jumps over the lazy dog"
HELLO = [{"role": "user", "content": "hello"}]
WAITING = "vllm:num_requests_waiting"
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


async def eventually(check):
    async with asyncio.timeout(30):
        while not await check():  # noqa: ASYNC110 - the router is seen only from outside
            await asyncio.sleep(0.01)


async def soon(event):
    await asyncio.wait_for(event.wait(), 30)


async def text_of(stream):
    return "".join([chunk.choices[0].delta.content async for chunk in stream])


class Rig(contextlib.AsyncExitStack):
    """Starts a router and its stand-in workers for one test, and sends requests to it."""

    def __init__(self):
        super().__init__()
        self.workers = []

    async def start(
        self, *, api_key=None, local=True, max_queue=256, share_across_keys=False, memory_mib=2048, **timeouts
    ):
        descriptor = self.bind().detach()
        launch = RouterLaunch(
            listener=Listener(host="127.0.0.1", port=self.port, descriptor=descriptor),
            served_name=NAME,
            workers=[],
            local=local,
            max_queue=max_queue,
            memory_mib=memory_mib,
            tracing_endpoint=timeouts.pop("tracing_endpoint", None),
            aliases=timeouts.pop("aliases", []),
            cors_origins=timeouts.pop("cors_origins", []),
            image_hosts=timeouts.pop("image_hosts", []),
            share_across_keys=share_across_keys,
        )
        timeouts = Timeouts(**{"reconnect": 0.02, "unusable_worker": 0.02, "first_retry": 0.01} | timeouts)
        self.router = await self.enter_async_context(open_router(launch, SECRET, api_key, timeouts))
        await self.open_clients(api_key)

    def bind(self):
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        return listener

    async def open_clients(self, api_key):
        key = first_key(api_key or "unused")
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        self.http = await self.enter_async_context(aiohttp.ClientSession(self.url, headers=headers))
        self.client = await self.enter_async_context(
            openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=30)
        )

    async def start_worker(self, role, *, model=None, text=TEXT, manual=False, **options):
        model = model or models.pieces()
        worker = StandIn(role, model, [*model.encode(text), model.eos], **options)
        if manual:
            worker.on_attempt = None
        await worker.start()
        self.push_async_callback(worker.kill)
        self.workers.append(worker)
        return worker

    async def add(self, role, *, until="ready", **options):
        worker = await self.start_worker(role, **options)
        self.router.links.update(each.address for each in self.workers)
        await self.wait_for_state(worker, until)
        return worker

    async def add_pair(self, **options):
        return await self.add("prefill", **options), await self.add("decode", **options)

    async def wait_for_state(self, worker, state):
        async def has_state():
            return (await self.entry(worker))["state"] == state

        await eventually(has_state)

    async def entry(self, worker):
        _, entries = await self.get("/workers")
        return next(entry for entry in entries if entry["url"] == worker.address.url)

    async def get(self, path):
        async with self.http.get(path) as response:
            return response.status, await response.json()

    async def post_by_hand(self, body, path="/v1/chat/completions", length=99):
        """Returns the connection's reader and writer. Without a body, only `length` is announced."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body or b""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data) or length}\r\n\r\n"
        writer.write(head.encode() + data)
        return reader, writer

    async def metric(self, name, **labels):
        async with self.http.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        wanted = (name if ":" in name else f"pdserve_router_{name}", labels)
        return sum(each.value for family in families for each in family.samples if each[:2] == wanted)

    async def wait_for_metric(self, name, value, **labels):
        async def is_there():
            return await self.metric(name, **labels) == value

        await eventually(is_there)

    def chat(self, messages=HELLO, **options):
        """Starts the call, so that a test can drive the worker before it waits for the reply."""
        return asyncio.create_task(
            self.client.chat.completions.create(model=NAME, messages=messages, **options)
        )

    def complete(self, prompt="the fox", **options):
        return asyncio.create_task(self.client.completions.create(model=NAME, prompt=prompt, **options))

    async def open_stream(self, decode, tokens=3, **options):
        """A chat stream whose attempt on a manual worker has emitted `tokens`."""
        call = self.chat(stream=True, **options)
        attempt = await decode.next_attempt()
        attempt.emit(tokens)
        return await call, attempt
