"""Splits a tool's schema into parameters, for syntaxes that write each argument by itself."""

from collections.abc import Sequence
from typing import NamedTuple

from llguidance import regex_to_lark

from pdserve_router.text.chat import Json, Tool
from pdserve_router.text.lark import ANY_TEXT, Lark, literal, one_of
from pdserve_router.text.schemas import TYPES, SchemaError, alternatives, listed_values, standalone
from pdserve_router.text.string_formats import FORMAT_PATTERNS

# A grammar for separate arguments cannot hold these.
_ABOUT_THE_WHOLE = frozenset(
    {"const", "dependencies", "dependentRequired", "dependentSchemas", "enum", "if", "not"}
    | {"maxProperties", "minProperties", "patternProperties", "propertyNames"}
)
_BEYOND_A_REGEX = frozenset({"if", "not"})


class Key(NamedTuple):
    name: str | None  # None is any key
    repetition: str  # Lark's suffix
    schema: object


class Parameter(NamedTuple):
    key: str | None
    repetition: str
    text: str  # a terminal's expression for the strings that it may be, if any
    json: str  # a rule for its other values, if any
    json_types: Sequence[str]


def parameter_types(tool: Tool | None, key: str) -> frozenset[str]:
    """Any type, unless the schema says otherwise in a way that can be followed."""
    root = tool.parameters if tool else {}
    try:
        schemas = [_properties(each).get(key, False) for each in _objects(root)]
        types = frozenset(kind for schema in schemas for kind, _ in alternatives(schema, root))
    except SchemaError:
        return frozenset(TYPES)
    return types or frozenset(TYPES)


def declared_parameters(lark: Lark, tool: Tool) -> list[Parameter]:
    return [_parameter(lark, tool, *key) for key in declared_keys(tool.parameters, tool)]


def declared_keys(part: Json, tool: Tool) -> list[Key]:
    """Lists an object's keys in the schema's order, and then any other if it asks for more."""
    objects = [each for kind, each in alternatives(part, tool.parameters) if kind == "object"]
    if not objects:
        raise SchemaError("does not describe an object")
    if tool.is_strict and (len(objects) > 1 or _ABOUT_THE_WHOLE & objects[0].keys()):
        raise SchemaError("relates its parameters to each other, which this model's format cannot enforce")
    if len(objects) > 1:
        objects = [_any_of(objects)]
    required, others = objects[0].get("required", []), objects[0].get("additionalProperties", False)
    if not (isinstance(required, list) and all(isinstance(key, str) for key in required)):
        raise SchemaError("has a `required` that is not a list of names")
    properties = _properties(objects[0])
    properties = properties | {key: others or {} for key in required if key not in properties}
    declared = [
        Key(key, "" if key in required else "?", schema)
        for key, schema in properties.items()
        if schema is not False or key in required
    ]
    if objects[0].get("patternProperties"):
        others = {}
    # This format cannot keep a free key from repeating a declared one, which might break a strict schema.
    if others is False or (properties and tool.is_strict):
        return declared
    return [*declared, Key(None, "*", others)]


def _any_of(objects: list[Json]) -> Json:
    """Takes the properties of all, and requires those that each requires."""
    options: dict[str, list[object]] = {}
    for each in objects:
        for key, schema in _properties(each).items():
            options.setdefault(key, []).append(schema)
    required = [key for key in options if all(key in each.get("required", ()) for each in objects)]
    properties = {key: {"anyOf": schemas} for key, schemas in options.items()}
    return {"properties": properties, "required": required, "additionalProperties": not options}


def _objects(root: Json) -> list[Json]:
    return [schema for kind, schema in alternatives(root, root) if kind == "object"]


def _properties(schema: Json) -> Json:
    if not isinstance(properties := schema.get("properties", {}), dict):
        raise SchemaError("has `properties` that are not an object")
    return properties


def _parameter(lark: Lark, tool: Tool, key: str | None, repetition: str, schema: object) -> Parameter:
    if not (options := alternatives(schema, tool.parameters)):
        raise SchemaError(f"allows no value for {str(key)[:64]!r}")
    texts = [string_pattern(each, tool) for kind, each in options if kind == "string"]
    text = ANY_TEXT if ANY_TEXT in texts else one_of(texts) if texts else ""
    types = sorted({kind for kind, _ in options} - {"string"})
    if not types:
        return Parameter(key, repetition, text, "", types)
    others = standalone(schema, tool.parameters) | ({"type": types} if texts else {})
    return Parameter(key, repetition, text, lark.json(others, strict=tool.is_strict), types)


def string_pattern(schema: Json, tool: Tool) -> str:
    """A terminal's expression for the strings that a schema allows."""
    if tool.is_strict and (beyond := _BEYOND_A_REGEX & schema.keys()):
        raise SchemaError(f"has `{min(beyond)}` on a string, which cannot be enforced")
    if (values := listed_values(schema)) is not None:
        return one_of(literal(value) or '""' for value in values if isinstance(value, str))
    least, most, pattern = schema.get("minLength", 0), schema.get("maxLength"), schema.get("pattern", "")
    if not (type(least) is int and type(most) in (int, type(None)) and isinstance(pattern, str)):
        raise SchemaError("has a `minLength`, `maxLength` or `pattern` of the wrong type")
    demands = [f"/(?s:.{{{least},{'' if most is None else most}}})/"] if least or most is not None else []
    if pattern:  # it may match anywhere in the string
        before = "" if pattern.startswith("^") else "(?s:.*)"
        after = "" if pattern.endswith("$") and not pattern.endswith(r"\$") else "(?s:.*)"
        demands.append(f"/{regex_to_lark(before + pattern + after, 'dw')}/")
    if shape := FORMAT_PATTERNS.get(str(schema.get("format"))):
        demands.append(f"/{regex_to_lark(shape, 'dw')}/")
    return " & ".join(demands) or ANY_TEXT
