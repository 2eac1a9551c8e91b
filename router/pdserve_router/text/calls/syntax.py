"""Defines what all syntaxes of tool calls share: a run of calls, perhaps inside a section."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from pdserve_router.text.chat import Escape, Json, Tool, ToolCall
from pdserve_router.text.lark import Lark, literal, one_of
from pdserve_router.text.narrowing import narrowed
from pdserve_router.text.scanner import Scanner, Steps, discard
from pdserve_router.text.schemas import check_limits

NAME = r"[A-Za-z0-9_.:/-]{1,128}"

_DESCRIBE_KEYS = frozenset(
    {"$ref", "additionalProperties", "allOf", "anyOf", "const", "enum", "oneOf", "patternProperties"}
)


class CallSink(Protocol):
    """Receives tool calls as they are parsed."""

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None:
        """The next part of the call's JSON."""


class CallSyntax(ABC):
    """Writes a model's tool calls into a prompt, parses them from a reply, and builds their grammar."""

    section_start = ""
    call_start = ""
    call_end = ""
    section_end = ""
    other_openers: tuple[str, ...] = ()  # that are read too, and that no grammar allows
    inner_markers: tuple[str, ...] = ()
    gap = ""  # between calls, and between them and the section's markers
    lead = ""  # between the text and the calls
    is_single = False  # the model knows no parallel calls
    is_bare = False  # a call has no marker, so only a whole reply can be one
    ends_reasoning = False  # the model may start its calls without closing its reasoning

    @property
    def settings(self) -> dict[str, str | bool]:
        """The arguments from which the grammar's compiler, in another process, makes an equal one."""
        return {}

    @property
    def opener(self) -> str:
        return self.section_start or self.call_start

    @property
    def markers(self) -> list[str]:
        frame = (self.section_start, self.call_start, self.call_end, self.section_end)
        return [marker for marker in (*frame, *self.other_openers, *self.inner_markers) if marker]

    def call_id(self, call: ToolCall, number: int) -> str:
        """As a prompt must show it. `number` counts the conversation's calls."""
        return call.id

    def write(self, calls: Sequence[ToolCall], escape: Escape) -> str:
        written = [self.write_call(call, index, escape) for index, call in enumerate(calls)]
        return self.gap.join(filter(None, [self.section_start, *written, self.section_end]))

    def write_call(self, call: ToolCall, index: int, escape: Escape) -> str:
        return self.call_start + self._write_body(call, index, escape) + self.call_end

    def read(self, scanner: Scanner, sink: CallSink, tools: Sequence[Tool]) -> Steps[None]:
        """From after the opener."""
        if not self.section_start:
            yield from self._read_body(scanner, sink, tools)
            return
        while (yield from scanner.until([self.call_start, self.section_end], discard)) == self.call_start:
            yield from self._read_body(scanner, sink, tools)

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, many: bool) -> str:
        """From after the opener."""
        body = self._any_body(lark, tools)
        call = f"{lark.marker(self.gap + self.call_start)} {body}"
        first = call if self.section_start else body
        end = lark.marker(self.gap + self.section_end) if self.section_start else ""
        return lark.rule(f"{first} ({call})* {end}" if many else f"{first} {end}")

    def _any_body(self, lark: Lark, tools: Sequence[Tool]) -> str:
        bodies = []
        for tool in tools:
            with lark.attributed_to(f"the schema of tool {tool.name!r}", "tools"):
                enforced = Tool(tool.function | {"parameters": arguments_schema(tool)})
                bodies.append(lark.rule(self._body_grammar(lark, enforced)))
        return lark.rule(one_of(bodies))

    @abstractmethod
    def _write_body(self, call: ToolCall, index: int, escape: Escape) -> str:
        """What stands between `call_start` and `call_end`."""

    @abstractmethod
    def _read_body(self, scanner: Scanner, sink: CallSink, tools: Sequence[Tool]) -> Steps[None]:
        """From after `call_start`, through `call_end`."""

    @abstractmethod
    def _body_grammar(self, lark: Lark, tool: Tool) -> str:
        """From after `call_start`, through `call_end`."""


def arguments_schema(tool: Tool) -> Json:
    """Returns what a grammar holds a call to. A tool that declares no parameter takes none."""
    check_limits(tool.parameters)
    schema = narrowed(tool.parameters, strict=tool.is_strict)
    if (
        not any(schema.get(key) for key in ("required", "minProperties"))
        and not _DESCRIBE_KEYS & schema.keys()
    ):
        schema["additionalProperties"] = False
    return schema if "$ref" in schema else {"type": "object"} | schema


def is_name(text: object) -> bool:
    return isinstance(text, str) and re.fullmatch(NAME, text) is not None


def around(lark: Lark, before: str, text: str, after: str) -> str:
    """A client's text between two markers."""
    return f"{lark.marker(before)} {literal(text)} {lark.marker(after)}"
