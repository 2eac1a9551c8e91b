"""Whatever a grammar lets a model write must parse, and satisfy its schema as pydantic reads it."""

import json
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field

from pdserve_router.errors import ApiError
from pdserve_router.text.chat import JsonFormat
from pdserve_router.text.grammar_job import GrammarJob
from tests.router.tool_rig import (
    FAMILIES,
    NEVER_THINK,
    TOOLS,
    asking,
    called,
    family,
    schema_format,
    tool,
    wander,
)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Place(Strict):
    near: bool
    within: "Place | None" = None


class Trip(Strict):
    city: str
    unit: Literal["C", 'C"é🙂', ""]
    code: Annotated[str, Field(pattern=r"^[a-c]+/\d$", max_length=4)]
    days: Annotated[int, Field(ge=1, le=9)] = 1
    note: Annotated[str, Field(min_length=1, max_length=3)] | None = None
    place: Place | None = None


class Nothing(Strict):
    pass


SHAPES = {"trip": Trip, "trip_less": Nothing}
STRICT_TOOLS = [tool(name, shape.model_json_schema(), strict=True) for name, shape in SHAPES.items()]
every_family = pytest.mark.parametrize("name", FAMILIES)
every_flagging = pytest.mark.parametrize("flags", ["published", "special", "text"])


def thinking_choices(name):
    return [{"reasoning_effort": "none"}] + [{"reasoning_effort": "high"}] * (name not in NEVER_THINK)


def replies(model, **fields):
    for thinking in thinking_choices(model.model.files.architecture):
        prompt = model.prepare(**fields, **thinking)
        for seed in range(2):
            yield model.read(prompt, wander(model, prompt, seed))


def check_calls(piece):
    for call in piece.tool_calls:
        SHAPES[call.name].model_validate_json(call.arguments)


@every_family
@every_flagging
def test_a_required_call_is_made_and_fits_its_schema(name, flags):
    for piece in replies(family(name, flags), tools=STRICT_TOOLS, tool_choice="required"):
        assert (piece.finish, piece.text) == ("tool_calls", "")
        check_calls(piece)


@every_family
def test_a_named_tool_is_called_once(name):
    choice = {"type": "function", "function": {"name": "trip"}}
    for piece in replies(family(name), tools=STRICT_TOOLS, tool_choice=choice):
        assert [call.name for call in piece.tool_calls] == ["trip"]
        check_calls(piece)


@every_family
@every_flagging
def test_a_reply_fits_its_response_format(name, flags):
    for piece in replies(family(name, flags), response_format=schema_format(Trip.model_json_schema())):
        Trip.model_validate_json(piece.text)


@every_family
@every_flagging
def test_what_a_format_writes_is_allowed_and_can_be_rolled_back(name, flags):
    """Speculation rolls tokens back. With `auto`, a strict tool allows text, but no wrong call."""
    model, trip = (
        family(name, flags),
        {"city": "a <b>\n", "unit": "C", "code": "a/1", "place": {"near": True}},
    )
    some = [("trip", trip), ("trip_less", {})][: 1 if name == "llama" else 2]

    def allows(message, **fields):
        fields |= {"tools": STRICT_TOOLS, "reasoning_effort": "none"}
        tokens = model.model.encode(
            model.reply_in_history(message, **fields | {"tool_choice": "auto", "response_format": None})
        )
        matcher = model.matcher(model.prepare(**fields))
        if matcher.try_consume_tokens(tokens) < len(tokens) or not matcher.is_accepting():
            return False
        return matcher.rollback(len(tokens) - 1) and matcher.consume_tokens(tokens[1:])

    text, wrong = {"role": "assistant", "content": "no call"}, asking([("trip", trip | {"unit": "F"})])
    assert [allows(each, tool_choice="required") for each in (asking(some), text, wrong)] == [
        True,
        False,
        False,
    ]
    assert [
        allows(each) for each in (asking(some, content="" if name == "llama" else "so"), text, wrong)
    ] == [True, True, False]
    if name != "llama":
        assert not allows(asking(some), parallel_tool_calls=False)
    either = [asking(some), {"role": "assistant", "content": '{"name": "x"}'}, text, wrong]
    named = schema_format({"type": "object", "properties": {"name": {"type": "string"}}})
    assert [allows(each, response_format=named) for each in either] == [True, True, False, False]


