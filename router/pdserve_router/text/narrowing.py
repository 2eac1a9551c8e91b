"""Rewrites a client's JSON schema into one that llguidance can enforce.

Whatever the result allows, the original allows too. The exception is a tool that is not strict, whose
keywords are dropped if they cannot be enforced.
"""

import contextlib
import copy
from collections import Counter
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher

from pdserve_router.text.chat import Json
from pdserve_router.text.schemas import TYPES, SchemaError, listed_values, resolved
from pdserve_router.text.string_formats import BUILT_IN_FORMATS, FORMAT_PATTERNS

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_VALUE_MAPS = ("properties", "patternProperties")
_VALUES = ("items", "prefixItems", "additionalItems", "additionalProperties")
_DEFINITIONS = ("$defs", "definitions")
_OPENERS = frozenset({"additionalProperties", "patternProperties", "propertyNames", "const", "enum"})
_ANNOTATIONS = ("deprecated", "contentSchema", "$vocabulary")
_UNENFORCEABLE = frozenset(
    {"contains", "maxContains", "minContains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas", "propertyNames", "if", "then", "else", "not"}
)
_KEYWORD_TYPES: dict[str, Any] = {
    **dict.fromkeys(
        ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), int | float
    ),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), int),
    **dict.fromkeys(("required", "enum", "prefixItems", *_COMBINATORS), list),
    **dict.fromkeys(_VALUE_MAPS, dict),
}
_KEYWORDS = frozenset(
    {*_KEYWORD_TYPES, *_UNENFORCEABLE, *_VALUES, *_DEFINITIONS, *_OPENERS, "minProperties", "maxProperties"}
    | {"$anchor", "$dynamicRef", "$id", "$recursiveRef", "$ref", "format", "id", "pattern", "type"}
)


def narrowed(schema: Json, *, strict: bool) -> Json:
    root = copy.deepcopy(schema)
    for node in list(_subschemas(root)):
        _translate(node)
        if node is not root and node.keys() & {"$ref", *_COMBINATORS}:
            # llguidance takes any other key, such as `nullable`, for a demand, and then cannot recurse.
            for keyword in node.keys() - _KEYWORDS - {"discriminator"}:
                del node[keyword]
        if not strict:
            _drop_unenforceable(node, root)
    for node in list(_subschemas(root)):
        _simplify_unions(node, root, strict=strict)
    _close_objects(root)
    return root


def _subschemas(schema: object) -> Iterator[Json]:
    """Yields the schema and all that stand inside it, but no data such as a default."""
    if isinstance(schema, dict):
        yield schema
        for child in _children(schema, (*_VALUE_MAPS, *_VALUES, *_COMBINATORS, *_DEFINITIONS)):
            yield from _subschemas(child)


def _children(node: Json, keywords: tuple[str, ...]) -> list[Json]:
    found: list[object] = []
    for keyword in keywords:
        value = node.get(keyword)
        if keyword in _VALUE_MAPS or keyword in _DEFINITIONS:
            value = list(value.values()) if isinstance(value, dict) else None
        found += value if isinstance(value, list) else [value]
    return [each for each in found if isinstance(each, dict)]


def _target(node: Json, root: Json) -> Json | None:
    with contextlib.suppress(SchemaError):
        if "$ref" in node and isinstance(target := resolved(node["$ref"], root), dict):
            return target
    return None


def _properties(node: Json) -> Json:
    return properties if isinstance(properties := node.get("properties"), dict) else {}


def _required(node: Json) -> list[str]:
    names = node.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _translate(node: Json) -> None:
    """Says the same in the keywords that llguidance knows."""
    for keyword in _ANNOTATIONS:
        node.pop(keyword, None)
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if isinstance(node.get("items"), list) and "prefixItems" not in node:  # a tuple, before draft 2020-12
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", False)
    if isinstance(name := node.get("format"), str) and name not in BUILT_IN_FORMATS:
        del node["format"]  # JSON Schema takes a format that it does not know for an annotation
        if name in FORMAT_PATTERNS:
            shape = {"pattern": f"^(?:{FORMAT_PATTERNS[name]})$"}
            node |= {"allOf": [*_children(node, ("allOf",)), shape]} if "pattern" in node else shape


def _translate_property_names(node: Json, root: Json) -> None:
    """Handles a map whose keys are listed or limited, as `dict[Colour, int]` is."""
    if not isinstance(names := node.get("propertyNames"), dict) or _properties(node):
        return
    names = {**(_target(names, root) or {}), **names}
    demands = names.keys() - {"$ref", "type", "title", "description"}
    values, patterns = node.get("additionalProperties", True), node.get("patternProperties")
    if not demands:
        del node["propertyNames"]
        return
    if patterns:
        return
    if demands == {"enum"} and isinstance(names["enum"], list):
        node["properties"] = {str(name): values for name in names["enum"]}
    elif demands == {"pattern"}:
        node["patternProperties"] = {str(names["pattern"]): values}
    elif demands == {"format"}:
        node["patternProperties"] = {f"^(?:{FORMAT_PATTERNS.get(str(names['format']), '.*')})$": values}
    elif demands <= {"minLength", "maxLength"}:
        node["patternProperties"] = {
            f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$": values
        }
    else:
        return
    del node["propertyNames"]
    node["additionalProperties"] = False


