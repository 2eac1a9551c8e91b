"""Replies with reasoning and tool calls, against the publisher's and mlx-lm's parsers."""

# ruff: noqa: RUF001

import json
import random

import deepseek_recipe as recipe
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve_api.wire import Output
from pdserve_router.text.chat import ToolCall
from pdserve_router.text.detokenizer import Delta, Detokenizer
from pdserve_router.text.parser import ReplyParser, ToolCallDelta
from tests.router.tool_rig import (
    FAMILIES,
    HELLO,
    NEVER_THINK,
    TOOLS,
    asking,
    called,
    calls,
    family,
    oracle_module,
    seeded,
    texts,
    tool,
)

PLAIN = {"tools": TOOLS, "reasoning_effort": "none"}
every_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.mark.parametrize("name", [*FAMILIES, "tiny_deepseek_v3", "tiny_glm"])
@seeded(12)
@given(some=calls, text=st.just("") | texts, flags=st.sampled_from(["published", "special", "text"]))
def test_a_turn_is_read_as_its_format_writes_it(name, some, text, flags):
    if name == "llama":
        some, text = some[:1], ""
    model = family(name, flags)
    reply = model.reply_in_history(asking(some, content=text), **PLAIN)
    piece = model.read(model.prepare(**PLAIN), reply)
    assert (piece.text, called(piece), piece.finish) == (text, some, "tool_calls")
    assert [call.index for call in piece.tool_calls] == list(
        range(len({call.id for call in piece.tool_calls}))
    )


@pytest.mark.parametrize(
    ("name", "parser"),
    [("glm_moe_dsa", "glm47"), ("kimi_k25", "kimi_k2"), ("kimi_k3", "kimi_k3"), ("qwen3", "json_tools")],
)
@seeded(15)
@given(some=calls)
def test_calls_are_read_as_by_mlx_lm(name, parser, some):
    oracle, expected = oracle_module("mlx_lm", f"tool_parsers/{parser}.py"), []
    reply = family(name).reply_in_history(asking(some), **PLAIN)
    for part in reply.split(oracle.tool_call_start)[1:]:
        parsed = oracle.parse_tool_call(part.partition(oracle.tool_call_end)[0], TOOLS)
        expected += [
            (call["name"], call["arguments"]) for call in (parsed if isinstance(parsed, list) else [parsed])
        ]
    assert called(family(name).read(family(name).prepare(**PLAIN), reply)) == expected == some


@pytest.mark.parametrize(
    ("name", "published"), [("deepseek_v4", "DeepSeek-V4-Pro"), ("deepseek_v41", "DeepSeek-V4.1-Flash")]
)
@seeded(20)
@given(some=calls, reasoning=texts, text=st.just("") | texts)
def test_calls_are_read_as_by_deepseek(name, published, some, reasoning, text):
    fields = {"tools": TOOLS, "reasoning_effort": "high"}
    reply = family(name).reply_in_history(asking(some, content=text, reasoning_content=reasoning), **fields)
    request = recipe.ChatCompletionRequest({"model": published, "messages": HELLO} | fields)
    request = request.convert(recipe.ConversionOptions())
    chunks = recipe.ChatCompletionRequest.chunk_generator(request, "id", "model")
    events = recipe.StreamProcessor(chunks, request.parsing_options).push(
        recipe.InferenceChunk.text(reply, 1)
    )
    deltas = [json.loads(event.to_json())["choices"][0]["delta"] for event in events]
    functions = [call["function"] for delta in deltas for call in delta.get("tool_calls") or []]

    def joined(parts, key):
        return "".join(part.get(key) or "" for part in parts)

    piece = family(name).read(family(name).prepare(**fields), reply)
    ours = [call._asdict() for call in piece.tool_calls]
    assert (piece.reasoning, piece.text) == (joined(deltas, "reasoning_content"), joined(deltas, "content"))
    assert [joined(ours, key) for key in ("name", "arguments")] == [
        joined(functions, key) for key in ("name", "arguments")
    ]
    assert called(piece) == some


