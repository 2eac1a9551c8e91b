"""Gemma 4's syntax: like JSON, but keys are bare, and a string stands unescaped between two markers."""

import re
from collections.abc import Sequence

from pdserve_router.text.calls.parameters import declared_keys, string_pattern
from pdserve_router.text.calls.syntax import CallSink, CallSyntax, is_name
from pdserve_router.text.chat import Escape, Json, Tool, ToolCall, to_json
from pdserve_router.text.lark import ANY_TEXT, Lark, literal, one_of
from pdserve_router.text.scanner import Scanner, Steps, discard
from pdserve_router.text.schemas import SchemaError, alternatives, listed_values, standalone

_QUOTE = '<|"|>'
_BARE_KEY = re.compile("[A-Za-z0-9_.-]{1,128}")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_DEPTHS = {"{": 1, "[": 1, "}": -1, "]": -1, ",": 0, ":": 0}
_MAX_OWN_DEPTH = 4
_BEYOND_ITEMS = frozenset({"contains", "if", "maxItems", "minItems", "not", "prefixItems", "uniqueItems"})


class Gemma4(CallSyntax):
    call_start, call_end = "<|tool_call>", "<tool_call|>"
    inner_markers = (_QUOTE,)

    def _write_body(self, call: ToolCall, index: int, escape: Escape) -> str:
        return f"call:{escape(call.name)}{_written(call.values, escape)}"

    def _read_body(self, scanner: Scanner, sink: CallSink, tools: Sequence[Tool]) -> Steps[None]:
        head, marker = yield from scanner.collect(["{", self.call_end])
        if marker and is_name(name := head.strip().removeprefix("call:")):
            sink.begin_call(name)
            sink.add_arguments("{" if marker == "{" else "{}")
            if marker == "{" and (yield from self._read_object(scanner, sink)):
                yield from scanner.until([self.call_end], discard)

    def _read_object(self, scanner: Scanner, sink: CallSink) -> Steps[bool]:
        """From after its brace, and says whether it was closed. Plain JSON is read too."""
        depth = 1
        while depth:
            text, marker = yield from scanner.collect([*_DEPTHS, _QUOTE, '"', self.call_end])
            if marker in (None, self.call_end):
                return False
            if bare := text.strip():
                value = "null" if bare == "None" else bare  # as the first templates wrote it
                sink.add_arguments(value if marker != ":" and _SCALAR.fullmatch(value) else to_json(bare))
            if marker in _DEPTHS:
                sink.add_arguments(marker if _DEPTHS[marker] else f"{marker} ")
                depth += _DEPTHS[marker]
                continue
            sink.add_arguments('"')
            if marker == '"':
                yield from scanner.rest_of_string(sink.add_arguments)
            elif (yield from scanner.until([_QUOTE], lambda part: sink.add_arguments(to_json(part)[1:-1]))):
                sink.add_arguments('"')
        return True

    def _body_grammar(self, lark: Lark, tool: Tool) -> str:
        arguments = _Values(lark, tool).members(tool.parameters, 0)
        return f"{literal(f'call:{tool.name}')} {arguments} {lark.marker(self.call_end)}"


def _written(value: object, escape: Escape) -> str:
    if isinstance(value, dict):
        keys = sorted(value, key=str.lower)
        return "{" + ",".join(f"{escape(key)}:{_written(value[key], escape)}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_written(each, escape) for each in value) + "]"
    return _QUOTE + escape(value) + _QUOTE if isinstance(value, str) else to_json(value)


class _Values:
    """Builds the grammar of one tool's values. What is too deep or intricate for it is written as JSON."""

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark = lark
        self._tool = tool
        self._rules: dict[tuple[str, int], str] = {}

    def members(self, schema: Json, depth: int) -> str:
        """Its keys are sorted, as in the model's template."""
        keys = sorted(
            declared_keys(schema, self._tool), key=lambda key: (key.name is None, str(key.name).lower())
        )
        first, later = "", ""  # the members from here on: when none came before them, and after one
        for name, repetition, member in reversed(keys):
            pair = self._lark.rule(f'{self._key(name)} ":" {self._value(member, depth + 1)}')
            later, after = self._lark.rule(f'("," {pair}){repetition} {later}'), later
            own = f"{pair} {later if repetition == '*' else after}"
            first = self._lark.rule(one_of([own, first or '""']) if repetition else own)
        return f'"{{" {first} "}}"'

    def _key(self, name: str | None) -> str:
        if name is None:
            return f"/{_BARE_KEY.pattern}/"
        quote = self._lark.marker(_QUOTE)
        return literal(name) if _BARE_KEY.fullmatch(name) else f"{quote} {literal(name)} {quote}"

    def _value(self, schema: object, depth: int) -> str:
        if (key := (to_json(schema), depth)) not in self._rules:
            self._rules[key] = self._lark.rule(one_of(self._forms(schema, depth)))
        return self._rules[key]

    def _forms(self, schema: object, depth: int) -> list[str]:
        lark, tool, forms, as_json = self._lark, self._tool, [], []
        if not (options := alternatives(schema, tool.parameters)):
            raise SchemaError("has a property that allows no value")
        for kind in sorted({kind for kind, _ in options}):
            schemas = [each for other, each in options if other == kind]
            if kind == "string":
                texts = [string_pattern(each, tool) for each in schemas]
                text = lark.text_then(_QUOTE, ANY_TEXT if ANY_TEXT in texts else one_of(texts))
                forms.append(f"{lark.marker(_QUOTE)} {text}")
            elif len(schemas) == 1 and (form := self._container(kind, schemas[0], depth)):
                forms.append(form)
            else:
                as_json.append(kind)
        if as_json:
            rest = standalone(schema, tool.parameters) | ({"type": as_json} if forms else {})
            forms.append(lark.json(rest, strict=tool.is_strict))
        return forms

    def _container(self, kind: str, schema: Json, depth: int) -> str | None:
        if depth > _MAX_OWN_DEPTH or listed_values(schema) is not None:
            return None
        try:
            if kind == "object":
                is_free = not schema.get("properties")
                return self.members({"additionalProperties": is_free} | schema, depth)
            if kind == "array" and not _BEYOND_ITEMS & schema.keys():
                item = self._value(schema.get("items", {}), depth + 1)
                return f'"[" ({item} ("," {item})*)? "]"'
        except SchemaError:
            pass
        return None
