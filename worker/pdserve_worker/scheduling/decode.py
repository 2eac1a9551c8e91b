"""Schedules decoding: a request waits, reserves pages, has them filled, runs, and may be retracted."""

import bisect
import math
from collections import Counter
from functools import partial
from typing import Literal, NamedTuple

from pdserve_worker.cache.allocator import PageAllocator
from pdserve_worker.scheduling.owners import TokenLedger, client_of, request_of
from pdserve_worker.scheduling.shares import TenantUsage, WaitingQueue
from pdserve_worker.scheduling.turns import Turns
from pdserve_worker.sequence import Limits, Sample, Sequence

MAX_PENDING_FILLS = 32  # for each source, so that a frozen prefill worker holds up only its own requests
_HEADROOM = 0.01  # of the pool, left for active requests to grow into when another is admitted


class Emission(NamedTuple):
    """The tokens that a sequence has gained, and whether they finish it."""

    samples: list[Sample]
    finish: Literal["stop", "length"] | None
    fault: str | None = None  # ends the request after `samples`


class Plan(NamedTuple):
    """The sequences that decode in the next step, and those that give up their pages for it."""

    decoding: list[Sequence]  # each must be committed
    retracted: list[Sequence]  # they wait again
    recalled: list[Sequence]  # the caller should ask their fills to stop; then they wait again too


