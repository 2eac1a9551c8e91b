"""From a `Call` and its prompt tokens to the records that workers get: every check that needs the model."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import TypeVar

from msgspec import structs

from pdserve_api.wire import GREEDY_BELOW, GenerationDefaults, Request, Sampling, WorkerInfo
from pdserve_router.errors import ApiError
from pdserve_router.protocols.openai.parse import Call
from pdserve_router.protocols.openai.schema import Body
from pdserve_router.text.codec import Codec

Number = TypeVar("Number", int, float)

# Both are summed over a request's choices.
MOST_PROMPT_TOKENS = 2**20
MOST_ECHOED_LOGPROBS = 2**20

_DEFAULT_TEXT_TOKENS = 16
# Below this, only the likeliest token has a chance, and a worker's float32 could overflow or reach zero.
_LEAST_TOP_P = 1e-7


@dataclass(frozen=True)
class Target:
    """The model that a request is bound to."""

    worker: WorkerInfo
    codec: Codec
    most_tokens: int


def build_records(
    call: Call,
    prompts: list[list[int]],
    grammar: str | None,
    target: Target,
    *,
    reply_id: str,
    arrived: float,
) -> list[Request]:
    """One for each choice. A prompt's choices are the same in a list as when it is sent alone."""
    body, vocab_size, files = call.body, target.worker.vocab_size, target.codec.files
    _check_total(call, sum(map(len, prompts)) * body.n, target.most_tokens)
    check_token_ids(body.logit_bias, vocab_size, "logit_bias")
    check_token_ids(body.stop_token_ids, vocab_size, "stop_token_ids")
    if grammar is not None and (body.ignore_eos or body.min_tokens):
        name = "ignore_eos" if body.ignore_eos else "min_tokens"
        raise ApiError(f"`{name}` cannot prolong a reply that a schema or a tool call ends", param=name)
    stop_token_ids = sorted({*body.stop_token_ids, *([] if body.ignore_eos else files.eos_token_ids)})
    records: list[Request] = []
    for prompt in prompts:
        max_tokens = _max_tokens(call, prompt, target)
        sampling = _sampling(body, files.generation_defaults, vocab_size)
        records += [
            Request(
                id=reply_id if call.choices == 1 else f"{reply_id}-{len(records) + choice:03}",
                arrived=arrived,
                model=target.worker.compatibility.model,
                prompt=prompt,
                max_tokens=max_tokens,
                sampling=structs.replace(sampling, choice=choice),
                stop_token_ids=stop_token_ids,
                logprobs=None if call.logprobs is None else min(call.logprobs, vocab_size),
                prompt_logprobs=call.scores_prompt and choice == 0,  # the others share them
                min_tokens=body.min_tokens,
                grammar=grammar,
                cache_salt=body.cache_salt,
            )
            for choice in range(body.n)
        ]
    return records


def check_token_ids(tokens: Collection[int], vocab_size: int, field: str) -> None:
    if (highest := max(tokens, default=0)) >= vocab_size:
        raise ApiError(f"`{field}` holds token id {highest}, but ids end at {vocab_size - 1}", param=field)


def _check_total(call: Call, tokens: int, most_tokens: int) -> None:
    if call.choices > 1 and tokens > (limit := max(MOST_PROMPT_TOKENS, most_tokens)):
        raise ApiError(
            f"the prompts of all choices have {tokens} tokens together, above {limit}",
            param="n" if call.body.n > 1 else "prompt",
        )
    if call.scores_prompt and (entries := tokens * (1 + (call.logprobs or 0))) > MOST_ECHOED_LOGPROBS:
        raise ApiError(f"`echo` would report {entries} logprobs, above {MOST_ECHOED_LOGPROBS}", param="echo")


def _max_tokens(call: Call, prompt: list[int], target: Target) -> int:
    """1 or more: a request for none makes one token, which is not reported."""
    field = "messages" if call.is_chat else "prompt"
    if not prompt:
        raise ApiError("the prompt has no tokens", param=field)
    check_token_ids(prompt, target.worker.vocab_size, field)
    room = target.most_tokens - len(prompt)
    if (least := call.max_tokens or call.body.min_tokens or 1) > room:
        raise ApiError(
            f"the prompt has {len(prompt)} tokens and the reply needs room for {least}, but together they "
            f"are limited to {target.most_tokens} tokens "
            "(the least of the context length and the workers' caches)",
            param=field if room < 1 else "max_tokens" if call.max_tokens else "min_tokens",
            code="context_length_exceeded",
        )
    if call.max_tokens is not None:
        return least
    usual = target.codec.files.generation_defaults.max_new_tokens or room
    return max(least, min(room, usual if call.is_chat else _DEFAULT_TEXT_TOKENS))


def _sampling(body: Body, defaults: GenerationDefaults, vocab_size: int) -> Sampling:
    temperature = _given_or(body.temperature, defaults.temperature)
    top_k, top_p = _given_or(body.top_k, defaults.top_k), _given_or(body.top_p, defaults.top_p)
    greedy = temperature < GREEDY_BELOW or top_p < _LEAST_TOP_P
    return Sampling(
        seed=secrets.randbits(64) if body.seed is None else body.seed % 2**64,
        temperature=0.0 if greedy else temperature,
        top_k=top_k if 0 < top_k < vocab_size else 0,
        top_p=1.0 if greedy else top_p,
        min_p=_given_or(body.min_p, defaults.min_p),
        repetition_penalty=_given_or(body.repetition_penalty, defaults.repetition_penalty),
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias=body.logit_bias,
    )


def _given_or(value: Number | None, default: Number) -> Number:
    return default if value is None else value
