"""Reads the form that a reply must take, from OpenAI's field or from vLLM's and SGLang's."""

from typing import Any

from pdserve_router.errors import ApiError
from pdserve_router.protocols.openai.fields import unsupported
from pdserve_router.protocols.openai.schema import Body, ResponseFormat, StructuredOutputs
from pdserve_router.text.chat import JsonFormat, Pattern, json_object

_STRUCTURED = "structured_outputs"
_UNSUPPORTED = (
    "structural_tag",
    "whitespace_pattern",
    "disable_any_whitespace",
    "disable_additional_properties",
)


def read_constraint(body: Body) -> tuple[JsonFormat | None, Pattern | None]:
    """Returns at most one of the two."""
    own = body.structured_outputs or StructuredOutputs()
    for name in _UNSUPPORTED:
        if getattr(own, name):
            raise unsupported(f"`{_STRUCTURED}.{name}` is not supported", _STRUCTURED)
    fields: list[tuple[str, str, Any]] = [
        ("response_format", "format", _json_format(body.response_format)),
        (_STRUCTURED, "format", JsonFormat() if own.json_object else None),
        *((_STRUCTURED, kind, getattr(own, kind)) for kind in ("json", "regex", "choice", "grammar")),
        ("guided_json", "json", body.guided_json),
        ("guided_regex", "regex", body.guided_regex),
        ("guided_choice", "choice", body.guided_choice),
        ("guided_grammar", "grammar", body.guided_grammar),
        ("json_schema", "json", body.json_schema),
        ("regex", "regex", body.regex),
        ("ebnf", "grammar", body.ebnf),
    ]
    given = [field for field in fields if field[2] is not None]
    if body.structured_outputs and all(param != _STRUCTURED for param, _, _ in given):
        raise ApiError(
            f"`{_STRUCTURED}` needs `json`, `json_object`, `regex`, `choice` or `grammar`", param=_STRUCTURED
        )
    if len(given) > 1:
        names = " and ".join(dict.fromkeys(f"`{param}`" for param, _, _ in given))
        raise ApiError(f"a reply can have one constraint, and there are more in {names}", param=given[1][0])
    match given:
        case [(_, "format", wanted)]:
            return wanted, None
        case [(param, "json", text_or_schema)]:
            schema = json_object(text_or_schema) if isinstance(text_or_schema, str) else text_or_schema
            if schema is None:
                raise ApiError(f"the schema in `{param}` is not a JSON object", param=param)
            return JsonFormat(schema, param), None
        case [(param, kind, value)]:
            return None, Pattern(kind, value if kind == "choice" else [value], param)
    return None, None


def _json_format(wanted: ResponseFormat | None) -> JsonFormat | None:
    if wanted is None:
        return None
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise ApiError("`json_schema` and `type: json_schema` go together", param="response_format")
    if wanted.schema is not None:
        raise ApiError("a schema belongs in `json_schema.schema`", param="response_format")
    if wanted.json_schema is not None:
        if wanted.json_schema.schema is None and (wanted.json_schema.properties or wanted.json_schema.type):
            raise ApiError("a schema belongs in `json_schema.schema`", param="response_format")
        return JsonFormat(wanted.json_schema.schema or {})
    return JsonFormat() if wanted.type == "json_object" else None
