"""Reads a chat request's messages, tools and options into a `Chat`."""

import json
from typing import Annotated, TypeVar, get_args

import msgspec
from msgspec import Meta

from pdserve_router.errors import ApiError
from pdserve_router.protocols.openai.fields import unsupported
from pdserve_router.protocols.openai.schema import (
    ChatBody,
    DeclaredTool,
    EarlierCall,
    Effort,
    Function,
    Message,
    NamedTool,
    TokenizeBody,
)
from pdserve_router.text.chat import Chat, Option, Tool, ToolCall, Turn
from pdserve_router.text.template import THINKING_SWITCHES

Value = TypeVar("Value")

_OPTIONS = "chat_template_kwargs"
_ONLY_IF_EMPTY = ("annotations", "audio", "function_call", "refusal")


def read_chat(messages: list[Message], body: ChatBody | TokenizeBody) -> Chat:
    """Clients ask for thinking in several ways. A switch outranks what an effort implies."""
    options = {name: value for name, value in body.chat_template_kwargs.items() if value is not None}
    switches = [_switch(name, options.pop(name, None)) for name in THINKING_SWITCHES]
    thinking = _agreed("thinking", body.thinking.type == "enabled" if body.thinking else None, *switches)
    effort = _agreed(
        "reasoning_effort", body.reasoning_effort, _effort(options.pop("reasoning_effort", None))
    )
    if thinking is None and effort is not None:
        thinking = effort != "none"
    choice = body.tool_choice
    return Chat(
        [_turn(message) for message in messages],
        thinking,
        effort if thinking and effort != "none" else None,
        options,
        tools=[_tool(each) for each in body.tools],
        tool_choice="required" if isinstance(choice, NamedTool) else choice,
        named_tool=choice.function.name if isinstance(choice, NamedTool) else None,
    )


def _switch(name: str, value: Option | None) -> bool | None:
    if not isinstance(value, bool | None):
        raise ApiError(f"`{name}` must be true or false", param=_OPTIONS)
    return value


def _effort(value: Option | None) -> str | int | None:
    try:
        effort: str | int | None = msgspec.convert(value, Effort | Annotated[int, Meta(ge=1, le=100)] | None)
    except msgspec.ValidationError:
        names = ", ".join(get_args(Effort))
        raise ApiError(
            f"`reasoning_effort` must be from 1 to 100, or one of {names}", param=_OPTIONS
        ) from None
    return effort


def _agreed(what: str, *values: Value | None) -> Value | None:
    if len(given := {value for value in values if value is not None}) > 1:
        raise ApiError(f"{what} is given more than once, with different values", param=_OPTIONS)
    return given.pop() if given else None


def _tool(declared: DeclaredTool) -> Tool:
    try:
        msgspec.convert(declared.function, Function)
    except msgspec.ValidationError as error:
        raise ApiError(f"a tool's `function` is invalid: {error}", param="tools") from None
    return Tool(declared.function)


def _turn(message: Message) -> Turn:
    if message.role == "function":
        raise unsupported("the role `function` is not supported; use `tool`", "messages")
    for name in _ONLY_IF_EMPTY:
        if getattr(message, name) not in (None, [], ""):
            raise unsupported(f"`{name}` in a message is not supported", "messages")
    reasoning = message.reasoning_content or message.reasoning or ""
    if (reasoning or message.tool_calls) and message.role != "assistant":
        raise ApiError("only an assistant's message can have reasoning or tool calls", param="messages")
    if bool(message.tool_call_id) != (message.role == "tool"):
        raise ApiError("a message has a `tool_call_id` if and only if its role is `tool`", param="messages")
    role = "system" if message.role == "developer" else message.role
    calls = [_call(each) for each in message.tool_calls or ()]
    return Turn(role, _parts(message), message.name or "", reasoning, calls, message.tool_call_id or "")


def _call(call: EarlierCall) -> ToolCall:
    arguments = call.function.arguments
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall(call.id, call.function.name, text)


def _parts(message: Message) -> list[str]:
    if message.content is None:
        if message.tool_calls:
            return []
        raise ApiError("a message without tool calls needs `content`", param="messages")
    if isinstance(message.content, str):
        return [message.content]
    texts = []
    for part in message.content:
        if "image" in part.type:
            raise unsupported(
                "image input is not supported, even for a model that was trained on it", "messages"
            )
        if part.type != "text":
            raise unsupported(f"content of type {part.type[:64]!r} is not supported, only text", "messages")
        if part.text is None:
            raise ApiError("a content part of type 'text' needs `text`", param="messages")
        texts.append(part.text)
    return texts
