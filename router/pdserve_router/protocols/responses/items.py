"""Reads a request's `instructions` and `input` into turns."""

from pdserve_router.errors import ApiError
from pdserve_router.protocols.conversation import Conversation, announcement, image_part
from pdserve_router.protocols.openai.fields import unsupported
from pdserve_router.protocols.responses.schema import InputItem, InputPart, ResponseBody
from pdserve_router.protocols.responses.tools import TOOL_SEARCH, Toolbox, flat_name
from pdserve_router.text.calls.custom import custom_call
from pdserve_router.text.chat import ToolCall, Turn, to_json

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")


def read_turns(body: ResponseBody, toolbox: Toolbox) -> list[Turn]:
    """Also adds the tools that items load to the toolbox."""
    conversation = Conversation("input")
    conversation.add_text("system", body.instructions or "")
    items = [InputItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    is_opening = True
    for at, item in enumerate(items):
        is_opening &= item.role in ("system", "developer")
        if is_opening and item.type == "additional_tools":
            toolbox.declare(item.tools or [])
        else:
            _add(item, f"input[{at}]", conversation, toolbox)
    return conversation.turns()


def _add(item: InputItem, name: str, conversation: Conversation, toolbox: Toolbox) -> None:
    call_id = item.call_id or ""
    match item.type or ("message" if item.role or item.content is not None else "item_reference"):
        case "message":
            if item.role is None or item.content is None:
                raise ApiError("a message needs a `role` and `content`", param="input")
            for text in _parts(item.content, f"{name}.content"):
                conversation.add_text("system" if item.role == "developer" else item.role, text)
        case "reasoning":
            conversation.add_reasoning("\n".join(_texts(item.content) or _texts(item.summary)))
        case "function_call":
            conversation.add_call(ToolCall(call_id, _name(item), _arguments(item)))
        case "custom_tool_call":
            conversation.add_call(custom_call(call_id, _name(item), item.input or ""))
        case "function_call_output" | "custom_tool_call_output":
            conversation.add_result(call_id, _parts(item.output, f"{name}.output"))
        case "tool_search_call":
            conversation.add_call(ToolCall(call_id, TOOL_SEARCH, _arguments(item)))
        case "tool_search_output":
            found = toolbox.load(item.tools or [])
            conversation.add_result(call_id, list(map(announcement, found)) or ["No tool was found."])
        case "additional_tools":
            for tool in toolbox.load(item.tools or []):
                conversation.add_text("system", announcement(tool))
        case "item_reference":
            raise unsupported("this server stores no items, so send each whole and not by its id", "input")
        case other:
            raise unsupported(f"items of type {other[:64]!r} are not supported", "input")


def _name(item: InputItem) -> str:
    if not item.name:
        raise ApiError("a tool call needs a `name`", param="input")
    return flat_name(item.namespace, item.name)


def _arguments(item: InputItem) -> str:
    return item.arguments if isinstance(item.arguments, str) else to_json(item.arguments or {})


def _parts(content: str | list[InputPart] | None, name: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [
        image_part(part.image_url, f"{name}[{at}]") if part.type == "input_image" else _text(part)
        for at, part in enumerate(content or ())
    ]


def _texts(content: str | list[InputPart] | None) -> list[str]:
    return [content] if isinstance(content, str) else [_text(part) for part in content or ()]


def _text(part: InputPart) -> str:
    if part.type not in _TEXT_PARTS:
        raise unsupported(f"content of type {part.type[:64]!r} is not supported here", "input")
    if (text := part.refusal if part.type == "refusal" else part.text) is None:
        raise ApiError(f"a content part of type {part.type!r} has no text", param="input")
    return text
