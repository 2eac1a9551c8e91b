"""Syntaxes with a tag for each argument, in which a string is written as it is and the rest as JSON."""

# ruff: noqa: RUF001 - DeepSeek's bars are full-width

import json
import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from pdserve_router.text.calls.parameters import Parameter, declared_parameters, parameter_types
from pdserve_router.text.calls.syntax import NAME, CallSink, CallSyntax, around, is_name
from pdserve_router.text.chat import Escape, Tool, ToolCall, to_json
from pdserve_router.text.lark import Lark, literal, one_of
from pdserve_router.text.scanner import Scanner, Steps
from pdserve_router.text.schemas import TYPES, type_of

_STRING = frozenset({"string"})
_NOT_STRING = frozenset(TYPES) - _STRING
_PYTHON_VALUES = {"True": "true", "False": "false", "None": "null"}  # as Qwen's templates print them
_LINE_BREAK, _ANY_CHARACTER = re.compile("\n"), re.compile("(?s:.)")
_ANY_KEY = "/[A-Za-z0-9_.-]{1,128}/"


class _Argument(NamedTuple):
    key: str
    types: frozenset[str]  # that its value may have


class _Tagged(CallSyntax):
    _before_name = _after_name = _argument_start = _argument_end = ""
    _closing = ""  # between the last argument's gap and `call_end`
    _value_end = ""  # between a value and `_argument_end`

    @abstractmethod
    def _after_key(self, kind: str) -> str:
        """The marker between a key and a value of this type."""

    @abstractmethod
    def _read_name(self, scanner: Scanner) -> Steps[tuple[str, str | None]]:
        """The name, and the marker that follows its head."""

    @abstractmethod
    def _read_key(self, scanner: Scanner, tool: Tool | None) -> Steps[_Argument | None]:
        """Up to the value."""

    def _key(self, key: str) -> str:
        return key

    def _write_body(self, call: ToolCall, index: int, escape: Escape) -> str:
        arguments = [
            f"{self._argument_start}{escape(self._key(key))}{self._after_key(type_of(value))}"
            f"{escape(value if isinstance(value, str) else to_json(value))}"
            f"{self._value_end}{self._argument_end}{self.gap}"
            for key, value in call.values.items()
        ]
        return self._write_head(escape(call.name), index) + self.gap + "".join(arguments) + self._closing

    def _write_head(self, name: str, index: int) -> str:
        return self._before_name + name + self._after_name

    def _read_body(self, scanner: Scanner, sink: CallSink, tools: Sequence[Tool]) -> Steps[None]:
        name, marker = yield from self._read_name(scanner)
        if is_name(name):
            sink.begin_call(name)
            tool = next((tool for tool in tools if tool.name == name), None)
            yield from self._read_arguments(scanner, sink, tool, marker)

    def _read_arguments(
        self, scanner: Scanner, sink: CallSink, tool: Tool | None, marker: str | None
    ) -> Steps[None]:
        """A call that is cut short stays unclosed, so that it cannot pass for a whole one."""
        sink.add_arguments("{")
        comma = ""
        while marker == self._argument_start:
            if argument := (yield from self._read_key(scanner, tool)):
                sink.add_arguments(f"{comma}{to_json(argument.key)}: ")
                comma = ", "
                yield from self._read_value(scanner, sink, argument.types)
            _, marker = yield from scanner.collect([self._argument_start, self.call_end])
        if marker:
            sink.add_arguments("}")

    def _read_value(self, scanner: Scanner, sink: CallSink, types: frozenset[str]) -> Steps[None]:
        ends = [self._value_end + self._argument_end, self._argument_end]
        if types == _STRING:
            sink.add_arguments('"')
            if (yield from scanner.until(ends, lambda text: sink.add_arguments(to_json(text)[1:-1]))):
                sink.add_arguments('"')
            return
        text, marker = yield from scanner.collect(ends)
        if marker:
            if "string" not in types:
                text = _PYTHON_VALUES.get(text.strip(), text)
            sink.add_arguments(text.strip() if _stands_as_json(text, types) else to_json(text))

    def _body_grammar(self, lark: Lark, tool: Tool) -> str:
        arguments = [self._argument_grammar(lark, each) for each in declared_parameters(lark, tool)]
        # Where lines part the arguments, a call with none is written with an empty line.
        end = one_of(sorted({lark.marker(self.gap * n + self._closing + self.call_end) for n in (1, 2)}))
        return f"{self._head_grammar(lark, tool.name)} {' '.join(arguments)} {end}"

    def _head_grammar(self, lark: Lark, name: str) -> str:
        return around(lark, self._before_name, name, self._after_name)

    def _argument_grammar(self, lark: Lark, parameter: Parameter) -> str:
        values = []
        if parameter.text:
            ended = f"({parameter.text}) {literal(self._value_end)}" if self._value_end else parameter.text
            text = lark.text_then(self._argument_end, ended)
            values.append(f"{lark.marker(self._after_key('string'))} {text}")
        if parameter.json:
            heads = one_of(sorted({lark.marker(self._after_key(kind)) for kind in parameter.json_types}))
            values.append(f"{heads} {parameter.json} {lark.marker(self._value_end + self._argument_end)}")
        key = _ANY_KEY if parameter.key is None else literal(self._key(parameter.key))
        rule = lark.rule(f"{lark.marker(self.gap + self._argument_start)} {key} {one_of(values)}")
        return rule + parameter.repetition


