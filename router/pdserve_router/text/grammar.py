"""Builds the grammar that holds a reply to its `response_format` and `tool_choice`."""

from pdserve_router.errors import ApiError
from pdserve_router.text.calls.syntax import CallSyntax
from pdserve_router.text.chat import Chat, JsonFormat
from pdserve_router.text.controls import Controls
from pdserve_router.text.lark import ANY_TEXT, Lark, literal, one_of
from pdserve_router.text.layout import Layout
from pdserve_router.text.schemas import check_limits

_LINE_BREAKS = r"/\n{1,2}/?"
_TEXT_THAT_IS_NO_OBJECT = r"/[ \t\r\n]*([^{ \t\r\n](?s:.*))?/"


def json_grammar(json_format: JsonFormat, controls: Controls) -> str:
    lark = Lark(controls, "response_format")
    return lark.finish(_json(lark, json_format))


def reply_grammar(chat: Chat, layout: Layout, controls: Controls) -> str | None:
    """None if the reply is free: it need not be JSON or a call, and no tool is strict."""
    calls = layout.calls if chat.callable_tools else None
    must_call = chat.tool_choice == "required"
    if not (must_call or chat.json_format or any(tool.is_strict for tool in chat.callable_tools)):
        return None
    lark, envelope = Lark(controls, "tools" if calls else "response_format"), layout.envelope
    text_end = lark.marker(envelope.text_end)
    answers = [f"{_json(lark, chat.json_format)} {text_end}"] if chat.json_format and not must_call else []
    if calls:
        rest = calls.grammar(lark, layout.tools, many=layout.max_calls != 1)
        if not (must_call or chat.json_format):
            answers += _text_and_calls(lark, calls, rest, envelope.text_end)
        elif answers and calls.is_bare:
            raise ApiError(
                "this model's tool calls cannot be told from a JSON reply, so with `response_format`, "
                "`tool_choice` must not be `auto`",
                param="tool_choice",
            )
        else:
            lead = "" if layout.thinking == "begun" else literal(calls.lead)
            answers.append(f"{text_end} {lead} {lark.marker(calls.opener)} {rest}")
    return lark.finish(f"{_thinking(lark, layout)} {one_of(answers)} {lark.marker(envelope.reply_end)}")


def _json(lark: Lark, json_format: JsonFormat) -> str:
    schema = {"type": "object"} if json_format.schema is None else json_format.schema
    with lark.attributed_to("the schema of `response_format`", "response_format"):
        check_limits(schema)
        return lark.json(schema, strict=True)


def _thinking(lark: Lark, layout: Layout) -> str:
    if not layout.may_reason:
        return ""
    envelope = layout.envelope
    after = lark.marker(envelope.text_start) if envelope.text_start else _LINE_BREAKS
    section = f"{lark.text_then(envelope.think_end)} {after}"
    return section if layout.thinking == "begun" else f"({lark.marker(envelope.think_start)} {section})?"


def _text_and_calls(lark: Lark, calls: CallSyntax, rest: str, text_end: str) -> list[str]:
    if text_end:
        return [f"{lark.text_then(text_end)} ({lark.marker(calls.opener)} {rest})?"]
    if calls.is_bare:
        return [_TEXT_THAT_IS_NO_OBJECT, f"{lark.marker(calls.opener)} {rest}"]
    return [ANY_TEXT, f"{lark.text_then(calls.opener)} {rest}"]
