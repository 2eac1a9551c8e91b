"""Drives all ranks of a worker together, so that schedulers and handoffs see one engine."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Sequence

from pdserve_api.errors import UserError
from pdserve_api.wire import Inbox, Outbox
from pdserve_worker.cache.moves import AwaitMoves, Move
from pdserve_worker.engine.worker import Worker
from pdserve_worker.ranks.follower_links import FollowerLink
from pdserve_worker.ranks.messages import (
    Close,
    Compute,
    Describe,
    DropAdapter,
    Finish,
    Launch,
    LoadAdapter,
    OpenInlet,
    OpenOutlet,
    Poison,
    Propose,
    Reply,
    Transfer,
    Write,
)
from pdserve_worker.ranks.rank import RankExecutor
from pdserve_worker.runner.sampler import StepMasks
from pdserve_worker.runner.work import Work
from pdserve_worker.transfer.handoff import Handoff
from pdserve_worker.transfer.interface import TransferError


class Replies:
    """Every rank's answer to one command. The next command never waits for them."""

    def __init__(self, futures: list[asyncio.Future[Reply]]) -> None:
        self._futures = futures

    @property
    def are_in(self) -> bool:
        return all(future.done() for future in self._futures)

    def notify(self, wake: Callable[[], None]) -> None:
        for future in self._futures:
            future.add_done_callback(lambda _: wake())

    async def outputs(self) -> list[bytes]:
        """Returns each data-parallel group's, once the command has ended on every rank."""
        return [output for future in self._futures if (output := (await future).output) is not None]


class RankGroup:
    """Sends each step and transfer command to the ranks, and merges their replies."""

    def __init__(self, worker: Worker, handoff: Handoff | None, followers: Sequence[FollowerLink]) -> None:
        self._leader = RankExecutor(worker, handoff)
        self._followers = followers  # by rank, from 1
        self._groups = [rank.group for rank in worker.ranks]
        self._channels = itertools.count()
        self._poisoning: list[asyncio.Future[Reply]] = []
        self._poisoned: asyncio.Future[list[Reply | BaseException]] | None = None

    def draft(self, works: list[Work], threads: int) -> Replies:
        return self._compute([Propose(work, threads) for work in works])

    def launch(self, works: list[Work], threads: int, masks: list[StepMasks | None] | None = None) -> Replies:
        """Without `masks` it starts only the forward pass, and `finish` must follow."""
        ends = [None] * len(works) if masks is None else list(map(Finish, masks))
        return self._compute([Launch(work, threads, end) for work, end in zip(works, ends, strict=True)])

    def finish(self, masks: list[StepMasks | None]) -> Replies:
        return self._compute(list(map(Finish, masks)))

    def move(self, group: int, command: Move | AwaitMoves) -> Replies:
        calls = [follower.call(command) for follower in self._members(group)]
        return Replies(calls if group else [self._leader.compute(command), *calls])

    async def outboxes(self) -> list[Outbox]:
        return [reply.outbox for reply in await self._broadcast(Describe()) if reply.outbox]

    @contextlib.asynccontextmanager
    async def inlet(self, senders: list[Outbox]) -> AsyncIterator[list[Inbox]]:
        """Opens a channel for receiving on each rank. Leaving the block is a fence on all of them."""
        async with self._opened(OpenInlet(next(self._channels), senders)) as replies:
            yield [reply.inbox for reply in replies if reply.inbox]

    @contextlib.asynccontextmanager
    async def outlet(self, receivers: list[Inbox]) -> AsyncIterator[int]:
        """Opens a channel for sending on each rank, and connects it."""
        async with self._opened(OpenOutlet(number := next(self._channels), receivers)):
            yield number

    async def write(self, command: Write, group: int) -> int:
        """Returns the bytes that the ranks of one DP group wrote."""
        return sum(reply.bytes_written for reply in await self._broadcast(command, group))

    async def change_adapters(self, command: LoadAdapter | DropAdapter) -> None:
        calls = [follower.call(command) for follower in self._followers]
        for reply in await asyncio.gather(self._leader.change_adapters(command), *calls):
            if reply.adapter_problem:
                raise UserError(reply.adapter_problem)

    def poison(self, group: int, pages: list[int], slots: list[int]) -> None:
        """Poisons freed state on its ranks at once, since a peer may write there before the next step."""
        command = Poison(pages, slots)
        if group == 0:
            self._leader.poison(command)
        if self._followers:
            self._poisoning = [call for call in self._poisoning if not call.done()]
            self._poisoning += [follower.call(command) for follower in self._members(group)]
            self._poisoned = asyncio.gather(*self._poisoning, return_exceptions=True)

    def after_poisoning(self, action: Callable[[], None]) -> None:
        """Keeps a peer's write from reaching a follower before the poison does. Actions keep their order."""
        if self._poisoned is None:
            action()
        else:
            self._poisoned.add_done_callback(lambda _: action())

    @contextlib.asynccontextmanager
    async def _opened(self, command: OpenInlet | OpenOutlet) -> AsyncIterator[list[Reply]]:
        try:
            yield await self._broadcast(command)
        finally:
            await self._broadcast(Close(command.channel))

    def _compute(self, by_group: Sequence[Compute]) -> Replies:
        pairs = zip(self._followers, self._groups[1:], strict=True)
        calls = [follower.call(by_group[group]) for follower, group in pairs]
        return Replies([self._leader.compute(by_group[0]), *calls])

    async def _broadcast(self, command: Transfer, group: int | None = None) -> list[Reply]:
        calls = [follower.call(command) for follower in self._members(group)]
        replies = [await self._leader.execute(command)] if not group else []
        replies += await asyncio.gather(*calls)
        if errors := [reply.transfer_error for reply in replies if reply.transfer_error]:
            raise TransferError(errors[0])
        return replies

    def _members(self, group: int | None) -> list[FollowerLink]:
        pairs = zip(self._followers, self._groups[1:], strict=True)
        return [follower for follower, its_group in pairs if group in (None, its_group)]
