"""Declares the request fields that are implemented, with their types and ranges.

Inside a field, unknown keys are ignored: libraries leave their own on messages, tools and formats.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct

from pdserve_api.wire import MAX_TOP_LOGPROBS

MAX_MESSAGES = 4096
MAX_CHOICES_FOR_A_PROMPT = 128
MAX_CHOICES = 256
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256
MAX_LISTED_TOKENS = 1024
MAX_CHAT_OPTIONS = 16
MAX_OPTION_CHARACTERS = 1024
MAX_PATTERN_CHARACTERS = 65_536
MAX_PATTERN_CHOICES = 4096

TEXT_PARTS = ("text", "input_text", "output_text")
REASONING_PARTS = ("thinking", "reasoning", "redacted_thinking")

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
Length = Annotated[int, Meta(ge=0, lt=2**31)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Biases = Annotated[
    dict[TokenId, Bias],
    Meta(max_length=MAX_LISTED_TOKENS, extra_json_schema={"propertyNames": {"pattern": "^(0|[1-9][0-9]*)$"}}),
]
Alternatives = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolType = Literal["function", "custom"]
Verbosity = Literal["low", "medium", "high"]
OptionText = Annotated[str, Meta(max_length=MAX_OPTION_CHARACTERS)]
PatternText = Annotated[str, Meta(min_length=1, max_length=MAX_PATTERN_CHARACTERS)]
PatternChoices = Annotated[list[str], Meta(min_length=1, max_length=MAX_PATTERN_CHOICES)]
Schema = dict[str, Any] | str
LengthOrUnlimited = Annotated[int, Meta(ge=-1, lt=2**31)]
# Decoded more loosely than the OpenAPI document says, so that a later check can word the refusal.
Empty = Annotated[Any, Meta(extra_json_schema={"enum": [None, [], {}, ""]})]
Off = Annotated[Any, Meta(extra_json_schema={"enum": [None, False]})]
PartType = Annotated[
    str, Meta(extra_json_schema={"enum": [*TEXT_PARTS, *REASONING_PARTS, "refusal", "image_url"]})
]
ChatOption = bool | int | float | OptionText | None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None  # the schema is enforced either way
    # These reveal a schema that stands one level too high.
    type: Any = None
    properties: Any = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Annotated[Any, Meta(extra_json_schema={"type": "null"})] = None  # where some servers take it


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    """vLLM's constraint. Exactly one of the first five is given."""

    json: Schema | None = None
    json_object: bool | None = None
    regex: PatternText | None = None
    choice: PatternChoices | None = None
    grammar: PatternText | None = None
    structural_tag: Empty = None
    whitespace_pattern: Empty = None
    disable_any_whitespace: Off = None
    disable_additional_properties: Off = None


class CommonBody(Struct, kw_only=True):
    """What every route that generates takes."""

    model: str | None = None
    stream: bool = False
    seed: int | None = None
    # The checkpoint may have defaults for these five.
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    min_tokens: Length = 0
    ignore_eos: bool = False
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0
    cache_salt: OptionText = ""


class Body(CommonBody, kw_only=True):
    """What both completion routes take."""

    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES_FOR_A_PROMPT)] = 1
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    logit_bias: Biases = {}
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOP_STRINGS)] = []
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=MAX_LISTED_TOKENS)] = []
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # vLLM's earlier names for it, and then SGLang's.
    guided_json: Schema | None = None
    guided_regex: PatternText | None = None
    guided_choice: PatternChoices | None = None
    guided_grammar: PatternText | None = None
    json_schema: Schema | None = None
    regex: PatternText | None = None
    ebnf: PatternText | None = None
    skip_special_tokens: bool = True
    truncate_prompt_tokens: LengthOrUnlimited | None = None
    truncation_side: Literal["left", "right"] = "left"
    return_token_ids: bool = False
    user: Any = None  # of any type, since these two cannot change the reply
    safety_identifier: Any = None


class ImageUrl(Struct, gc=False):
    url: str


class ContentPart(Struct, gc=False):
    type: PartType
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None
    reasoning: str | None = None
    image_url: str | ImageUrl | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class CalledCustom(Struct):
    name: str
    input: str = ""


class EarlierCall(Struct):
    """A tool call of an earlier reply. It has either `function` or `custom`."""

    function: CalledFunction | None = None
    custom: CalledCustom | None = None
    id: str | None = None
    type: ToolType | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[str | ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # vLLM's name for it, if it is a string
    refusal: str | None = None
    tool_calls: list[EarlierCall] | None = None
    tool_call_id: str | None = None
    # Clients send an earlier reply back as their library holds it, with these present.
    audio: Empty = None
    function_call: Empty = None


class Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Grammar(Struct):
    syntax: Literal["lark", "regex"]
    definition: str


class CustomFormat(Struct):
    type: Literal["text", "grammar"]
    grammar: Grammar | None = None


class Custom(Struct):
    name: str
    description: str | None = None
    format: CustomFormat | None = None


class DeclaredTool(Struct):
    """Either a `function` or a `custom` tool."""

    # A `Function`, kept as it came because the model is shown its keys in that order.
    function: (
        Annotated[dict[str, Any], Meta(extra_json_schema={"$ref": "#/components/schemas/Function"})] | None
    ) = None
    custom: Custom | None = None
    type: ToolType | None = None


class FunctionName(Struct):
    name: str


class NamedTool(Struct):
    function: FunctionName | None = None
    custom: FunctionName | None = None


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class ChosenTools(NamedTool):
    """Either one tool that must be called, or the `allowed_tools`."""

    type: Literal["function", "custom", "allowed_tools"] | None = None
    allowed_tools: AllowedTools | None = None


class Thinking(Struct, forbid_unknown_fields=True):
    """The switch of DeepSeek's own API."""

    type: Literal["enabled", "disabled"]


Messages = Annotated[
    list[Message],
    Meta(min_length=1, max_length=MAX_MESSAGES, examples=[[{"role": "user", "content": "Hi"}]]),
]
ToolChoice = Literal["none", "auto", "required"] | ChosenTools
ChatOptions = Annotated[dict[str, ChatOption], Meta(max_length=MAX_CHAT_OPTIONS)]
PromptForms = (
    str,
    list[TokenId],
    Annotated[list[str], Meta(max_length=MAX_CHOICES)],
    Annotated[list[list[TokenId]], Meta(max_length=MAX_CHOICES)],
)


class ChatBody(Body, kw_only=True):
    messages: Messages
    tools: list[DeclaredTool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    thinking: Thinking | None = None
    reasoning_effort: Effort | None = None
    verbosity: Verbosity = "medium"
    chat_template_kwargs: ChatOptions = {}
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    include_reasoning: bool = True
    separate_reasoning: bool = True
    thinking_token_budget: LengthOrUnlimited | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


class TextBody(Body, kw_only=True):
    prompt: Raw  # one of `PromptForms`, which no single type can tell apart
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Alternatives | Literal[False] = False


class TokenizeBody(Struct, kw_only=True):
    """Either `prompt`, or `messages` and the fields that shape a chat's prompt."""

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    messages: Messages | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    tools: list[DeclaredTool] = []
    tool_choice: ToolChoice = "auto"
    thinking: Thinking | None = None
    reasoning_effort: Effort | None = None
    verbosity: Verbosity = "medium"
    chat_template_kwargs: ChatOptions = {}


class DetokenizeBody(Struct, kw_only=True):
    model: str | None = None
    tokens: list[TokenId]
