"""Reads what the Responses and Messages APIs share: sampling fields, and leniency about new ones.

Agents gain fields with every release, so an unknown one is ignored unless it is plainly a mistake.
"""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from pdserve_router.errors import ApiError
from pdserve_router.generation.call import Call
from pdserve_router.protocols.openai.fields import decode_body, sampling_of, unsupported
from pdserve_router.protocols.openai.schema import (
    MAX_MESSAGES,
    ChatBody,
    ChatOptions,
    CommonBody,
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


class AgentBody(CommonBody, kw_only=True):
    """Most of its fields are in neither API. They mean what they do in a chat completion."""

    chat_template_kwargs: ChatOptions = {}  # noqa: RUF012 (msgspec copies it)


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
    if max_tokens is not None and body.min_tokens > max_tokens:
        raise ApiError(f"`min_tokens` is above `{fields[1]}`", param="min_tokens")
    return Call(
        model=body.model,
        prompt=chat,
        stream=body.stream,
        sampling=sampling_of(body, {}),
        max_tokens=0 if max_tokens == 0 else None,
        default_max_tokens=max_tokens,
        min_tokens=body.min_tokens,
        ignore_eos=body.ignore_eos,
        priority=body.priority,
        cache_salt=body.cache_salt,
        prompt_field=fields[0],
        max_tokens_field=fields[1],
    )
