"""Tools as TypeScript declarations, which Kimi K2.5's tokenizer code hands to its template."""

from collections.abc import Sequence
from typing import Any

from pdserve_router.text.chat import Json, Tool, to_json

_STEP = "  "
_IN_A_UNION = {"integer": "number", "object": "{}", "array": "Array<any>"}
_LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}


def typescript(tools: Sequence[Tool]) -> str:
    """Empty if a schema has no such form. The template then shows JSON, as it does for the publisher."""
    try:
        functions = "".join(f"{_Function(tool).declaration()}\n" for tool in tools)
    except (AttributeError, LookupError, TypeError):
        return ""
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"


class _Function:
    def __init__(self, tool: Tool) -> None:
        self._tool = tool
        self._definitions: Json = tool.parameters.get("$defs", {})
        self._refers_to_itself = False

    def declaration(self) -> str:
        parameters, interfaces = self._object(self._tool.parameters, ""), []
        if self._refers_to_itself:
            interfaces.append(f"interface parameters {self._recursive_object()}\n")
            parameters = "parameters"
        for name, schema in sorted(self._definitions.items()):
            interfaces.append(
                f"{_comment(schema.get('description'), '')}interface {name} {self._type(schema, '')}\n"
            )
        description = _comment(self._tool.function.get("description"), "")
        return f"{''.join(interfaces)}{description}type {self._tool.name} = (_: {parameters}) => any;"

    def _type(self, schema: Any, indent: str) -> str:
        if isinstance(schema, bool) or schema == {}:
            return "null" if schema is False else "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(each, indent) for each in schema["anyOf"])
        if "enum" in schema:
            return " | ".join(f'"{each}"' if isinstance(each, str) else str(each) for each in schema["enum"])
        match schema["type"]:
            case list(kinds):
                return " | ".join(_IN_A_UNION.get(kind, kind) for kind in map(str, kinds))
            case "object":
                return self._object(schema, indent)
            case "array":
                items, inner = schema.get("items") or {}, indent + _STEP
                if notes := _notes(items, inner):
                    return f"Array<\n{notes}{inner}{self._type(items, inner)}\n{indent}>"
                return f"Array<{self._type(items, indent)}>"
            case kind:
                return "number" if kind == "integer" else str(kind)

    def _reference(self, target: str) -> str:
        if target == "#":
            self._refers_to_itself = True
            return "parameters"
        if (name := target.removeprefix("#/$defs/")) not in self._definitions:
            raise KeyError(target)
        return name

    def _object(self, schema: Json, indent: str) -> str:
        inner, required = indent + _STEP, schema.get("required", [])
        names = sorted(schema.get("properties", {}), key=lambda name: (name not in required, name))
        fields = [self._field(schema, name, inner) for name in names]
        if (others := schema.get("additionalProperties")) is not None:
            fields.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        return _braced(fields, indent)

    def _recursive_object(self) -> str:
        schema = self._tool.parameters
        return _braced(
            [self._field(schema, name, _STEP) for name in sorted(schema.get("properties", {}))], ""
        )

    def _field(self, owner: Json, name: str, indent: str) -> str:
        schema = owner["properties"][name]
        notes, default = _notes(schema, indent), schema.get("default") if isinstance(schema, dict) else None
        if default is not None:
            notes += (
                f"{indent}// Default: {default if isinstance(default, int | float) else to_json(default)}\n"
            )
        optional = "" if name in owner.get("required", []) else "?"
        return f"{notes}{indent}{name}{optional}: {self._type(schema, indent)}"


def _braced(fields: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _notes(schema: Any, indent: str) -> str:
    if isinstance(schema, bool):
        return ""
    is_plain = isinstance(schema.get("type"), str) and not schema.keys() & {"$ref", "anyOf", "enum"}
    keys = _LIMITS.get(schema["type"], ()) if is_plain else ()
    limits = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)
    return _comment(schema.get("description"), indent) + (f"{indent}// {limits}\n" if limits else "")


def _comment(text: str | None, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""
