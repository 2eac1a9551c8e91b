"""Drives all ranks of a worker together, so that schedulers and handoffs see one engine."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Sequence

from pdserve_api.wire import Inbox
from pdserve_worker.engine.load import Worker
from pdserve_worker.ranks.follower_links import FollowerLink
from pdserve_worker.ranks.messages import Close, Open, Poison, Reply, Write
from pdserve_worker.ranks.mirror import StepWriter
from pdserve_worker.ranks.rank import RankExecutor
from pdserve_worker.sequence import Step, StepResult
from pdserve_worker.transfer.interface import TransferError, Transport


class RankGroup:
    """Sends each step and transfer command to the ranks, and merges their replies."""

    def __init__(
        self, worker: Worker, transport: Transport | None, followers: Sequence[FollowerLink]
    ) -> None:
        self._leader = RankExecutor(worker, transport)
        self._followers = followers  # by rank, from 1
        self._groups = [rank.group for rank in worker.ranks]
        self._steps = StepWriter()
        self._channels = itertools.count()
        self._poisoning: list[asyncio.Future[Reply]] = []
        self._poisoned: asyncio.Future[list[Reply | BaseException]] | None = None

    async def step(self, step: Step, threads: int) -> StepResult:
        """Returns when every rank has finished. Steps that overlap end in order."""
        if not self._followers:
            replies = [await self._leader.compute(step, threads)]
        else:
            command = self._steps.write(step, threads)
            calls = [follower.call(command) for follower in self._followers]
            replies = await asyncio.gather(self._leader.compute(step, threads), *calls)
        result = step.merge([reply.result for reply in replies if reply.result is not None])
        for index, scores in result.prompt_logprobs.items():
            step.chunks[index].sequence.prompt_logprobs[step.chunks[index].start :] = scores
        return result

    @contextlib.asynccontextmanager
    async def channel(self, receivers: Iterable[Inbox] = ()) -> AsyncIterator[tuple[int, list[Inbox]]]:
        """One transfer engine on each rank. Leaving the block is a fence on all of them."""
        number = next(self._channels)
        try:
            replies = await self._broadcast(Open(number, list(receivers)))
            yield number, [reply.inbox for reply in replies if reply.inbox is not None]
        finally:
            await self._broadcast(Close(number))

    async def write(self, command: Write, group: int) -> int:
        """Returns the bytes that the ranks of one DP group wrote."""
        return sum(reply.bytes_written for reply in await self._broadcast(command, group))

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

    async def _broadcast(self, command: Open | Write | Close, group: int | None = None) -> list[Reply]:
        calls = [follower.call(command) for follower in self._members(group)]
        replies = [await self._leader.execute(command)] if not group else []
        replies += await asyncio.gather(*calls)
        if errors := [reply.transfer_error for reply in replies if reply.transfer_error]:
            raise TransferError(errors[0])
        return replies

    def _members(self, group: int | None) -> list[FollowerLink]:
        pairs = zip(self._followers, self._groups[1:], strict=True)
        return [follower for follower, its_group in pairs if group in (None, its_group)]
