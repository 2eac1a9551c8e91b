"""Serves the routes that generate, each through its protocol's parser and renderer."""

from dataclasses import replace
from functools import partial

from aiohttp import web

from pdserve_router.budget import Account
from pdserve_router.errors import ApiError
from pdserve_router.fleet.failover import ModelGoneError
from pdserve_router.generation.admission import Admission
from pdserve_router.generation.choices import Choices, Services
from pdserve_router.generation.history import PromptHistory, Recorded
from pdserve_router.generation.job import Job
from pdserve_router.generation.queue import Queue, QueuePlaces
from pdserve_router.generation.sizes import job_bytes
from pdserve_router.http.access import sender_of
from pdserve_router.http.body import BodyReader, BodySize
from pdserve_router.http.events import EventStream
from pdserve_router.http.gate import Gate
from pdserve_router.http.middleware import LOG, RENDERER, TENANT
from pdserve_router.http.reply import ReplyWriter
from pdserve_router.protocols.interface import Parsed, Parser
from pdserve_router.protocols.routes import PARSERS
from pdserve_router.request_log import RequestLog
from pdserve_router.tenant_limits import Allowance, Limits

_BYTES_HASHED_ON_THE_LOOP = 32_768  # under a millisecond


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
        limits: Limits,
        history: PromptHistory,
    ) -> None:
        self._gate = gate
        self._queue = queue
        self._bodies = bodies
        self._admission = admission
        self._services = services
        self._limits = limits
        self._history = history

    def routes(self) -> list[web.RouteDef]:
        return [web.post(path, partial(self._complete, parse)) for path, parse in PARSERS.items()]

    async def _complete(self, parse: Parser, request: web.Request) -> web.StreamResponse:
        tenant, log = request[TENANT], request[LOG]
        with self._limits.admit(tenant, lambda: log.completion_tokens) as allowance:
            async with self._gate.admit(request) as account:
                self._queue.refuse_unread(sender_of(request, tenant, ""), request.content_length)
                parsed, size = await self._bodies.read(request, account, parse, lambda each: each.call.prompt)
                sender = sender_of(request, tenant, parsed.call.user)
                parsed = parsed._replace(call=replace(parsed.call, sender=sender, request_id=log.request_id))
                with self._queue.enter(sender, parsed.call.choices) as places:
                    answer = partial(self._answer, request, parsed, places, account, allowance, size)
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
        allowance: Allowance,
        size: BodySize,
        stream: EventStream | None,
    ) -> web.StreamResponse:
        """Generates the reply. It changes model only once, so a request that crashes workers still ends."""
        log, parsed_bytes = request[LOG], account.size - size.working
        log.reply_id = reply_id = f"{parsed.id_prefix}{log.unique}"
        fleet = self._services.fleet
        for movable in (True, False):
            job = await self._admission.admit(parsed.call, reply_id, log.arrived, size.length, account)
            account.reserve(parsed_bytes + job_bytes(job) - account.size)
            await self._note_prompts(job, log, allowance, size)
            choices = Choices(job, places, log, account, self._services, movable=movable)
            renderer = request[RENDERER] = parsed.renderer(job, job.served_name, log.statistics)
            writer = ReplyWriter(job, choices, renderer, account, self._services.rendering)
            try:
                with (
                    fleet.adapters.holding(job.requests[0].model, job.adapter),
                    fleet.images.holding(job.images),
                ):
                    return await (writer.stream(stream) if stream else writer.document(request))
            except ModelGoneError:
                if stream and stream.has_events:
                    break
        raise ApiError("the workers of this request's model have left", status=503, code="no_workers")

    async def _note_prompts(self, job: Job, log: RequestLog, allowance: Allowance, size: BodySize) -> None:
        allowance.begin(sum(len(each.prompt) for each in job.requests[:: job.call.n]))
        log.choices_per_prompt = job.call.n
        schemes, is_long = self._services.fleet.key_schemes(), size.length > _BYTES_HASHED_ON_THE_LOOP

        def work() -> Recorded | None:
            for context in job.contexts:
                context.packed_prompt()
                for scheme in schemes:
                    context.digests(scheme)
            return None if job.call.prompt_logprobs else self._history.record(job)  # those are never cached

        if recorded := await self._admission.offload(work, size.length) if is_long else work():
            log.precedent = recorded.precedent
            self._history.publish(recorded.entries)