def test_a_marker_inside_a_json_reply_is_no_call():
    model, reply = (
        family("no_tools"),
        json.dumps({"a": "<tool_call>{}"}).replace("{}", '{","name":"get"}')[:-2],
    )
    piece = model.read(model.prepare(tools=TOOLS, response_format={"type": "json_object"}), reply)
    assert (piece.text, called(piece)) == (reply, [])


def test_a_free_reply_has_no_grammar():
    assert family("qwen3").prepare(tools=TOOLS).grammar is None
    assert family("kimi_k3").prepare(tools=STRICT_TOOLS, tool_choice="none").grammar is None


def test_whitespace_cannot_go_on_for_ever():
    model = family("llama")
    prompt = model.prepare(
        response_format=schema_format({"type": "object", "x-guidance": {"whitespace_pattern": " +"}})
    )
    assert prompt.grammar.count("whitespace_pattern") == 1
    assert model.matcher(prompt).try_consume_tokens(model.model.encode("{\n" + " " * 99)) == 22
    assert GrammarJob.of_format(JsonFormat()).build().startswith(prompt.grammar.split("\n")[0])


@every_family
def test_control_tokens_are_those_of_llguidance(name):
    model = family(name)
    controls = {token for token in range(288) if model.guidance.is_special_token(token)}
    no_utf8 = model.model.oracle.convert_tokens_to_ids("ÿ")  # the byte with which it flags them
    assert set(model.codec.vocabulary.controls.ids.values()) == controls - {no_utf8}


def chain(length):
    links = {f"{at}": {"items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(length)}
    return {"$defs": links | {f"{length}": {}}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "type.* '?text"),
        ({"$ref": "#/$defs/lost"}, "lost"),
        ({"type": "string", "pattern": "(a"}, "unclosed group"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "maxLength": "3"}, "maxLength"),
        ({"const": "a" * 70_000}, "longer than 65536"),
        (json.loads('{"items":' * 65 + "{}" + "}" * 65), "more than 64 levels"),
        ({"properties": {f"p{number}": {} for number in range(513)}}, "more than 512 properties"),
        (chain(1500), "could nest more than 1024"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(schema, cause):
    parameters = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    forced = {"tools": [*TOOLS, tool("bad", parameters, strict=True)], "tool_choice": "required"}
    for name, fields, subject, param in [
        ("qwen3", {"response_format": schema_format(schema)}, "`response_format`", "response_format"),
        ("qwen3", forced, "tool 'bad'", "tools"),
        ("glm_moe_dsa", forced, "tool 'bad'", "tools"),
    ]:
        with pytest.raises(ApiError, match=f"the schema of {subject} .*{cause}") as refusal:
            family(name).prepare(**fields)
        assert (refusal.value.status, refusal.value.param) == (400, param)


def test_the_longest_chain_of_references_compiles():
    assert family("llama").prepare(response_format=schema_format(chain(255))).grammar


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("llama", {"response_format": schema_format({"$ref": "#"})}, "nothing satisfies it"),
        (
            "llama",
            {"response_format": schema_format({"oneOf": [{"minimum": 1}, {"maximum": 3}]})},
            "use `anyOf`",
        ),
        ("kimi_k3", {"tools": [tool("f", {"minProperties": 1}, strict=True)]}, "relates its parameters"),
        (
            "qwen3",
            {"tools": [tool(f"f{n}", {"title": f"{n}" * 60_000}, strict=True) for n in range(9)]},
            "grammar of more than",
        ),
    ],
)
def test_what_no_grammar_can_hold_is_refused(name, fields, cause):
    with pytest.raises(ApiError, match=cause):
        family(name).prepare(**fields)


@pytest.mark.parametrize("name", ["qwen3", "deepseek_v4"])
def test_a_tool_that_is_not_strict_may_have_any_keywords(name):
    loose = {"properties": {"a": {"type": "array", "uniqueItems": True}}, "minProperties": 0}
    tools = [
        tool("f", loose),
        tool("g", {"additionalProperties": {"type": "null"}}),
        {"type": "function", "function": {"name": "h"}},
    ]
    assert family(name).prepare(tools=tools, tool_choice="required").grammar
