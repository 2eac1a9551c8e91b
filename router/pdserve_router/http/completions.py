"""The two routes that generate."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

from aiohttp import web

from pdserve_router.errors import ApiError
from pdserve_router.fleet.failover import ModelGoneError
from pdserve_router.generation.admission import Admission
from pdserve_router.generation.choices import Choices, Services
from pdserve_router.generation.job import Update
from pdserve_router.generation.queue import Places, Queue
from pdserve_router.http.body import Bodies
from pdserve_router.http.events import EventStream
from pdserve_router.http.gate import Gate
from pdserve_router.http.middleware import LOG
from pdserve_router.protocols.openai.parse import Call, parse_chat, parse_text
from pdserve_router.protocols.openai.reply import Reply
from pdserve_router.request_log import RequestLog

_MOST_ENTRIES_ON_THE_LOOP = 4096  # a few milliseconds; more are spelled in a thread


class CompletionRoutes:
    """A disconnect cancels the handler, which cancels the choices and so the workers' attempts."""

    def __init__(
        self,
        served_name: str,
        gate: Gate,
        queue: Queue,
        bodies: Bodies,
        admission: Admission,
        services: Services,
    ) -> None:
        self._served_name = served_name
        self._gate = gate
        self._queue = queue
        self._bodies = bodies
        self._admission = admission
        self._services = services

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", partial(self._complete, parse_chat)),
            web.post("/v1/completions", partial(self._complete, parse_text)),
        ]

    async def _complete(self, parse: Callable[[bytes], Call], request: web.Request) -> web.StreamResponse:
        async with self._gate.admit():
            self._queue.refuse_if_full()  # before the body, so that a refusal costs next to nothing
            call, log = parse(await self._bodies.read(request)), request[LOG]
            with self._queue.enter(call.choices) as places:
                if not call.body.stream:
                    return await self._answer(call, places, log, None)
                stream = EventStream(request)
                async with stream.kept_alive(self._services.patience.keep_alive):
                    return await self._answer(call, places, log, stream)

    async def _answer(
        self, call: Call, places: Places, log: RequestLog, stream: EventStream | None
    ) -> web.StreamResponse:
        """It moves to another model only once, so that a request that crashes workers meets its limit."""
        log.reply_id = reply_id = f"{'chatcmpl' if call.is_chat else 'cmpl'}-{log.unique}"
        for movable in (True, False):
            job = await self._admission.admit(call, reply_id, log.arrived)
            choices = Choices(job, places, log, self._services, movable=movable)
            reply = Reply(job, self._served_name, log.statistics)
            try:
                return await (_stream(reply, choices, stream) if stream else _document(reply, choices))
            except ModelGoneError:
                if stream and stream.has_events:
                    break
        raise ApiError("the workers of this request's model have left", status=503, code="no_workers")


async def _document(reply: Reply, choices: Choices) -> web.Response:
    async with contextlib.aclosing(choices.updates()) as batches:
        updates = [update async for batch in batches for update in batch]
    return web.Response(body=await _spell(reply.document, reply, updates), content_type="application/json")


async def _stream(reply: Reply, choices: Choices, stream: EventStream) -> web.StreamResponse:
    async with contextlib.aclosing(choices.updates()) as batches:
        async for batch in batches:
            await stream.send(await _spell(reply.events, reply, batch))
    await stream.end(reply.closing_events())
    return stream.response


async def _spell(render: Callable[[list[Update]], bytes], reply: Reply, updates: list[Update]) -> bytes:
    if reply.entries(updates) > _MOST_ENTRIES_ON_THE_LOOP:
        return await asyncio.to_thread(render, updates)
    return render(updates)