def _drop_unenforceable(node: Json, root: Json) -> None:
    _translate_property_names(node, root)
    kinds = node.get("type", [])
    drops = {
        "type": not all(
            kind in (*TYPES, "integer") for kind in (kinds if isinstance(kinds, list) else [kinds])
        ),
        "pattern": not _has_usable_pattern(node),
        "$ref": _target(node, root) is None,
        **dict.fromkeys(("minProperties", "maxProperties"), bool(_properties(node))),
    }
    for keyword, value in list(node.items()):
        is_mistyped = not isinstance(value, _KEYWORD_TYPES.get(keyword, object))
        if is_mistyped or keyword in _UNENFORCEABLE or drops.get(keyword):
            del node[keyword]


def _has_usable_pattern(node: Json) -> bool:
    """False for one with a lookaround or a backreference, or that is no regex."""
    if "pattern" not in node:
        return True
    grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": node["pattern"]})
    return not LLMatcher.validate_grammar(grammar)


def _simplify_unions(node: Json, root: Json, *, strict: bool) -> None:
    _translate_property_names(node, root)
    members, is_tagged = _children(node, ("oneOf",)), node.pop("discriminator", None) is not None
    if members and len(members) == len(node["oneOf"]) and "anyOf" not in node:
        # LangChain cuts a recursion off with `{}`, which overlaps with the others only on paper.
        described = [each for each in members if each] if is_tagged else members
        if not described or _require_tag(described, root) or not strict:
            node["anyOf"] = node.pop("oneOf")
        else:  # llguidance can prove members disjoint, but does not look behind a reference to do so
            node["oneOf"] = [
                (each.keys() == {"$ref"} and _flat(_target(each, root))) or each for each in members
            ]
    if isinstance(union := node.get("anyOf"), list):  # pydantic's Decimal is a number, or such a string
        node["anyOf"] = [
            each for each in union if not isinstance(each, dict) or _has_usable_pattern(each)
        ] or union


def _flat(target: Json | None) -> Json | None:
    """Returns a copy, unless it holds references, through which it might contain itself."""
    return None if any("$ref" in each for each in _subschemas(target)) else copy.deepcopy(target)


def _require_tag(members: list[Json], root: Json) -> bool:
    """Makes a tagged union's tag required, even if it has a default. Then its members exclude each other."""
    variants = [list(_variants(member, root, set())) for member in members]
    for tag in dict.fromkeys(name for each in variants[0] for name in _properties(each)):
        tags = [[_tag_values(each, tag, root) for each in own] for own in variants]
        counts = Counter(value for own in tags for value in set().union(*own))
        if all(own and all(own) for own in tags) and max(counts.values()) == 1:
            for each in (each for own in variants for each in own):
                each["required"] = list(dict.fromkeys([*_required(each), tag]))
                each.setdefault("type", "object")
            return True
    return False


def _variants(node: Json, root: Json, seen: set[int]) -> Iterator[Json]:
    if id(node) in seen:
        return
    seen.add(id(node))
    target = _target(node, root)
    inner = [] if _properties(node) else [target] if target else _children(node, ("anyOf", "oneOf"))
    if not inner:
        yield node
    for each in inner:
        yield from _variants(each, root, seen)


def _tag_values(variant: Json, tag: str, root: Json) -> set[str]:
    schema = _properties(variant).get(tag)
    values = listed_values(_target(schema, root) or schema) if isinstance(schema, dict) else None
    return set(map(repr, values or ()))


def _close_objects(root: Json) -> None:
    """Allows only the declared properties, unless the schema asks for more. A model would invent others."""
    nodes = list(_subschemas(root))
    joints = {id(node): _parts(node, root) for node in nodes if _is_joint(node)}
    # Closing one part of an intersection would forbid the properties of the other parts.
    shared = {id(part) for parts in joints.values() for part in parts[1:]}
    for parts in joints.values():
        counts = Counter(name for part in parts for name in _properties(part))
        twice = [value for part in parts for name, value in _properties(part).items() if counts[name] > 1]
        shared |= {id(part) for value in twice for each in _subschemas(value) for part in _parts(each, root)}
    for node in nodes:
        parts = joints.get(id(node), [node])
        declared = [name for part in parts for name in _properties(part)]
        if id(node) in shared or not declared or any(_OPENERS & part.keys() for part in parts):
            continue
        names = dict.fromkeys([*declared, *(name for part in parts for name in _required(part))], True)
        if all(not isinstance(least := part.get("minProperties"), int) or least <= 1 for part in parts):
            node["properties"] = names | _properties(node)
            node["additionalProperties"] = False


def _is_joint(node: Json) -> bool:
    """Whether several schemas describe its value at once."""
    others = len(_children(node, ("allOf",))) + sum(key in node for key in ("anyOf", "oneOf", "$ref"))
    return others + bool(_properties(node) or _required(node)) > 1


def _parts(node: Json, root: Json) -> list[Json]:
    """Lists the node, and then every schema that may describe the same value."""
    parts, seen = [node], {id(node)}
    for part in parts:
        for each in (_target(part, root), *_children(part, _COMBINATORS)):
            if each is not None and id(each) not in seen:
                seen.add(id(each))
                parts.append(each)
    return parts
