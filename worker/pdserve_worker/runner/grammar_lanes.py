"""Shares the grammars' threads between tenants, and keeps slow grammars apart from quick ones."""

import heapq
import itertools
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sized
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from pdserve_worker.runner.matcher import Compiled, mask_threads

Result = TypeVar("Result")

_TURN_SECONDS = 0.002
_SLOW_SECONDS = 0.01  # a request with a recent task that took longer leaves the threads of the quick ones
_STEP_SECONDS = 0.025  # and so does one whose masks, for all its tenant's choices, would hold a step so long
_DECAY = 0.9
_PATIENCE = 100  # a turn lets cheaper ones pass for this many times its own length
_THREADS = 8  # of each pace
TENANT_THREADS = {"new": 2, "quick": 2, "slow": 1}  # the most of them that one tenant takes
_NICENESS = 5  # steps go first; any more, and a thread could be set aside with the interpreter held


class TurnPool:
    """Runs turns on its threads. Tenants alternate, and each one's turn with the lowest key goes first."""

    def __init__(self, pace: str) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, f"{pace}-grammars", os.nice, (_NICENESS,))
        # All start now, since a thread that another of them started would be nice twice.
        started = threading.Barrier(_THREADS)
        futures.wait([self._threads.submit(started.wait) for _ in range(_THREADS)])
        self._share = TENANT_THREADS[pace]
        self._turns: dict[str, list[tuple[float, int, Callable[[], None]]]] = {}
        self._taken = Counter[str]()  # the threads that each tenant has or waits for
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def submit(self, tenant: str, key: float, turn: Callable[[], None]) -> None:
        with self._lock:
            heapq.heappush(self._turns.setdefault(tenant, []), (key, next(self._numbers), turn))
            if self._taken[tenant] < self._share:
                self._taken[tenant] += 1
                self._threads.submit(self._run, tenant)

    def _run(self, tenant: str) -> None:
        with self._lock:
            turn = heapq.heappop(self._turns[tenant])[2] if self._turns[tenant] else None
        try:
            if turn is not None:
                turn()
        finally:
            with self._lock:
                if self._turns[tenant]:
                    self._threads.submit(self._run, tenant)
                elif self._taken[tenant] > 1:
                    self._taken[tenant] -= 1
                else:
                    del self._taken[tenant], self._turns[tenant]


class Lane:
    """Runs one request's tasks in order, in turns with those of other requests of the same pace."""

    def __init__(self, compiled: Compiled, tenant: str, pools: dict[str, TurnPool], choices: Sized) -> None:
        self.compiled = compiled
        self._tenant = tenant
        self.pace = "new"
        self.singles = 0  # masks that it must still compute outside a batch
        self._seconds = 0.0  # of its longest recent task
        self._mean_seconds = 0.0  # of those after its compilation
        self._choices = choices  # all of the tenant's that have a grammar
        self._pools = pools
        self._tasks = deque[tuple[Callable[[], Any], Future[Any]]]()
        self._lock = threading.Lock()
        self._has_turn = False

    def submit(self, task: Callable[[], Result]) -> Future[Result]:
        future = Future[Result]()
        with self._lock:
            self._tasks.append((task, future))
            if not self._has_turn:
                self._has_turn = True
                self._queue_turn()
        return future

    def borrow(self) -> bool:
        """Takes its turn for a batch, if it is quick and idle. Tasks wait until `end_turn`."""
        if self.singles:
            self.singles -= 1
            return False
        with self._lock:
            if self._has_turn or self.pace != "quick":
                return False
            self._has_turn = True
        return True

    def end_turn(self) -> None:
        with self._lock:
            self._has_turn = bool(self._tasks)
            if self._has_turn:
                self._queue_turn()

    def put_first(self, task: Callable[[], Result], future: Future[Result]) -> None:
        """Hands a task back during a borrowed turn."""
        self._tasks.appendleft((task, future))

    def _queue_turn(self) -> None:
        """The newest request compiles first. After that, cheap turns pass costly ones, but not for ever."""
        now = time.monotonic()
        key = -now if self.pace == "new" else now + _PATIENCE * self._seconds
        self._pools[self.pace].submit(self._tenant, key, self._take_turn)

    def _take_turn(self) -> None:
        ends = time.thread_time() + _TURN_SECONDS
        while self._tasks and time.thread_time() < ends:
            task, future = self._tasks.popleft()
            if future.set_running_or_notify_cancel():
                self._run(task, future)
        self.end_turn()

    def _run(self, task: Callable[[], Result], future: Future[Result]) -> None:
        began = time.thread_time()
        try:
            result = task()
        except BaseException as error:  # a panic in llguidance is no Exception
            future.set_exception(error)
            return
        seconds = time.thread_time() - began
        self._seconds = max(seconds, self._seconds * _DECAY)
        if self.pace != "new":
            self._mean_seconds += (1 - _DECAY) * (seconds - self._mean_seconds)
        is_crowded = self._mean_seconds * len(self._choices) > _STEP_SECONDS * mask_threads()
        self.pace = "slow" if self._seconds > _SLOW_SECONDS or is_crowded else "quick"
        self.compiled.is_slow = self.pace == "slow"
        future.set_result(result)
