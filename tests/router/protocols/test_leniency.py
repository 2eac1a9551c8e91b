"""What cannot change a reply is ignored, errors have the words that gateways know, and cut JSON says so."""

import json

import openai
import pytest

from pdserve_router.protocols.openai.fields import METADATA_FIELDS
from tests.router import models
from tests.router.rig import HELLO, NAME
from tests.router.tool_rig import FAMILIES, TOOLS, asking, family, result

OWN_KEYS = {"id": "m1", "provider_specific_fields": None, "cache_control": {"type": "ephemeral"}}
CALL = asking([("get", {})])


def said(content, **more):
    return [*HELLO, {"role": "assistant", "content": content, **more}, *HELLO]


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ([message | OWN_KEYS for message in said("a")], said("a")),
        (said(None, reasoning_content="hm"), said("", reasoning_content="hm")),
        (said(None), said("")),
        (said("a", annotations=[{"type": "url_citation"}], tool_call_id="1", tool_calls=[]), said("a")),
        (said("a", reasoning={"summary": []}, function_call={}), said("a")),
        (said(None, refusal="no"), said("no")),
        (said([{"type": "refusal", "refusal": "no"}]), said("no")),
        (
            said(["a", {"type": "output_text", "text": "b", "index": 0}]),
            said([{"type": "text", "text": "a"}, "b"]),
        ),
        (said([{"type": "thinking", "thinking": "hm", "signature": "x"}, "a"]), said("a", reasoning="hm")),
        (said([{"type": "reasoning", "reasoning": "hm"}, "a"]), said("a", reasoning="hm")),
        ([HELLO[0] | {"reasoning_content": "hm"}], HELLO),
        ([*HELLO, CALL, result(0, None)], [*HELLO, CALL, result(0, "")]),
    ],
)
def test_a_message_means_the_same_however_a_library_holds_it(given, plain):
    assert models.chat_of(given) == models.chat_of(plain)


def test_calls_and_results_need_no_ids():
    bare = [
        {"role": "assistant", "tool_calls": [{"function": {"name": "get"}}]},
        {"role": "tool", "content": "done"},
    ]
    model = family("qwen3")
    assert model.prompt([*HELLO, *bare], tools=TOOLS) == model.prompt([*HELLO, CALL, result(0)], tools=TOOLS)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_option_that_the_format_does_not_read_is_ignored(name):
    assert family(name).prompt(chat_template_kwargs={"tone": "x"}) == family(name).prompt()


def test_allowed_tools_leave_the_others_out():
    given = models.chat_of(HELLO, tools=TOOLS, tool_choice=allowed("required", "get_more"))
    assert given == models.chat_of(HELLO, tools=TOOLS[1:], tool_choice="required")


async def test_what_is_ignored_changes_nothing_that_a_worker_sees(rig):
    worker = await rig.add("colocated", model=models.smollm2(), max_context=2048)
    named = {"type": "function", "function": {"name": "get"}}
    plain = {"seed": 1, "tools": TOOLS, "tool_choice": named}
    noisy = {
        "tools": [each | OWN_KEYS | {"type": None} for each in TOOLS],
        "tool_choice": {"function": TOOLS[0]["function"]},
        "stream_options": {"include_obfuscation": True, "colour": 1},
        "response_format": {"type": "text", "strict": True},
        "verbosity": "medium",
        "use_beam_search": False,
    }
    hints = METADATA_FIELDS - {"parallel_tool_calls", "priority"}
    for extra in ({}, noisy, *(dict.fromkeys(hints, value) for value in (True, "x" * 999, {"a": [1]}))):
        await rig.chat(extra_body=plain | extra)
    first, *others = (attempt.request for attempt in worker.attempts)
    assert all(
        (each.prompt, each.grammar, each.sampling) == (first.prompt, first.grammar, first.sampling)
        for each in others
    )


@pytest.mark.parametrize(("words", "max_tokens"), [(600, 1), (1, 600), (100_000, 1)])
async def test_every_overflow_has_the_words_that_gateways_look_for(rig, words, max_tokens):
    await rig.add("colocated")
    text = "the " * words
    for call in (rig.complete, lambda text, **more: rig.chat([{"role": "user", "content": text}], **more)):
        with pytest.raises(openai.BadRequestError) as refused:
            await call(text, max_tokens=max_tokens)
        assert refused.value.code == "context_length_exceeded"
        assert "This model's maximum context length is 512 tokens" in refused.value.body["message"]
        assert "prompt is too long" in refused.value.body["message"]


async def test_no_stop_cuts_json(rig):
    value, model = {"a": "x y"}, models.smollm2()
    await rig.add("colocated", model=model, text=json.dumps(value))
    wanted = {"type": "json_schema", "json_schema": {"schema": {"const": value}}}
    fields = {"response_format": wanted, "stop": ["y"], "stop_token_ids": model.encode("a"), "model": NAME}
    (chat,), (text,) = (
        (await rig.chat(extra_body=fields)).choices,
        (await rig.complete(extra_body=fields)).choices,
    )
    assert (json.loads(chat.message.content), chat.finish_reason) == (value, "stop")
    assert (json.loads(text.text), text.finish_reason) == (value, "stop")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_the_model_breaks_off_is_not_finished(name):
    model, fields = family(name), {"tools": TOOLS, "reasoning_effort": "none"}
    whole = model.reply_in_history(asking([("get", {"text": "abc"})]), **fields)
    prompt = model.prepare(**fields)
    assert model.read(prompt, whole).finish == "tool_calls"
    assert model.read(prompt, whole[: whole.index("abc") + 1]).finish == "length"
