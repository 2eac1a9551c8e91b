"""Keeps a deployment's processes running, and stops them in order."""

import asyncio
import signal
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from pdserve_api.errors import UserError
from pdserve_cli.up.child import Child
from pdserve_cli.up.log import log

_INTERRUPTED_EXIT_CODE = 128 + signal.SIGINT
_EXIT_GRACE_SECONDS = 5  # on top of drainSeconds, which the processes keep to themselves
_STABLE_SECONDS = 30  # a process that lived this long is restarted at once
_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.5, 30


class Supervisor:
    """Restarts processes that die. On a signal, it drains the router and then the workers."""

    def __init__(self, router: Child, workers: Sequence[Child], *, drain_seconds: float) -> None:
        self._router = router
        self._workers = workers
        self._drain_seconds = drain_seconds
        self._serving = False
        self._draining: set[Child] = set()
        self._tasks: dict[Child, asyncio.Task[None]] = {}
        self._stop = asyncio.Event()
        self._kill = asyncio.Event()

    async def run(self, until_serving: Callable[[], Coroutine[Any, Any, None]]) -> int:
        """Returns the exit code. Raises `UserError` if a process ends before `until_serving` does."""
        self._handle_signals()
        children = (*self._workers, self._router)
        log("up", f"starting {', '.join(child.name for child in children)}")
        self._tasks = {child: asyncio.create_task(self._keep_running(child)) for child in children}
        try:
            await self._first_of(until_serving(), self._stop.wait(), *map(self._ended, children))
            if not self._stop.is_set():
                self._serving = True
                await self._first_of(self._stop.wait(), *map(self._ended, children))
                await self._first_of(self._drain(), self._kill.wait())
        finally:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        log("up", "stopped")
        return _INTERRUPTED_EXIT_CODE if self._kill.is_set() else 0

    def _handle_signals(self) -> None:
        def interrupt() -> None:
            (self._kill if self._stop.is_set() else self._stop).set()

        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, interrupt)
        # A second SIGTERM does not kill: `timeout` and `make` can each deliver one twice.
        loop.add_signal_handler(signal.SIGTERM, self._stop.set)
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
            loop.add_signal_handler(signal.SIGHUP, self._stop.set)

    async def _keep_running(self, child: Child) -> None:
        delay = 0.0
        while True:
            started = time.monotonic()
            outcome = await child.run()
            if child in self._draining:
                return
            if not self._serving:
                raise UserError(f"{child.name} {outcome}")
            if time.monotonic() - started >= _STABLE_SECONDS:
                delay = 0.0
            log("up", f"{child.name} {outcome}; restarting it{f' in {delay:g} s' if delay else ''}")
            await asyncio.sleep(delay)
            delay = min(max(2 * delay, _FIRST_DELAY_SECONDS), _MAX_DELAY_SECONDS)

    async def _drain(self) -> None:
        # Workers go last, and are still restarted meanwhile, since the router's streams need them.
        log("up", f"finishing open requests, for up to {self._drain_seconds:g} s; Ctrl-C again kills")
        await self._drain_child(self._router)
        await asyncio.gather(*map(self._drain_child, self._workers))

    async def _drain_child(self, child: Child) -> None:
        self._draining.add(child)
        task = self._tasks[child]
        if child.ask_to_drain():
            _, late = await asyncio.wait([task], timeout=self._drain_seconds + _EXIT_GRACE_SECONDS)
            if late:
                log("up", f"{child.name} did not stop in time; killing it")
        task.cancel()
        await asyncio.wait([task])

    async def _ended(self, child: Child) -> None:
        await asyncio.shield(self._tasks[child])

    @staticmethod
    async def _first_of(*coroutines: Coroutine[Any, Any, object]) -> None:
        """Waits for one to finish, cancels the others, and raises its error if it has one."""
        tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(result, Exception):
                raise result
