"""Harmony, the format of gpt-oss. A reply is a run of messages, and each one's header says what it is."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pdserve_router.text.calls.in_json import arguments_grammar
from pdserve_router.text.calls.syntax import NAME, CallSink, CallSyntax
from pdserve_router.text.chat import Escape, Tool, ToolCall, to_json
from pdserve_router.text.lark import Lark, literal, one_of
from pdserve_router.text.scanner import Scanner, Steps

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CONSTRAIN, _FUNCTIONS = "<|constrain|>", "functions."
HEADER_STARTS = (START, CHANNEL, f"to={_FUNCTIONS}")
MESSAGE_ENDS = (END, "<|call|>", "<|return|>")
MARKERS = (START, CHANNEL, _CONSTRAIN, MESSAGE, *MESSAGE_ENDS)

_RECIPIENT = re.compile(rf"\bto=({NAME})")


class Header(NamedTuple):
    function: str | None  # that the message calls
    is_reasoning: bool

    @staticmethod
    def of(text: str, tools: Sequence[Tool]) -> "Header":
        """A message to a tool that was never offered, such as the browser, counts as reasoning."""
        if not (match := _RECIPIENT.search(text)):
            return Header(None, f"{CHANNEL}analysis" in text)
        is_call = match[1].startswith(_FUNCTIONS) or any(tool.name == match[1] for tool in tools)
        return Header(match[1].removeprefix(_FUNCTIONS), False) if is_call else Header(None, True)


class Harmony(CallSyntax):
    """A call is a message to a function, which the header names before or after the channel."""

    is_single = True

    def _write_body(self, call: ToolCall, index: int, escape: Escape) -> str:
        header = f" to={_FUNCTIONS}{escape(call.name)}{CHANNEL}commentary json"
        return header + MESSAGE + escape(to_json(call.values))

    def _read_body(self, scanner: Scanner, sink: CallSink, tools: Sequence[Tool]) -> Steps[None]:
        """From after the header."""
        yield from scanner.until(MESSAGE_ENDS, sink.add_arguments)

    def _body_grammar(self, lark: Lark, tool: Tool) -> str:
        recipient, channel = literal(f" to={_FUNCTIONS}{tool.name}"), lark.marker(f"{CHANNEL}commentary")
        kinds = one_of(lark.marker(f" {mark}json{MESSAGE}") for mark in ("", _CONSTRAIN))
        orders = one_of([f"{recipient} {channel}", f"{channel} {recipient}"])
        return f"{orders} {kinds} {arguments_grammar(lark, tool)}"