def parsed(layout, controls, chunks):
    parser, merged = ReplyParser(layout, controls), []
    for part in [*(part for chunk in chunks for part in parser.push(chunk)), *parser.push("", final=True)]:
        kind = (part.index, part.name) if isinstance(part, ToolCallDelta) else type(part)
        text = part if isinstance(part, str) else part[-1]
        if merged and merged[-1][0] == kind:
            merged[-1][1] += text
        elif text or isinstance(part, ToolCallDelta):
            merged.append([kind, text])
    return merged


@every_family
@pytest.mark.parametrize("flags", ["published", "text"])
def test_any_text_parses_the_same_however_it_is_cut(name, flags):
    """Whole replies, and ones with stretches missing or markers in the wrong places."""
    model, chance, with_calls = family(name, flags), random.Random(0), 0
    controls = model.codec.vocabulary.controls
    thinking = {} if name in NEVER_THINK else {"reasoning_effort": "high"}
    layout = model.prepare(tools=TOOLS, **thinking).layout
    some = [
        ToolCall("", "get", json.dumps({"text": 'a "b"\\\n}', "items": [{"k": 1}]})),
        ToolCall("", "get_more", "{}"),
    ]
    opening = f"{layout.envelope.think_start * (name == 'qwen3')}\nhm\n{layout.envelope.think_end}\nso\n\n"
    whole = opening * layout.may_reason + layout.calls.write(some, str)
    noise = [*layout.markers, *'\n {}"\\<', ""]
    for _ in range(80):
        text = whole
        for _ in range(chance.randrange(4)):
            at = chance.randrange(len(text) + 1)
            text = text[:at] + chance.choice(noise) + text[at + chance.choice([0, 1, 5, 40]) :]
        text = controls.with_prefixes(text)
        cuts = sorted(chance.randrange(len(text) + 1) for _ in range(8))
        expected = parsed(layout, controls, [text])
        assert parsed(layout, controls, text) == expected, text
        assert (
            parsed(layout, controls, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)])
            == expected
        )
        with_calls += any(kind == (0, "get") for kind, _ in expected)
    assert 20 < with_calls < 80


@every_family
def test_a_long_argument_streams_as_it_is_written(name):
    model, values = family(name), {"text": "word " * 20}
    tokens = model.model.encode(model.reply_in_history(asking([("get", values)]), **PLAIN))
    layout = model.prepare(**PLAIN).layout
    detokenizer = Detokenizer(model.codec.vocabulary, ["word"], [], opens_text=True, layout=layout)
    pieces = [detokenizer.push(Output(0, [token], None, None)) for token in tokens]
    first, *rest = [delta for piece in pieces for delta in piece.tool_calls]
    assert first.id.startswith("call_")
    assert first.name == "get"
    assert {delta[:3] for delta in rest} == {(0, "", "")}
    assert len(rest) > 100
    assert called(Delta.join(pieces)) == [("get", values)]


@every_family
def test_a_call_that_is_cut_short_cannot_pass_for_a_whole_one(name):
    model = family(name)
    reply = model.reply_in_history(asking([("get", {"count": 1, "text": "abcdef"})]), **PLAIN)
    piece = model.read(
        model.prepare(**PLAIN), reply[: reply.index("def", reply.index("abc"))], finish="length"
    )
    assert (piece.finish, piece.tool_calls[0].arguments) == ("length", '{"count": 1, "text": "abc')


