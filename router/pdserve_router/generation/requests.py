"""Builds the requests that workers get from a `Call`, and makes every check that needs the model."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from msgspec import structs

from pdserve_api.adapter_source import AdapterSource
from pdserve_api.image_processors import ImageSpan
from pdserve_api.wire import GREEDY_BELOW, GenerationDefaults, Request, Sampling, WorkerInfo
from pdserve_router.errors import ApiError, ContextOverflowError
from pdserve_router.generation.call import Call, SamplingParams
from pdserve_router.text.codec import Codec

Number = TypeVar("Number", int, float)

# Both are summed over a request's choices.
MAX_PROMPT_TOKENS = 2**20
MAX_ECHOED_LOGPROBS = 2**20

# Below this, only the likeliest token has a chance, and a worker's float32 could overflow or reach zero.
_MIN_TOP_P = 1e-7
_IDS_AT_ONCE = 2**15


@dataclass(frozen=True)
class BoundModel:
    """The model that a request is bound to."""

    worker: WorkerInfo
    codec: Codec
    max_length: int
    served_name: str
    adapter: AdapterSource | None = None


def build_requests(
    call: Call,
    prompts: list[list[int]],
    grammar: str | None,
    model: BoundModel,
    *,
    reply_id: str,
    arrived: float,
    images: Sequence[ImageSpan] = (),
) -> list[Request]:
    """Builds one for each choice. A prompt's choices are the same in a list as when it is sent alone."""
    vocab_size, files = model.worker.vocab_size, model.codec.files
    check_total(call, sum(map(len, prompts)) * call.n, model.max_length)
    check_token_ids(call.sampling.logit_bias, vocab_size, "logit_bias")
    check_token_ids(call.stop_token_ids, vocab_size, "stop_token_ids")
    if grammar is not None and (call.ignore_eos or call.min_tokens):
        name = "ignore_eos" if call.ignore_eos else "min_tokens"
        raise ApiError(f"`{name}` cannot prolong a reply that a schema or a tool call ends", param=name)
    stop_token_ids = sorted({*call.stop_token_ids, *([] if call.ignore_eos else files.eos_token_ids)})
    requests: list[Request] = []
    for prompt in prompts:
        max_tokens = _max_tokens(call, prompt, model)
        sampling = _sampling(call.sampling, files.generation_defaults, vocab_size)
        requests += [
            Request(
                id=reply_id if call.choices == 1 else f"{reply_id}-{len(requests) + choice:03}",
                arrived=arrived,
                model=model.worker.compatibility.model,
                adapter=model.adapter.fingerprint if model.adapter else "",
                revision=model.worker.revision,
                prompt=prompt,
                images=list(images),
                max_tokens=max_tokens,
                sampling=structs.replace(sampling, choice=choice),
                stop_token_ids=stop_token_ids,
                logprobs=None if call.logprobs is None else min(call.logprobs, vocab_size),
                prompt_logprobs=call.prompt_logprobs and choice == 0,  # the others share them
                min_tokens=call.min_tokens,
                grammar=grammar,
                cache_salt=call.cache_salt,
                client_id=call.request_id,
                tenant=call.sender.tenant,
                tenant_priority=call.sender.tenant_priority,
                address=call.sender.address,
                user=call.sender.user,
                priority=call.priority,
            )
            for choice in range(call.n)
        ]
    return requests


def check_token_ids(tokens: Collection[int], vocab_size: int, field: str) -> None:
    """It goes in parts, between which its thread can give up the interpreter."""
    ids = iter(tokens)
    parts = (max(islice(ids, _IDS_AT_ONCE)) for _ in range(0, len(tokens), _IDS_AT_ONCE))
    if (highest := max(parts, default=0)) >= vocab_size:
        raise ApiError(f"`{field}` holds token id {highest}, but ids end at {vocab_size - 1}", param=field)


def check_total(call: Call, tokens: int, max_length: int) -> None:
    if call.choices > 1 and tokens > (limit := max(MAX_PROMPT_TOKENS, max_length)):
        raise ApiError(
            f"the prompts of all choices have {tokens} tokens together, above {limit}",
            param="n" if call.n > 1 else call.prompt_field,
        )
    if call.prompt_logprobs and (entries := tokens * (1 + (call.logprobs or 0))) > MAX_ECHOED_LOGPROBS:
        raise ApiError(f"`echo` would report {entries} logprobs, above {MAX_ECHOED_LOGPROBS}", param="echo")


def _max_tokens(call: Call, prompt: list[int], model: BoundModel) -> int:
    """1 or more: a request for none makes one token, which is not reported."""
    field = call.prompt_field
    if not prompt:
        raise ApiError("the prompt has no tokens", param=field)
    check_token_ids(prompt, model.worker.vocab_size, field)
    room = model.max_length - len(prompt)
    if (needed := call.max_tokens or call.min_tokens or 1) > room:
        raise ContextOverflowError(
            model.max_length,
            f"it has {len(prompt)} tokens and the reply needs room for {needed}, but together they are "
            f"limited to {model.max_length} tokens (the least of the context length and the workers' caches)",
            field if room < 1 else call.max_tokens_field if call.max_tokens else "min_tokens",
            len(prompt),
        )
    if call.max_tokens is not None:
        return needed
    default = call.default_max_tokens or model.codec.files.generation_defaults.max_new_tokens or room
    return max(needed, min(room, default))


def _sampling(params: SamplingParams, defaults: GenerationDefaults, vocab_size: int) -> Sampling:
    temperature = _given_or(params.temperature, defaults.temperature)
    top_k, top_p = _given_or(params.top_k, defaults.top_k), _given_or(params.top_p, defaults.top_p)
    greedy = temperature < GREEDY_BELOW or top_p < _MIN_TOP_P
    return Sampling(
        seed=secrets.randbits(64) if params.seed is None else params.seed % 2**64,
        temperature=0.0 if greedy else temperature,
        top_k=top_k if 0 < top_k < vocab_size else 0,
        top_p=1.0 if greedy else top_p,
        min_p=_given_or(params.min_p, defaults.min_p),
        repetition_penalty=_given_or(params.repetition_penalty, defaults.repetition_penalty),
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        logit_bias=params.logit_bias,
    )


def _given_or(value: Number | None, default: Number) -> Number:
    return default if value is None else value
