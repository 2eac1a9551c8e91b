"""Reads a request's `system` and `messages` into turns."""

from collections.abc import Iterator

from pdserve_router.errors import ApiError
from pdserve_router.protocols.anthropic.schema import CountBody, DocumentSource, InputBlock
from pdserve_router.protocols.anthropic.signatures import omitted_thinking
from pdserve_router.protocols.anthropic.tools import Toolbox
from pdserve_router.protocols.conversation import Conversation, image_part
from pdserve_router.protocols.openai.fields import unsupported
from pdserve_router.text.chat import ToolCall, Turn, to_json

# Claude Code opens its system prompt with this line. It varies, so it would void the cached prefix.
_BILLING_HEADER = "x-anthropic-billing-header"
_ROLE_OF_BLOCK = {"tool_use": "assistant", "thinking": "assistant", "tool_result": "user"}


def read_turns(body: CountBody, toolbox: Toolbox) -> list[Turn]:
    """A message with the role `system` stays where it is, for the cached prefix's sake."""
    conversation = Conversation("messages")
    for text in _texts(body.system, "system", toolbox):
        conversation.add_text("system", text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text)
    last_user = max((at for at, message in enumerate(body.messages) if message.role == "user"), default=-1)
    for at, message in enumerate(body.messages):
        if message.role == "system" and message.clear_at == "next_user_message" and at < last_user:
            continue
        for index, block in enumerate(_blocks(message.content)):
            _add(block, f"messages[{at}].content[{index}]", message.role, conversation, toolbox)
    return conversation.turns()


def _add(block: InputBlock, name: str, role: str, conversation: Conversation, toolbox: Toolbox) -> None:
    if (wanted := _ROLE_OF_BLOCK.get(block.type, role)) != role:
        raise ApiError(f"a `{block.type}` block belongs in a message of the {wanted}", param="messages")
    match block.type:
        case "tool_use":
            if not block.name:
                raise ApiError("a `tool_use` block needs a `name`", param="messages")
            conversation.add_call(ToolCall(block.id or "", block.name, to_json(block.input or {})))
        case "tool_result":
            texts = list(_texts(block.content, f"{name}.content", toolbox))
            conversation.add_result(
                block.tool_use_id or "", ["The call failed.", *texts] if block.is_error else texts
            )
        case "thinking":
            conversation.add_reasoning(block.thinking or omitted_thinking(block.signature))
        case "redacted_thinking":
            pass  # only its own server can read it
        case _:
            for text in _parts(block, name, toolbox):
                conversation.add_text(role, text)


def _blocks(content: str | list[InputBlock] | None) -> list[InputBlock]:
    return [InputBlock("text", content)] if isinstance(content, str) else content or []


def _texts(content: str | list[InputBlock] | None, name: str, toolbox: Toolbox) -> Iterator[str]:
    for at, block in enumerate(_blocks(content)):
        yield from _parts(block, f"{name}[{at}]", toolbox)


def _parts(block: InputBlock, name: str, toolbox: Toolbox) -> Iterator[str]:
    match block:
        case InputBlock(type="text", text=str(text)):
            yield text
        case InputBlock(type="image", source=DocumentSource(type="base64", data=str(data))):
            yield image_part(f"data:;base64,{data}", name)
        case InputBlock(type="image", source=source):
            yield image_part(source.url if isinstance(source, DocumentSource) else None, name)
        case InputBlock(type="tool_reference"):
            yield toolbox.announce(block.tool_name)
        case InputBlock(type="tool_addition", tool=change) if change:
            yield toolbox.add(change)
        case InputBlock(type="tool_removal", tool=change) if change:
            yield f"You can no longer call the tool {to_json(change.name)}."
        case InputBlock(type="document", source=DocumentSource(type="text" | "content") as source):
            yield from filter(None, [block.title, block.context, source.data])
            yield from _texts(source.content, f"{name}.source.content", toolbox)
        case InputBlock(type="search_result", source=str(address)):
            yield f"{block.title or ''} ({address})"
            yield from _texts(block.content, f"{name}.content", toolbox)
        case _:
            raise _refusal(block.type)


def _refusal(kind: str) -> ApiError:
    if kind == "text":
        return ApiError("a `text` block has no text", param="messages")
    if kind == "document":
        return unsupported("a `document` must have a source of plain text", "messages")
    return unsupported(f"blocks of type {kind[:64]!r} are not supported here", "messages")
