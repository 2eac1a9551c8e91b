"""Declares tools so that a template can write their schemas, with all their definitions and texts."""

from dataclasses import dataclass
from typing import Any

from pdserve_api.chat_template import ChatTemplate
from pdserve_router.text.chat import Json, Tool, to_json

_QUESTION = [{"role": "user", "content": "?"}]
_EMPTY_FIELDS: tuple[tuple[str, object], ...] = (("description", ""), ("parameters", {}))
_DEFINITIONS = ("$defs", "definitions")
_SUBSCHEMAS = ("items", "additionalProperties")
_AS_OBJECT: dict[bool, Json] = {True: {}, False: {"not": {}}}
_HIDDEN = "probe_hidden"
_INNER = {"type": "object", "properties": {_HIDDEN: {"type": "string"}}}
_DESCRIBED = {"type": "object", "properties": {"inner": {"type": "string", "description": _HIDDEN}}}


@dataclass(frozen=True)
class TemplateSchemas:
    """What one template needs of a tool's declaration."""

    needs_fields: bool  # it fails on a tool without a description or parameters
    needs_one_type: bool  # it fails on a list of types, or on the type null
    needs_objects: bool  # it fails on `true` for a property's schema
    # It has a notation of its own, without:
    drops_definitions: bool
    drops_inner_descriptions: bool

    @staticmethod
    def of(template: ChatTemplate) -> "TemplateSchemas":
        def prompt(schema: object, **root: object) -> str:
            parameters = {"type": "object", "properties": {"key": schema}} | root
            tool = Tool({"name": "probe", "description": "", "parameters": parameters})
            return template.probe(_QUESTION, tools=[tool.declaration])

        def drops(prompt: str) -> bool:
            return "probe" in prompt and _HIDDEN not in prompt

        return TemplateSchemas(
            needs_fields=refuses(template, Tool({"name": "probe"}).declaration),
            needs_one_type=not prompt({"type": ["string", "null"]}),
            needs_objects=not prompt(True),
            drops_definitions=drops(prompt({"$ref": "#/$defs/Key"}, **{"$defs": {"Key": _INNER}})),
            drops_inner_descriptions=drops(prompt(_DESCRIBED)),
        )

    def function(self, tool: Tool) -> Json:
        function, schema = tool.function, tool.parameters
        if self.needs_fields:
            function = function | {key: empty for key, empty in _EMPTY_FIELDS if function.get(key) is None}
        if (self.drops_definitions and any(map(schema.get, _DEFINITIONS))) or (
            self.drops_inner_descriptions and _has_inner_descriptions(schema)
        ):
            told = f"{function.get('description') or ''} Its parameters, as JSON Schema: {to_json(schema)}"
            function = function | {"description": told.lstrip()}
        if schema and (self.needs_one_type or self.needs_objects):
            function = function | {"parameters": self._writable(schema)}
        return function

    def _writable(self, schema: Any) -> Any:
        """Returns a schema that means the same. It goes only where templates look."""
        if not isinstance(schema, dict):
            return schema
        own = {key: self._writable(each) if key in _SUBSCHEMAS else each for key, each in schema.items()}
        if isinstance(properties := own.get("properties"), dict):
            own["properties"] = {
                name: _AS_OBJECT[each]
                if self.needs_objects and isinstance(each, bool)
                else self._writable(each)
                for name, each in properties.items()
            }
        if self.needs_one_type and (isinstance(kind := own.get("type"), list) or kind == "null"):
            either = {"anyOf": [{"type": each} for each in (kind if isinstance(kind, list) else [kind])]}
            del own["type"]
            return {"allOf": [either, own]} if "anyOf" in own else either | own
        return own


def refuses(template: ChatTemplate, declaration: Json) -> bool:
    return not template.probe(_QUESTION, tools=[declaration])


def _has_inner_descriptions(schema: Json) -> bool:
    properties = schema.get("properties")
    described = properties.values() if isinstance(properties, dict) else ()
    return '"description": "' in to_json([[*each.values()] for each in described if isinstance(each, dict)])
