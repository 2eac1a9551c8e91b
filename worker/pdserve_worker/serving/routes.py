"""A worker's HTTP routes."""

import asyncio
import functools
import logging
import os

import msgspec
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from prometheus_client.aiohttp import make_aiohttp_handler

from pdserve_api import wire
from pdserve_api.keys import Keys
from pdserve_api.launch import REVISION_VARIABLE
from pdserve_api.link import Link, LinkError, accept, require_secret, server_socket
from pdserve_worker.engine.worker import Worker
from pdserve_worker.serving.adapters import AdapterKeeper
from pdserve_worker.serving.decode import DecodeService
from pdserve_worker.serving.images import ImageFiles
from pdserve_worker.serving.load_meter import LoadMeter
from pdserve_worker.serving.metrics import Metrics
from pdserve_worker.serving.sender import Sender
from pdserve_worker.transfer.interface import TransferError

_OPEN_PATHS = ("/health", "/metrics")
_TOKENS_BETWEEN_RESTS = 32_768  # a few milliseconds of copying
_TOKENS_PER_REQUEST = 2048  # take as long to copy as any request takes to enter the queue
_REST_SECONDS = 0.002
_REPORT_SECONDS = 0.1  # for which changes to the cache are gathered
_log = logging.getLogger(__name__)


class Routes:
    """Serves health, metrics, the tokenizer, and the links from routers and decode workers."""

    def __init__(
        self,
        worker: Worker,
        service: DecodeService | Sender,
        metrics: Metrics,
        meter: LoadMeter,
        secret: Keys,
        adapters: AdapterKeeper,
        files: ImageFiles,
    ) -> None:
        self._files = files
        self._worker = worker
        self._service = service
        self._meter = meter
        self._secret = secret
        self._adapters = adapters
        self._info = msgspec.structs.replace(worker.info, revision=os.environ.get(REVISION_VARIABLE, ""))
        self._state: wire.WorkerState = "ready"
        self.is_overdue = False
        self._routers: set[Link[wire.ToWorker]] = set()
        self._inventory = worker.allocators[0].inventory
        self._inventory.on_change = self._report_soon
        self._is_report_due = False
        self.app = web.Application(middlewares=[self._authenticate, _refuse_other_wire_versions])
        self.app.router.add_get("/health", self._health)
        self.app.router.add_get("/metrics", make_aiohttp_handler(metrics.registry))
        self.app.router.add_get(wire.TOKENIZER_PATH, self._tokenizer)
        self.app.router.add_get(wire.ROUTER_LINK_PATH, self._router_link)
        self.app.router.add_get(wire.PEER_LINK_PATH, self._peer_link)

    def start_draining(self) -> None:
        self._state = "draining"
        for router in self._routers:
            router.send(self._heartbeat())

    async def flush(self) -> None:
        await asyncio.gather(*(router.flush() for router in self._routers))

    def _heartbeat(self) -> wire.Heartbeat:
        load = self._meter.load()
        if isinstance(self._service, DecodeService):
            load = self._service.with_requests(load)
        return wire.Heartbeat(
            self._state, kv_usage=self._worker.kv_usage, load=load, is_overdue=self.is_overdue
        )

    def _report_soon(self) -> None:
        if not self._is_report_due:
            self._is_report_due = True
            asyncio.get_running_loop().call_later(_REPORT_SECONDS, self._report_cache)

    def _report_cache(self) -> None:
        changes, self._is_report_due = self._inventory.take_changes(), False
        for router in self._routers:
            router.send(changes)

    @web.middleware
    async def _authenticate(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in _OPEN_PATHS:
            require_secret(request, self._secret)
        return await handler(request)

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response({"state": self._state}, status=200 if self._state == "ready" else 503)

    async def _tokenizer(self, request: web.Request) -> web.Response:
        body = msgspec.msgpack.encode(self._worker.tokenizer)
        return web.Response(body=body, content_type="application/msgpack")

    async def _router_link(self, request: web.Request) -> web.StreamResponse:
        async with accept(request, socket := server_socket(), wire.ToWorker) as router:
            self._routers.add(router)
            router.send(wire.Hello(self._info, self._state))
            router.send(self._inventory.whole())
            router.start_heartbeats(self._heartbeat)
            self._files.routers.add(router)
            try:
                await self._receive_requests(router)
            except LinkError as error:
                _log.debug("a router left: %s", error)
            finally:
                self._routers.remove(router)
                self._adapters.router_left(router)
                self._files.routers.remove(router)
                if isinstance(self._service, DecodeService):
                    self._service.router_left(router)
        return socket

    async def _receive_requests(self, router: Link[wire.ToWorker]) -> None:
        """Rests before a long prompt and within a burst, which would keep the loop from the steps."""
        tokens = 0
        while True:
            message = await router.receive()
            if isinstance(message, wire.Generate):
                tokens += _TOKENS_PER_REQUEST + len(message.prompt) // wire.TOKEN_BYTES
            if rests := tokens // _TOKENS_BETWEEN_RESTS:
                tokens = 0
                await asyncio.sleep(rests * _REST_SECONDS)
            self._handle(router, message)

    def _handle(self, router: Link[wire.ToWorker], message: wire.ToWorker) -> None:
        match message, self._service:
            case wire.Generate(attempt=attempt), Sender():
                router.send(wire.Returned(attempt, "invalid", "a prefill worker does not generate"))
            case wire.Generate(attempt=attempt), _ if self._state == "draining":
                router.send(wire.Returned(attempt, "draining", "the worker is shutting down"))
            case wire.Generate() as generate, DecodeService() as service:
                service.generate(router, generate)
            case wire.Cancel(attempt), DecodeService() as service:
                service.cancel(router, attempt)
            case wire.WantAdapters(sources), _:
                self._adapters.want(router, sources)
            case wire.ImagePiece() as piece, _:
                self._files.receive(piece)

    async def _peer_link(self, request: web.Request) -> web.StreamResponse:
        if not isinstance(self._service, Sender):
            raise web.HTTPBadRequest(text="this is not a prefill worker")
        async with accept(request, socket := server_socket(), wire.ToPrefill) as link:
            try:
                await self._service.serve_peer(link)
            except (LinkError, TransferError) as error:
                _log.info("decode worker at %s: %s", request.remote, error)
        return socket


@web.middleware
async def _refuse_other_wire_versions(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Each link's path holds the wire version, so a link on an unknown path comes from another version."""
    if hdrs.UPGRADE in request.headers and isinstance(request.match_info.http_exception, web.HTTPNotFound):
        _log_other_version(request.remote)
        raise web.HTTPNotFound(
            headers={wire.WIRE_VERSION_HEADER: str(wire.WIRE_VERSION)},
            text=f"this worker speaks only wire version {wire.WIRE_VERSION}",
        )
    return await handler(request)


@functools.lru_cache(maxsize=1024)  # once for each caller, which keeps trying
def _log_other_version(caller: str | None) -> None:
    _log.warning("refused a link from %s, which does not speak wire version %d", caller, wire.WIRE_VERSION)
