"""Parses a request's bytes into a `Call`, with every check that needs no model."""

from dataclasses import replace
from functools import partial

from pdserve_router.errors import ApiError
from pdserve_router.protocols.agent_body import agent_call, decode_agent_body, with_options
from pdserve_router.protocols.conversation import with_verbosity
from pdserve_router.protocols.interface import Parsed
from pdserve_router.protocols.openai.fields import unsupported
from pdserve_router.protocols.responses.items import read_turns
from pdserve_router.protocols.responses.reply import ResponseReply
from pdserve_router.protocols.responses.schema import REFUSALS, ResponseBody, TextFormat, TextOptions
from pdserve_router.protocols.responses.tools import Toolbox
from pdserve_router.text.chat import Chat, JsonFormat


def parse_response(data: bytes) -> Parsed:
    body = decode_agent_body(data, ResponseBody, REFUSALS)
    _check(body)
    toolbox, text = Toolbox(), body.text or TextOptions()
    effort = body.reasoning.effort if body.reasoning else None
    toolbox.declare(body.tools)
    chat = Chat(
        with_verbosity(read_turns(body, toolbox), text.verbosity),
        None if effort is None else effort != "none",
        effort,
        tools=toolbox.tools,
        parallel_calls=body.parallel_tool_calls,
        json_format=_json_format(text.format),
    )
    choice = body.tool_choice
    chat = replace(chat, tool_choice=choice) if isinstance(choice, str) else toolbox.with_choice(chat, choice)
    call = agent_call(body, with_options(chat, body), body.max_output_tokens, ("input", "max_output_tokens"))
    return Parsed(
        replace(call, user=body.safety_identifier or body.user),
        "resp_",
        partial(ResponseReply, body, toolbox.origins),
    )


def _check(body: ResponseBody) -> None:
    if body.background:
        raise unsupported("`background` is not supported: this server stores no responses", "background")
    if body.context_management:
        raise unsupported(
            "`context_management` is not supported: the client must compact", "context_management"
        )
    if body.top_logprobs or "message.output_text.logprobs" in body.include:
        name = "top_logprobs" if body.top_logprobs else "include"
        raise unsupported("logprobs are reported only by /v1/chat/completions and /v1/completions", name)


def _json_format(wanted: TextFormat | None) -> JsonFormat | None:
    if wanted is None:
        return None
    if (wanted.type == "json_schema") != (wanted.schema is not None):
        raise ApiError("`schema` and `type: json_schema` go together", param="text.format")
    return None if wanted.type == "text" else JsonFormat(wanted.schema)
