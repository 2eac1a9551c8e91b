"""Syntaxes in which a call's arguments are one JSON object."""

# ruff: noqa: RUF001 - DeepSeek's bars are full-width

import re
from collections.abc import Sequence

from pdserve_router.text.calls.syntax import NAME, CallSink, CallSyntax, around, is_name
from pdserve_router.text.chat import Escape, Tool, ToolCall, json_object, to_json
from pdserve_router.text.lark import Lark, literal
from pdserve_router.text.scanner import Scanner, Steps, discard

_USUAL_HEAD = re.compile(rf'\s*"name"\s*:\s*"({NAME})"\s*,\s*"(?:arguments|parameters)"\s*:\s*{{')
GRANITE_TOKEN = "<|tool_call|>"  # its template asks for this, though Granite 3.1 then writes a plain tag

_MISTRAL_ID = "/[A-Za-z0-9]{9}/"
_BRACE = re.compile("[{}]")


def arguments_grammar(lark: Lark, tool: Tool) -> str:
    return lark.json(tool.parameters, strict=tool.is_strict)


class _InJson(CallSyntax):
    _before_name = _after_name = _after_arguments = ""

    def _write_body(self, call: ToolCall, index: int, escape: Escape) -> str:
        arguments = escape(to_json(call.values))
        return self._before_name + escape(call.name) + self._after_name + arguments + self._after_arguments

    def _body_grammar(self, lark: Lark, tool: Tool) -> str:
        head = around(lark, self._before_name, tool.name, self._after_name)
        return f"{head} {arguments_grammar(lark, tool)} {lark.marker(self._after_arguments + self.call_end)}"


class Hermes(_InJson):
    """The syntax of Hermes and Qwen: an object with the name and the arguments, in tags."""

    call_start, call_end = "<tool_call>", "</tool_call>"
    gap = "\n"
    _before_name, _after_name, _after_arguments = '\n{"name": "', '", "arguments": ', "}\n"

    def _read_body(self, scanner: Scanner, sink: CallSink, tools: Sequence[Tool]) -> Steps[None]:
        if (yield from scanner.opens_with(["{"])):
            yield from self._read_object(scanner, sink, tools)
            yield from scanner.opens_with([self.call_end])

    def _read_object(self, scanner: Scanner, sink: CallSink, tools: Sequence[Tool]) -> Steps[None]:
        """From after its brace. With its keys in another order, it is held back until it is whole."""
        if head := (yield from scanner.match(_USUAL_HEAD, _BRACE)):
            if is_call := self._is_call(head[1], tools):
                sink.begin_call(head[1])
                sink.add_arguments("{")
            yield from scanner.rest_of_object(sink.add_arguments if is_call else discard)
            yield from scanner.rest_of_object(discard)
            return
        parts = ["{"]
        yield from scanner.rest_of_object(parts.append)
        whole = json_object("".join(parts)) or {}
        has_arguments = "arguments" in whole or "parameters" in whole
        if self._is_call(whole.get("name"), tools) and (has_arguments or not self.is_bare):
            arguments = whole.get("arguments", whole.get("parameters")) or {}
            sink.begin_call(whole["name"])
            sink.add_arguments(arguments if isinstance(arguments, str) else to_json(arguments))

    def _is_call(self, name: object, tools: Sequence[Tool]) -> bool:
        return is_name(name)


class Llama(Hermes):
    """Llama's syntax: an object with no tags, so only a known name tells it from an answer in JSON."""

    call_start, call_end = "{", ""
    is_single = is_bare = True
    _before_name, _after_name, _after_arguments = '"name": "', '", "parameters": ', "}"

    def _read_body(self, scanner: Scanner, sink: CallSink, tools: Sequence[Tool]) -> Steps[None]:
        return self._read_object(scanner, sink, tools)

    def _is_call(self, name: object, tools: Sequence[Tool]) -> bool:
        return any(name == tool.name for tool in tools)


class JsonList(Hermes):
    """Granite's syntax: a marker, and then a list of objects like Hermes'."""

    section_start, call_start, call_end, gap = "<tool_call>", "", "", ", "
    other_openers: tuple[str, ...] = (GRANITE_TOKEN,)
    _before_name, _after_arguments = '{"name": "', "}"

    def write(self, calls: Sequence[ToolCall], escape: Escape) -> str:
        written = (self.write_call(call, index, escape) for index, call in enumerate(calls))
        return f"{self.section_start}[{self.gap.join(written)}]"

    def read(self, scanner: Scanner, sink: CallSink, tools: Sequence[Tool]) -> Steps[None]:
        yield from scanner.opens_with(["["])
        while (yield from scanner.opens_with(["{"])):
            yield from self._read_object(scanner, sink, tools)
            yield from scanner.opens_with([","])
        yield from scanner.opens_with(["]"])

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, many: bool) -> str:
        body = self._any_body(lark, tools)
        more = f"({literal(self.gap)} {body})*" if many else ""
        return f'("[" | " [") {body} {more} "]"'


def _mistral_id(number: int) -> str:
    """Mistral's templates demand nine letters or digits."""
    return f"call{number:05d}"


