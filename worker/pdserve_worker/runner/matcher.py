"""Computes which tokens a grammar allows next.

A mask is a function of the grammar and the output alone. A matcher only caches that, so a resume, another
rank or a rejected draft needs no state of its own.

Copies of an llguidance matcher share one lexer, with its cache and its error, and the lexer's limit counts
only work that is not cached. So an error on a shared lexer proves nothing. A request fails only if a new
lexer, with a far higher limit, fails on the output alone.
"""

import contextlib
import threading
import time
from collections.abc import Sequence as Several

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from pdserve_api.grammar_limits import INITIAL_LEXER_FUEL, MAX_ITEMS_IN_MASK, MAX_ITEMS_IN_ROW

_MAX_ERROR_CHARACTERS = 300
_GIL_SECONDS = 0.0005  # the longest that feeding tokens may keep the interpreter from other threads

_threads = threading.local()


def _limits(fuel: int, states: int) -> LLParserLimits:
    return LLParserLimits(
        max_items_in_row=MAX_ITEMS_IN_ROW,
        step_max_items=MAX_ITEMS_IN_MASK,
        initial_lexer_fuel=INITIAL_LEXER_FUEL,
        step_lexer_fuel=fuel,
        max_lexer_states=states,
        verbose_errors=False,
    )


_SHARED_LIMITS = _limits(INITIAL_LEXER_FUEL // 32, 50_000)
_FINAL_LIMITS = _limits(INITIAL_LEXER_FUEL, 250_000)


class GrammarError(Exception):
    """The grammar is malformed, has outgrown llguidance's limits, or does not match the output."""


class Compiled:
    """Holds the grammar of one request for all of its choices. Only one thread at a time may use it."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self.tokenizer = tokenizer
        self.is_slow = False  # lately, at anything
        self.is_slow_to_feed = False  # ever
        self._grammar = grammar
        self._template: LLMatcher | None = None

    def copy(self) -> LLMatcher:
        if self._template is None:
            self._template = LLMatcher(self.tokenizer, self._grammar, log_level=0, limits=_SHARED_LIMITS)
            self._template.compute_bitmask()  # the copies inherit it
        return self._template.deep_copy()

    def discard_lexer(self) -> None:
        self._template = None

    def alone(self) -> LLMatcher:
        return LLMatcher(self.tokenizer, self._grammar, log_level=0, limits=_FINAL_LIMITS)


class Matcher:
    """Follows one choice, whose output only ever grows. A mask has a bit for each token."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        self._ends = compiled.tokenizer.eos_tokens
        self._matcher: LLMatcher | None = None
        self._fed = 0  # tokens of the output
        self._guessed: list[int] = []  # fed after those
        self._is_alone = False  # it has outgrown the shared lexer's limits

    def mask(self, output: Several[int]) -> bytes:
        # Its own matcher, a copy of the shared one, which another choice may have renewed, and a renewed one.
        for attempt in range(0 if self._is_alone else 3):
            if attempt == 2:
                self._compiled.discard_lexer()
            with contextlib.suppress(GrammarError):
                return self._mask(output)
            self._start(None)
        self._is_alone = True
        self._start(self._compiled.alone())
        try:
            return self._mask(output)
        finally:
            self._start(None)

    def draft_masks(self, output: Several[int], drafted: Several[int]) -> list[bytes]:
        """Returns the mask after each drafted token, up to the first that the grammar rejects or fails on."""
        masks: list[bytes] = []
        if self._is_alone:
            return masks
        try:
            mask = self._mask(output)
            for token in drafted:
                if token in self._ends or token // 8 >= len(mask) or not mask[token // 8] >> token % 8 & 1:
                    break
                self._feed([token])
                self._guessed.append(token)
                masks.append(mask := self._checked_mask())
        except BaseException as error:
            self._start(None)  # it may have been fed only a part
            if not isinstance(error, GrammarError):
                raise
        return masks

    def _start(self, matcher: LLMatcher | None) -> None:
        self._matcher, self._fed, self._guessed = matcher, 0, []

    def _mask(self, output: Several[int]) -> bytes:
        if self._matcher is None:
            self._start(self._compiled.copy())
        assert self._matcher is not None
        new = output[self._fed :]
        # End tokens are never fed. With `ignore_eos` more follow, and each is judged as the first was.
        ended = next((index for index, token in enumerate(new) if token in self._ends), None)
        new, kept = new[:ended], 0
        while kept < min(len(self._guessed), len(new)) and self._guessed[kept] == new[kept]:
            kept += 1
        if kept < len(self._guessed):
            self._matcher.rollback(len(self._guessed) - kept)
        self._feed(new[kept:])
        self._fed, self._guessed = self._fed + len(new), []
        mask = self._checked_mask()
        return mask if ended is None else sum(1 << end for end in self._ends).to_bytes(len(mask), "little")

    def _feed(self, tokens: Several[int]) -> None:
        assert self._matcher is not None
        held = 0.0
        for token in tokens:
            if self._compiled.is_slow or self._compiled.is_slow_to_feed:
                fits = _feed_without_gil(self._matcher, token, self._compiled.tokenizer)
            else:
                began = time.thread_time()
                fits = bool(self._matcher.try_consume_tokens([token]))
                held += (seconds := time.thread_time() - began)
                self._compiled.is_slow_to_feed = seconds > _GIL_SECONDS
            if not fits:
                self._check()
                raise GrammarError("the output so far does not match the grammar")
            if held > _GIL_SECONDS:
                time.sleep(held := 0.0)

    def _checked_mask(self) -> bytes:
        assert self._matcher is not None
        mask = self._matcher.compute_bitmask()
        self._check()
        return mask

    def _check(self) -> None:
        assert self._matcher is not None
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("<non-verbose/>")[0].partition("; consider")[0]
            raise GrammarError(f"the grammar failed: {cause.strip()[:_MAX_ERROR_CHARACTERS]}")


def _feed_without_gil(matcher: LLMatcher, token: int, tokenizer: LLTokenizer) -> bool:
    """llguidance releases the interpreter only to feed two or more matchers, so an idle one goes along."""
    if not hasattr(_threads, "executor"):
        _threads.executor, _threads.idle = LLExecutor(1), LLMatcher(tokenizer, "start: idle", log_level=0)
    fits: bool = _threads.executor.consume_token_par([(matcher, token), (_threads.idle, 0)])[0]
    return fits
