"""Builds the OpenAPI document. Its request schemas come from the types that decode requests."""

from typing import Any, NamedTuple

import msgspec

from pdserve_router.protocols.agent_body import AgentBody
from pdserve_router.protocols.anthropic import shapes as anthropic
from pdserve_router.protocols.anthropic.schema import CountBody, MessagesBody
from pdserve_router.protocols.openai import shapes
from pdserve_router.protocols.openai.fields import METADATA_FIELDS, NEUTRAL_VALUES
from pdserve_router.protocols.openai.schema import (
    ChatBody,
    DetokenizeBody,
    Function,
    PromptForms,
    TextBody,
    TokenizeBody,
)
from pdserve_router.protocols.responses.schema import ResponseBody
from pdserve_router.protocols.responses.shapes import Response

Json = dict[str, Any]

OPEN_ROUTES = ("/health", "/metrics")  # they need no key

_NULL = {"type": "null"}
_TEXT = {"schema": {"type": "string"}}
_EVENT = {  # before OpenAPI 3.2, tools take a stream's schema for that of each event
    "schema": {
        "type": "object",
        "properties": {
            "data": {"type": "string", "description": "A chunk, event or error as JSON, or `[DONE]`."}
        },
    }
}


class _Route(NamedTuple):
    summary: str
    reply: Any  # a type; None for plain text
    body: type | None = None
    error: type = shapes.ErrorReply


_ROUTES = {
    "/v1/chat/completions": _Route("Reply to a conversation", shapes.ChatCompletion, ChatBody),
    "/v1/completions": _Route("Continue one or more prompts", shapes.TextCompletion, TextBody),
    "/v1/responses": _Route("Reply in OpenAI's Responses API, without stored state", Response, ResponseBody),
    "/v1/messages": _Route(
        "Reply in Anthropic's Messages API",
        anthropic.OutputMessage,
        MessagesBody,
        anthropic.MessagesErrorReply,
    ),
    "/v1/messages/count_tokens": _Route(
        "Count a message request's input tokens",
        anthropic.TokenCount,
        CountBody,
        anthropic.MessagesErrorReply,
    ),
    "/v1/models": _Route("List the served model", shapes.Models),
    "/v1/models/{name}": _Route("Describe the served model", shapes.Model),
    "/tokenize": _Route("Turn a prompt or a conversation into token ids", shapes.Tokens, TokenizeBody),
    "/detokenize": _Route("Turn token ids into text", shapes.Text, DetokenizeBody),
    "/tokenizer_info": _Route("Show the special tokens and the chat template", dict[str, str | None]),
    "/health": _Route("Succeed while requests can be served", shapes.Health),
    "/metrics": _Route("Show Prometheus metrics", None),
    "/workers": _Route("List the workers", list[shapes.WorkerEntry]),
    "/openapi.json": _Route("Show this document", dict[str, Any]),
}


def openapi_document(served_name: str) -> Json:
    bodies = [route.body for route in _ROUTES.values() if route.body]
    replies = [kind for route in _ROUTES.values() for kind in (route.reply, route.error)]
    kinds = [*bodies, *replies, *PromptForms, Function]
    found, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(kinds, found, strict=True))
    components["TextBody"]["properties"]["prompt"] = {"anyOf": [schemas[form] for form in PromptForms]}
    for body in bodies:
        _complete(components[body.__name__], served_name, is_lenient=issubclass(body, AgentBody))
    return {
        "openapi": "3.1.0",
        "info": {"title": "pdserve", "version": "1"},
        "paths": {path: _path(path, route, schemas, served_name) for path, route in _ROUTES.items()},
        "components": {
            "schemas": components,
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "keyHeader": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
        "security": [{"key": []}, {"keyHeader": []}],
    }


def _complete(body: Json, served_name: str, *, is_lenient: bool) -> None:
    """Adds what `decode_body` accepts besides the type's own fields."""
    own = body["properties"] | {"model": {"const": served_name}}
    for name in own.keys() - set(body["required"]):
        if _NULL not in own[name].get("anyOf", ()):
            own[name] = {"anyOf": [own[name], _NULL]}
    ignored = {name: {"description": "Has no effect."} for name in sorted(METADATA_FIELDS)}
    neutral = {name: {"enum": [*values, None]} for name, values in NEUTRAL_VALUES.items()}
    others = {name: schema for name, schema in (ignored | neutral).items() if name not in own}
    body |= {"properties": own | others, "additionalProperties": is_lenient or _NULL}


def _path(path: str, route: _Route, schemas: dict[Any, Json], served_name: str) -> Json:
    def as_json(kind: Any) -> Json:
        return {"application/json": {"schema": schemas[kind]}}

    content: Json = {"text/plain": _TEXT} if route.reply is None else as_json(route.reply)
    if route.body in (ChatBody, TextBody, ResponseBody, MessagesBody):
        content["text/event-stream"] = _EVENT
    responses = {
        "200": {"description": "Success.", "content": content},
        "default": {"description": "An error.", "content": as_json(route.error)},
    }
    operation: Json = {"summary": route.summary, "responses": responses}
    if route.body:
        operation["requestBody"] = {"required": True, "content": as_json(route.body)}
    if path in OPEN_ROUTES:
        operation["security"] = []
    if "{name}" in path:
        name = {"name": "name", "in": "path", "required": True, "example": served_name}
        operation["parameters"] = [name | _TEXT]
    return {"post" if route.body else "get": operation}
