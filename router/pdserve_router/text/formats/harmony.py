"""Arranges a chat as gpt-oss's template needs it."""

from pdserve_router.errors import ApiError
from pdserve_router.text.chat import Json, Turn, to_json

_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}


def effort_level(effort: str | int) -> str:
    if isinstance(effort, int):
        raise ApiError("this model takes a reasoning effort by name only", param="chat_template_kwargs")
    return _EFFORTS.get(effort, effort)


def with_reasoning_as_text(turn: Turn) -> Turn:
    """Beside a call, the template writes either reasoning or text."""
    said = [text for text in (turn.reasoning, *turn.parts) if text]
    return Turn("assistant", said, tool_calls=turn.tool_calls) if turn.tool_calls else turn


def with_text_defaults(function: Json) -> Json:
    """The template adds the default of an `enum` or a `oneOf` to a string, so it must be one."""

    def written(schema: object) -> object:
        if not isinstance(schema, dict) or isinstance(schema.get("default", ""), str):
            return schema
        is_choice = schema.get("enum") or schema.get("oneOf")
        return schema | {"default": to_json(schema["default"])} if is_choice else schema

    parameters = function.get("parameters") or {}
    if not isinstance(properties := parameters.get("properties"), dict):
        return function
    properties = {name: written(schema) for name, schema in properties.items()}
    return function | {"parameters": parameters | {"properties": properties}}