class DecodeScheduler:
    """Admits requests, chooses each step's batch, and retracts sequences when the batch or the cache is full.

    Whoever runs the fewest sequences is admitted first, and whoever runs the most is retracted first.
    A step may begin before earlier ones are committed. So a fill or a step may still write the pages of a
    cancelled or finished request, and they are offered and freed only when the last of those has ended.
    """

    def __init__(self, allocator: PageAllocator, limits: Limits, turn_tokens: float = math.inf) -> None:
        self.allocator = allocator
        self._limits = limits
        self._turns = Turns(turn_tokens)
        self._steps = 0
        self._waiting = WaitingQueue()  # they own no pages
        self._active = TenantUsage(TokenLedger(limits.tokens))  # those of `_filling` and `_running`
        self._next: Sequence | None = None  # to be admitted, until something changes
        self._retracted_for: Sequence | None = None  # it waits, and others have already made way for it
        self._passed: Sequence | None = None  # it waits for more pages than others owe it, so they may pass
        self._passers: set[Sequence] = set()  # admitted meanwhile; they give way as soon as that lets it in
        self._filling: set[Sequence] = set()
        self._running: list[Sequence] = []  # oldest first
        self._uncommitted = 0  # the sum of their `steps`
        self._needs_drain = False  # one of them must be retracted, so no step begins until that sum is 0
        self._cancelled: set[Sequence] = set()  # nobody wants more of them, but a fill or a step has them
        self._recalled: set[Sequence] = set()  # those of `_filling` whose pages another request needs

    @property
    def waiting(self) -> int:
        return len(self._waiting) + len(self._filling)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def is_decoding(self) -> bool:
        return self._uncommitted > 0

    def add(self, sequence: Sequence) -> None:
        self._waiting.add(sequence)
        self._next = None
        if self._passed and sequence.request.tenant_priority > self._passed.request.tenant_priority:
            self._passed, self._passers = None, set()  # or the newcomer would have to give way to it

    def cancel(self, sequence: Sequence) -> bool:
        """Returns whether a fill is under way, which the caller should ask to stop."""
        if sequence in self._filling or sequence.steps:
            self._cancelled.add(sequence)
        elif sequence.pages:
            self._stop_running(sequence)
        else:
            self._stop_waiting(sequence)
        return sequence in self._filling

    def admit(self) -> list[Sequence]:
        """Reserves pages. Each sequence returned must get exactly one `filled` or `fill_failed`."""
        admitted = []
        while self._waiting and self._may_fill(sequence := self._choose()) and self._reserve(sequence):
            self._stop_waiting(sequence)
            self._active.add(sequence)
            self._filling.add(sequence)
            if self._passed is not None:
                self._passers.add(sequence)
            admitted.append(sequence)
        return admitted

    def retract_for_fairness(self) -> Plan | None:
        """Makes one sequence give way to the next in line, if its owner has more than a fair share.

        Call it before `begin_step`, after `admit`, and both again for as long as it returns a plan.
        """
        if not self._waiting or self._recalled or self._cancelled:
            return None
        waiting = self._choose()
        if not self._may_fill(waiting):
            return None
        plan, victim = Plan([], [], []), self._active.victim_for(waiting)
        if self._active.has_other_client(waiting) and not self._could_fit(waiting):
            if self._passed is None and self._another_client_fits(waiting):
                self._passed, self._next = waiting, None
                return plan
            return None
        if waiting is self._passed:
            victim = max(self._giving_way(waiting), key=Sequence.age, default=None)
        if victim is None:
            return None
        if victim.steps:
            self._needs_drain = True
            return None
        self._retracted_for = waiting
        self._evict(victim, plan)
        return plan

    def filled(self, sequence: Sequence, first_token: Sample | None) -> Emission | None:
        self._filling.remove(sequence)
        self._recalled.discard(sequence)
        self._next = None
        self.allocator.offer(sequence, sequence.context_length)
        bisect.insort(self._running, sequence, key=Sequence.age)
        return self._advance(sequence, [first_token] if first_token else [])

    def fill_failed(self, sequence: Sequence) -> bool:
        """Call it once no write to the pages can land any more. Returns whether the sequence waits again."""
        waits_again = sequence in self._recalled and sequence not in self._cancelled
        self._filling.remove(sequence)
        self._recalled.discard(sequence)
        self._release(sequence)
        if waits_again:
            self.add(sequence)
        return waits_again

    def begin_step(self) -> Plan:
        """Where running sequences need more pages than are free, it retracts some, once none is in a step."""
        plan = Plan([], [], [])
        if self._needs_drain and self._uncommitted:
            return plan
        self._needs_drain = False
        # A step in flight gives a token at least, so none is launched for a sequence that it will finish.
        ready = [
            each
            for each in self._running
            if each.remaining > each.steps and not each.is_mask_late and each not in self._cancelled
        ]
        for sequence in self._turns.choose(ready):
            if self._missing(sequence) and not self._grow(sequence, plan):
                if self._uncommitted:
                    return Plan([], [], [])
                continue
            plan.decoding.append(sequence)
        self._steps += 1
        for sequence in plan.decoding:
            sequence.steps += 1
            sequence.last_step = self._steps
        self._uncommitted += len(plan.decoding)
        return plan

    def commit(self, sequence: Sequence, samples: list[Sample]) -> Emission | None:
        """Rolling back is free: rows past the sequence's new length are simply never read."""
        sequence.steps -= 1
        self._uncommitted -= 1
        return self._advance(sequence, samples)

    def _grow(self, sequence: Sequence, plan: Plan) -> bool:
        """Returns false if it sits this step out, since pages are about to come back, or is retracted."""
        while sequence.pages and self._missing(sequence) > self.allocator.available:
            if self._uncommitted or self._recalled or self._cancelled:
                return False
            self._evict(self._active.first_to_leave(), plan)
        if sequence.pages:
            sequence.pages += self.allocator.allocate(self._missing(sequence))
        return bool(sequence.pages)

    def _advance(self, sequence: Sequence, samples: list[Sample]) -> Emission | None:
        if sequence in self._cancelled:
            self._end(sequence)
            return None
        if self._waiting:  # tokens that nobody else wanted are free
            self._active.ledger.charge(sequence, len(samples))
        for count, sample in enumerate(samples, start=1):
            if sample.fault:
                self._end(sequence)
                return Emission(samples[: count - 1], None, sample.fault)
            sequence.tokens.append(sample.token)
            stopped = sample.token in sequence.request.stop_token_ids
            if stopped or not sequence.remaining:
                self._end(sequence)
                return Emission(samples[:count], "stop" if stopped else "length")
        return Emission(samples, None) if samples else None

    def _end(self, sequence: Sequence) -> None:
        if sequence.steps:
            self._cancelled.add(sequence)
        else:
            self._stop_running(sequence)

    def _evict(self, sequence: Sequence, plan: Plan) -> None:
        if sequence in self._filling:
            self._recalled.add(sequence)
            plan.recalled.append(sequence)
            return
        if sequence in plan.decoding:
            plan.decoding.remove(sequence)
        self._stop_running(sequence)
        self.add(sequence)
        plan.retracted.append(sequence)

    def _choose(self) -> Sequence:
        if self._next is None:
            passed = self._passed
            if passed is not None and self._could_fit(passed):
                return passed
            choose = partial(self._waiting.choose, self._active, favoured=self._retracted_for, passed=passed)
            if not self._may_fill(chosen := choose()):
                pending = Counter(each.source for each in self._filling)
                full = {source for source, count in pending.items() if count >= MAX_PENDING_FILLS}
                chosen = choose(skipped=full) if self._waiting.sources.keys() - full else chosen
            if chosen is passed:
                return chosen  # nobody is left to pass it
            self._next = chosen
        return self._next

    def _stop_waiting(self, sequence: Sequence) -> None:
        self._waiting.remove(sequence)
        self._next = None
        if sequence is self._retracted_for:
            self._retracted_for = None
        if sequence is self._passed:
            self._passed, self._passers = None, set()

    def _giving_way(self, waiting: Sequence) -> set[Sequence]:
        passers = self._passers if waiting is self._passed else set()
        return passers | self._active.beyond_share(waiting, leaving=passers)

    def _could_fit(self, waiting: Sequence) -> bool:
        """Whether there would be pages for it if all that must give way to it did."""
        staying = {*self._filling, *self._running} - self._giving_way(waiting)
        taken = sum(max(len(each.pages), self._pages_to_step(each)) for each in staying)
        headroom = int(self.allocator.total * _HEADROOM) if staying else 0
        return taken + headroom + self._pages_to_step(waiting) <= self.allocator.total

    def _another_client_fits(self, waiting: Sequence) -> bool:
        others = (each for each in self._waiting.heads() if client_of(each) != client_of(waiting))
        return any(self._pages_to_step(each) <= self.allocator.available for each in others)

    def _may_fill(self, sequence: Sequence) -> bool:
        """Beyond the limit, a request may still start one fill, so that another's many do not delay it."""
        if len(self._filling) < MAX_PENDING_FILLS:
            return True
        pending = [each for each in self._filling if each.source == sequence.source]
        if len(pending) < MAX_PENDING_FILLS:
            return True
        own = {request_of(each) for each in pending if client_of(each) == client_of(sequence)}
        return request_of(sequence) not in own and len(own) < MAX_PENDING_FILLS

    def _reserve(self, sequence: Sequence) -> bool:
        if (active := len(self._filling) + len(self._running)) >= self._limits.running:
            return False
        headroom = int(self.allocator.total * _HEADROOM) if active else 0
        promised = sum(map(self._missing, self._running))
        return self.allocator.reserve(sequence, self._pages_to_step(sequence), spare=headroom + promised)

    def _missing(self, sequence: Sequence) -> int:
        """Counts the pages that its next step lacks, if the steps in flight keep all that they may."""
        limits, size = self._limits, self.allocator.page_tokens
        tokens = len(sequence.tokens) + limits.lookahead + sequence.steps * (1 + limits.lookahead)
        if tokens <= len(sequence.pages) * size:
            return 0
        return self.allocator.pages_for(min(tokens, limits.tokens)) - len(sequence.pages)

    def _pages_to_step(self, sequence: Sequence) -> int:
        tokens = sequence.context_length + 1 + self._limits.lookahead
        return self.allocator.pages_for(min(tokens, self._limits.tokens))

    def _stop_running(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self.allocator.offer(sequence, sequence.context_length)  # for the next turn of a chat, or a resume
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._cancelled.discard(sequence)
        self._passers.discard(sequence)
        self._active.remove(sequence)
        self._next = None
        self.allocator.release(sequence)
