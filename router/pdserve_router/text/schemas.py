"""Checks the limits of a client's JSON schemas, and splits them into alternatives of one type each."""

import functools
import json
from collections.abc import Iterator, Sized
from typing import Any
from urllib.parse import unquote

from pdserve_router.text.chat import Json

MAX_SCHEMA_CHARACTERS = 65_536
MAX_SCHEMA_DEPTH = 64
MAX_PROPERTIES = 512
# The grammar compiler follows references by recursion, and a long chain would overflow its stack.
MAX_DEPTH_THROUGH_REFERENCES = 1024

TYPES = ("string", "number", "boolean", "null", "object", "array")
_MAX_STEPS = 256
_MERGED = ("required", "allOf", "properties")


class SchemaError(ValueError):
    """Refuses a schema. Its message completes "the schema …"."""


def check_limits(schema: Json) -> None:
    reference_depths, targets, has_scopes = [], set(), False
    for node, depth in _objects(schema):
        if isinstance(properties := node.get("properties"), dict) and len(properties) > MAX_PROPERTIES:
            raise SchemaError(f"has an object with more than {MAX_PROPERTIES} properties")
        if isinstance(target := node.get("$ref"), str):
            reference_depths.append(depth)
            targets.add(target)
        has_scopes |= depth > 1 and any(isinstance(node.get(key), str) for key in ("$id", "id"))
    if len(json.dumps(schema, ensure_ascii=False, separators=(",", ":"))) > MAX_SCHEMA_CHARACTERS:
        raise SchemaError(f"is longer than {MAX_SCHEMA_CHARACTERS} characters")
    # A chain enters each target once. Under several ids, equal references may have different targets.
    longest_chain = sorted(reference_depths, reverse=True)[: None if has_scopes else len(targets)]
    if sum(longest_chain) > MAX_DEPTH_THROUGH_REFERENCES:
        raise SchemaError(f"has references that could nest more than {MAX_DEPTH_THROUGH_REFERENCES} levels")


def _objects(value: object) -> Iterator[tuple[Json, int]]:
    pending: list[tuple[object, int]] = [(value, 1)]
    while pending:
        node, depth = pending.pop()
        if depth > MAX_SCHEMA_DEPTH:
            raise SchemaError(f"is nested more than {MAX_SCHEMA_DEPTH} levels deep")
        if isinstance(node, dict):
            yield node, depth
        children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        pending += [(child, depth + 1) for child in children if isinstance(child, dict | list)]


def type_of(value: object) -> str:
    kinds = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}
    return kinds.get(type(value), "null")


def standalone(part: object, root: Json) -> Json:
    """Returns `part` of `root`, with what its references need."""
    own = moved(part, "root")
    return {"allOf": [part]} if own == part else {"allOf": [own], "$defs": {"root": moved(root, "root")}}


def moved(value: object, name: str) -> object:
    """Rewrites references for a schema that becomes the definition `name` of another."""
    if isinstance(value, list):
        return [moved(each, name) for each in value]
    if not isinstance(value, dict):
        return value
    own = {key: moved(each, name) for key, each in value.items() if key != "$id" or not isinstance(each, str)}
    if isinstance(target := value.get("$ref"), str) and target.startswith("#"):
        own["$ref"] = f"#/$defs/{name}{target[1:]}"
    return own


def alternatives(schema: object, root: Json) -> list[tuple[str, Json]]:
    """The schema as a union of plain ones, each of one type. Raises if that is not possible."""
    found: list[tuple[str, Json]] = []
    pending = [_as_object(schema)] if schema is not False else []
    steps = 0

    def both(first: Json, second: Json) -> Json:
        """Counts its work, since a reply's parser calls this on the event loop."""
        nonlocal steps
        lists = [each[key] for each in (first, second) for key in _MERGED if key in first and key in second]
        steps += (
            1 + (len(first) + len(second) + sum(len(each) for each in lists if isinstance(each, Sized))) // 32
        )
        if steps > _MAX_STEPS:
            raise SchemaError(f"has a parameter with more than {_MAX_STEPS} alternatives and references")
        return _both(first, second)

    while pending:
        each = dict(pending.pop(0))
        if "$ref" in each:
            pending.append(both(_as_object(resolved(each.pop("$ref"), root)), each))
        elif "allOf" in each:
            members = _as_list(each.pop("allOf"))
            pending.append(functools.reduce(both, map(_as_object, members), each))
        elif union := next((key for key in ("anyOf", "oneOf") if key in each), None):
            members = _as_list(each.pop(union))
            pending += [both(each, _as_object(member)) for member in members if member is not False]
        else:
            found += [(kind, each) for kind in _plain_types(each)]
    return found


def _both(first: Json, second: Json) -> Json:
    """Intersects two schemas. Where both set a bound or a type, the second one's holds."""
    both = first | second
    for key in sorted(first.keys() & second.keys(), key=lambda key: key != "allOf"):
        ours, theirs = first[key], second[key]
        if key in ("required", "allOf"):
            both[key] = _as_list(ours) + _as_list(theirs)
        elif key in ("$ref", "anyOf", "oneOf"):
            both["allOf"] = [*_as_list(both.get("allOf", [])), {key: ours}]
        elif key == "properties" and isinstance(ours, dict) and isinstance(theirs, dict):
            twice = {name: {"allOf": [ours[name], theirs[name]]} for name in ours.keys() & theirs.keys()}
            both[key] = ours | theirs | twice
    return both


def listed_values(schema: Json) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return _as_list(schema["enum"]) if "enum" in schema else None


def _plain_types(schema: Json) -> list[str]:
    declared = schema.get("type", list(TYPES))
    names = ["number" if name == "integer" else name for name in _as_list(declared, or_one=True)]
    if unknown := [name for name in names if name not in TYPES]:
        raise SchemaError(f"has the unknown type {str(unknown[0])[:64]!r}")
    values = listed_values(schema)
    return [name for name in TYPES if name in names and (values is None or name in map(type_of, values))]


def resolved(reference: object, root: Json) -> object:
    target: Any = root
    try:
        start, *steps = unquote(str(reference)).split("/")
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        start = ""
    if start != "#":
        raise SchemaError(f"has the reference {str(reference)[:128]!r}, which leads nowhere in it")
    return target


def _as_object(schema: object) -> Json:
    if not isinstance(schema, dict | bool):
        raise SchemaError(f"has a value of type {type_of(schema)} where a schema must be")
    return schema if isinstance(schema, dict) else {}


def _as_list(value: object, *, or_one: bool = False) -> list[Any]:
    if not (or_one or isinstance(value, list)):
        raise SchemaError(f"has a value of type {type_of(value)} where a list must be")
    return value if isinstance(value, list) else [value]