@pytest.mark.parametrize(
    ("name", "reply", "text", "expected"),
    [
        ("qwen3", "use\n<tool_call> tags", "use\n<tool_call> tags", []),
        ("qwen3", "<tool_call>{oops}</tool_call>", "<tool_call>{oops}</tool_call>", []),
        ("qwen3", '<tool_call>{"arguments": {"a": 1}, "name": "get"}</tool_call>', "", [("get", {"a": 1})]),
        ("qwen3", '<tool_call>{"name": "get", "arguments": "{}"}</tool_call>\nso', "so", [("get", {})]),
        ("qwen3", '<tool_call>{"name": "other"}', "", [("other", {})]),
        (
            "qwen3",
            '<tool_call>{"name":"get","arguments":{"a":"</tool_call>"}</tool_call>',
            "",
            [("get", {"a": "</tool_call>"})],
        ),
        ("llama", '{"name": "Ann", "parameters": {}}', '{"name": "Ann", "parameters": {}}', []),
        ("llama", ' {"type": "function", "name": "get", "parameters": {}}', "", [("get", {})]),
        ("llama", 'say {"name": "get", "parameters": {}}', 'say {"name": "get", "parameters": {}}', []),
        (
            "glm_moe_dsa",
            "<tool_call>get\n<arg_key>count</arg_key>\n<arg_value>1 2</arg_value>\n</tool_call>",
            "",
            [("get", {"count": "1 2"})],
        ),
        (
            "kimi_k3",
            '<|open|>tools<|sep|><|open|>call tool="get" index="1"<|sep|><|open|>json type="object"<|sep|>'
            '{"a": 1}<|close|>json<|sep|><|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>',
            "",
            [("get", {"a": 1})],
        ),
        ("deepseek_v4", "a\n\n<｜DSML｜tool_calls> b", "a\n\n<｜DSML｜tool_calls> b", []),
    ],
)
def test_unusual_replies_lose_nothing(name, reply, text, expected):
    piece = family(name).read(family(name).prepare(**PLAIN), reply)
    assert (piece.text, called(piece)) == (text, expected)


@pytest.mark.parametrize(("written", "value"), [("12", "12"), ("null", None), ('"a"', '"a"')])
def test_glms_values_take_their_type_from_the_schema(written, value):
    schema = {
        "$defs": {"s": {"type": "string"}},
        "properties": {"a": {"anyOf": [{"$ref": "#/$defs/s"}, {"type": "null"}]}},
    }
    prompt = family("glm_moe_dsa").prepare(tools=[tool("f", schema)])
    reply = f"</think><tool_call>f<arg_key>a</arg_key><arg_value>{written}</arg_value></tool_call>"
    assert called(family("glm_moe_dsa").read(prompt, reply)) == [("f", {"a": value})]


@pytest.mark.parametrize(
    ("name", "thought", "rest"),
    [
        ("glm_moe_dsa", "hm</think>", "yes"),
        ("kimi_k25", "hm</think>", "yes"),
        ("qwen3", "<think>\nhm\n</think>", "\n\nyes"),
        (
            "kimi_k3",
            "hm<|close|>think<|sep|>",
            "<|open|>response<|sep|>yes<|close|>response<|sep|><|close|>message<|sep|>",
        ),
    ],
)
@pytest.mark.parametrize("flags", ["published", "special"])
def test_reasoning_is_apart_and_counted(name, thought, rest, flags):
    model = family(name, flags)
    piece = model.read(model.prepare(), thought + rest, stops=["hm"])
    assert (piece.reasoning, piece.text) == ("hm", "yes")
    assert piece.reasoning_tokens == len(model.model.encode(thought))


def test_a_model_that_may_think_need_not():
    piece = family("qwen3").read(family("qwen3").prepare(), " yes <think>")
    assert (piece.reasoning, piece.text, piece.reasoning_tokens) == ("", " yes <think>", 0)


def test_kimi_k25_may_call_without_closing_its_reasoning():
    model = family("kimi_k25")
    piece = model.read(
        model.prepare(tools=TOOLS), "hm" + model.reply_in_history(asking([("get", {})]), **PLAIN)
    )
    assert (piece.reasoning, called(piece)) == ("hm", [("get", {})])


@pytest.mark.parametrize(
    ("fields", "count"), [({"parallel_tool_calls": False}, 1), ({"tool_choice": "none"}, 0)]
)
def test_calls_beyond_what_was_allowed_are_dropped(fields, count):
    model, some = family("kimi_k3"), [("get", {"count": 1}), ("get", {"count": 2})]
    piece = model.read(model.prepare(**PLAIN, **fields), model.reply_in_history(asking(some), **PLAIN))
    assert (piece.text, called(piece)) == ("", some[:count])


def test_a_stop_string_counts_only_after_min_tokens():
    model = family("no_tools")
    detokenizer = Detokenizer(model.codec.vocabulary, ["ab"], [], opens_text=True, min_tokens=3)
    piece = detokenizer.push(Output(0, model.model.encode("abab."), None, "length"))
    assert (piece.text, piece.finish) == ("ab", "stop")
