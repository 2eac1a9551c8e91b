"""From a request's bytes to a `Call`: every check that needs no model.

Values stay raw until their type is known, and decoding stops at the first fault. So a large body of
the wrong shape costs one scan. The decoder itself refuses NaN, infinities and lone surrogates.
"""

import re
from dataclasses import dataclass
from typing import TypeVar

import msgspec
from msgspec import Raw

from pdserve_router._errors import ApiError
from pdserve_router._openai.schema import (
    METADATA_FIELDS,
    NEUTRAL_VALUES,
    Body,
    ChatBody,
    Message,
    TextBody,
    TokenId,
)
from pdserve_router._text.template import ChatMessage

AnyBody = TypeVar("AnyBody", bound=Body)

_MOST_FIELDS = 128
_LONGEST_NEUTRAL_VALUE = 128
_FIELD_OF_ERROR = re.compile(r"(?:`\$\.|required field `)(\w+)")
_ONE_PROMPT = msgspec.json.Decoder(str | list[TokenId])
_LIST_OF_ONE_PROMPT = msgspec.json.Decoder(tuple[str | list[TokenId]])


@dataclass(frozen=True)
class Chat:
    messages: list[ChatMessage]


@dataclass(frozen=True)
class Call:
    body: Body
    prompt: Chat | str | list[int]
    logprobs: int | None  # how many alternatives to report; None reports nothing

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, Chat)

    @property
    def max_tokens(self) -> int | None:
        return self.body.max_completion_tokens or self.body.max_tokens

    @property
    def stops(self) -> list[str]:
        stop = self.body.stop
        return [each for each in ([stop] if isinstance(stop, str) else stop) if each]


def parse_chat(data: bytes) -> Call:
    body = _decode(data, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs: true`", param="top_logprobs")
    chat = Chat([_chat_message(message) for message in body.messages])
    return Call(body, chat, body.top_logprobs if body.logprobs else None)


def parse_text(data: bytes) -> Call:
    body = _decode(data, TextBody)
    if not (prompt := _prompt(body.prompt)):
        raise ApiError("the prompt is empty", param="prompt")
    return Call(body, prompt, None if body.logprobs is False else body.logprobs)


def _decode(data: bytes, kind: type[AnyBody]) -> AnyBody:
    try:
        fields = msgspec.json.decode(data, type=dict[str, Raw])
        if len(fields) > _MOST_FIELDS:
            raise ApiError(f"the body has more than {_MOST_FIELDS} fields")
        wanted = {name: value for name, value in fields.items() if _is_wanted(name, value, kind)}
        return msgspec.json.decode(msgspec.json.encode(wanted), type=kind)
    except msgspec.ValidationError as error:
        field = _FIELD_OF_ERROR.search(str(error))
        raise ApiError(f"invalid request: {error}", param=field[1] if field else None) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(f"the body is not valid JSON in UTF-8: {error}") from None
    except RecursionError:
        raise ApiError("the body is nested too deeply") from None


def _is_wanted(name: str, value: Raw, kind: type[Body]) -> bool:
    """False for a field that changes nothing. Raises for one that would have to be ignored."""
    if name in METADATA_FIELDS or _is_one_of(value, [None]):
        return False
    if name in kind.__struct_fields__:
        return True
    if (neutral := NEUTRAL_VALUES.get(name)) is None:
        raise ApiError(f"unknown parameter {name[:64]!r}", param=name[:64], code="unknown_parameter")
    if not _is_one_of(value, neutral):
        allowed = " or ".join(msgspec.json.encode(each).decode() for each in neutral)
        raise _unsupported(f"`{name}` is not supported" + (allowed and f", other than as {allowed}"), name)
    return False


def _is_one_of(value: Raw, choices: list[object]) -> bool:
    try:
        return len(value) <= _LONGEST_NEUTRAL_VALUE and msgspec.json.decode(value) in choices
    except (msgspec.DecodeError, UnicodeError):
        return False


def _prompt(value: Raw) -> str | list[int]:
    prompt: str | list[int]
    try:
        try:
            prompt = _ONE_PROMPT.decode(value)
        except msgspec.ValidationError:
            (prompt,) = _LIST_OF_ONE_PROMPT.decode(value)
    except (msgspec.DecodeError, UnicodeError):
        raise ApiError(
            "`prompt` must be a Unicode string or a list of token ids; several prompts are not supported",
            param="prompt",
        ) from None
    return prompt


def _chat_message(message: Message) -> ChatMessage:
    if message.role in ("tool", "function"):
        raise _unsupported(f"messages with the role `{message.role}` are not supported", "messages")
    for name in message.__struct_fields__:
        value = getattr(message, name)
        if isinstance(value, Raw) and not _is_one_of(value, [None, [], ""]):
            raise _unsupported(f"`{name}` in a message is not supported", "messages")
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": _content(message)} | ({"name": message.name} if message.name else {})


def _content(message: Message) -> str:
    if message.content is None:
        raise ApiError("every message needs `content`", param="messages")
    if isinstance(message.content, str):
        return message.content
    texts = []
    for part in message.content:
        if part.type != "text":
            raise _unsupported(f"content of type {part.type[:64]!r} is not supported, only text", "messages")
        if part.text is None:
            raise ApiError("a content part of type 'text' needs `text`", param="messages")
        texts.append(part.text)
    return "\n".join(texts)


def _unsupported(message: str, param: str) -> ApiError:
    return ApiError(message, param=param, code="unsupported_parameter")