class MistralList(JsonList):
    """The syntax of Mistral 7B and NeMo, in which each object ends with the call's id."""

    section_start, other_openers = "[TOOL_CALLS]", ()

    def call_id(self, call: ToolCall, number: int) -> str:
        return _mistral_id(number)

    def _write_body(self, call: ToolCall, index: int, escape: Escape) -> str:
        return f'{super()._write_body(call, index, escape)[:-1]}, "id": "{self.call_id(call, index)}"}}'

    def _body_grammar(self, lark: Lark, tool: Tool) -> str:
        head = around(lark, self._before_name, tool.name, self._after_name)
        with_id = literal(', "id": "'), _MISTRAL_ID, literal('"}')
        return f'{head} {arguments_grammar(lark, tool)} ("}}" | {" ".join(with_id)})'


class Mistral(_InJson):
    """Mistral's later syntax: the name, perhaps an id, and the arguments. Nothing ends a call."""

    call_start = "[TOOL_CALLS]"
    inner_markers = ("[CALL_ID]", "[ARGS]")

    def __init__(self, *, has_id: bool) -> None:
        self._has_id = has_id

    @property
    def settings(self) -> dict[str, str | bool]:
        return {"has_id": self._has_id}

    def call_id(self, call: ToolCall, number: int) -> str:
        return _mistral_id(number)

    def _write_body(self, call: ToolCall, index: int, escape: Escape) -> str:
        own_id = f"[CALL_ID]{self.call_id(call, index)}" * self._has_id
        return f"{escape(call.name)}{own_id}[ARGS]{escape(to_json(call.values))}"

    def _read_body(self, scanner: Scanner, sink: CallSink, tools: Sequence[Tool]) -> Steps[None]:
        head, marker = yield from scanner.collect(["{"])
        if marker and is_name(name := head.partition("[")[0].strip()):
            sink.begin_call(name)
            sink.add_arguments("{")
            yield from scanner.rest_of_object(sink.add_arguments)

    def _body_grammar(self, lark: Lark, tool: Tool) -> str:
        own_id = f"({lark.marker('[CALL_ID]')} {_MISTRAL_ID})?" * self._has_id
        return f"{literal(tool.name)} {own_id} {lark.marker('[ARGS]')} {arguments_grammar(lark, tool)}"


class _Headed(_InJson):
    """A syntax with a head that holds the name, and then the arguments."""

    _head: re.Pattern[str]

    def _read_body(self, scanner: Scanner, sink: CallSink, tools: Sequence[Tool]) -> Steps[None]:
        text, marker = yield from scanner.collect(["{", self.call_end])
        if marker and (head := self._head.fullmatch(text.strip())):
            sink.begin_call(head[1])
            sink.add_arguments("{" if marker == "{" else "{}")
            if marker == "{":
                yield from scanner.rest_of_object(sink.add_arguments)
        if marker == "{":
            yield from scanner.until([self.call_end], discard)


class DeepseekV31(_Headed):
    """DeepSeek V3.1's syntax: the name, a separator and the arguments."""

    section_start, section_end = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    call_start, call_end = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
    inner_markers = ("<｜tool▁sep｜>",)
    _after_name = "<｜tool▁sep｜>"
    _head = re.compile(rf"({NAME})\s*<｜tool▁sep｜>")


class DeepseekV3(DeepseekV31):
    """The syntax of DeepSeek V3 and R1, with the arguments in a Markdown code block."""

    _before_name, _after_name, _after_arguments = "function<｜tool▁sep｜>", "\n```json\n", "\n```"
    _head = re.compile(rf"function<｜tool▁sep｜>\s*({NAME})\s*(?:```(?:json)?\s*){{0,2}}")

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, many: bool) -> str:
        # A line break stands between its calls, but not next to the section's markers.
        body, start = self._any_body(lark, tools), lark.marker(self.call_start)
        more = f'("\\n" {start} {body})*' if many else ""
        return f"{start} {body} {more} {lark.marker(self.section_end)}"


class KimiK2(_Headed):
    """Kimi K2's syntax. The head is the call's id, `functions.NAME:NUMBER`, counted over the chat."""

    section_start, section_end = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    call_start, call_end = "<|tool_call_begin|>", "<|tool_call_end|>"
    inner_markers = ("<|tool_call_argument_begin|>",)
    ends_reasoning = True
    _head = re.compile(rf"(?:functions\.)?({NAME}):\d+\s*(?:<\|tool_call_argument_begin\|>)?")

    def call_id(self, call: ToolCall, number: int) -> str:
        return f"functions.{call.name}:{number}"

    def _write_body(self, call: ToolCall, index: int, escape: Escape) -> str:
        return escape(self.call_id(call, index)) + self.inner_markers[0] + escape(to_json(call.values))

    def _body_grammar(self, lark: Lark, tool: Tool) -> str:
        head = f"{around(lark, 'functions.', f'{tool.name}:', '')} /[0-9]{{1,5}}/"
        arguments = arguments_grammar(lark, tool)
        return f"{head} {lark.marker(self.inner_markers[0])} {arguments} {lark.marker(self.call_end)}"
