"""The shapes of replies, for the OpenAPI document."""

from typing import Any, Literal

from msgspec import Struct


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class ThinkingDetails(Struct):
    thinking_tokens: int


class MessageUsage(Struct):
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingDetails


class OutputMessage(Struct, tag="message"):
    id: str
    role: Literal["assistant"]
    model: str
    content: list[TextBlock | ThinkingBlock | ToolUseBlock]
    stop_reason: Literal[
        "end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"
    ]
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(Struct):
    input_tokens: int


class MessagesError(Struct):
    type: str
    message: str


class MessagesErrorReply(Struct, tag="error"):
    error: MessagesError
    request_id: str
