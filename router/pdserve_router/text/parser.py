"""Splits a reply into reasoning, text and tool calls, as it arrives."""

import secrets
from typing import NamedTuple

from pdserve_router.text.calls import harmony
from pdserve_router.text.calls.custom import CustomInput
from pdserve_router.text.chat import json_object
from pdserve_router.text.controls import Controls
from pdserve_router.text.layout import HARMONY, Layout
from pdserve_router.text.scanner import Scanner, Steps


class Reasoning(NamedTuple):
    text: str


class ToolCallDelta(NamedTuple):
    """The next part of a tool call. Only a call's first delta has its id and name."""

    index: int  # type: ignore[assignment]  # OpenAI's word, which hides the method of tuples
    id: str
    name: str
    arguments: str
    is_custom: bool = False  # then `arguments` is plain text


Part = Reasoning | ToolCallDelta | str


class ReplyParser:
    """Parses reasoning and tool calls out of a reply's text.

    Markup that does not lead to a call's name is given back as text, so nothing is lost.
    """

    def __init__(self, layout: Layout, controls: Controls) -> None:
        self.is_reasoning = layout.thinking == "begun"
        self.calls = 0  # how many have been reported
        self.ends_in_call = False  # whether the reply ended inside the arguments of one
        self._is_in_call = False
        self._arguments: list[str] = []  # of the latest call
        self._custom: CustomInput | None = None  # while in a call of a custom tool
        self._layout = layout
        self._controls = controls
        self._scanner = Scanner(controls)
        self._parts: list[Part] = []
        self._drops_call = False
        self._reads_calls = False
        self._steps = self._messages() if layout.envelope == HARMONY else self._reply()

    def push(self, text: str, *, final: bool = False) -> list[Part]:
        """`text` has `CONTROL_PREFIX` before each control token. Returns what has become certain."""
        self._scanner.add(text, final=False)
        next(self._steps, None)
        if final:
            was_in_call = self._is_in_call
            self._scanner.add("", final=True)
            next(self._steps, None)
            self.ends_in_call = was_in_call and json_object("".join(self._arguments)) is None
        parts, self._parts = self._parts, []
        return parts

    @property
    def is_in_marker(self) -> bool:
        return self._scanner.holds_control

    def passes(self, text: str) -> bool:
        """Whether `push` would return all of the text, as reasoning or as text, and change nothing."""
        openings = self._scanner.openings
        return openings is not None and not self._reads_calls and openings.isdisjoint(text)

    def begin_call(self, name: str) -> None:
        self._end_call()
        self._scanner.consumed = None
        self._drops_call = self.calls == self._layout.max_calls
        if not self._drops_call:
            is_custom = any(tool.is_custom and tool.name == name for tool in self._layout.tools)
            self._custom = CustomInput() if is_custom else None
            self._parts.append(
                ToolCallDelta(self.calls, f"call_{secrets.token_hex(12)}", name, "", is_custom)
            )
            self.calls += 1
            self._is_in_call, self._arguments = True, []

    def add_arguments(self, text: str) -> None:
        if text and not self._drops_call:
            self._report(self._custom.push(text) if self._custom else text)
            self._arguments.append(text)

    def _end_call(self) -> None:
        if self._custom:
            self._report(self._custom.release())
            self._custom = None

    def _report(self, arguments: str) -> None:
        if arguments:
            self._parts.append(ToolCallDelta(self.calls - 1, "", "", arguments, self._custom is not None))

    def _add_text(self, text: str) -> None:
        self._parts.append(text)

    def _add_reasoning(self, text: str) -> None:
        self._parts.append(Reasoning(text))

    def _reply(self) -> Steps[None]:
        layout, scanner, calls = self._layout, self._scanner, self._layout.calls
        if layout.thinking == "optional":
            self.is_reasoning = (yield from scanner.opens_with([layout.envelope.think_start])) is not None
        if self.is_reasoning:
            yield from self._reasoning()
        silent = layout.envelope.around_text
        at_start = [*silent, calls.opener, *calls.other_openers] if calls else silent
        within_text = silent if layout.is_json or (calls and calls.is_bare) else at_start
        gap = "\n" if within_text and not silent else ""
        while marker := (yield from scanner.opens_with(at_start)) or (
            yield from scanner.until(within_text, self._add_text, gap)
        ):
            if marker not in silent:
                yield from self._calls()

    def _messages(self) -> Steps[None]:
        """Reads a reply in Harmony. One that continues a message begins without a header."""
        scanner, layout = self._scanner, self._layout
        if not (text := (yield from scanner.opens_with(harmony.HEADER_STARTS)) or ""):
            yield from scanner.until(harmony.MESSAGE_ENDS, self._add_text)
        while True:
            self._reads_calls = True
            rest, marker = yield from scanner.collect([harmony.MESSAGE])
            if not marker:
                return
            header, text = harmony.Header.of(text + rest, layout.tools), ""
            if header.function and layout.calls:
                self.begin_call(header.function)
                yield from layout.calls.read(scanner, self, layout.tools)
                self._end_call()
                self._is_in_call = False
                continue
            self._reads_calls = False
            if header.is_reasoning and not layout.may_reason:
                self._add_text(HARMONY.think_start)
                if (yield from scanner.until(harmony.MESSAGE_ENDS, self._add_text)):
                    self._add_text(HARMONY.think_end)
                continue
            self.is_reasoning = header.is_reasoning
            emit = self._add_reasoning if header.is_reasoning else self._add_text
            yield from scanner.until(harmony.MESSAGE_ENDS, emit)
            self.is_reasoning = False

    def _reasoning(self) -> Steps[None]:
        """Line breaks around it are dropped."""
        scanner, calls, end = self._scanner, self._layout.calls, self._layout.envelope.think_end
        # Only a control token can: a grammar lets reasoning hold any text.
        may_end = calls and calls.ends_reasoning and calls.opener in self._controls.ids
        ends = [end, calls.opener] if calls and may_end else [end]
        yield from scanner.skip("\n")
        marker = yield from scanner.until(ends, self._add_reasoning, "\n")
        self.is_reasoning = False
        yield from (scanner.skip("\n") if marker in (end, None) else self._calls())

    def _calls(self) -> Steps[None]:
        scanner, syntax = self._scanner, self._layout.calls
        assert syntax is not None
        scanner.consumed = [scanner.last_marker]
        self._reads_calls = True
        yield from syntax.read(scanner, self, self._layout.tools)
        self._end_call()
        self._is_in_call = self._reads_calls = False
        consumed, scanner.consumed = scanner.consumed, None
        if consumed is None:
            yield from scanner.skip("\n ;" if syntax.is_bare else "\n ")
        else:
            self._add_text("".join(consumed))
