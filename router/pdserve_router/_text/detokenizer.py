"""Turns a request's outputs into text."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from pdserve_api._wire import Logprobs, Output
from pdserve_router._text.stops import StopStrings
from pdserve_router._text.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(slots=True)
class Piece:
    """A stretch of a reply. Its text can lag behind its tokens, by what is being held back."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token starts in the whole text
    logprobs: list[Logprobs] = field(default_factory=list)  # empty unless they were asked for
    finish: Literal["stop", "length"] | None = None

    @staticmethod
    def join(pieces: Sequence["Piece"]) -> "Piece":
        return Piece(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.tokens],
            [offset for piece in pieces for offset in piece.offsets],
            [entry for piece in pieces for entry in piece.logprobs],
            pieces[-1].finish,
        )


class Detokenizer:
    """Goes token by token, so the result does not depend on how a worker grouped them."""

    def __init__(
        self, vocabulary: Vocabulary, stops: Sequence[str], stop_tokens: Sequence[int], *, opens_text: bool
    ) -> None:
        """`opens_text`: the reply is a text of its own, not the continuation of the prompt."""
        self._vocabulary = vocabulary
        self._stops = StopStrings(stops)
        self._stop_tokens = frozenset(stop_tokens)
        self._opens_text = opens_text
        self._utf8 = _Utf8Decoder(errors="replace")
        self._length = 0

    def push(self, output: Output) -> Piece:
        """Tokens after the one that completes a stop string are dropped."""
        text, offsets = "", []
        for token in output.tokens:
            offsets.append(self._length)
            characters = self._utf8.decode(self._bytes(token))
            self._length += len(characters)
            text += self._stops.push(characters)
            if self._stops.found:
                break
        if output.finish and not self._stops.found:
            text += self._stops.push(self._utf8.decode(b"", final=True)) + self._stops.release()
        count = len(offsets)
        logprobs = output.logprobs[:count] if output.logprobs else []
        finish = "stop" if self._stops.found else output.finish
        return Piece(text, output.tokens[:count], offsets, logprobs, finish)

    def _bytes(self, token: int) -> bytes:
        data, _, special = self._vocabulary[token]
        if special or not data or token in self._stop_tokens:
            return b""
        if self._opens_text:
            self._opens_text = False
            return self._vocabulary.opening_bytes(token)
        return data
