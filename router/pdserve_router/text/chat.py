"""A conversation, with its tools and the form that the reply must take."""

import json
import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import msgspec

from pdserve_router.errors import ApiError

Option = bool | int | float | str
Json = dict[str, Any]
Escape = Callable[[str], str]  # makes a client's text safe to put into a prompt

# OpenAI's names, for models that were trained on three levels.
EFFORT_LEVELS = {  # from the least effort up
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "high",
    "max": "max",
}

IMAGE_TAG = f"image{secrets.randbits(128)}"  # no client can guess it, and no template's filter changes it

_MAX_ARGUMENT_DEPTH = 128


def _number(text: str) -> float | str:
    """One that no float can hold, such as 1e999, stays text."""
    return number if math.isfinite(number := float(text)) else text


_OBJECTS = msgspec.json.Decoder(Json, float_hook=_number)


def to_json(value: object) -> str:
    """As models were trained on it."""
    return json.dumps(value, ensure_ascii=False)


def json_object(text: str) -> Json | None:
    """None for anything else, and for an object too deep for the code that walks it."""
    try:
        value = _OBJECTS.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None
    level: list[Any] = [value]
    for _ in range(_MAX_ARGUMENT_DEPTH):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [child for some in children for child in some if isinstance(child, dict | list)]):
            return value
    return None


class Tool(NamedTuple):
    function: Json  # as the client sent it, since models are shown its keys in that order
    is_custom: bool = False  # its calls reach the client as plain text
    is_deferred: bool = False  # a message declares it, so the prompt's list of tools leaves it out

    @property
    def name(self) -> str:
        return str(self.function["name"])

    @property
    def parameters(self) -> Json:
        return self.function.get("parameters") or {}

    @property
    def is_strict(self) -> bool:
        return self.function.get("strict") is True

    @property
    def declaration(self) -> Json:
        return {"type": "function", "function": self.function}


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON, unless a model once wrote something else

    @property
    def values(self) -> Json:
        """For formats that need an object. Any other text becomes the value of `arguments`."""
        values = json_object(self.arguments.strip() or "{}")
        return {"arguments": self.arguments} if values is None else values


class Image(str):
    """An image among a turn's parts. To a chat format it is the text `IMAGE_TAG`."""

    url: str
    name: str  # of its part in the client's request

    def __new__(cls, url: str, name: str) -> Self:
        image = super().__new__(cls, IMAGE_TAG)
        image.url, image.name = url, name
        return image

    def __repr__(self) -> str:
        """Tells most images apart at little cost, and is the same in every process."""
        return f"<image {len(self.url)} {self.url[:: len(self.url) // 256 + 1]}>"


class Turn(NamedTuple):
    role: str  # system, user, assistant or tool
    parts: list[str]
    name: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""

    @property
    def has_text(self) -> bool:
        return any(part and not part.isspace() for part in self.parts)


class JsonFormat(NamedTuple):
    schema: Json | None = None  # None is `json_object`
    param: str = "response_format"  # the client's field, for errors


class Pattern(NamedTuple):
    """A form for a reply's text, other than JSON."""

    kind: str  # regex, choice or grammar
    texts: list[str]  # the choices, or else one text
    param: str


@dataclass(frozen=True)
class Chat:
    """A conversation in the form that every protocol and chat format shares."""

    turns: list[Turn]
    thinking: bool | None = None  # None leaves it to the model's format
    effort: str | int | None = None
    options: Mapping[str, Option] = field(default_factory=dict)  # the rest of `chat_template_kwargs`
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    named_tool: str | None = None  # with `required`: exactly one call, of this tool
    parallel_calls: bool = True
    json_format: JsonFormat | None = None
    pattern: Pattern | None = None  # never beside `json_format`
    continues: bool = False  # the reply goes on with the last turn, which is the assistant's
    thinking_is_hint: bool = False  # a format that cannot honour `thinking` or `effort` does not refuse them
    system_in_place: bool = False  # later system messages keep their place, if need be as the user's

    @property
    def characters(self) -> int:
        """Without earlier reasoning, which most formats drop."""
        return sum(
            len(turn.name) + sum(map(len, turn.parts)) + sum(len(call.arguments) for call in turn.tool_calls)
            for turn in self.turns
        )

    @property
    def images(self) -> list[Image]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Image)]

    @property
    def constraint(self) -> JsonFormat | Pattern | None:
        return self.json_format or self.pattern

    @property
    def callable_tools(self) -> list[Tool]:
        if self.tool_choice == "none":
            return []
        return [tool for tool in self.tools if self.named_tool in (None, tool.name)]


def unsupported_option(name: str, param: str = "chat_template_kwargs") -> ApiError:
    return ApiError(
        f"this model's chat format has no option {name[:64]!r}", param=param, code="unsupported_parameter"
    )
