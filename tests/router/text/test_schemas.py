"""Schemas as pydantic writes them compile, and whatever their grammars allow is valid and invents nothing."""

import json

import jsonschema
import pytest

from pdserve_router.text.schemas import SchemaError, alternatives
from tests.clients.shapes import SHAPES
from tests.router.tool_rig import asking, family, schema_format, tool, wander

FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER
SYNTAXES = ("qwen3", "glm_moe_dsa")  # arguments as one object, and each in its own tag
TEXT, FLAG = {"type": "string", "maxLength": 2}, {"type": "boolean"}
INNER = {"type": "object", "properties": {"c": FLAG}}


def written(name, schema, *, strict, seeds=2):
    """Yields random values that the grammar allows, as a response format if `strict` is None."""
    model, forced = family(name), {"tools": [tool("f", schema, strict=strict)], "tool_choice": "required"}
    fields = {"response_format": schema_format(schema)} if strict is None else forced
    prompt = model.prepare(**fields, reasoning_effort="none", parallel_tool_calls=False)
    for seed in range(seeds):
        reply = model.read(prompt, wander(model, prompt, seed))
        yield json.loads(reply.text if strict is None else reply.tool_calls[0].arguments)


def allows(name, schema, arguments):
    model, fields = family(name), {"tools": [tool("f", schema)], "reasoning_effort": "none"}
    tokens = model.model.encode(model.reply_in_history(asking([("f", arguments)]), **fields))
    matcher = model.matcher(model.prepare(**fields, tool_choice="required"))
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize("shape", SHAPES)
def test_pydantics_types_are_enforced(shape):
    schema = SHAPES[shape].model_json_schema()
    validator = jsonschema.Draft202012Validator(schema, format_checker=FORMATS)
    for name, strict in [("qwen3", None), *((name, strict) for name in SYNTAXES for strict in (True, False))]:
        for value in written(name, schema, strict=strict):
            validator.validate(value)
            if schema.get("properties") or strict is not None:  # a format without any is a free object
                assert value.keys() <= SHAPES[shape].model_fields.keys()
            if shape in (
                "Tagged",
                "Expression",
                "Formats",
                "Dates",
            ):  # it asks more of these than their schemas say
                SHAPES[shape].model_validate(value)


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": FLAG, "b": INNER}},
        {"allOf": [{"properties": {"a": FLAG}}, {"properties": {"b": INNER}}]},
        {
            "$defs": {"base": {"properties": {"a": FLAG}}},
            "allOf": [{"$ref": "#/$defs/base"}],
            "properties": {"b": INNER},
        },
        {
            "anyOf": [
                {"properties": {"a": FLAG, "b": INNER}},
                {"properties": {"d": FLAG}},
            ]
        },
    ],
)
def test_only_declared_properties_are_written(name, schema):
    assert allows(name, schema, {"a": True, "b": {"c": True}})
    assert not allows(name, schema, {"a": True, "z": True})
    assert not allows(name, schema, {"a": True, "b": {"c": True, "z": True}})


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_schema_may_ask_for_more_properties(name):
    for more in ({"type": "object"}, {"properties": {"c": FLAG}, "additionalProperties": True}):
        assert allows(name, {"properties": {"a": more}}, {"a": {"z": 1}})
    assert allows(name, {"properties": {"a": FLAG}, "additionalProperties": FLAG}, {"a": True, "z": True})
    assert allows(name, {"properties": {"a": FLAG}, "required": ["z"]}, {"a": True, "z": 1})
    assert not allows(name, {"type": "object", "properties": {}}, {"z": 1})


@pytest.mark.parametrize("name", SYNTAXES)
def test_an_object_may_have_as_many_optional_properties_as_the_limit_says(name):
    schema = {"type": "object", "properties": {f"p{number}": TEXT for number in range(512)}}
    (value,) = written(name, schema, strict=True, seeds=1)
    jsonschema.validate(value, schema)


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize(
    "odd",
    [
        {"type": "string", "pattern": "^(?!x).*$"},
        {"type": "str", "required": True},
        {"$ref": "#/$defs/lost"},
        {"type": "string", "maxLength": "3", "not": {"const": "x"}},
        {"type": "string", "minLength": 3, "maxLength": 2},
        {"anyOf": [7]},
    ],
)
def test_what_cannot_be_enforced_is_ignored_unless_the_tool_is_strict(name, odd):
    schema = {"properties": {"a": odd, "b": FLAG}, "required": ["a", "b"]}
    assert allows(name, schema, {"a": "text", "b": True})
    assert not allows(name, schema, {"a": "text"})


def test_a_tagged_union_may_have_its_recursion_cut_off():
    leaf = {"type": "object", "properties": {"op": {"const": "leaf"}}}
    union = {"oneOf": [leaf, {}], "discriminator": {"propertyName": "op"}}
    assert family("qwen3").prepare(response_format=schema_format(union)).grammar


def test_splitting_a_schema_that_contains_itself_ends():
    schema = {"allOf": [{"$ref": "#"}] * 50_000, "properties": {"a": FLAG}}
    with pytest.raises(SchemaError, match="more than 256"):
        alternatives(schema, schema)


def test_a_number_beyond_a_float_does_not_turn_its_value_into_a_string():
    model, tools = family("glm_moe_dsa"), [tool("f", {"properties": {"a": {"type": "array"}}})]
    reply = "<tool_call>f<arg_key>a</arg_key><arg_value>[1e999]</arg_value></tool_call>"
    (call,) = model.read(model.prepare(tools=tools, reasoning_effort="none"), reply).tool_calls
    assert call.arguments == '{"a": [1e999]}'