def _stands_as_json(text: str, types: frozenset[str]) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)  # only the syntax: a grammar allows 1e999, for one
        kind = type_of(json.loads(text))
    except (msgspec.DecodeError, ValueError, RecursionError):
        return False
    return "string" not in types or kind in types - _STRING


class Dsml(_Tagged):
    """The syntax of DeepSeek V4 and V4.1, which differ in the names of their tags."""

    gap, lead = "\n", "\n\n"
    _before_name, _after_name = ' name="', '">'
    _HEAD = re.compile(rf'\s*name="({NAME})')
    _KEY = re.compile(r'(.*)" string="(true|false)', re.DOTALL)

    def __init__(self, section: str, call: str, argument: str) -> None:
        self.tags = section, call, argument
        self.section_start, self.section_end = f"<｜DSML｜{section}>", f"</｜DSML｜{section}>"
        self.call_start, self.call_end = f"<｜DSML｜{call}", f"</｜DSML｜{call}>"
        self._argument_start, self._argument_end = f'<｜DSML｜{argument} name="', f"</｜DSML｜{argument}>"
        self.inner_markers = (self._argument_start, self._argument_end)

    @property
    def settings(self) -> dict[str, str | bool]:
        return dict(zip(("section", "call", "argument"), self.tags, strict=True))

    def _after_key(self, kind: str) -> str:
        return f'" string="{to_json(kind == "string")}">'

    def _read_name(self, scanner: Scanner) -> Steps[tuple[str, str | None]]:
        text, _ = yield from scanner.collect([self._after_name])
        _, marker = yield from scanner.collect([self._argument_start, self.call_end])
        head = self._HEAD.fullmatch(text)
        return head[1] if head and marker else "", marker

    def _read_key(self, scanner: Scanner, tool: Tool | None) -> Steps[_Argument | None]:
        text, marker = yield from scanner.collect(['">'])
        if not (marker and (head := self._KEY.fullmatch(text))):
            return None
        return _Argument(head[1], _STRING if head[2] == "true" else _NOT_STRING)


class DsmlV41(Dsml):
    """V3.2 and V4.1 write an empty line in a call without arguments."""

    def _write_body(self, call: ToolCall, index: int, escape: Escape) -> str:
        return super()._write_body(call, index, escape) + ("" if call.values else self.gap)


DSML_V32 = DsmlV41("function_calls", "invoke", "parameter")


class _Named(_Tagged):
    """A syntax whose tags hold only names, so the tool's schema decides whether a value is a string."""

    gap = "\n"
    _head: re.Pattern[str]

    def _read_name(self, scanner: Scanner) -> Steps[tuple[str, str | None]]:
        text, marker = yield from scanner.collect([self._argument_start, self.call_end])
        head = self._head.match(text)
        return head[1] if head and marker else "", marker

    def _read_key(self, scanner: Scanner, tool: Tool | None) -> Steps[_Argument | None]:
        key, marker = yield from scanner.collect([self._after_key("string").removesuffix(self._value_end)])
        if self._value_end:
            yield from scanner.match(_LINE_BREAK, _ANY_CHARACTER)
        return _Argument(key, parameter_types(tool, key)) if marker else None


class QwenXml(_Named):
    """The syntax of Qwen3-Coder and Qwen3.5, in which each value has lines of its own."""

    call_start, call_end = "<tool_call>", "</tool_call>"
    _before_name, _after_name, _closing = "\n<function=", ">", "</function>\n"
    _argument_start, _value_end, _argument_end = "<parameter=", "\n", "</parameter>"
    inner_markers = (_argument_start, _value_end + _argument_end)
    _head = re.compile(rf"\s*<function=({NAME})>")

    def _after_key(self, kind: str) -> str:
        return ">\n"


