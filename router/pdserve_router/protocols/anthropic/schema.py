"""Declares the fields of a request that are read. Inside a field, unknown keys are ignored.

A `type` is any string, so that a later check can word the refusal.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from pdserve_router.protocols.agent_body import MAX_ITEMS, AgentBody
from pdserve_router.protocols.openai.schema import MAX_STOP_STRINGS, Effort, Length, Stop

_STATELESS = "this server stores no conversations, so send all of it in `messages`"
REFUSALS = {
    "compaction": "the client must compact",
    "container": "this server runs no code",
    "resumption": _STATELESS,
    "thread": _STATELESS,
}


class MessagesTool(Struct):
    name: str | None = None
    type: Annotated[str, Meta(examples=["custom"])] | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChange(Struct):
    """A tool by its `name`, or a new one by its `definition`."""

    name: str | None = None
    definition: MessagesTool | None = None


class DocumentSource(Struct):
    """Also an image's source."""

    type: str
    data: str | None = None
    url: str | None = None
    content: "str | list[InputBlock] | None" = None


class InputBlock(Struct):
    type: Annotated[str, Meta(examples=["text", "tool_use", "tool_result", "thinking"])]
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | list[InputBlock] | None" = None
    is_error: bool | None = None
    tool_name: str | None = None
    tool: ToolChange | None = None
    source: str | DocumentSource | None = None
    title: str | None = None
    context: str | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock] = []
    clear_at: Literal["next_user_message", "never"] | None = None


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Length | None = None
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class ContextEdit(Struct):
    type: str


class ContextManagement(Struct):
    edits: list[ContextEdit] = []


class Metadata(Struct):
    user_id: str | None = None


class CountBody(AgentBody, kw_only=True):
    """A request without its `max_tokens`, as `count_tokens` takes it."""

    messages: Annotated[
        list[InputMessage],
        Meta(min_length=1, max_length=MAX_ITEMS, examples=[[{"role": "user", "content": "Hi"}]]),
    ]
    system: str | list[InputBlock] = field(default_factory=list)
    max_tokens: Length | None = None
    stop_sequences: Annotated[list[Stop], Meta(max_length=MAX_STOP_STRINGS)] = field(default_factory=list)
    tools: list[MessagesTool] = field(default_factory=list)
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the earlier name of `output_config.format`
    metadata: Metadata | None = None
    # These pass only while they ask for nothing that is missing here.
    context_management: ContextManagement | None = None
    mcp_servers: list[Any] = field(default_factory=list)


class MessagesBody(CountBody, kw_only=True):
    max_tokens: Length
