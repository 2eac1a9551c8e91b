"""Serves the routes that generate, each through its protocol's parser and renderer."""

from dataclasses import replace
from functools import partial

from aiohttp import web

from pdserve_router.budget import Account
from pdserve_router.errors import ApiError
from pdserve_router.fleet.failover import ModelGoneError
from pdserve_router.generation.admission import Admission
from pdserve_router.generation.choices import Choices, Services
from pdserve_router.generation.queue import Queue, QueuePlaces
from pdserve_router.generation.sizes import job_bytes
from pdserve_router.http.body import BodyReader, BodySize
from pdserve_router.http.events import EventStream
from pdserve_router.http.gate import Gate
from pdserve_router.http.middleware import LOG, TENANT
from pdserve_router.http.reply import ReplyWriter
from pdserve_router.protocols.interface import Parsed, Parser
from pdserve_router.protocols.openai.parse import parse_chat, parse_text

PARSERS: dict[str, Parser] = {"/v1/chat/completions": parse_chat, "/v1/completions": parse_text}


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
        async with self._gate.admit(request) as account:
            tenant = request[TENANT]
            self._queue.refuse_if_full(tenant)  # before the body, so that a refusal costs next to nothing
            parsed, size = await self._bodies.read(request, account, parse)
            parsed = parsed._replace(call=replace(parsed.call, tenant=tenant))
            with self._queue.enter(tenant, parsed.call.choices) as places:
                answer = partial(self._answer, request, parsed, places, account, size)
                if not parsed.call.stream:
                    return await answer(None)
                stream = EventStream(request)
                async with stream.kept_alive(self._services.timeouts.keep_alive):
                    return await answer(stream)

    async def _answer(
        self,
        request: web.Request,
        parsed: Parsed,
        places: QueuePlaces,
        account: Account,
        size: BodySize,
        stream: EventStream | None,
    ) -> web.StreamResponse:
        """Generates the reply. It changes model only once, so a request that crashes workers still ends."""
        log, parsed_bytes = request[LOG], account.size - size.working
        log.reply_id = reply_id = f"{parsed.id_prefix}{log.unique}"
        for movable in (True, False):
            job = await self._admission.admit(parsed.call, reply_id, log.arrived, size.length)
            account.reserve(parsed_bytes + job_bytes(job) - account.size)
            choices = Choices(job, places, log, account, self._services, movable=movable)
            renderer = parsed.renderer(job, job.served_name, log.statistics)
            writer = ReplyWriter(job, choices, renderer, account, self._services.rendering)
            try:
                return await (writer.stream(stream) if stream else writer.document(request))
            except ModelGoneError:
                if stream and stream.has_events:
                    break
        raise ApiError("the workers of this request's model have left", status=503, code="no_workers")
