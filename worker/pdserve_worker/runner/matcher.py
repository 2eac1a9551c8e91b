"""Computes which tokens a grammar allows next.

A mask is a function of the grammar and the output alone. A matcher only caches that, so a resume, another
rank or a rejected draft needs no state of its own.

Copies of an llguidance matcher share one lexer, with its cache and its error, and the lexer's limit counts
only work that is not cached. So an error on a shared lexer proves nothing. A request fails only if a new
lexer, with a far higher limit, fails on the output alone. That large lexer is kept for the next masks, for
as long as it has done so little work that a new one could not have failed in its place.
"""

import contextlib
import functools
import threading
import time
import weakref
from collections import Counter
from collections.abc import Sequence as Several

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from pdserve_api.grammar_limits import INITIAL_LEXER_FUEL, MAX_ITEMS_IN_MASK, MAX_ITEMS_IN_ROW
from pdserve_worker.system.cores import usable_cores

_MAX_ERROR_CHARACTERS = 300
_GIL_SECONDS = 0.0005  # the longest that feeding tokens may keep the interpreter from other threads

_MOST_MASK_THREADS = 8

_threads = threading.local()


@functools.cache
def mask_threads() -> int:
    """How many threads compute the masks of one batch."""
    return max(1, min(_MOST_MASK_THREADS, usable_cores() // 2))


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
# llguidance reports no fuel, so processor time stands in. These are about the least that the shared limit
# can take, and half of the least that the final one can.
_CHEAP_SECONDS = 0.01
_TRUSTED_SECONDS = 0.15
_MAX_LARGE_LEXERS = 8


class GrammarError(Exception):
    """The grammar is malformed, has outgrown llguidance's limits, or does not match the output."""


class LargeLexers:
    """Keeps a worker's few large lexers, by tenant and grammar. The tenant with the most gives one up."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, str], _LargeLexer] = {}

    def take(self, key: tuple[str, str]) -> "_LargeLexer | None":
        return self._kept.pop(key, None)

    def keep(self, key: tuple[str, str], lexer: "_LargeLexer") -> None:
        self._kept[key] = lexer
        if len(keys := list(self._kept)) > _MAX_LARGE_LEXERS:
            counts = Counter(tenant for tenant, _ in keys)
            self.take(max(keys, key=lambda each: counts[each[0]]))


class Compiled:
    """Holds the grammar of one request for all of its choices. Only one thread at a time may use it."""

    def __init__(
        self, tokenizer: LLTokenizer, grammar: str, tenant: str = "", large: LargeLexers | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.is_slow = False  # lately, at anything
        self.is_slow_to_feed = False  # ever
        self._grammar = grammar
        self._template: LLMatcher | None = None
        self._large, self._key = large or LargeLexers(), (tenant, grammar)
        weakref.finalize(self, self._large.take, self._key)

    def copy(self) -> LLMatcher:
        if self._template is None:
            self._template = LLMatcher(self.tokenizer, self._grammar, log_level=0, limits=_SHARED_LIMITS)
            self._template.compute_bitmask()  # the copies inherit it
        return self._template.deep_copy()

    def discard_lexer(self) -> None:
        self._template = None

    def large_mask(self, choice: "Matcher", output: Several[int]) -> bytes:
        mask = None
        if lexer := self._large.take(self._key):
            with contextlib.suppress(GrammarError):
                mask = lexer.mask(self, choice, output)
        if lexer is None or mask is None or not lexer.is_trusted:
            lexer = _LargeLexer(LLMatcher(self.tokenizer, self._grammar, log_level=0, limits=_FINAL_LIMITS))
            mask = lexer.mask(self, choice, output)
        self._large.keep(self._key, lexer)
        return mask


class Matcher:
    """Follows one choice, whose output only ever grows. A mask has a bit for each token."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        self._ends = compiled.tokenizer.eos_tokens
        self._cursor: _Cursor | None = None
        self._has_outgrown = False  # the shared lexer's limits

    def mask(self, output: Several[int]) -> bytes:
        # Its own matcher, a copy of the shared one, which another choice may have renewed, and a renewed one.
        for attempt in range(0 if self._has_outgrown else 3):
            if attempt == 2:
                self._compiled.discard_lexer()
            with contextlib.suppress(GrammarError):
                return self._shared().mask(self._compiled, output)
            self._cursor = None
        self._has_outgrown = True
        return self._compiled.large_mask(self, output)

    def draft_masks(self, output: Several[int], drafted: Several[int]) -> list[bytes]:
        """Returns the mask after each drafted token, up to the first that the grammar rejects or fails on."""
        masks: list[bytes] = []
        if self._has_outgrown:
            return masks
        try:
            mask = self._shared().mask(self._compiled, output)
            for token in drafted:
                if token in self._ends or token // 8 >= len(mask) or not mask[token // 8] >> token % 8 & 1:
                    break
                masks.append(mask := self._shared().guess(self._compiled, token))
        except BaseException as error:
            self._cursor = None  # it may have been fed only a part
            if not isinstance(error, GrammarError):
                raise
        return masks

    @staticmethod
    def masks_together(choices: Several[tuple["Matcher", Several[int]]]) -> list[bytes | None]:
        """Computes many masks at once, on llguidance's threads and without the interpreter.

        It takes only outputs that grew by one ordinary token. For None, the caller must ask `mask`.
        """
        masks: list[bytes | None] = [None] * len(choices)
        taken = [
            (index, choice, cursor, output[-1])
            for index, (choice, output) in enumerate(choices)
            if (cursor := choice._cursor)
            and cursor.lacks_one_token(output)
            and output[-1] not in choice._ends
        ]
        if len(taken) < 2:
            return masks
        if not hasattr(_threads, "wide"):
            _threads.wide = LLExecutor(mask_threads())
        for _, choice, _, _ in taken:
            choice._cursor = None  # until it is known to be whole
        fits = _threads.wide.consume_token_par([(cursor.matcher, token) for _, _, cursor, token in taken])
        bits = np.empty((len(taken), -(-taken[0][1]._compiled.tokenizer.vocab_size // 32)), np.int32)
        rows = [(cursor.matcher, row) for row, (_, _, cursor, _) in enumerate(taken)]
        _threads.wide.unsafe_compute_mask_ptr(rows, bits.ctypes.data, bits.strides[0], len(bits))
        for (index, choice, cursor, _), fit, mask in zip(taken, fits, bits, strict=True):
            if fit and not cursor.matcher.is_error():
                cursor.fed += 1
                choice._cursor, masks[index] = cursor, mask.tobytes()
        return masks

    def _shared(self) -> "_Cursor":
        if self._cursor is None:
            self._cursor = _Cursor(self._compiled.copy())
        return self._cursor


class _LargeLexer:
    """Computes the masks of one tenant's grammar under the final limits."""

    def __init__(self, template: LLMatcher) -> None:
        self.is_trusted = True  # a new lexer would have given the last mask too
        self._template = template
        self._cursors = weakref.WeakKeyDictionary[Matcher, _Cursor]()
        self._seconds = 0.0  # of its costly masks

    def mask(self, compiled: Compiled, choice: Matcher, output: Several[int]) -> bytes:
        if choice not in self._cursors:
            self._cursors[choice] = _Cursor(self._template.deep_copy())
        cursor = self._cursors[choice]
        mask = cursor.mask(compiled, output)
        is_cheap = cursor.seconds < _CHEAP_SECONDS
        self._seconds += 0.0 if is_cheap else cursor.seconds
        self.is_trusted = is_cheap or self._seconds < _TRUSTED_SECONDS
        return mask


class _Cursor:
    """Moves one llguidance matcher along an output."""

    def __init__(self, matcher: LLMatcher) -> None:
        self.seconds = 0.0  # of its last mask
        self.matcher = matcher
        self.fed = 0  # tokens of the output
        self._guessed: list[int] = []  # fed after those

    def lacks_one_token(self, output: Several[int]) -> bool:
        return self.fed == len(output) - 1 and not self._guessed

    def guess(self, compiled: Compiled, token: int) -> bytes:
        self._feed(compiled, [token])
        self._guessed.append(token)
        return self._checked_mask()

    def mask(self, compiled: Compiled, output: Several[int]) -> bytes:
        new, ends = output[self.fed :], compiled.tokenizer.eos_tokens
        # End tokens are never fed. With `ignore_eos` more follow, and each is judged as the first was.
        ended = next((index for index, token in enumerate(new) if token in ends), None)
        new, kept = new[:ended], 0
        while kept < min(len(self._guessed), len(new)) and self._guessed[kept] == new[kept]:
            kept += 1
        if kept < len(self._guessed):
            self.matcher.rollback(len(self._guessed) - kept)
        self._feed(compiled, new[kept:])
        self.fed, self._guessed = self.fed + len(new), []
        mask = self._checked_mask()
        return mask if ended is None else sum(1 << end for end in ends).to_bytes(len(mask), "little")

    def _feed(self, compiled: Compiled, tokens: Several[int]) -> None:
        held = 0.0
        for token in tokens:
            if compiled.is_slow or compiled.is_slow_to_feed:
                fits = _feed_without_gil(self.matcher, token, compiled.tokenizer)
            else:
                began = time.thread_time()
                fits = bool(self.matcher.try_consume_tokens([token]))
                held += (seconds := time.thread_time() - began)
                compiled.is_slow_to_feed = seconds > _GIL_SECONDS
            if not fits:
                self._check()
                raise GrammarError("the output so far does not match the grammar")
            if held > _GIL_SECONDS:
                time.sleep(held := 0.0)

    def _checked_mask(self) -> bytes:
        began = time.thread_time()
        mask = self.matcher.compute_bitmask()
        self.seconds = time.thread_time() - began
        self._check()
        return mask

    def _check(self) -> None:
        if self.matcher.is_error():
            cause = self.matcher.get_error().partition("<non-verbose/>")[0].partition("; consider")[0]
            raise GrammarError(f"the grammar failed: {cause.strip()[:_MAX_ERROR_CHARACTERS]}")


def _feed_without_gil(matcher: LLMatcher, token: int, tokenizer: LLTokenizer) -> bool:
    """llguidance releases the interpreter only to feed two or more matchers, so an idle one goes along."""
    if not hasattr(_threads, "executor"):
        _threads.executor, _threads.idle = LLExecutor(1), LLMatcher(tokenizer, "start: idle", log_level=0)
    fits: bool = _threads.executor.consume_token_par([(matcher, token), (_threads.idle, 0)])[0]
    return fits
