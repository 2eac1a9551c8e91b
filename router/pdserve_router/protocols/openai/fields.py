"""Decodes a request's bytes into a typed body. No field that would change the reply is ever ignored.

Values stay raw until their type is known, and decoding stops at the first fault. So a large body of
the wrong shape costs one scan. The decoder itself refuses NaN, infinities and lone surrogates.
"""

import re
from collections.abc import Callable
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from pdserve_router.errors import ApiError
from pdserve_router.generation.call import SamplingParams
from pdserve_router.generation.lane import rest_before
from pdserve_router.protocols.openai.schema import CommonBody

AnyBody = TypeVar("AnyBody", bound=Struct)

_MAX_FIELDS = 128
_MAX_NEUTRAL_VALUE = 128
_FIELD_OF_ERROR = re.compile(r"`\$\.(\w+)|required field `(\w+)`$")

# Where a route does not implement these, they do not bear on its reply, whatever they hold.
METADATA_FIELDS = frozenset(
    {
        "guided_decoding_backend",
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "priority",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
        "session_id",
        "store",
        "stream_interval",
        "user",
    }
)

# Where a route does not implement these, the values at which they ask for nothing.
NEUTRAL_VALUES: dict[str, list[object]] = {
    "add_generation_prompt": [True],
    "add_special_tokens": [False],
    "audio": [],
    "bad_words": [[]],
    "best_of": [1],
    "chat_template_kwargs": [{}],
    "continue_final_message": [False],
    "documents": [[]],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "include_reasoning": [True],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "modalities": [["text"]],
    "moderation": [],
    "no_stop_trim": [False],
    "prompt_logprobs": [],
    "reasoning_effort": [],
    "return_tokens_as_token_ids": [False],
    "separate_reasoning": [True],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "stream_reasoning": [True],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "use_beam_search": [False],
    "verbosity": ["medium"],
    "web_search_options": [],
}


def decode_body(data: bytes, kind: type[AnyBody], tolerates: Callable[[str], bool] | None = None) -> AnyBody:
    """`tolerates` says which unknown fields to ignore. Without it, all are refused."""
    try:
        fields = msgspec.json.decode(data, type=dict[str, Raw])
        if len(fields) > _MAX_FIELDS:
            raise ApiError(f"the body has more than {_MAX_FIELDS} fields")
        wanted = {name: value for name, value in fields.items() if _is_wanted(name, value, kind, tolerates)}
        rest_before(len(data))
        kept = msgspec.json.encode(wanted)
        rest_before(len(kept))
        return msgspec.json.decode(kept, type=kind)
    except msgspec.ValidationError as error:
        field = _FIELD_OF_ERROR.search(str(error))
        raise ApiError(f"invalid request: {error}", param=field and (field[1] or field[2])) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(f"the body is not valid JSON in UTF-8: {error}") from None


def sampling_of(body: CommonBody, logit_bias: dict[int, float]) -> SamplingParams:
    if body.seed is not None and not -(2**63) <= body.seed < 2**64:
        raise ApiError("`seed` must fit in 64 bits", param="seed")
    return SamplingParams(
        seed=body.seed,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias=logit_bias,
    )


def unsupported(message: str, param: str) -> ApiError:
    return ApiError(message, param=param, code="unsupported_parameter")


def _is_wanted(name: str, value: Raw, kind: type[Struct], tolerates: Callable[[str], bool] | None) -> bool:
    """False for a field that changes nothing. Raises for one that would have to be ignored."""
    if _is_one_of(value, [None]):
        return False
    if name in kind.__struct_fields__:
        return True
    if name in METADATA_FIELDS:
        return False
    if (neutral := NEUTRAL_VALUES.get(name)) is None:
        if tolerates and tolerates(name):
            return False
        raise ApiError(f"unknown parameter {name[:64]!r}", param=name[:64], code="unknown_parameter")
    if not _is_one_of(value, neutral):
        allowed = " or ".join(msgspec.json.encode(each).decode() for each in neutral)
        raise unsupported(
            f"`{name}` is not supported here" + (allowed and f", other than as {allowed}"), name
        )
    return False


def _is_one_of(value: Raw, choices: list[object]) -> bool:
    try:
        return len(value) <= _MAX_NEUTRAL_VALUE and msgspec.json.decode(value) in choices
    except (msgspec.DecodeError, UnicodeError):
        return False
