"""Runs work in a thread, off the event loop that streams need."""

import asyncio
import itertools
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")

_HANDICAP_SECONDS = 1e-4  # for each unit of size; after that long, newer work no longer passes it
_LARGE_SIZE = 2**18
_REST_SECONDS = 0.003


def rest_before(size: int) -> None:
    """Lets the loop pass on the streams' tokens, before a thread keeps the interpreter for a large input.

    The loop gives the interpreter up at each read and write, so it would otherwise wait for several passes.
    """
    if size >= _LARGE_SIZE:
        time.sleep(_REST_SECONDS)


class Lane:
    """Runs one job at a time, small ones first, so that nobody waits for another's backlog of large ones."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._order = queue.PriorityQueue[tuple[float, int]]()
        self._jobs: dict[int, tuple[Callable[[], Any], Future[Any], int]] = {}
        self._numbers = itertools.count()

    async def run(self, work: Callable[[], Result], size: int) -> Result:
        number, future = next(self._numbers), Future[Result]()
        self._jobs[number] = work, future, size
        self._order.put((time.monotonic() + size * _HANDICAP_SECONDS, number))
        self._thread.submit(self._run_next)
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._jobs.pop(number, None)  # a cancelled job must not keep its request's memory

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _run_next(self) -> None:
        """The thread chooses, since a busy loop would hand it only one job in each of its turns."""
        if (job := self._jobs.pop(self._order.get()[1], None)) is None:
            return
        work, future, size = job
        if future.set_running_or_notify_cancel():
            rest_before(size)
            try:
                future.set_result(work())
            except BaseException as error:  # a panic in the tokenizer is no `Exception`
                future.set_exception(error)
