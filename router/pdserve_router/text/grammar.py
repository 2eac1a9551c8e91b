"""Builds the grammar that holds a reply to its `response_format` and `tool_choice`."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from pdserve_router.errors import ApiError
from pdserve_router.text.calls.syntax import CallSyntax, arguments_schema
from pdserve_router.text.chat import Chat, Json, JsonFormat, Tool
from pdserve_router.text.controls import Controls
from pdserve_router.text.lark import ANY_TEXT, Lark, literal, one_of
from pdserve_router.text.layout import Envelope, Layout
from pdserve_router.text.narrowing import narrowed
from pdserve_router.text.patterns import pattern_expression
from pdserve_router.text.schemas import check_limits, moved

_LINE_BREAKS = r"/\n{1,2}/?"
_TEXT_THAT_IS_NO_OBJECT = r"/[ \t\r\n]*([^{ \t\r\n](?s:.*))?/"


def needs_grammar(chat: Chat) -> bool:
    """False if the reply is free: it need not have a form or be a call, and no tool is strict."""
    is_bound = chat.tool_choice == "required" or chat.constraint is not None
    return is_bound or any(tool.is_strict for tool in chat.callable_tools)


def reply_grammar(chat: Chat, layout: Layout, controls: Controls) -> str:
    try:
        return _reply_grammar(chat, layout, controls)
    except ApiError:
        if all(tool.is_strict for tool in layout.tools):
            raise
    tools = [tool if tool.is_strict else _enforceable(tool, layout, controls) for tool in layout.tools]
    return _reply_grammar(chat, replace(layout, tools=tools), controls)


def _enforceable(tool: Tool, layout: Layout, controls: Controls) -> Tool:
    """Returns the tool, or if its schema cannot be enforced, one with only the names and types in it."""
    assert layout.calls is not None
    with contextlib.suppress(ApiError):
        lark = Lark(controls, "tools")
        lark.finish(layout.calls.grammar(lark, [tool], many=False))
        return tool
    declared = tool.parameters.get("properties")
    properties = {
        key: {"type": schema["type"]} if isinstance(schema, dict) and "type" in schema else {}
        for key, schema in (declared.items() if isinstance(declared, dict) else ())
    }
    listed = tool.parameters.get("required")
    required = [key for key in properties if isinstance(listed, list) and key in listed]
    plain = {"properties": properties, "required": required, "additionalProperties": not properties}
    return Tool(tool.function | {"parameters": plain})


def _reply_grammar(chat: Chat, layout: Layout, controls: Controls) -> str:
    calls = layout.calls if chat.callable_tools else None
    form = None if chat.tool_choice == "required" else chat.constraint
    lark, envelope = Lark(controls, "tools" if calls or not form else form.param), layout.envelope
    start, text_end, answers = lark.marker(envelope.answer_start), lark.marker(envelope.text_end), []
    if isinstance(form, JsonFormat):
        with lark.attributed_to(f"the schema of `{form.param}`", form.param):
            schema = {"type": "object"} if form.schema is None else form.schema
            check_limits(schema)
            schema = narrowed(schema, strict=True)
            if calls and calls.is_bare:
                schema, calls = _or_bare_call(lark, schema, layout.tools), None
            answers.append(f"{start} {lark.json(schema, strict=True)} {text_end}")
    elif form is not None:
        if calls and calls.is_bare:
            raise ApiError(f"this model's tool calls cannot be told from `{form.param}`", param=form.param)
        answers.append(f"{start} {pattern_expression(lark, form)} {text_end}")
    if calls:
        rest = calls.grammar(lark, layout.tools, many=layout.max_calls != 1)
        if chat.tool_choice == "auto" and form is None:
            answers += _text_and_calls(lark, calls, rest, envelope)
        else:
            lead = "" if layout.thinking == "begun" else literal(calls.lead)
            answers.append(f"{text_end} {lead} {lark.marker(calls.opener)} {rest}")
    return lark.finish(f"{_thinking(lark, layout)} {one_of(answers)} {lark.marker(envelope.reply_end)}")


def _or_bare_call(lark: Lark, schema: Json, tools: Sequence[Tool]) -> Json:
    """Makes one schema of a reply and the calls. The lexer could not tell two rules that begin alike."""
    definitions, options = {"reply": moved(schema, "reply")}, list[Json]([{"$ref": "#/$defs/reply"}])
    for index, tool in enumerate(tools):
        with lark.attributed_to(f"the schema of tool {tool.name!r}", "tools"):
            definitions[f"tool{index}"] = moved(arguments_schema(tool), f"tool{index}")
        call = {"name": {"const": tool.name}, "parameters": {"$ref": f"#/$defs/tool{index}"}}
        options.append(
            {"type": "object", "properties": call, "required": [*call], "additionalProperties": False}
        )
    return {"anyOf": options, "$defs": definitions}


def _thinking(lark: Lark, layout: Layout) -> str:
    if not layout.may_reason:
        return ""
    envelope = layout.envelope
    after = lark.marker(envelope.text_start) if envelope.text_start else _LINE_BREAKS
    section = f"{lark.text_then(envelope.think_end)} {after}"
    return section if layout.thinking == "begun" else f"({lark.marker(envelope.think_start)} {section})?"


def _text_and_calls(lark: Lark, calls: CallSyntax, rest: str, envelope: Envelope) -> list[str]:
    if envelope.answer_start:
        return [f"{lark.marker(envelope.answer_start)} {ANY_TEXT}", rest]
    if envelope.text_end:
        return [f"{lark.text_then(envelope.text_end)} ({lark.marker(calls.opener)} {rest})?"]
    if calls.is_bare:
        return [_TEXT_THAT_IS_NO_OBJECT, f"{lark.marker(calls.opener)} {rest}"]
    return [ANY_TEXT, f"{lark.text_then(calls.opener)} {rest}"]
