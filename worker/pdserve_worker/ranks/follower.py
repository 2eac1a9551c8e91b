"""Runs a follower rank: it joins the leader, loads its shard, and executes commands."""

import asyncio
import contextlib
import functools
import logging
import multiprocessing
from collections.abc import AsyncIterator, Awaitable, Callable

import aiohttp
import msgspec

from pdserve_api.errors import UserError
from pdserve_api.keys import Keys
from pdserve_api.launch import WorkerLaunch, http_url
from pdserve_api.link import Link, LinkError, connect
from pdserve_api.process import termination_event
from pdserve_worker.cache.moves import AwaitMoves, Move
from pdserve_worker.engine.worker import Worker
from pdserve_worker.ranks import messages
from pdserve_worker.ranks.follower_links import shared_settings
from pdserve_worker.ranks.messages import Call, Finish, Launch, Poison, Propose, Reply
from pdserve_worker.ranks.rank import RankExecutor, load_rank
from pdserve_worker.system.tasks import Spawn, background, in_daemon_thread
from pdserve_worker.transfer.handoff import Handoff

_RETRY_SECONDS = 0.5
_log = logging.getLogger(__name__)

LeaderLink = Link[messages.ToFollower]


async def follow(launch: WorkerLaunch, secret: Keys, rank: int, leader: tuple[str, int]) -> None:
    """Returns when the leader has gone. While linked to it, a rank outlasts any signal, for the drain."""
    with contextlib.suppress(LinkError):
        async with _link_to(leader, secret) as link, background() as spawn:
            termination_event()
            link.send(messages.Join(rank, shared_settings(launch)))
            link.start_heartbeats()
            handler = _CommandHandler(link, spawn)
            while True:
                match await link.receive():
                    case messages.Welcome(rendezvous):
                        rendezvous = msgspec.structs.replace(rendezvous, host=leader[0])
                        spawn(handler.load(functools.partial(load_rank, launch, rank, rendezvous)))
                    case messages.Failed(message):
                        raise UserError(message)
                    case Call() as call:
                        handler.execute(call)


@contextlib.asynccontextmanager
async def _link_to(leader: tuple[str, int], secret: Keys) -> AsyncIterator[LeaderLink]:
    """On a cluster the leader's pod may start long after this one."""
    url, last_error = http_url(*leader) + messages.RANK_LINK_PATH, None
    async with aiohttp.ClientSession() as session, contextlib.AsyncExitStack() as stack:
        while True:
            try:
                # A step's size bounds its frames, and thousands of grammars' masks exceed the usual limit.
                opening = connect(session, url, secret, messages.ToFollower, limits_frames=False)
                link = await stack.enter_async_context(opening)
                break
            except LinkError as error:
                if (parent := multiprocessing.parent_process()) and not parent.is_alive():
                    raise  # an orphan would hold its GPU for ever
                if last_error != (last_error := str(error)):
                    _log.info("waiting for the leader: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
        yield link


class _CommandHandler:
    """Loads this rank, executes the leader's commands on it, and sends the replies."""

    def __init__(self, link: LeaderLink, spawn: Spawn) -> None:
        self._link = link
        self._spawn = spawn
        self._rank: RankExecutor | None = None

    async def load(self, load: Callable[[], tuple[Worker, Handoff | None]]) -> None:
        """After an error it stays, so that the leader hears the cause before any collective breaks."""
        try:
            self._rank = RankExecutor(*await in_daemon_thread(load))
        except UserError as error:
            self._link.send(messages.Failed(str(error)))
        except Exception:
            _log.exception("loading failed")  # the leader may end this process as soon as the link closes
            raise
        else:
            self._link.send(messages.Loaded())

    def execute(self, call: Call) -> None:
        assert self._rank is not None, "the leader waits for `Loaded`"
        match command := call.command:
            case Propose() | Launch() | Finish() | Move() | AwaitMoves():
                self._spawn(self._reply(call, self._rank.compute(command)))
            case messages.LoadAdapter() | messages.DropAdapter():
                self._spawn(self._reply(call, self._rank.change_adapters(command)))
            case Poison():
                self._rank.poison(command)
                self._link.send(Reply(call.number))
            case _:
                self._spawn(self._reply(call, self._rank.execute(command)))

    async def _reply(self, call: Call, reply: Awaitable[Reply]) -> None:
        try:
            self._link.send(msgspec.structs.replace(await reply, number=call.number))
        except Exception:
            _log.exception("an order failed")
            raise
