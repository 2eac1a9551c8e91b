"""Arranges a chat as gpt-oss's template needs it."""

import itertools
from collections.abc import Iterator, Sequence

from pdserve_router.errors import ApiError
from pdserve_router.text.chat import Json, Turn, to_json

_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}


def effort_level(effort: str | int) -> str:
    if isinstance(effort, int):
        raise ApiError("this model takes a reasoning effort by name only", param="chat_template_kwargs")
    return _EFFORTS.get(effort, effort)


def one_call_each(turns: Sequence[Turn]) -> Iterator[Turn]:
    """The template writes only a turn's first call, and beside it either reasoning or text."""
    for at, turn in enumerate(turns):
        if turn.role == "tool":
            continue
        if not turn.tool_calls:
            yield turn
            continue
        following = (turns[later] for later in range(at + 1, len(turns)))
        results = list(itertools.takewhile(lambda each: each.role == "tool", following))
        said = [text for text in (turn.reasoning, *turn.parts) if text]
        for call in turn.tool_calls:
            yield Turn("assistant", said, tool_calls=[call])
            said = []
            if results and results[0].tool_call_id == call.id:
                yield results.pop(0)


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
