"""Declares the fields of a request that are read. Inside a field, unknown keys are ignored.

A `type` is any string, so that a later check can word the refusal.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from pdserve_router.protocols.agent_body import MAX_ITEMS, AgentBody
from pdserve_router.protocols.openai.schema import Effort, Verbosity

_STATELESS = "this server stores no responses, so send the whole conversation in `input`"
REFUSALS = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "prompt": "this server stores no prompts, so send the text in `instructions` or `input`",
}


class InputFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ResponseTool(Struct, omit_defaults=True):
    type: Annotated[str, Meta(examples=["function", "custom", "namespace", "tool_search"])]
    name: Annotated[str, Meta(max_length=128)] | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None  # of a custom tool
    tools: "list[ResponseTool] | None" = None  # of a namespace
    execution: Literal["server", "client"] | None = None  # of `tool_search`


class ResponseToolChoice(Struct, omit_defaults=True):
    type: Annotated[str, Meta(examples=["function", "custom", "allowed_tools"])]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[ResponseToolChoice] | None" = None


class InputPart(Struct, gc=False):
    type: Annotated[str, Meta(examples=["input_text", "output_text"])]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None


class InputItem(Struct):
    type: Annotated[str, Meta(examples=["message", "function_call", "function_call_output"])] | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[InputPart] | None = None
    summary: list[InputPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[InputPart] | None = None
    tools: list[ResponseTool] | None = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None  # the schema is enforced either way


class TextOptions(Struct, omit_defaults=True):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningOptions(Struct):
    effort: Effort | None = None


class ResponseBody(AgentBody, kw_only=True):
    input: Annotated[str, Meta(examples=["Hi"])] | Annotated[list[InputItem], Meta(max_length=MAX_ITEMS)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    tools: list[ResponseTool] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ResponseToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    user: str = ""
    safety_identifier: str = ""
    # These pass only while they ask for nothing that is missing here.
    background: bool = False
    context_management: list[Any] = field(default_factory=list)
    include: list[str] = field(default_factory=list)
    top_logprobs: int = 0
