"""Templates that refuse or drop parts of a chat, each in a way that a published one does."""

import functools
import itertools
import json
import re

import jsonschema
import pytest

from pdserve_api.wire import TokenizerFiles
from pdserve_router.errors import ApiError
from pdserve_router.text.chat import IMAGE_TAG, Chat, Image, Tool, ToolCall, Turn
from pdserve_router.text.template import TemplateFormat
from pdserve_router.text.template_outline import outline_of

PIECES = {
    "check": "",
    "tools": "{{ tools | tojson }}",
    "plain": "({{ m.role }} {{ m.content }})",
    "said": "{{ m.content }}",
    "calls": "m.tool_calls",
}
SOURCE = (
    "@check{% if tools %}@tools{% endif %}{% for m in messages %}{% if m.tool_calls %}(assistant @said"
    "{% for c in @calls %}<tool_call> {{ c.function | tojson }} </tool_call>{% endfor %})"
    "{% else %}@plain{% endif %}{% endfor %}"
)
REFUSE = "{{ raise_exception('not like this') }}"
EACH_PROPERTY = "{% for t in tools %}{{ t.function.name }} {{ t.function.description }}"
EACH_PROPERTY += (
    "{% for name, p in t.function.parameters.properties | items %} {{ name }}: @{% endfor %}{% endfor %}"
)


def only(condition, text=PIECES["plain"]):
    return f"{{% if {condition} %}}{text}{{% endif %}}"


def refusing(condition, messages="messages"):
    return f"{{% for m in {messages} %}}{only(condition, REFUSE)}{{% endfor %}}"


FLAWS = {
    "none": {},
    "system only before a last question": {
        "plain": only(
            "loop.last and m.role == 'user' and messages[0].role == 'system'", "{{ messages[0].content }}"
        )
        + only("m.role != 'system'")
    },
    "no system": {"plain": only("m.role != 'system'")},
    "only the last system": {
        "plain": only(
            "m.role != 'system' or m is sameas(messages | selectattr('role', 'eq', 'system') | list | last)"
        )
    },
    "refuses system": {"check": refusing("m.role == 'system'")},
    "refuses later system": {"check": refusing("m.role == 'system' and not loop.first")},
    "alternates": {
        "check": refusing(
            "not m.content or (not loop.first and m.role == loop.previtem.role)",
            "messages if m.role != 'tool' and not m.tool_calls",
        )
    },
    "no text beside calls": {"said": ""},
    "one call": {"calls": "m.tool_calls[:1]"},
    "no results without tools": {"plain": only("tools or m.role != 'tool'")},
    "tools beside a question": {
        "tools": only("messages | selectattr('role', 'eq', 'user') | list", PIECES["tools"])
    },
}
FLAWS["three at once"] = FLAWS["system only before a last question"] | FLAWS["alternates"] | {"said": ""}


@functools.cache
def chat_format(**pieces):
    source = re.sub(r"@(\w+)", lambda name: (PIECES | pieces)[name[1]], SOURCE)
    return TemplateFormat(
        TokenizerFiles(
            fingerprint="", tokenizer_json="", chat_template=source, special_tokens={}, eos_token_ids=[]
        )
    )


def turns_of(story):
    """`s`, `u` and `a` are messages, and `e` an empty reply. A digit is so many calls, and `+` adds text."""
    turns, texts = [], (f"text{number}." for number in itertools.count())
    for step in story.split():
        if step[-1].isdigit():
            said = [next(texts)] if step[0] == "+" else []
            calls = [ToolCall(f"c{at}", "get", json.dumps({"q": next(texts)})) for at in range(int(step))]
            turns.append(Turn("assistant", said, tool_calls=calls))
            turns += [Turn("tool", [next(texts)], "get", tool_call_id=call.id) for call in calls]
        else:
            role = {"s": "system", "u": "user"}.get(step, "assistant")
            turns.append(Turn(role, ["" if step == "e" else next(texts)]))
    return turns


def prompt(story, functions=({"name": "get", "description": "the tool"},), escape=str, **pieces):
    turns = turns_of(story) if isinstance(story, str) else story
    return chat_format(**pieces).render(Chat(turns, tools=list(map(Tool, functions))), escape)[0][0]


@pytest.mark.parametrize("flaw", FLAWS)
def test_the_prompt_holds_every_text_once(flaw):
    stories = ("s", "s 1", "s a u", "s u a", "s s u u", "u e u", "u a s u", "s u +3 u", "s u a 1 +1 a u")
    long = f"s u {'1 ' * 20} +2 s {'1 ' * 20}"  # what is unusual lies far from both ends
    for story, more in itertools.product((*stories, long), ({}, {"functions": ()})):
        text = prompt(story, **more, **FLAWS[flaw])
        expected = re.findall(r"text\d+\.", repr(turns_of(story)))
        assert sorted(re.findall(r"text\d+\.", text)) == sorted(expected), (story, text)
        assert ("the tool" in text) == (not more)


