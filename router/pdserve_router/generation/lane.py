"""Runs work in a thread, off the event loop that streams need."""

import asyncio
import heapq
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

_HANDICAP_SECONDS = 1e-4  # for each unit of size; after that long, newer work no longer passes it


class Lane:
    """Runs one job at a time, small ones first, so that nobody waits for another's backlog of large ones."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []  # a heap
        self._numbers = itertools.count()
        self._is_busy = False

    async def run(self, work: Callable[[], Result], size: int) -> Result:
        if self._is_busy:
            due, turn = time.monotonic() + size * _HANDICAP_SECONDS, asyncio.Future[None]()
            heapq.heappush(self._waiting, (due, next(self._numbers), turn))
            try:
                await turn
            except asyncio.CancelledError:
                if not turn.cancelled():
                    self._pass_turn()
                raise
        self._is_busy = True
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        finally:
            self._pass_turn()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _pass_turn(self) -> None:
        while self._waiting:
            if not (turn := heapq.heappop(self._waiting)[2]).cancelled():
                turn.set_result(None)
                return
        self._is_busy = False
