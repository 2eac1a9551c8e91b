"""Parses a request's bytes into a `Call`, with every check that needs no model."""

import contextlib
from dataclasses import replace
from functools import partial

import msgspec
from msgspec import Raw

from pdserve_router.errors import ApiError
from pdserve_router.generation.call import Call, TextPrompt
from pdserve_router.protocols.interface import Parsed
from pdserve_router.protocols.openai.chat import read_chat
from pdserve_router.protocols.openai.constraints import read_constraint
from pdserve_router.protocols.openai.fields import decode_body, sampling_of
from pdserve_router.protocols.openai.reply import Reply
from pdserve_router.protocols.openai.schema import (
    MAX_CHOICES,
    Body,
    ChatBody,
    PromptForms,
    TextBody,
)
from pdserve_router.text.chat import Chat

_PROMPT_DECODERS = [msgspec.json.Decoder(form) for form in PromptForms]
_DEFAULT_TEXT_TOKENS = 16


def parse_chat(data: bytes) -> Parsed:
    body = decode_body(data, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs: true`", param="top_logprobs")
    json_format, pattern = read_constraint(body)
    chat = replace(
        read_chat(body.messages, body),
        parallel_calls=body.parallel_tool_calls,
        json_format=json_format,
        pattern=pattern,
    )
    call = replace(
        _call(body, chat, "messages"),
        logprobs=body.top_logprobs if body.logprobs else None,
        thinking_budget=None if body.thinking_token_budget == -1 else body.thinking_token_budget,
        separate_reasoning=body.separate_reasoning,
    )
    if not (body.include_reasoning or body.separate_reasoning):
        raise ApiError("reasoning must be separated to be left out", param="separate_reasoning")
    _check(call, body, echo=False)
    if json_format is not None or chat.tool_choice == "required":
        call = _without_stops(call)
    return Parsed(call, "chatcmpl-", partial(Reply, body))


def parse_text(data: bytes) -> Parsed:
    body = decode_body(data, TextBody)
    json_format, pattern = read_constraint(body)
    call = replace(
        _call(body, _prompts(body.prompt), "prompt"),
        default_max_tokens=_DEFAULT_TEXT_TOKENS,
        logprobs=None if body.logprobs is False else body.logprobs,
        prompt_logprobs=body.echo and body.logprobs is not False,
        json_format=json_format,
        pattern=pattern,
        add_special_tokens=body.add_special_tokens,
    )
    _check(call, body, echo=body.echo)
    if call.json_format is not None:
        call = _without_stops(call)
    return Parsed(call, "cmpl-", partial(Reply, body))


def _without_stops(call: Call) -> Call:
    """Leaves it to the grammar to end the reply, since a stop would cut its JSON."""
    return replace(call, stops=(), stop_token_ids=())


def _call(body: Body, prompt: Chat | list[TextPrompt], prompt_field: str) -> Call:
    """Reads the fields that both routes share."""
    return Call(
        model=body.model,
        prompt=prompt,
        stream=body.stream,
        n=body.n,
        sampling=sampling_of(body, body.logit_bias),
        max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        min_tokens=body.min_tokens,
        stops=[each for each in ([body.stop] if isinstance(body.stop, str) else body.stop) if each],
        stop_token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        cache_salt=body.cache_salt,
        user=" ".join(
            str(each) for each in (body.user, body.safety_identifier) if isinstance(each, str | int)
        ),
        priority=body.priority,
        skip_special_tokens=body.skip_special_tokens,
        truncate_to=body.truncate_prompt_tokens,
        keeps_start=body.truncation_side == "right",
        prompt_field=prompt_field,
        max_tokens_field="max_tokens",
    )


def _check(call: Call, body: Body, *, echo: bool) -> None:
    if call.choices > MAX_CHOICES:
        raise ApiError(f"`n` times the number of prompts is {call.choices}, above {MAX_CHOICES}", param="n")
    if call.max_tokens == 0 and not echo:
        name = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        raise ApiError(f"`{name}` must be 1 or more, unless `echo` is on", param=name)
    if call.max_tokens is not None and body.min_tokens > call.max_tokens:
        raise ApiError("`min_tokens` is above `max_tokens`", param="min_tokens")
    if call.truncate_to == 0:
        raise ApiError("`truncate_prompt_tokens` must be 1 or more, or -1", param="truncate_prompt_tokens")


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
        f"`prompt` must be a Unicode string, a list of token ids, or up to {MAX_CHOICES} of either",
        param="prompt",
    )
