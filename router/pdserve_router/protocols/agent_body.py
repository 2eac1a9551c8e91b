"""Reads what the Responses and Messages APIs share: sampling fields, and leniency about new ones.

Agents gain fields with every release, so an unknown one is ignored unless it is plainly a mistake.
"""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from pdserve_router.errors import ApiError
from pdserve_router.generation.call import Call, SamplingParams
from pdserve_router.protocols.openai.fields import decode_body, unsupported
from pdserve_router.protocols.openai.schema import (
    MAX_MESSAGES,
    ChatBody,
    ChatOptions,
    Length,
    OptionText,
    Penalty,
    Probability,
)
from pdserve_router.text.chat import Chat
from pdserve_router.text.template import THINKING_SWITCHES

MAX_ITEMS = 4 * MAX_MESSAGES  # a turn's reasoning, text, calls and results are an item each

# In the wrong API, each of these asks for something that would not happen.
_OF_ANY_API = frozenset(
    {*ChatBody.__struct_fields__, "input", "instructions", "max_output_tokens", "reasoning", "text"}
    | {"output_config", "stop_sequences", "system"}
) - {"stream_options"}
_LIKENESS_OF_A_TYPO = 0.88


class AgentBody(Struct, kw_only=True):
    """Most of these are in neither API. They mean what they do in a chat completion."""

    model: str | None = None
    stream: bool = False
    seed: int | None = None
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
    chat_template_kwargs: ChatOptions = {}


AnyBody = TypeVar("AnyBody", bound=AgentBody)


def decode_agent_body(data: bytes, kind: type[AnyBody], refusals: Mapping[str, str]) -> AnyBody:
    """`refusals` gives the reason for each field of the API that is not implemented."""

    def tolerates(name: str) -> bool:
        if name in refusals:
            raise unsupported(f"`{name}` is not supported: {refusals[name]}", name)
        is_typo = difflib.get_close_matches(name[:64], kind.__struct_fields__, 1, _LIKENESS_OF_A_TYPO)
        return not is_typo and name not in _OF_ANY_API

    return decode_body(data, kind, tolerates)


def with_options(chat: Chat, body: AgentBody) -> Chat:
    """Agents ask every model to think, and add system messages as they go. Neither is refused."""
    options = {name: value for name, value in body.chat_template_kwargs.items() if value is not None}
    thinking = chat.thinking
    for name in THINKING_SWITCHES:
        if not isinstance(switch := options.pop(name, thinking), bool | None):
            raise ApiError(f"`{name}` must be true or false", param="chat_template_kwargs")
        thinking = switch
    effort = chat.effort if thinking and chat.effort != "none" else None
    return replace(
        chat, thinking=thinking, effort=effort, options=options, thinking_is_hint=True, system_in_place=True
    )


def agent_call(body: AgentBody, chat: Chat, max_tokens: int | None, fields: tuple[str, str]) -> Call:
    """`max_tokens` is cut to the room that is left. `fields` names the prompt and that limit."""
    if body.seed is not None and not -(2**63) <= body.seed < 2**64:
        raise ApiError("`seed` must fit in 64 bits", param="seed")
    if max_tokens is not None and body.min_tokens > max_tokens:
        raise ApiError(f"`min_tokens` is above `{fields[1]}`", param="min_tokens")
    return Call(
        model=body.model,
        prompt=chat,
        stream=body.stream,
        sampling=SamplingParams(
            seed=body.seed,
            temperature=body.temperature,
            top_p=body.top_p,
            top_k=body.top_k,
            min_p=body.min_p,
            repetition_penalty=body.repetition_penalty,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
        ),
        max_tokens=0 if max_tokens == 0 else None,
        default_max_tokens=max_tokens,
        min_tokens=body.min_tokens,
        ignore_eos=body.ignore_eos,
        priority=body.priority,
        cache_salt=body.cache_salt,
        prompt_field=fields[0],
        max_tokens_field=fields[1],
    )
