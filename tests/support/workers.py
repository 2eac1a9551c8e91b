"""Real workers inside the test's process: real links and real Mooncake, with their internals in reach."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import os
import random
import socket
import threading
from unittest import mock

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from pdserve_api import wire
from pdserve_api.identity import ModelIdentity
from pdserve_api.launch import Listener, WorkerLaunch
from pdserve_api.link import connect
from pdserve_worker.engine.load import POISON_VARIABLE, load_worker
from pdserve_worker.ranks.node import leading
from pdserve_worker.serving.server import serve_worker

SECRET = "internal-secret"
_ONE_STEP_AT_A_TIME = threading.Lock()  # the native kernels have one thread pool in a process
_NO_MODEL = ModelIdentity(weights="", tokenizer="", dtype="")
_arrivals = itertools.count()


def launch_for(folder, role="colocated", **settings):
    """Without a prefix cache unless asked, so that every token is computed, sent and then poisoned."""
    defaults = {"architecture": "llama", "kv_cache_tokens": 8192, "drain_seconds": 0, "prefix_cache": False}
    listener = Listener(host="127.0.0.1", port=0)
    return WorkerLaunch(listener=listener, role=role, model=str(folder), **defaults | settings)


def poisoned_worker(launch):
    with mock.patch.dict(os.environ, {POISON_VARIABLE: "1"}):
        return load_worker(launch)


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(3, 259), k=length)


def make_request(prompt, max_tokens=24, *, model=_NO_MODEL, emitted=(), stop=(), logprobs=3, **settings):
    """Each is younger than the one before. `settings` are fields of the request or of its sampling."""
    fields = {name: settings.pop(name) for name in wire.Request.__struct_fields__ if name in settings}
    return wire.Request(
        id=f"request-{(arrived := next(_arrivals))}",
        arrived=fields.pop("arrived", arrived),
        model=model,
        prompt=prompt,
        emitted=list(emitted),
        max_tokens=max_tokens,
        sampling=wire.Sampling(**{"seed": 7} | settings),
        stop_token_ids=list(stop),
        logprobs=logprobs,
        **fields,
    )


async def until(condition, seconds=120):
    """`condition` may be a coroutine function."""
    async with asyncio.timeout(seconds):
        while not (await result if asyncio.iscoroutine(result := condition()) else result):  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class Served:
    def __init__(self, worker, url, session):
        self.worker, self.url, self.session = worker, url, session
        self.stop = asyncio.Event()
        self.may_step = threading.Event()  # clear it to hold the engine at the start of its next step
        self.may_step.set()
        self.steps = []
        self.threads = None
        self.task = None
        engine, encode = worker.engine, worker.engine.codec.encode

        self.stepping, self.has_ended = threading.Lock(), False

        def held(run):
            def call(*arguments):
                self.may_step.wait()
                with _ONE_STEP_AT_A_TIME, self.stepping:
                    if self.has_ended:
                        return None
                    return run(*arguments[:1], *(self.threads or threads for threads in arguments[1:]))

            return call

        engine.codec.encode = lambda step: self.steps.append(step) or encode(step)
        engine.draft, engine.launch, engine.finish = map(held, (engine.draft, engine.launch, engine.finish))

    async def metric(self, name, **labels):
        async with self.session.get(f"{self.url}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        samples = [sample for family in families for sample in family.samples]
        (value,) = (s.value for s in samples if s.name == f"pdserve_{name}" and s.labels == labels)
        return value

    async def is_idle(self):
        gauges = ("requests_running", "requests_waiting", "kv_usage_ratio")
        return not any([await self.metric(name) for name in gauges])


@contextlib.asynccontextmanager
async def served(folder, role, *, prepare=None, **settings):
    """Only the leading rank is in this process. With `ranks=Ranks(...)`, the others are forked.

    `prepare` gets that rank's `Handoff`.
    """
    launch = launch_for(folder, role, **settings)
    async with contextlib.AsyncExitStack() as stack:
        await until(lambda: _ONE_STEP_AT_A_TIME.acquire(blocking=False))
        try:
            with mock.patch.dict(os.environ, {POISON_VARIABLE: "1"}):
                worker, handoff, followers = await stack.enter_async_context(leading(launch, SECRET))
        finally:
            _ONE_STEP_AT_A_TIME.release()
        if prepare is not None:
            prepare(handoff)
        listener = socket.create_server(("127.0.0.1", 0))
        session = await stack.enter_async_context(aiohttp.ClientSession())
        handle = Served(worker, f"http://127.0.0.1:{listener.getsockname()[1]}", session)
        wiring = {"launch": launch, "listener": listener, "secret": SECRET, "followers": followers}
        handle.task = asyncio.create_task(serve_worker(worker, handoff, stop=handle.stop, **wiring))
        try:
            yield handle
        finally:
            handle.may_step.set()
            handle.stop.set()
            await handle.task
    # A step that was launched ahead must not run on into the next test.
    handle.has_ended = True
    await until(lambda: not handle.stepping.locked())


@dataclasses.dataclass
class Reply:
    tokens: list = dataclasses.field(default_factory=list)
    logprobs: list = dataclasses.field(default_factory=list)
    finish: str | None = None
    returned: wire.Returned | None = None
    prompt_logprobs: list | None = None
    fills: list = dataclasses.field(default_factory=list, compare=False)
    attempt: int = dataclasses.field(default=0, compare=False)
    ended: asyncio.Event = dataclasses.field(default_factory=asyncio.Event, compare=False)


class Pair:
    """Speaks to a decode or colocated worker as a router would."""

    def __init__(self, link, decode, prefill):
        self.link, self.decode, self.prefill = link, decode, prefill
        self.is_overdue = False
        self._replies = []

    def request(self, *args, **kwargs):
        return make_request(*args, **{"model": self.decode.worker.info.compatibility.model} | kwargs)

    def start(self, *args, via=None, **kwargs):
        self._replies.append(reply := Reply(attempt=len(self._replies)))
        url = via or (self.prefill and self.prefill.url)
        self.link.send(wire.Generate.of(reply.attempt, self.request(*args, **kwargs), url))
        return reply

    async def generate(self, *args, **kwargs):
        await until((reply := self.start(*args, **kwargs)).ended.is_set)
        return reply

    async def generate_all(self, requests):
        return await asyncio.gather(*(self.generate(**request) for request in requests))

    def cancel(self, reply):
        self.link.send(wire.Cancel(reply.attempt))

    async def wait_idle(self):
        for worker in filter(None, (self.decode, self.prefill)):
            await until(worker.is_idle)

    async def listen(self):
        while True:
            match await self.link.receive():
                case wire.Heartbeat(is_overdue=True):
                    self.is_overdue = True
                case wire.Outputs(items):
                    for output in items:
                        reply = self._replies[output.attempt]
                        reply.tokens += output.tokens
                        reply.logprobs += output.logprobs or []
                        reply.finish = output.finish
                        if output.fill:
                            reply.fills.append(output.fill)
                            reply.prompt_logprobs = reply.fills[0].prompt_logprobs
                        if output.finish:
                            reply.ended.set()
                case wire.Returned(attempt) as returned:
                    self._replies[attempt].returned = returned
                    self._replies[attempt].ended.set()


@contextlib.asynccontextmanager
async def linked(decode, prefill=None):
    async with connect(decode.session, decode.url + wire.ROUTER_LINK_PATH, SECRET, wire.ToRouter) as link:
        link.start_heartbeats()
        handle = Pair(link, decode, prefill)
        listening = asyncio.create_task(handle.listen())
        try:
            yield handle
        finally:
            listening.cancel()
            await asyncio.gather(listening, return_exceptions=True)


@contextlib.asynccontextmanager
async def disaggregated(folder, *, prefill=None, decode=None, **shared):
    async with (
        served(folder, "prefill", **shared | (prefill or {})) as sender,
        served(folder, "decode", **shared | (decode or {})) as receiver,
        linked(receiver, sender) as handle,
    ):
        yield handle


@contextlib.asynccontextmanager
async def colocated(folder, **settings):
    async with served(folder, "colocated", **settings) as worker, linked(worker) as handle:
        yield handle


def intercept_writes(handoff, intercept):
    """Calls `intercept(write, orders)` in place of each write."""
    open_outlet = handoff.outlet

    def outlet(*arguments):
        opened = open_outlet(*arguments)
        opened.write = functools.partial(intercept, opened.write)
        return opened

    handoff.outlet = outlet