CALL = '<tool_call> {"name": "get", "arguments": {"q": "text%d."}} </tool_call>'


@pytest.mark.parametrize(
    ("flaw", "story", "ending"),
    [
        ("none", "s u s u", "(system text0.)(user text1.)(system text2.)(user text3.)"),
        ("no system", "s u a u", "(user text0.\n\ntext1.)(assistant text2.)(user text3.)"),
        ("refuses later system", "s u s u", "(system text0.\n\ntext2.)(user text1.)(user text3.)"),
        ("no text beside calls", "u +1", f"(assistant text1.\n{CALL % 2})(tool text3.)"),
        ("one call", "u 2", f"(assistant {CALL % 1})(tool text3.)(assistant {CALL % 2})(tool text4.)"),
        ("three at once", "s u a u 1", f"(user text0.\n\ntext3.)(assistant {CALL % 4})(tool text5.)"),
    ],
)
def test_only_what_must_change_does(flaw, story, ending):
    assert prompt(story, **FLAWS[flaw]).endswith(ending)


def test_text_that_is_put_before_a_call_is_escaped():
    assert "(assistant TEXT1.\n" in prompt("u +1", escape=lambda text: text.replace("text", "TEXT"), said="")


def test_a_system_message_never_takes_its_image_past_another():
    turns = [Turn("system", ["first", Image("", "")]), Turn("user", [Image("", "")]), *turns_of("a u 1")]
    assert "first" in prompt(turns, **FLAWS["three at once"]).partition(IMAGE_TAG)[0]


@pytest.mark.parametrize(
    ("pieces", "cause"),
    [
        ({"plain": only("loop.last")}, "would leave out a user's message"),
        ({"plain": only("m.role != 'assistant'")}, "would leave out an assistant's text"),
        ({"tools": only("messages | length < 3", PIECES["tools"])}, "would leave out the tools"),
        ({"check": only("messages | length > 2", REFUSE)}, "not like this"),
    ],
)
def test_what_cannot_be_mended_is_refused_by_name(pieces, cause):
    with pytest.raises(ApiError, match=cause):
        prompt("u a u", **pieces)


def test_a_conversations_outline_does_not_grow_with_it():
    short, long = (outline_of(turns_of(f"s {'u ' * n} {n} {'1 +2 a u ' * n}")) for n in (9, 99))
    assert short == long


def with_property(schema, name="get", **root):
    return {"name": name, "description": "", "parameters": {"properties": {"key": schema}, **root}}


@pytest.mark.parametrize(
    "schema",
    [
        *(True, False, {"type": "null"}, {"type": ["string", "null"], "minLength": 2}),
        {"type": ["string", "integer"], "anyOf": [{"const": "ab"}, {"const": None}]},
        {"type": "object", "additionalProperties": {"type": ["integer", "null"]}},
    ],
)
def test_a_schema_that_a_template_fails_on_becomes_one_that_means_the_same(schema):
    naming = (
        "{% macro named(p) %}{% if p.keys() and 'type' in p %}"
        "{{ {'string': 1, 'object': 2}[p.type] + 0 }}{% endif %}"
        "{% if p.additionalProperties %}{{ named(p.additionalProperties) }}{% endif %}{% endmacro %}"
    )
    shown = prompt(
        "u",
        [with_property(schema)],
        check=naming,
        tools=EACH_PROPERTY.replace("@", "{{ named(p) }}|{{ p | tojson }}|"),
    )
    theirs, ours = map(jsonschema.Draft202012Validator, (schema, json.loads(shown.split("|")[1])))
    values = (None, 1, "a", "ab", {"a": 1}, {"a": None}, {"a": "b"})
    assert list(map(ours.is_valid, values)) == list(map(theirs.is_valid, values))


def test_any_other_failure_on_a_schema_names_the_tool():
    tools = [with_property({"title": "a"}), with_property({"title": 1}, name="odd")]
    with pytest.raises(ApiError, match="schema of tool 'odd'") as refusal:
        prompt("u", tools, tools=EACH_PROPERTY.replace("@", "{{ p.title | default('') + '' }}"))
    assert refusal.value.param == "tools"


@pytest.mark.parametrize(
    "tool",
    [
        with_property({"$ref": "#/$defs/Key"}, **{"$defs": {"Key": {"enum": ["needle"]}}}),
        with_property({"type": "array", "items": {"description": "needle"}}),
        with_property({"description": "needle"}),
    ],
)
def test_a_notation_that_leaves_out_definitions_or_texts_gets_them_in_the_description(tool):
    for writing in ("{{ p.description }}", None):
        pieces = {"tools": EACH_PROPERTY.replace("@", writing)} if writing else {}
        assert prompt("u", [tool], **pieces).count("needle") == 1
