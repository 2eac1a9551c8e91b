"""Has the ranks make the host tier's moves, and tells the tier when they have ended."""

import asyncio
from collections.abc import Callable

from pdserve_worker.cache.host_tier import HostTier
from pdserve_worker.cache.moves import PAGES, Direction, Move
from pdserve_worker.engine.worker import Worker
from pdserve_worker.ranks.rank_group import RankGroup, Replies
from pdserve_worker.serving.metrics import Metrics
from pdserve_worker.serving.step_loop import STALL_SECONDS, StallError
from pdserve_worker.system.tasks import Spawn

_Started = asyncio.Queue[tuple[Move, Replies]]


class TierMoves:
    """Connects each data-parallel group's tier to its ranks. A move that fails or hangs ends the worker."""

    def __init__(self, worker: Worker, ranks: RankGroup, metrics: Metrics, wake: Callable[[], None]) -> None:
        self._tiers = [allocator.tier for allocator in worker.allocators if allocator.tier]
        self._page_tokens = size = worker.pool.page_tokens
        self._ranks = ranks
        self._metrics = metrics
        self._wake = wake
        metrics.host_tokens.set_function(lambda: size * sum(tier.pages.cached for tier in self._tiers))
        metrics.host_capacity.set(size * sum(tier.pages.total for tier in self._tiers))

    def start(self, spawn: Spawn) -> None:
        for group, tier in enumerate(self._tiers):
            self._connect(group, tier, spawn)

    def _connect(self, group: int, tier: HostTier, spawn: Spawn) -> None:
        started: dict[Direction, _Started] = {"store": _Started(), "load": _Started()}
        tier.moves.send = lambda move: started[move.direction].put_nowait(
            (move, self._ranks.move(group, move))
        )
        for queue in started.values():
            spawn(self._follow(tier, queue))

    async def _follow(self, tier: HostTier, started: _Started) -> None:
        while True:
            move, replies = await started.get()
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    await replies.outputs()
            except TimeoutError:
                raise StallError(f"a copy of the host tier has not ended in {STALL_SECONDS:g} s") from None
            tier.moves.end(move)
            if move.state == PAGES:
                self._metrics.host_moved[move.direction].inc(len(move.units) * self._page_tokens)
            if move.direction == "load":
                self._wake()
