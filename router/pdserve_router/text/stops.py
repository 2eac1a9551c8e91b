"""Finds stop strings in a text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Holds text back while it could still become a stop string. Costs the same at any text length."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = ""  # the one that ended the text
        self._openings = frozenset(stop[0] for stop in stops)

    def passes(self, text: str) -> bool:
        """Whether `push` would return all of the text and change nothing, so that it can be left out."""
        return not self._held and self._openings.isdisjoint(text)

    def push(self, text: str, *, counts: bool = True) -> str:
        """Returns the text that is now certain to precede any stop string.

        Unless it `counts`, a stop string that it completes is only text.
        """
        if not self._stops:
            return text
        held, text = len(self._held), self._held + text
        starts = ((text.find(stop, max(0, held - len(stop) + 1)), stop) for stop in self._stops)
        if counts and (found := [each for each in starts if each[0] >= 0]):
            (start, self.found), self._held = min(found), ""
            return text[:start]
        certain = min(unfinished_match(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain]

    def release(self) -> str:
        held, self._held = self._held, ""
        return held


def unfinished_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts; the length of `text` if there is none."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
