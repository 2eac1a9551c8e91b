"""Renders a job's updates and writes them, as one document or as a stream, within the request's account."""

import contextlib
from collections.abc import Callable

from aiohttp import web

from pdserve_router.budget import Account
from pdserve_router.generation import sizes
from pdserve_router.generation.choices import Choices
from pdserve_router.generation.job import Job, Update
from pdserve_router.generation.lane import Lane
from pdserve_router.http.events import EventStream
from pdserve_router.http.writing import send_json
from pdserve_router.protocols.interface import Renderer
from pdserve_router.text.detokenizer import Delta

_MAX_ENTRIES_ON_THE_LOOP = 4096  # a few milliseconds; more are rendered in a thread
_JOINED_UPDATES = 64  # an update takes several times the memory of its token


class ReplyWriter:
    """Writes one job's reply. It lets go of the bytes that `Choices` has counted for each update."""

    def __init__(self, job: Job, choices: Choices, renderer: Renderer, account: Account, lane: Lane) -> None:
        self._job = job
        self._choices = choices
        self._renderer = renderer
        self._account = account
        self._lane = lane

    async def document(self, request: web.Request) -> web.StreamResponse:
        self._account.refuse_if_too_large(sizes.least_document_bytes(self._job))
        held = self._account.size
        body = await self._render(self._renderer.document, await self._collect())
        self._account.add(held + len(body) - self._account.size)
        return await send_json(request, body)

    async def stream(self, stream: EventStream) -> web.StreamResponse:
        account, per_token = self._account, sizes.token_bytes(self._job)
        write = stream.shortcut(self._renderer.events)
        async with contextlib.aclosing(self._choices.updates(write)) as batches:
            async for batch in batches:
                events = await self._render(self._renderer.events, batch)
                account.add(len(events))
                await stream.send(events)
                freed = len(events)
                for update in batch:  # a resume needs the tokens
                    freed += sizes.update_bytes(update, per_token - sizes.INTEGER)
                account.add(-freed)
        await stream.end(self._renderer.closing_events())
        return stream.response

    async def _collect(self) -> list[Update]:
        joined, recent = list[Update](), [list[Update]() for _ in self._job.requests]
        account, per_token = self._account, sizes.token_bytes(self._job)

        def keep(update: Update) -> None:
            (own := recent[update.choice]).append(update)
            if update.delta.finish or len(own) == _JOINED_UPDATES:
                joined.append(own[0]._replace(delta=Delta.join([each.delta for each in own])))
                account.add(-sizes.UPDATE * (len(own) - 1))
                own.clear()

        def count_and_keep(update: Update) -> bool:
            account.add(sizes.update_bytes(update, per_token - sizes.INTEGER))
            keep(update)
            return True

        async with contextlib.aclosing(self._choices.updates(count_and_keep)) as batches:
            async for batch in batches:
                for update in batch:
                    keep(update)
        return joined

    async def _render(self, render: Callable[[list[Update]], bytes], updates: list[Update]) -> bytes:
        if (entries := self._renderer.cost(updates)) <= _MAX_ENTRIES_ON_THE_LOOP:
            return render(updates)
        self._account.claim(working := sizes.rendering_bytes(self._job, updates, entries))
        rendered = await self._lane.run(lambda: render(updates), entries)
        self._account.add(-working)
        return rendered
