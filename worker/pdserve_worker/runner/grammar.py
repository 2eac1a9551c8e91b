"""Computes which tokens a request's grammar allows next.

A mask is a function of the grammar and the output alone. A matcher only caches that, so a resume, another
rank or a rejected draft needs no state of its own.
"""

import functools
from collections.abc import Sequence as Several

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from pdserve_api.wire import TokenizerFiles

Mask = NDArray[np.bool_]

_MOST_ERROR_CHARACTERS = 300
_KEPT_GRAMMARS = 16


class GrammarError(Exception):
    """The grammar is malformed, has outgrown llguidance's limits, or does not match the output."""


class Grammars:
    def __init__(self, files: TokenizerFiles, vocab_size: int) -> None:
        self._files = files
        self._vocab_size = vocab_size
        # Compiling holds up a step, and a request's choices and resumes all bring the same grammar.
        self._compiled = functools.lru_cache(_KEPT_GRAMMARS)(
            lambda grammar: LLMatcher(self._tokenizer, grammar, log_level=0)
        )

    def matcher(self, grammar: str) -> "Matcher":
        return Matcher(self._compiled(grammar), self._tokenizer.eos_tokens, self._vocab_size)

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        """Built at the first constrained request, since it takes up to a second."""
        if not self._files.eos_token_ids:
            raise GrammarError("constrained output needs an end-of-text token, and this model names none")
        try:
            return LLTokenizer(self._files.tokenizer_json, eos_token=self._files.eos_token_ids)
        except ValueError as error:
            raise GrammarError(
                f"this model's tokenizer does not support constrained output: {error}"
            ) from None


class Matcher:
    """Follows one request's output, which only ever grows, through its grammar."""

    def __init__(self, compiled: LLMatcher, ends: list[int], vocab_size: int) -> None:
        self._fresh = compiled.deep_copy
        self._ends = [token for token in ends if token < vocab_size]
        self._vocab_size = vocab_size
        self._matcher = self._fresh()
        self._fed: list[int] = []
        self._settled = 0  # so many of `_fed` are output, not guesses

    def allowed(self, output: Several[int], drafted: Several[int]) -> Mask | None:
        """None if the grammar rejects `drafted`: verification then stops before this row."""
        try:
            return self._allowed(output, drafted)
        except GrammarError:
            # Guesses may have used up a limit, or the grammar may be one that cannot roll back.
            self._matcher, self._fed, self._settled = self._fresh(), [], 0
            return self._allowed(output, drafted)

    def _allowed(self, output: Several[int], drafted: Several[int]) -> Mask | None:
        unsettled = [*output[self._settled :], *drafted]
        ended = next((index for index, token in enumerate(unsettled) if token in self._ends), None)
        # End tokens are never fed. With `ignore_eos` more follow, and each is judged as the first was.
        reached = self._move_to(unsettled[:ended])
        if len(self._fed) < len(output) and not reached:
            self._check()
            raise GrammarError("the output so far does not match the grammar")
        self._settled = min(len(output), len(self._fed))
        if not reached:
            self._check()
            return None
        mask = np.zeros(self._vocab_size, dtype=np.bool_)
        if ended is None:
            bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
            mask[: len(bits)] = bits[: self._vocab_size]
        else:
            mask[self._ends] = True
        self._check()
        return mask

    def _move_to(self, unsettled: list[int]) -> bool:
        """Feeds as many of them as the grammar takes, and says whether that was all."""
        guessed = self._fed[self._settled :]
        kept = 0
        while kept < min(len(guessed), len(unsettled)) and guessed[kept] == unsettled[kept]:
            kept += 1
        if kept < len(guessed):
            self._matcher.rollback(len(guessed) - kept)
            del self._fed[self._settled + kept :]
        taken = self._matcher.try_consume_tokens(unsettled[kept:]) if kept < len(unsettled) else 0
        self._fed += unsettled[kept : kept + taken]
        return kept + taken == len(unsettled)

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("<state>")[0]  # the rest quotes the output
            raise GrammarError(f"the grammar failed: {cause.strip()[:_MOST_ERROR_CHARACTERS]}")
