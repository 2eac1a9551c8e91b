"""A worker without a model. It speaks the wire protocol over a real socket, and recites a script."""

import asyncio
import contextlib
import itertools
import socket

import msgspec
from aiohttp import web

from pdserve_api import wire
from pdserve_api.identity import Compatibility, ModelIdentity
from pdserve_api.keys import has_secret
from pdserve_api.launch import WorkerAddress
from pdserve_api.layout import StateLayout
from pdserve_api.link import LinkError, accept, server_socket

SECRET = "internal-secret"

_pids = itertools.count(1000)


def logprobs_at(position, token, alternatives):
    chosen = -1 / (position + 3)
    ids = [token, *(other for other in range(40, 61) if other != token)][:alternatives]
    return wire.Logprobs(chosen, ids, [chosen - rank for rank in range(alternatives)])


class Attempt:
    """One request on a stand-in worker, which a test can answer step by step."""

    def __init__(self, worker, link, generate):
        self.request, self.prefill_url = generate.whole_request(), generate.prefill_url
        self.page_keys = generate.page_keys
        self.cancelled = asyncio.Event()
        self._worker, self._link, self._number = worker, link, generate.attempt
        self._position = len(self.request.emitted)
        self.script = worker.script

    def emit(self, count):
        """Sends the script's next tokens as one output. Returns its finish reason."""
        request, script, tokens, entries, finish = self.request, self.script, [], [], None
        fill = self._fill() if self._position == len(request.emitted) else None
        while len(tokens) < count and not finish:
            tokens.append(script[self._position % len(script)])
            entries.append(logprobs_at(self._position, tokens[-1], request.logprobs or 0))
            self._position += 1
            if tokens[-1] in request.stop_token_ids:
                finish = "stop"
            elif self._position >= request.max_tokens:
                finish = "length"
        entries = None if request.logprobs is None else entries
        proposed = self._worker.group - 1 if self._position > 1 else 0
        output = wire.Output(self._number, tokens, entries, finish, proposed, seconds=0.5, fill=fill)
        self._link.send(wire.Outputs([output]))
        return finish

    def finish(self):
        while not self.emit(self._worker.group):
            pass

    def give_back(self, cause, detail="as the test asked"):
        self._link.send(wire.Returned(self._number, cause, detail))

    def _fill(self):
        request, scores = self.request, None
        if request.prompt_logprobs and not request.emitted:
            scores = [
                logprobs_at(100 + i, token, request.logprobs) for i, token in enumerate(request.prompt[1:])
            ]
        times = {"queue_seconds": 1, "prefill_seconds": 2, "transfer_seconds": 3}
        return wire.FillReport(
            cached_tokens=self._worker.cached_tokens, retractions=1, prompt_logprobs=scores, **times
        )


class StandIn:
    """Plays a worker.

    By default it answers at once. With `on_attempt = None`, the test drives each attempt.
    """

    def __init__(
        self, role, model, script, *, weights="a", name=None, page_size=16, max_context=512, pool_tokens=4096
    ):
        self.name, self.aliases = name, []
        self.role, self.model, self.script = role, model, script
        self.max_context, self.pool_tokens = max_context, pool_tokens
        self.compatibility = Compatibility(
            model=ModelIdentity(weights=weights, tokenizer=model.files.fingerprint, dtype="float32"),
            layout=StateLayout(page_size=page_size, components=()),
            transfer_backend="mooncake",
            transfer_protocol="tcp",
        )
        self.group = 1
        self.cached_tokens, self.prefix_tokens, self.kv_usage = 0, 0, 0.0
        self.inventory, self.needs_snapshots = None, False
        self.on_attempt = Attempt.finish
        self.attempts = []
        self.tokenizer_fetches = 0
        self.heard_heartbeat = asyncio.Event()
        self.port = 0
        self._unseen = asyncio.Queue()
        self._links = {}  # to their transports

    @property
    def address(self):
        return WorkerAddress(role=self.role, url=f"http://127.0.0.1:{self.port}")

    async def start(self):
        """Each start is a new incarnation at the same address."""
        self.pid, self.state = next(_pids), "ready"
        app = web.Application()
        app.router.add_get(wire.ROUTER_LINK_PATH, self._serve_link)
        app.router.add_get(wire.TOKENIZER_PATH, self._serve_tokenizer)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        listener = socket.create_server(("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        await web.SockSite(self._runner, listener).start()

    async def kill(self):
        self.drop_links()
        await self._runner.cleanup()

    def drop_links(self):
        for transport in self._links.values():
            transport.abort()

    def drain(self, is_overdue=False):
        self.state = "draining"
        for link in self._links:
            link.send(wire.Heartbeat(self.state, is_overdue=is_overdue))

    def keep_prefixes(self, pages, snapshots=0):
        """Gives it the workers' real prefix cache, which decides what is cached and reported."""
        from tests.router.caches import RealCache  # it imports torch

        self.prefix_tokens, self.needs_snapshots = (
            pages * self.compatibility.layout.page_tokens,
            snapshots > 0,
        )
        cache = RealCache(pages, self.compatibility.layout.page_tokens, snapshots)
        self.inventory = cache.allocator.inventory

        def answer(attempt):
            self.cached_tokens = cache.compute(attempt.request)
            changes = self.inventory.take_changes()
            for link in self._links:
                link.send(changes)
            attempt.finish()

        self.on_attempt = answer

    async def next_attempt(self):
        return await asyncio.wait_for(self._unseen.get(), 30)

    async def _serve_tokenizer(self, request):
        if not has_secret(request.headers, SECRET):
            raise web.HTTPUnauthorized
        self.tokenizer_fetches += 1
        return web.Response(body=msgspec.msgpack.encode(self.model.files))

    async def _serve_link(self, request):
        if not has_secret(request.headers, SECRET):
            raise web.HTTPUnauthorized
        websocket = server_socket()
        async with accept(request, websocket, wire.ToWorker) as link:
            self._links[link] = request.transport
            link.send(wire.Hello(self._info(), self.state))
            if self.inventory:
                link.send(self.inventory.whole())
            link.start_heartbeats(lambda: wire.Heartbeat(self.state, kv_usage=self.kv_usage))
            with contextlib.suppress(LinkError):
                await self._listen(link)
            del self._links[link]
        return websocket

    async def _listen(self, link):
        attempts = {}
        while True:
            match await link.receive():
                case wire.Generate() as generate:
                    attempt = attempts[generate.attempt] = Attempt(self, link, generate)
                    self.attempts.append(attempt)
                    self._unseen.put_nowait(attempt)
                    if self.on_attempt:
                        self.on_attempt(attempt)
                case wire.Cancel(number):
                    attempts[number].cancelled.set()
                case wire.Heartbeat():
                    self.heard_heartbeat.set()

    def _info(self):
        return wire.WorkerInfo(
            role=self.role,
            served_name=self.name,
            aliases=self.aliases,
            pid=self.pid,
            incarnation=str(self.pid),
            compatibility=self.compatibility,
            vocab_size=len(self.model.oracle),
            max_context=self.max_context,
            pool_tokens=self.pool_tokens,
            prefix_tokens=self.prefix_tokens,
            needs_snapshots=self.needs_snapshots,
        )