class MiniMax(_Named):
    section_start, section_end = "<minimax:tool_call>", "</minimax:tool_call>"
    call_start, call_end = "<invoke", "</invoke>"
    _before_name, _after_name = ' name="', '">'
    _argument_start, _argument_end = '<parameter name="', "</parameter>"
    inner_markers = (_argument_start, _argument_end)
    _head = re.compile(rf'\s*name="?({NAME})"?>')

    def _after_key(self, kind: str) -> str:
        return '">'


class Glm(_Tagged):
    """GLM's syntax. It does not say whether a value is a string, so the tool's schema decides."""

    call_start, call_end = "<tool_call>", "</tool_call>"
    _argument_start, _argument_end = "<arg_key>", "</arg_value>"
    inner_markers = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def _after_key(self, kind: str) -> str:
        return "</arg_key><arg_value>"

    def _read_name(self, scanner: Scanner) -> Steps[tuple[str, str | None]]:
        text, marker = yield from scanner.collect([self._argument_start, self.call_end])
        return text.strip() if marker else "", marker

    def _read_key(self, scanner: Scanner, tool: Tool | None) -> Steps[_Argument | None]:
        key, _ = yield from scanner.collect(["</arg_key>"])
        if not (yield from scanner.opens_with(["<arg_value>"])):
            return None
        return _Argument(key.strip(), parameter_types(tool, key.strip()))


class Glm45(Glm):
    """GLM-4.5 and 4.6 put each tag on a line of its own."""

    gap = "\n"

    def _after_key(self, kind: str) -> str:
        return "</arg_key>\n<arg_value>"


class KimiK3(_Tagged):
    """Kimi K3's syntax, whose tags state each value's type."""

    section_start, section_end = "<|open|>tools<|sep|>", "<|close|>tools<|sep|>"
    call_start, call_end = "<|open|>call", "<|close|>call<|sep|>"
    _argument_start, _argument_end = '<|open|>argument key="', "<|close|>argument<|sep|>"
    inner_markers = (_argument_start, _argument_end)
    _JSON_START = "<|open|>json"  # all the arguments as one object, in place of their tags
    _HEAD = re.compile(rf' tool="({NAME})".*', re.DOTALL)
    _KEY = re.compile(r'([^"]*)"(?: type="(\w+)")?')

    def _key(self, key: str) -> str:
        return attribute(key)

    def _after_key(self, kind: str) -> str:
        return f'" type="{kind}"<|sep|>'

    def _write_head(self, name: str, index: int) -> str:
        return f' tool="{name}" index="{index + 1}"<|sep|>'

    def _head_grammar(self, lark: Lark, name: str) -> str:
        head = around(lark, ' tool="', name, '" index="')
        return " ".join([head, "/[1-9][0-9]{0,2}/", lark.marker('"<|sep|>')])

    def _read_name(self, scanner: Scanner) -> Steps[tuple[str, str | None]]:
        text, _ = yield from scanner.collect(["<|sep|>"])
        _, marker = yield from scanner.collect([self._argument_start, self._JSON_START, self.call_end])
        head = self._HEAD.fullmatch(text)
        return head[1] if head and marker else "", marker

    def _read_arguments(
        self, scanner: Scanner, sink: CallSink, tool: Tool | None, marker: str | None
    ) -> Steps[None]:
        if marker == self._JSON_START:
            yield from scanner.collect(["<|sep|>"])
            yield from scanner.until(["<|close|>json<|sep|>"], sink.add_arguments)
            yield from scanner.collect([self.call_end])
        else:
            yield from super()._read_arguments(scanner, sink, tool, marker)

    def _read_key(self, scanner: Scanner, tool: Tool | None) -> Steps[_Argument | None]:
        text, marker = yield from scanner.collect(["<|sep|>"])
        if not (marker and (head := self._KEY.fullmatch(text))):
            return None
        key = head[1].replace("&quot;", '"').replace("&amp;", "&")
        return _Argument(key, _STRING if head[2] in (None, "string") else _NOT_STRING)


def attribute(text: str) -> str:
    """As the value of an attribute in Kimi K3's tags."""
    return text.replace("&", "&amp;").replace('"', "&quot;")
