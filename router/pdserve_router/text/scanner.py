"""Reads a text that is still arriving.

Each method is a generator that yields until it has enough text to be sure. So a parser that is written
with them reads like one for a whole text, and cannot depend on how the text was cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from pdserve_router.text.controls import CONTROL_PREFIX, Controls, without_prefixes
from pdserve_router.text.stops import unfinished_match

Result = TypeVar("Result")
Steps = Generator[None, None, Result]
Emit = Callable[[str], object]

_WHITESPACE = " \t\r\n"
_MAX_LOOK = 512
_JSON_STRUCTURE = re.compile(f'["{{}}<`{CONTROL_PREFIX}]')
_JSON_STRING_BODY = re.compile(r'(?:[^"\\]+|\\.)*+', re.DOTALL)


def discard(text: str) -> None:
    """An `Emit` for text that means nothing."""


class Scanner:
    """Consumes a reply's text up to given markers, as the text arrives."""

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self._text = ""
        self._is_complete = False
        self.last_marker = ""  # as it was found, with the gap before it
        self.consumed: list[str] | None = None  # if set, it gets all that is consumed
        # While `until` waits with no text: the characters that can begin a marker or its gap.
        self.openings: frozenset[str] | None = None

    @property
    def holds_control(self) -> bool:
        return CONTROL_PREFIX in self._text

    def add(self, text: str, *, final: bool) -> None:
        self._text += text
        self._is_complete = final

    def until(self, markers: Sequence[str], emit: Emit, gap: str = "") -> Steps[str | None]:
        """Consumes through the first marker, or else to the end. `gap` characters before it are dropped."""
        prefixed = {self._controls.with_prefixes(marker): marker for marker in markers}
        openings = frozenset(gap).union(each[0] for each in prefixed)
        while True:
            text = self._text
            found = [(start, each) for each in prefixed if (start := text.find(each)) >= 0]
            start, marker = min(found, default=(len(text), ""))
            if not self._is_complete:
                possible = min((unfinished_match(text, each) for each in prefixed), default=len(text))
                if possible < start:
                    start, marker = possible, ""
            certain = len(text[:start].rstrip(gap)) if marker or not self._is_complete else start
            if certain:
                emit(self._take(certain))
            if marker:
                self.last_marker = self._take(start - certain + len(marker))
                return prefixed[marker]
            if self._is_complete:
                return None
            self.openings = None if self._text else openings
            yield
            self.openings = None

    def collect(self, markers: Sequence[str]) -> Steps[tuple[str, str | None]]:
        parts: list[str] = []
        marker = yield from self.until(markers, parts.append)
        return "".join(parts), marker

    def opens_with(self, markers: Sequence[str]) -> Steps[str | None]:
        """Consumes a marker that only whitespace precedes, or else nothing."""
        prefixed = {self._controls.with_prefixes(marker): marker for marker in markers}
        while True:
            rest = self._text.lstrip(_WHITESPACE)
            for each, marker in prefixed.items():
                if rest.startswith(each):
                    self.last_marker = self._take(len(self._text) - len(rest) + len(each))
                    return marker
            if self._is_complete or not any(each.startswith(rest) for each in prefixed):
                return None
            yield

    def match(self, pattern: re.Pattern[str], decider: re.Pattern[str]) -> Steps[re.Match[str] | None]:
        """Consumes a match at the start, if there is one by the time that `decider` is found."""
        while not (self._is_complete or len(self._text) >= _MAX_LOOK or decider.search(self._text)):
            yield
        if match := pattern.match(self._text, endpos=_MAX_LOOK):
            self._take(match.end())
        return match

    def skip(self, characters: str) -> Steps[None]:
        while True:
            self._take(len(self._text) - len(self._text.lstrip(characters)))
            if self._text or self._is_complete:
                return
            yield

    def rest_of_object(self, emit: Emit) -> Steps[None]:
        """Consumes JSON through the brace that closes an open object, or up to markup outside a string."""
        depth = 1
        while depth:
            match = _JSON_STRUCTURE.search(self._text)
            is_markup = match is not None and match[0] not in '"{}'
            emit(self._take(match.end() - is_markup if match else len(self._text)))
            if is_markup or (match is None and self._is_complete):
                return
            if match is None:
                yield
            elif match[0] == '"':
                yield from self.rest_of_string(emit)
            else:
                depth += 1 if match[0] == "{" else -1

    def rest_of_string(self, emit: Emit) -> Steps[None]:
        """Consumes a JSON string through its closing quote."""
        while True:
            body = _JSON_STRING_BODY.match(self._text)
            assert body is not None
            has_ended = self._text.startswith('"', body.end())
            emit(self._take(body.end() + has_ended))
            if has_ended or self._is_complete:
                return
            yield

    def _take(self, count: int) -> str:
        taken, self._text = without_prefixes(self._text[:count]), self._text[count:]
        if self.consumed is not None:
            self.consumed.append(taken)
        return taken
