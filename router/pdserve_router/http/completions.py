"""Serves the routes that generate, each through its protocol's parser and renderer."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from aiohttp import web

from pdserve_router.errors import ApiError
from pdserve_router.fleet.failover import ModelGoneError
from pdserve_router.generation.admission import Admission
from pdserve_router.generation.choices import Choices, Services
from pdserve_router.generation.job import Update
from pdserve_router.generation.queue import Queue, QueuePlaces
from pdserve_router.http.body import BodyReader
from pdserve_router.http.events import EventStream
from pdserve_router.http.gate import Gate
from pdserve_router.http.middleware import LOG, TENANT
from pdserve_router.protocols.interface import Parsed, Parser, Renderer
from pdserve_router.protocols.openai.parse import parse_chat, parse_text
from pdserve_router.request_log import RequestLog

PARSERS: dict[str, Parser] = {"/v1/chat/completions": parse_chat, "/v1/completions": parse_text}

_MAX_ENTRIES_ON_THE_LOOP = 4096  # a few milliseconds; more are rendered in a thread


class CompletionRoutes:
    """Takes a request from its body to its reply.

    A disconnect cancels the handler, which cancels the choices and so the workers' attempts.
    """

    def __init__(
        self,
        gate: Gate,
        queue: Queue,
        bodies: BodyReader,
        admission: Admission,
        services: Services,
    ) -> None:
        self._gate = gate
        self._queue = queue
        self._bodies = bodies
        self._admission = admission
        self._services = services

    def routes(self) -> list[web.RouteDef]:
        return [web.post(path, partial(self._complete, parse)) for path, parse in PARSERS.items()]

    async def _complete(self, parse: Parser, request: web.Request) -> web.StreamResponse:
        async with self._gate.admit():
            self._queue.refuse_if_full()  # before the body, so that a refusal costs next to nothing
            parsed, log = parse(await self._bodies.read(request)), request[LOG]
            parsed = parsed._replace(call=replace(parsed.call, tenant=request[TENANT]))
            with self._queue.enter(parsed.call.choices) as places:
                if not parsed.call.stream:
                    return await self._answer(parsed, places, log, None)
                stream = EventStream(request)
                async with stream.kept_alive(self._services.timeouts.keep_alive):
                    return await self._answer(parsed, places, log, stream)

    async def _answer(
        self, parsed: Parsed, places: QueuePlaces, log: RequestLog, stream: EventStream | None
    ) -> web.StreamResponse:
        """Generates the reply. It changes model only once, so a request that crashes workers still ends."""
        log.reply_id = reply_id = f"{parsed.id_prefix}-{log.unique}"
        for movable in (True, False):
            job = await self._admission.admit(parsed.call, reply_id, log.arrived)
            choices = Choices(job, places, log, self._services, movable=movable)
            renderer = parsed.renderer(job, job.served_name, log.statistics)
            try:
                return await (_stream(renderer, choices, stream) if stream else _document(renderer, choices))
            except ModelGoneError:
                if stream and stream.has_events:
                    break
        raise ApiError("the workers of this request's model have left", status=503, code="no_workers")


async def _document(renderer: Renderer, choices: Choices) -> web.Response:
    async with contextlib.aclosing(choices.updates()) as batches:
        updates = [update async for batch in batches for update in batch]
    return web.Response(
        body=await _render(renderer.document, renderer, updates), content_type="application/json"
    )


async def _stream(renderer: Renderer, choices: Choices, stream: EventStream) -> web.StreamResponse:
    async with contextlib.aclosing(choices.updates()) as batches:
        async for batch in batches:
            await stream.send(await _render(renderer.events, renderer, batch))
    await stream.end(renderer.closing_events())
    return stream.response


async def _render(
    render: Callable[[list[Update]], bytes], renderer: Renderer, updates: list[Update]
) -> bytes:
    if renderer.cost(updates) > _MAX_ENTRIES_ON_THE_LOOP:
        return await asyncio.to_thread(render, updates)
    return render(updates)
