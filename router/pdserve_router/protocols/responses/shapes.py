"""The shapes of replies, for the OpenAPI document."""

from typing import Any, Literal

from msgspec import Struct


class OutputPart(Struct):
    type: Literal["output_text", "reasoning_text"]
    text: str


class OutputItem(Struct):
    type: Literal["reasoning", "message", "function_call", "custom_tool_call", "tool_search_call"]
    id: str
    status: Literal["completed", "incomplete"]
    content: list[OutputPart] = []
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str | dict[str, Any] = ""
    input: str = ""


class InputDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int


class OutputDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"]


class Response(Struct):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    status: Literal["completed", "incomplete"]
    incomplete_details: IncompleteDetails | None
    model: str
    output: list[OutputItem]
    usage: ResponseUsage
