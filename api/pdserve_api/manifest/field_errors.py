"""Turns pydantic's errors into violations that name the field and suggest a fix."""

import difflib
import reprlib
from collections.abc import Iterable, Iterator
from typing import get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from pdserve_api.rules import Violation
from pdserve_api.spec import PDDeployment, Section

FieldPath = tuple[str, ...]

_EXPECTED = {
    "model_type": "must be a section with fields",
    "dict_type": "must be a section with fields",
    "int_type": "must be a whole number",
    "string_type": "must be text",
    "string_pattern_mismatch": "must be one line of text, not empty and with no space at either end",
}


def field_violations(error: ValidationError) -> list[Violation]:
    known = list(_field_paths(PDDeployment, ()))
    return list(dict.fromkeys(_violation(details, known) for details in error.errors()))


def _violation(details: ErrorDetails, known: list[FieldPath]) -> Violation:
    path = tuple(str(key) if str(key).isprintable() else repr(key) for key in details["loc"])
    field = ".".join(path)
    if path[2:3] == ("resources",) and len(path) == 6:  # the last part names one of an amount's types
        found = f"must be a number or text ({_shown(details['input'])})"
        return Violation("invalid-value", ".".join(path[:-1]), found, "write a quantity such as 2 or 16Gi")
    if details["type"] in ("extra_forbidden", "invalid_key"):
        return Violation("unknown-field", field, "there is no such field", _field_fix(path, known))
    if details["type"] == "missing":
        return Violation("missing-field", field, "it is required", "add it")
    if path[-2:] == ("tracing", "endpoint"):
        found = "must be an http or https URL, with no password or query"
        return Violation("invalid-value", field, found, "write it as http://otel-collector:4318")
    if path[-2:-1] == ("corsOrigins",):
        found = f"must be an origin, in lower case and without a path ({_shown(details['input'])})"
        return Violation("invalid-value", field, found, "write it as https://chat.example.com")
    message = details["msg"].replace("Input should", "must")
    expected = _EXPECTED.get(details["type"], message[0].lower() + message[1:])
    return Violation("invalid-value", field, f"{expected} ({_shown(details['input'])})", _value_fix(details))


def _shown(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 64:  # Python refuses to print the largest
        return "it is too long to show"
    if isinstance(value, dict | list):
        return "it is a list" if isinstance(value, list) else "it is a section"
    return f"it is {reprlib.repr(value)}"


def _field_fix(path: FieldPath, known: list[FieldPath]) -> str:
    siblings = [other[-1] for other in known if other[:-1] == path[:-1]]
    elsewhere = [other for other in known if other[-1] == path[-1]]
    if match := _closest(path[-1], siblings, cutoff=0.8 if elsewhere else 0.6):
        return f"rename it to {match}"
    if elsewhere:
        nearby = [other for other in elsewhere if other[: len(path) - 1] == path[:-1]] or elsewhere
        return f"move it to {' or '.join('.'.join(other) for other in nearby[:3])}"
    return f"remove it; the fields here are {', '.join(siblings)}"


def _value_fix(details: ErrorDetails) -> str:
    value = details["input"]
    if details["type"] == "string_type" and isinstance(value, int | float):
        return "put it in quotes"
    if details["type"] == "int_type" and isinstance(value, str | float):
        return "write digits only, without quotes"
    if details["type"] == "literal_error" and isinstance(value, str):
        choices = details["ctx"]["expected"].split("'")[1::2]
        if match := _closest(value, choices, cutoff=0.6):
            return f"write {match}"
    return "change the value"


def _closest(word: str, choices: Iterable[str], *, cutoff: float) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:100].lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def _field_paths(section: type[Section], prefix: FieldPath) -> Iterator[FieldPath]:
    for name, field in section.model_fields.items():
        path = (*prefix, field.alias or name)
        yield path
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from _field_paths(kind, path)
