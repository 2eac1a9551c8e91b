"""Runs background tasks and threads beside a block of code."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")
Spawn = Callable[[Coroutine[Any, Any, None]], None]


@contextlib.asynccontextmanager
async def background() -> AsyncIterator[Spawn]:
    """Tasks that are cancelled when the block ends. The first failure ends the block, and is raised."""
    running: set[asyncio.Task[None]] = set()
    try:
        async with asyncio.TaskGroup() as group:

            def spawn(work: Coroutine[Any, Any, None]) -> None:
                running.add(task := group.create_task(work))
                task.add_done_callback(running.discard)

            yield spawn
            for task in running:
                task.cancel()
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__


async def in_daemon_thread(function: Callable[[], Result]) -> Result:
    """Unlike with `asyncio.to_thread`, the process can exit while the function is stuck."""
    outcome: concurrent.futures.Future[Result] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)
