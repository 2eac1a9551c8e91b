"""Runs grammars on threads of their own, since a client chooses what they cost."""

import functools
import time
import weakref
from collections import Counter, defaultdict
from concurrent.futures import Future
from typing import NamedTuple

from llguidance import LLTokenizer

from pdserve_api.wire import TokenizerFiles
from pdserve_worker.runner.grammar_lanes import (
    TENANT_THREADS,
    Lane,
    TurnPool,
)
from pdserve_worker.runner.matcher import Compiled, GrammarError, LargeLexers, Matcher
from pdserve_worker.sequence import Mask, Sequence

_LEAST_BATCH = 12  # a tenant's quick masks are computed together if a step has so many
_SLOW_BATCH_SECONDS = 0.05
_SINGLE_MASKS = 2  # after a batch that took so long, which shows whose mask is the slow one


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


def _compute_together(batch: dict[Lane, list[_Ask]]) -> None:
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
        self._pools = {pace: TurnPool(pace) for pace in TENANT_THREADS}
        self._large = LargeLexers()
        self._lanes = weakref.WeakValueDictionary[tuple[str, float, str], Lane]()
        self._choices = weakref.WeakValueDictionary[str, weakref.WeakSet[Sequence]]()  # by tenant
        self._matchers = weakref.WeakKeyDictionary[Sequence, tuple[Lane, Matcher]]()

    def next_masks(self, sequences: list[Sequence]) -> dict[Sequence, Future[Mask]]:
        """Starts on the mask for each one's next token."""
        if isinstance(self._tokenizer, str):
            refusals = {each: Future[Mask]() for each in sequences}
            for sequence, refusal in refusals.items():
                refusal.set_result(Mask(len(sequence.tokens), b"", self._tokenizer))
            return refusals
        started, counts = {}, Counter(each.request.tenant for each in sequences)
        batches: dict[str, dict[Lane, list[_Ask]]] = defaultdict(dict)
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

    def _matcher(self, sequence: Sequence) -> tuple[Lane, Matcher]:
        request = sequence.request
        assert request.grammar is not None
        assert not isinstance(self._tokenizer, str), "a sequence with a fault is given no draft"
        if sequence not in self._matchers:
            key = request.tenant, request.arrived, request.grammar
            if (lane := self._lanes.get(key)) is None:
                compiled = Compiled(self._tokenizer, request.grammar, request.tenant, self._large)
                choices = self._choices.setdefault(request.tenant, weakref.WeakSet())
                lane = self._lanes[key] = Lane(compiled, request.tenant, self._pools, choices)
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
