"""Keeps the leader's links to all other ranks. If one of them ends, so does the worker."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator

import msgspec
from aiohttp import web

from pdserve_api.errors import UserError
from pdserve_api.keys import Keys
from pdserve_api.launch import Listener, WorkerLaunch
from pdserve_api.link import Link, LinkError, accept, require_secret, server_socket
from pdserve_api.process import listening_socket
from pdserve_worker.distributed.backends import Rendezvous, ranks_host
from pdserve_worker.ranks import messages
from pdserve_worker.ranks.messages import Call, Command, Reply

_log = logging.getLogger(__name__)


class RankError(Exception):
    """A rank has died or hangs, so the whole worker must exit."""


def shared_settings(launch: WorkerLaunch) -> WorkerLaunch:
    return msgspec.structs.replace(launch, listener=Listener(port=0), error_file=None, cores=None)


class FollowerLink:
    """The leader's handle on one other rank, which sends it commands and awaits the replies."""

    def __init__(self, rank: int, link: Link[messages.ToLeader]) -> None:
        self.loaded = asyncio.Event()
        self._rank = rank
        self._link = link
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Reply]] = {}
        self._error: RankError | None = None

    def call(self, command: Command) -> asyncio.Future[Reply]:
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        if self._error is not None:
            reply.set_exception(self._error)
        else:
            self._calls[number := next(self._numbers)] = reply
            self._link.send(Call(number, command))
        return reply

    async def listen(self) -> Exception:
        """Returns why the link ended."""
        try:
            while not isinstance(message := await self._link.receive(), messages.Failed):
                if isinstance(message, messages.Loaded):
                    self.loaded.set()
                elif isinstance(message, Reply) and not (call := self._calls.pop(message.number)).done():
                    call.set_result(message)
            return UserError(message.message)
        except LinkError as error:
            self._error = RankError(f"rank {self._rank} is lost: {error}")
            for call in self._calls.values():
                if not call.done():
                    call.set_exception(self._error)
            return self._error


class FollowerLinks:
    """Accepts the other ranks as they join, and reports the first that fails."""

    def __init__(self, launch: WorkerLaunch, secret: Keys, rendezvous: Rendezvous) -> None:
        self._launch = launch
        self._secret = secret
        self._rendezvous = rendezvous
        self._joined: dict[int, FollowerLink] = {}
        self._all_joined = asyncio.Event()
        self._failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[int]:
        """Yields the port on which ranks join."""
        listener = listening_socket(Listener(host=ranks_host(self._launch), port=self._launch.ranks.port))
        app = web.Application()
        app.router.add_get(messages.RANK_LINK_PATH, self._link)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.05)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        try:
            yield listener.getsockname()[1]
        finally:
            await runner.cleanup()

    async def loaded(self) -> list[FollowerLink]:
        await self._all_joined.wait()
        for follower in self._joined.values():
            await follower.loaded.wait()
        return [self._joined[rank] for rank in sorted(self._joined)]

    async def watch(self) -> None:
        raise await self._failure

    async def _link(self, request: web.Request) -> web.StreamResponse:
        require_secret(request, self._secret)
        async with accept(request, socket := server_socket(), messages.ToLeader) as link:
            with contextlib.suppress(LinkError):
                if isinstance(join := await link.receive(), messages.Join):
                    await self._admit(join, link)
        return socket

    async def _admit(self, join: messages.Join, link: Link[messages.ToLeader]) -> None:
        count = self._launch.ranks.count
        if join.settings != shared_settings(self._launch):
            link.send(messages.Failed("this node was launched with other settings than the leader"))
        elif join.rank in self._joined or not 0 < join.rank < count:
            link.send(messages.Failed(f"the leader has no place for a rank {join.rank}"))
        else:
            self._joined[join.rank] = follower = FollowerLink(join.rank, link)
            _log.info("%d of %d ranks have joined", len(self._joined) + 1, count)
            if len(self._joined) + 1 == count:
                self._all_joined.set()
            link.send(messages.Welcome(self._rendezvous))
            link.start_heartbeats()
            failure = await follower.listen()
            if not self._failure.done():
                self._failure.set_result(failure)
