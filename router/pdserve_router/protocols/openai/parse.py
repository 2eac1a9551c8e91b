"""From a request's bytes to a `Call`: every check that needs no model."""

import contextlib
from dataclasses import dataclass, replace

import msgspec
from msgspec import Raw

from pdserve_router.errors import ApiError
from pdserve_router.protocols.openai.chat import read_chat
from pdserve_router.protocols.openai.fields import decode_body
from pdserve_router.protocols.openai.schema import (
    MOST_CHOICES,
    Body,
    ChatBody,
    PromptForms,
    ResponseFormat,
    TextBody,
)
from pdserve_router.text.chat import Chat, JsonFormat

TextPrompt = str | list[int]

_PROMPT_DECODERS = [msgspec.json.Decoder(form) for form in PromptForms]


@dataclass(frozen=True, kw_only=True)
class Call:
    body: Body
    prompt: Chat | list[TextPrompt]
    logprobs: int | None  # how many alternatives to report; None reports nothing
    json_format: JsonFormat | None
    echo: bool = False
    add_special_tokens: bool = False

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, Chat)

    @property
    def choices(self) -> int:
        """A reply has `n` for the first prompt, then `n` for the next."""
        return self.body.n * (1 if isinstance(self.prompt, Chat) else len(self.prompt))

    @property
    def max_tokens(self) -> int | None:
        body = self.body
        return body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    @property
    def stops(self) -> list[str]:
        stop = self.body.stop
        return [each for each in ([stop] if isinstance(stop, str) else stop) if each]


def parse_chat(data: bytes) -> Call:
    body = decode_body(data, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs: true`", param="top_logprobs")
    json_format = _json_format(body.response_format)
    chat = replace(
        read_chat(body.messages, body), parallel_calls=body.parallel_tool_calls, json_format=json_format
    )
    logprobs = body.top_logprobs if body.logprobs else None
    return _checked(Call(body=body, prompt=chat, logprobs=logprobs, json_format=json_format))


def parse_text(data: bytes) -> Call:
    body = decode_body(data, TextBody)
    call = Call(
        body=body,
        prompt=_prompts(body.prompt),
        logprobs=None if body.logprobs is False else body.logprobs,
        json_format=_json_format(body.response_format),
        echo=body.echo,
        add_special_tokens=body.add_special_tokens,
    )
    return _checked(call)


def _checked(call: Call) -> Call:
    body = call.body
    if call.choices > MOST_CHOICES:
        raise ApiError(f"`n` times the number of prompts is {call.choices}, above {MOST_CHOICES}", param="n")
    if call.max_tokens == 0 and not call.echo:
        name = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        raise ApiError(f"`{name}` must be 1 or more, unless `echo` is on", param=name)
    if call.max_tokens is not None and body.min_tokens > call.max_tokens:
        raise ApiError("`min_tokens` is above `max_tokens`", param="min_tokens")
    if body.seed is not None and not -(2**63) <= body.seed < 2**64:
        raise ApiError("`seed` must fit in 64 bits", param="seed")
    return call


def _json_format(wanted: ResponseFormat | None) -> JsonFormat | None:
    if wanted is None:
        return None
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise ApiError("`json_schema` and `type: json_schema` go together", param="response_format")
    if wanted.json_schema is not None:
        return JsonFormat(wanted.json_schema.schema or {})
    return JsonFormat() if wanted.type == "json_object" else None


def _prompts(value: Raw) -> list[TextPrompt]:
    for decoder in _PROMPT_DECODERS:
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            given = decoder.decode(value)
            prompts = (
                given if given and isinstance(given, list) and not isinstance(given[0], int) else [given]
            )
            if not all(prompts):
                raise ApiError("a prompt is empty", param="prompt")
            return prompts
    raise ApiError(
        f"`prompt` must be a Unicode string, a list of token ids, or up to {MOST_CHOICES} of either",
        param="prompt",
    )
