"""Runs grammars on threads of their own, since a client chooses what they cost."""

import functools
import heapq
import itertools
import os
import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sized
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from llguidance import LLTokenizer

from pdserve_api.wire import TokenizerFiles
from pdserve_worker.runner.matcher import Compiled, GrammarError, LargeLexers, Matcher, mask_threads
from pdserve_worker.sequence import Mask, Sequence

Result = TypeVar("Result")

_TURN_SECONDS = 0.002
_SLOW_SECONDS = 0.01  # a request with a recent task that took longer leaves the threads of the quick ones
_STEP_SECONDS = 0.025  # and so does one whose masks, for all its tenant's choices, would hold a step so long
_LEAST_BATCH = 12  # a tenant's quick masks are computed together if a step has so many
_SLOW_BATCH_SECONDS = 0.05
_SINGLE_MASKS = 2  # after a batch that took so long, which shows whose mask is the slow one
_DECAY = 0.9
_PATIENCE = 100  # a turn lets cheaper ones pass for this many times its own length
_THREADS = 8  # of each pace
_TENANT_THREADS = {"new": 2, "quick": 2, "slow": 1}  # the most of them that one tenant takes
_NICENESS = 5  # steps go first; any more, and a thread could be set aside with the interpreter held


class _Pool:
    """Runs turns on its threads. Tenants alternate, and each one's turn with the lowest key goes first."""

    def __init__(self, pace: str) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, f"{pace}-grammars", os.nice, (_NICENESS,))
        # All start now, since a thread that another of them started would be nice twice.
        started = threading.Barrier(_THREADS)
        futures.wait([self._threads.submit(started.wait) for _ in range(_THREADS)])
        self._share = _TENANT_THREADS[pace]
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


class _Lane:
    """Runs one request's tasks in order, in turns with those of other requests of the same pace."""

    def __init__(self, compiled: Compiled, tenant: str, pools: dict[str, _Pool], choices: Sized) -> None:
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


class _Ask(NamedTuple):
    """A request for one choice's next mask."""

    matcher: Matcher
    output: list[int]
    length: int
    future: Future[Mask]  # if it is in a batch

    def compute(self) -> Mask:
        try:
            return Mask(self.length, self.matcher.mask(self.output))
        except GrammarError as error:
            return Mask(self.length, b"", str(error))


def _compute_together(batch: dict[_Lane, list[_Ask]]) -> None:
    """Runs in the borrowed turns of these lanes, and leaves to them each mask that it does not get."""
    asks, began = [(lane, ask) for lane, own in batch.items() for ask in own], time.monotonic()
    try:
        masks = Matcher.masks_together([(ask.matcher, ask.output) for _, ask in asks])
    except BaseException:  # a panic in llguidance, which its request will meet again alone
        masks = [None] * len(asks)
    was_slow = time.monotonic() - began > _SLOW_BATCH_SECONDS
    for (lane, ask), bits in zip(asks, masks, strict=True):
        if bits is None:
            lane.put_first(ask.compute, ask.future)
        elif ask.future.set_running_or_notify_cancel():
            ask.future.set_result(Mask(ask.length, bits))
    for lane in batch:
        lane.singles = _SINGLE_MASKS * was_slow
        lane.end_turn()


class Grammars:
    """Computes sequences' masks in the background. A request's choices share one compilation."""

    def __init__(self, files: TokenizerFiles) -> None:
        self._tokenizer = _load_tokenizer(files)  # now, since it holds the interpreter for up to a second
        self._pools = {pace: _Pool(pace) for pace in _TENANT_THREADS}
        self._large = LargeLexers()
        self._lanes = weakref.WeakValueDictionary[tuple[str, float, str], _Lane]()
        self._choices = weakref.WeakValueDictionary[str, weakref.WeakSet[Sequence]]()  # by tenant
        self._matchers = weakref.WeakKeyDictionary[Sequence, tuple[_Lane, Matcher]]()

    def next_masks(self, sequences: list[Sequence]) -> dict[Sequence, Future[Mask]]:
        """Starts on the mask for each one's next token."""
        if isinstance(self._tokenizer, str):
            refusals = {each: Future[Mask]() for each in sequences}
            for sequence, refusal in refusals.items():
                refusal.set_result(Mask(len(sequence.tokens), b"", self._tokenizer))
            return refusals
        started, counts = {}, Counter(each.request.tenant for each in sequences)
        batches: dict[str, dict[_Lane, list[_Ask]]] = defaultdict(dict)
        for sequence in sequences:
            (lane, matcher), tenant = self._matcher(sequence), sequence.request.tenant
            ask = _Ask(matcher, sequence.output, len(sequence.tokens), Future())
            if counts[tenant] >= _LEAST_BATCH and (lane in batches[tenant] or lane.borrow()):
                batches[tenant].setdefault(lane, []).append(ask)
                started[sequence] = ask.future
            else:
                started[sequence] = lane.submit(ask.compute)
        for tenant, batch in batches.items():
            self._pools["quick"].submit(tenant, time.monotonic(), functools.partial(_compute_together, batch))
        return started

    def is_quick(self, sequence: Sequence) -> bool:
        """Whether its next mask is worth waiting for."""
        return sequence in self._matchers and self._matchers[sequence][0].pace == "quick"

    def draft_masks(self, sequence: Sequence, drafted: list[int]) -> Future[list[bytes]]:
        """Starts on the masks after each drafted token."""
        (lane, matcher), output = self._matcher(sequence), sequence.output
        return lane.submit(lambda: matcher.draft_masks(output, drafted))

    def _matcher(self, sequence: Sequence) -> tuple[_Lane, Matcher]:
        request = sequence.request
        assert request.grammar is not None
        assert not isinstance(self._tokenizer, str), "a sequence with a fault is given no draft"
        if sequence not in self._matchers:
            key = request.tenant, request.arrived, request.grammar
            if (lane := self._lanes.get(key)) is None:
                compiled = Compiled(self._tokenizer, request.grammar, request.tenant, self._large)
                choices = self._choices.setdefault(request.tenant, weakref.WeakSet())
                lane = self._lanes[key] = _Lane(compiled, request.tenant, self._pools, choices)
            self._matchers[sequence] = lane, Matcher(lane.compiled)
            self._choices[request.tenant].add(sequence)
        return self._matchers[sequence]


def _load_tokenizer(files: TokenizerFiles) -> LLTokenizer | str:
    """Returns the reason instead if this model's output cannot be constrained."""
    if not files.eos_token_ids:
        return "constrained output needs an end-of-text token, and this model names none"
    try:
        return LLTokenizer(files.tokenizer_json, eos_token=files.eos_token_ids)
    except ValueError as error:
        return f"this model's tokenizer does not support constrained output: {error}"
