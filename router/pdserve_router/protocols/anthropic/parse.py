"""Parses a request's bytes into a `Call`, with every check that needs no model."""

from dataclasses import replace
from functools import partial
from typing import Literal

from pdserve_router.errors import ApiError
from pdserve_router.protocols.agent_body import agent_call, decode_agent_body, with_options
from pdserve_router.protocols.anthropic.messages import read_turns
from pdserve_router.protocols.anthropic.reply import MessageReply
from pdserve_router.protocols.anthropic.schema import (
    REFUSALS,
    CountBody,
    MessagesBody,
    MessagesToolChoice,
    OutputConfig,
)
from pdserve_router.protocols.anthropic.tools import Toolbox
from pdserve_router.protocols.interface import Parsed
from pdserve_router.protocols.openai.fields import unsupported
from pdserve_router.text.chat import Chat, JsonFormat

_CHOICES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}


def parse_messages(data: bytes) -> Parsed:
    body = decode_agent_body(data, MessagesBody, REFUSALS)
    chat = _chat(body)
    call = agent_call(body, chat, body.max_tokens, ("messages", "max_tokens"))
    if body.thinking:
        call = replace(call, thinking_budget=body.thinking.budget_tokens)
    if body.metadata and body.metadata.user_id:
        call = replace(call, user=body.metadata.user_id)
    if chat.json_format is None and chat.tool_choice != "required":  # a stop would cut the JSON
        call = replace(call, stops=[each for each in body.stop_sequences if each])
    return Parsed(call, "msg_", partial(MessageReply, body, bool(chat.thinking)))


def parse_count(data: bytes) -> tuple[str | None, Chat]:
    """Returns the model's name, and the chat whose tokens to count."""
    body = decode_agent_body(data, CountBody, REFUSALS)
    return body.model, _chat(body)


def _chat(body: CountBody) -> Chat:
    _check(body)
    toolbox, config = Toolbox(body.tools), body.output_config or OutputConfig()
    choice, wanted = body.tool_choice or MessagesToolChoice("auto"), config.format or body.output_format
    if (choice.type == "tool") != (choice.name is not None):
        raise ApiError("in `tool_choice`, `name` and `type: tool` go together", param="tool_choice")
    chat = Chat(
        read_turns(body, toolbox),
        body.thinking is not None and body.thinking.type != "disabled",
        config.effort,
        tools=toolbox.tools,
        tool_choice=_CHOICES[choice.type],
        named_tool=choice.name,
        parallel_calls=not choice.disable_parallel_tool_use,
        json_format=JsonFormat(wanted.schema) if wanted else None,
    )
    return with_options(replace(chat, continues=chat.turns[-1].role == "assistant"), body)


def _check(body: CountBody) -> None:
    if body.mcp_servers:
        raise unsupported("`mcp_servers` is not supported: this server runs no tools", "mcp_servers")
    # Which earlier thinking a model sees is for its chat format to say.
    for edit in body.context_management.edits if body.context_management else ():
        if not edit.type.startswith("clear_thinking"):
            raise unsupported(
                f"`context_management` cannot make the edit {edit.type[:64]!r}", "context_management"
            )
