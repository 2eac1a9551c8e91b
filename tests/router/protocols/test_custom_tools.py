"""Custom tools and `verbosity` in chat completions."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion

from pdserve_router.text.calls.custom import CustomInput
from tests.router import models
from tests.router.agents import hermes
from tests.router.rig import HELLO
from tests.router.tool_rig import FAMILIES, TOOLS, family, seeded, wander

PATCH = '*** "a\\b"\n+🙂\t'


def custom(name="patch", **grammar):
    form = {"format": {"type": "grammar", "grammar": grammar}} if grammar else {}
    return {"type": "custom", "custom": {"name": name} | form}


@seeded(200)
@given(st.text('a"\\u\n/é🙂\0d83'), st.booleans(), st.integers(1, 9))
def test_the_text_is_what_json_reads_however_it_is_cut(text, ascii_only, step):
    arguments, reader = json.dumps({"input": text, "more": "x"}, ensure_ascii=ascii_only), CustomInput()
    pieces = [reader.push(arguments[start : start + step]) for start in range(0, len(arguments), step)]
    assert ("".join(pieces), reader.release()) == (text, "")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [('{"patch": "a"}', "a"), ('{"input": 1}', '{"input": 1}'), ('{"input": "\\ud83d \\d"}', "\\ud83d \\d")],
)
def test_arguments_in_another_form_are_not_lost(arguments, text):
    reader = CustomInput()
    assert "".join(map(reader.push, arguments)) + reader.release() == text


@pytest.mark.parametrize("name", FAMILIES)
def test_a_regular_expression_is_enforced_in_every_syntax(name):
    model, tools = family(name), [*TOOLS, custom(syntax="regex", definition="[a-c]{2}|z")]
    prompt = model.prepare(tools=tools, tool_choice={"type": "custom", "custom": {"name": "patch"}})
    for seed in range(3):
        (call,) = model.read(prompt, wander(model, prompt, seed)).tool_calls
        assert (call.name, call.is_custom) == ("patch", True)
        assert call.arguments in {"z", *(first + second for first in "abc" for second in "abc")}


async def test_a_custom_call_comes_back_as_text_and_goes_in_again(rig):
    worker = await rig.add(
        "colocated", model=models.smollm2(), text=hermes("patch", input=PATCH), max_context=2048
    )
    allowed = {"mode": "auto", "tools": [custom()]}
    request = {
        "tools": [*TOOLS, custom(syntax="lark", definition="start: HUNK")],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
    }

    said = ChatCompletion.model_validate((await rig.chat(**request)).to_dict()).choices[0].message
    chunks = [chunk.choices[0].delta async for chunk in await rig.chat(stream=True, **request)]
    (call,), parts = said.tool_calls, [part for chunk in chunks for part in chunk.tool_calls or ()]
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "patch", PATCH)
    assert (parts[0].type, "".join(part.custom["input"] for part in parts)) == ("custom", PATCH)

    await rig.chat([*HELLO, said, {"role": "tool", "tool_call_id": call.id, "content": "ok"}], **request)
    prompt = worker.model.decode(worker.attempts[-1].request.prompt)
    assert (hermes("patch", input=PATCH) in prompt, "start: HUNK" in prompt, "get_more" in prompt) == (
        True,
        True,
        False,
    )


def test_verbosity_adds_a_sentence_to_the_system_message():
    model, messages = family("qwen3"), [{"role": "system", "content": "Be good."}, *HELLO]
    low, medium, high = (model.prompt(messages, verbosity=level) for level in ("low", "medium", "high"))
    assert medium == model.prompt(messages)
    assert ("Be good.\nKeep your replies brief" in low, "Be good.\nMake your replies thorough" in high) == (
        True,
        True,
    )
    assert model.prompt(verbosity="low").startswith("<|im_start|>system\nKeep your replies brief")
