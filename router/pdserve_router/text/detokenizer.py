"""Turns a request's outputs into text."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from pdserve_api.wire import Logprobs, Output
from pdserve_router.text.controls import SIGN
from pdserve_router.text.layout import Layout
from pdserve_router.text.parser import CallDelta, Reasoning, ReplyParser
from pdserve_router.text.stops import StopStrings
from pdserve_router.text.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(slots=True)
class Piece:
    """A stretch of a reply. Its text can lag behind its tokens, by what is being held back."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token starts in the whole text
    logprobs: list[Logprobs] = field(default_factory=list)  # empty unless they were asked for
    finish: Literal["stop", "length", "tool_calls"] | None = None
    reasoning: str = ""  # comes before the text
    reasoning_tokens: int = 0  # how many of the tokens are reasoning, or its markers
    tool_calls: list[CallDelta] = field(default_factory=list)  # at most one for each call

    @staticmethod
    def join(pieces: Sequence["Piece"]) -> "Piece":
        return Piece(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.tokens],
            [offset for piece in pieces for offset in piece.offsets],
            [entry for piece in pieces for entry in piece.logprobs],
            pieces[-1].finish,
            "".join(piece.reasoning for piece in pieces),
            sum(piece.reasoning_tokens for piece in pieces),
            _merged(delta for piece in pieces for delta in piece.tool_calls),
        )


class Detokenizer:
    """Goes token by token, so the result does not depend on how a worker grouped them."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str],
        stop_tokens: Sequence[int],
        *,
        opens_text: bool,
        layout: Layout | None = None,
        min_tokens: int = 0,
    ) -> None:
        """`opens_text`: the reply is a text of its own, not the continuation of the prompt.

        Stop strings count only in the text, not in reasoning or calls, and only after `min_tokens`.
        """
        controls, markers = vocabulary.controls, layout.markers if layout else []
        self._parser = ReplyParser(layout, controls) if layout and markers else None
        # The parser must see these, even those that the tokenizer counts as special.
        self._labels = {
            controls.ids[label]: label for marker in markers for label in controls.pieces(marker)[1::2]
        }
        self._vocabulary = vocabulary
        self._stops = StopStrings(stops)
        self._stop_tokens = frozenset(stop_tokens)
        self._opens_text = opens_text
        self._utf8 = _Utf8Decoder(errors="replace")
        self._length = 0
        self._tokens_before_stops = min_tokens

    def push(self, output: Output) -> Piece:
        """Tokens after the one that completes a stop string are dropped."""
        piece, parser = Piece("", output.tokens, [], output.logprobs or []), self._parser
        for token in output.tokens:
            piece.offsets.append(self._length)
            self._tokens_before_stops -= 1
            was_reasoning = parser is not None and parser.is_reasoning
            self._add(piece, self._characters(token))
            piece.reasoning_tokens += was_reasoning or (parser is not None and parser.is_reasoning)
            if self._stops.found:
                break
        if output.finish and not self._stops.found:
            self._add(piece, self._utf8.decode(b"", final=True), final=True)
            piece.text += self._stops.release()
        if (count := len(piece.offsets)) < len(piece.tokens):
            piece.tokens, piece.logprobs = piece.tokens[:count], piece.logprobs[:count]
        piece.finish = "stop" if self._stops.found else output.finish
        if piece.tool_calls:
            piece.tool_calls = _merged(piece.tool_calls)
        if output.finish == "stop" and parser and parser.calls and not self._stops.found:
            piece.finish = "tool_calls"
        return piece

    def _add(self, piece: Piece, characters: str, *, final: bool = False) -> None:
        for part in self._parser.push(characters, final=final) if self._parser else (characters,):
            if isinstance(part, str):
                piece.text += self._stops.push(part, counts=self._tokens_before_stops < 0)
                if self._stops.found:
                    return
            elif isinstance(part, Reasoning):
                piece.reasoning += part.text
            else:
                piece.text += self._stops.release()
                piece.tool_calls.append(part)

    def _characters(self, token: int) -> str:
        if token in self._labels and token not in self._stop_tokens:
            cut_short, label = self._utf8.decode(b"", final=True), self._labels[token]
            self._length += len(cut_short) + len(label)
            return cut_short + SIGN + label
        characters = self._utf8.decode(self._bytes(token))
        self._length += len(characters)
        return characters

    def _bytes(self, token: int) -> bytes:
        data, _, special = self._vocabulary[token]
        if special or not data or token in self._stop_tokens:
            return b""
        if self._opens_text:
            self._opens_text = False
            return self._vocabulary.opening_bytes(token)
        return data


def _merged(deltas: Iterable[CallDelta]) -> list[CallDelta]:
    calls = [list(same) for _, same in groupby(deltas, key=lambda delta: delta.index)]
    return [same[0]._replace(arguments="".join(delta.arguments for delta in same)) for same in calls]
