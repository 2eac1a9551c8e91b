"""Reads a chat request's messages, tools and options into a `Chat`."""

import json
from dataclasses import replace
from typing import Annotated, TypeVar, get_args

import msgspec
from msgspec import Meta

from pdserve_router.errors import ApiError
from pdserve_router.protocols.conversation import image_part, with_verbosity
from pdserve_router.protocols.openai.fields import unsupported
from pdserve_router.protocols.openai.schema import (
    REASONING_PARTS,
    TEXT_PARTS,
    ChatBody,
    ChosenTools,
    DeclaredTool,
    EarlierCall,
    Effort,
    Function,
    ImageUrl,
    Message,
    NamedTool,
    TokenizeBody,
)
from pdserve_router.text.calls.custom import custom_call, custom_tool
from pdserve_router.text.chat import Chat, Option, Tool, ToolCall, Turn
from pdserve_router.text.template import THINKING_SWITCHES
from pdserve_router.text.tools import allowing

Value = TypeVar("Value")

_OPTIONS = "chat_template_kwargs"
_ONLY_IF_EMPTY = ("audio", "function_call")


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
    if body.add_generation_prompt == body.continue_final_message:
        raise unsupported(
            "`add_generation_prompt` must be the opposite of `continue_final_message`, or left out",
            "add_generation_prompt",
        )
    choice = body.tool_choice
    chat = Chat(
        with_verbosity([_turn(message, at) for at, message in enumerate(messages)], body.verbosity),
        thinking,
        effort if thinking and effort != "none" else None,
        options,
        tools=[_tool(each) for each in body.tools],
        tool_choice="auto" if isinstance(choice, ChosenTools) else choice,
        continues=body.continue_final_message,
    )
    return _with_chosen(chat, choice) if isinstance(choice, ChosenTools) else chat


def _with_chosen(chat: Chat, choice: ChosenTools) -> Chat:
    if choice.function or choice.custom or not (allowed := choice.allowed_tools):
        return replace(chat, tool_choice="required", named_tool=_name(choice))
    return allowing(chat, set(map(_name, allowed.tools)), allowed.mode)


def _name(tool: NamedTool) -> str:
    if not (named := tool.function or tool.custom):
        raise ApiError("`tool_choice` needs a `function`, `custom` or `allowed_tools`", param="tool_choice")
    return named.name


def _switch(name: str, value: Option | None) -> bool | None:
    if not isinstance(value, bool | None):
        raise ApiError(f"`{name}` must be true or false", param=_OPTIONS)
    return value


def _effort(value: Option | None) -> str | int | None:
    if value is None:
        return None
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
    if custom := declared.custom:
        grammar = custom.format.grammar if custom.format else None
        if custom.format and (custom.format.type == "grammar") != (grammar is not None):
            raise ApiError("a tool's `grammar` and `type: grammar` go together", param="tools")
        syntax, definition = (grammar.syntax, grammar.definition) if grammar else (None, None)
        return custom_tool(custom.name, custom.description, syntax, definition)
    if declared.function is None:
        raise ApiError("a tool needs a `function` or `custom`", param="tools")
    try:
        msgspec.convert(declared.function, Function)
    except msgspec.ValidationError as error:
        raise ApiError(f"a tool's `function` is invalid: {error}", param="tools") from None
    return Tool(declared.function)


def _turn(message: Message, index: int) -> Turn:
    if message.role == "function":
        raise unsupported("the role `function` is not supported; use `tool`", "messages")
    for name in _ONLY_IF_EMPTY:
        if getattr(message, name):
            raise unsupported(f"`{name}` in a message is not supported", "messages")
    texts, thoughts = _parts(message, index)
    if message.role == "assistant":
        reasoning = message.reasoning if isinstance(message.reasoning, str) else ""
        reasoning = message.reasoning_content or reasoning or "".join(thoughts)
        calls = [_call(each) for each in message.tool_calls or ()]
        texts = texts or ([message.refusal] if message.refusal else [] if calls else [""])
        return Turn("assistant", texts, message.name or "", reasoning, calls)
    if message.tool_calls:
        raise ApiError("only an assistant's message can have tool calls", param="messages")
    if message.role == "tool":
        return Turn("tool", texts or [""], message.name or "", tool_call_id=message.tool_call_id or "")
    if message.content is None:
        raise ApiError(f"a message with the role `{message.role}` needs `content`", param="messages")
    return Turn("system" if message.role == "developer" else message.role, texts, message.name or "")


def _call(call: EarlierCall) -> ToolCall:
    if call.custom:
        return custom_call(call.id or "", call.custom.name, call.custom.input)
    if call.function is None:
        raise ApiError("a tool call needs a `function` or `custom`", param="messages")
    arguments = call.function.arguments
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)
    return ToolCall(call.id or "", call.function.name, text)


def _parts(message: Message, index: int) -> tuple[list[str], list[str]]:
    """Returns the texts and images of a message's content, and the reasoning in it."""
    if isinstance(message.content, str):
        return [message.content], []
    texts, thoughts = [], []
    for at, part in enumerate(message.content or ()):
        if isinstance(part, str):
            texts.append(part)
        elif part.type in TEXT_PARTS or part.type == "refusal":
            if (text := part.refusal if part.type == "refusal" else part.text) is None:
                raise ApiError(f"a content part of type {part.type!r} has no text", param="messages")
            texts.append(text)
        elif part.type in REASONING_PARTS and message.role == "assistant":
            thoughts.append(part.thinking or part.reasoning or part.text or "")
        elif part.type in ("image_url", "input_image"):
            url = part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url
            texts.append(image_part(url, f"messages[{index}].content[{at}]"))
        else:
            raise unsupported(
                f"content of type {part.type[:64]!r} is not supported, only text and `image_url`", "messages"
            )
    return texts, thoughts
