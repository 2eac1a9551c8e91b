"""Turns a request's outputs into text."""

import codecs
from collections.abc import Container, Iterable, Sequence
from itertools import groupby
from typing import Literal

from msgspec import Struct

from pdserve_api.wire import Logprobs, Output
from pdserve_router.text.controls import CONTROL_PREFIX
from pdserve_router.text.layout import Layout
from pdserve_router.text.parser import Reasoning, ReplyParser, ToolCallDelta
from pdserve_router.text.stops import StopStrings
from pdserve_router.text.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Delta(Struct, gc=False):
    """The next part of a reply. Its text can lag behind its tokens, by what is being held back."""

    text: str = ""
    tokens: list[int] = []
    offsets: list[int] = []  # where each token starts in the whole text
    logprobs: Sequence[Logprobs] = ()  # empty unless they were asked for
    finish: Literal["stop", "length", "tool_calls"] | None = None
    reasoning: str = ""  # comes before the text
    reasoning_tokens: int = 0  # how many of the tokens are reasoning, or its markers
    tool_calls: Sequence[ToolCallDelta] = ()  # at most one for each call
    is_plain: bool = False  # it has either text or reasoning, and no call, logprobs or finish
    stop_string: str = ""  # that ended the reply

    @staticmethod
    def join(deltas: Sequence["Delta"]) -> "Delta":
        return Delta(
            "".join(delta.text for delta in deltas),
            [token for delta in deltas for token in delta.tokens],
            [offset for delta in deltas for offset in delta.offsets],
            [entry for delta in deltas for entry in delta.logprobs],
            deltas[-1].finish,
            "".join(delta.reasoning for delta in deltas),
            sum(delta.reasoning_tokens for delta in deltas),
            _merged(call for delta in deltas for call in delta.tool_calls),
            stop_string=deltas[-1].stop_string,
        )


class Detokenizer:
    """Turns one choice's outputs into deltas, token by token, however a worker grouped them."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str],
        stop_tokens: Sequence[int],
        *,
        opens_text: bool,
        layout: Layout | None = None,
        min_tokens: int = 0,
        shown: Container[int] = (),
    ) -> None:
        """`opens_text`: the reply is a text of its own, not the continuation of the prompt.

        Stop strings count only in the text, not in reasoning or calls, and only after `min_tokens`.
        Special tokens are left out of the text, unless they are `shown`.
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
        self._shown = shown
        self._has_stops = bool(stops)
        self._texts = vocabulary.texts
        self._is_between_characters = False  # and the text has begun

    @property
    def is_reasoning(self) -> bool:
        return self._parser is not None and self._parser.is_reasoning

    @property
    def is_at_a_boundary(self) -> bool:
        """Whether the tokens so far end neither inside a character nor inside a marker."""
        return not self._utf8.getstate()[0] and not (self._parser and self._parser.is_in_marker)

    def push(self, output: Output) -> Delta:
        """Drops the tokens after the one that completes a stop string.

        Most outputs are whole characters that can begin no marker or stop string, and take a short way.
        """
        if self._is_between_characters and not (output.finish or output.logprobs):
            tokens, parser = output.tokens, self._parser
            if len(tokens) == 1 and tokens[0] not in self._stop_tokens:
                text, offsets = self._texts.get(tokens[0]), [self._length]
            else:
                text, offsets = self._whole_characters(tokens)
            if not text:
                return self._push_each(output)
            is_reasoning = parser is not None and parser.is_reasoning
            is_certain = is_reasoning or not self._has_stops or self._stops.passes(text)
            if is_certain and (parser is None or parser.passes(text)):
                self._length += len(text)
                self._tokens_before_stops -= len(tokens)
                if is_reasoning:
                    return Delta("", tokens, offsets, (), None, text, len(tokens), (), True)
                return Delta(text, tokens, offsets, (), None, "", 0, (), True)
        return self._push_each(output)

    def _whole_characters(self, tokens: list[int]) -> tuple[str | None, list[int]]:
        text, offsets = "", []
        for token in tokens:
            if (piece := self._texts.get(token)) is None or token in self._stop_tokens:
                return None, []
            offsets.append(self._length + len(text))
            text += piece
        return text, offsets

    def _push_each(self, output: Output) -> Delta:
        delta, parser = Delta("", output.tokens, [], output.logprobs or []), self._parser
        for token in output.tokens:
            delta.offsets.append(self._length)
            self._tokens_before_stops -= 1
            was_reasoning = parser is not None and parser.is_reasoning
            self._add(delta, self._characters(token))
            delta.reasoning_tokens += was_reasoning or (parser is not None and parser.is_reasoning)
            if self._stops.found:
                break
        if output.finish and not self._stops.found:
            self._add(delta, self._utf8.decode(b"", final=True), final=True)
            delta.text += self._stops.release()
        if (count := len(delta.offsets)) < len(delta.tokens):
            delta.tokens, delta.logprobs = delta.tokens[:count], delta.logprobs[:count]
        delta.finish = "stop" if self._stops.found else output.finish
        delta.stop_string = self._stops.found
        if delta.tool_calls:
            delta.tool_calls = _merged(delta.tool_calls)
        if output.finish == "stop" and parser and parser.calls and not self._stops.found:
            delta.finish = "length" if parser.ends_in_call else "tool_calls"
        if not (delta.finish or delta.tool_calls or delta.logprobs):
            delta.is_plain = bool(delta.text) != bool(delta.reasoning)
        self._is_between_characters = not self._opens_text and not self._utf8.getstate()[0]
        return delta

    def _add(self, delta: Delta, characters: str, *, final: bool = False) -> None:
        for part in self._parser.push(characters, final=final) if self._parser else (characters,):
            if isinstance(part, str):
                delta.text += self._stops.push(part, counts=self._tokens_before_stops < 0)
                if self._stops.found:
                    return
            elif isinstance(part, Reasoning):
                delta.reasoning += part.text
            else:
                delta.text += self._stops.release()
                delta.tool_calls = [*delta.tool_calls, part]

    def _characters(self, token: int) -> str:
        if token in self._labels and token not in self._stop_tokens:
            cut_short, label = self._utf8.decode(b"", final=True), self._labels[token]
            self._length += len(cut_short) + len(label)
            return cut_short + CONTROL_PREFIX + label
        characters = self._utf8.decode(self._bytes(token))
        self._length += len(characters)
        return characters

    def _bytes(self, token: int) -> bytes:
        data, _, special = self._vocabulary[token]
        if (special and token not in self._shown) or not data or token in self._stop_tokens:
            return b""
        if self._opens_text:
            self._opens_text = False
            return data if special else self._vocabulary.opening_bytes(token)
        return data


def _merged(deltas: Iterable[ToolCallDelta]) -> list[ToolCallDelta]:
    calls = [list(same) for _, same in groupby(deltas, key=lambda delta: delta.index)]
    return [same[0]._replace(arguments="".join(delta.arguments for delta in same)) for same in calls]
