"""Calls and reasoning of Qwen3.5, gpt-oss, Gemma, Mistral, GLM-4.5, MiniMax, Granite and DeepSeek V3.2."""

import json
import re

import pytest
from hypothesis import given

from pdserve_api.wire import Output
from pdserve_router.errors import ApiError
from pdserve_router.protocols.responses.parse import parse_response
from pdserve_router.text.chat import ToolCall
from pdserve_router.text.detokenizer import Delta, Detokenizer
from tests.router.text.test_grammars import STRICT_TOOLS, Trip, check_calls
from tests.router.tool_rig import (
    HELLO,
    TOOLS,
    asking,
    called,
    calls,
    family,
    oracle_module,
    result,
    schema_format,
    seeded,
    tool,
    wander,
)

# For each format: where its calls begin in a prompt, and what a model writes before them when it reasons.
FORMATS = {
    "qwen3_5": ("<tool_call>", "hm\n</think>\n\n"),
    "qwen3_coder": ("<tool_call>", ""),
    "glm4_moe": ("<tool_call>", "<think>hm</think>\n"),
    "minimax_m2": ("<minimax:tool_call>", "hm\n</think>\n\n"),
    "deepseek_v32": ("<｜DSML｜function_calls>", "hm</think>\n\n"),  # noqa: RUF001
    "gemma3": ("<tool_call>", ""),
    "gemma4": ("<|tool_call>", "<|channel>thought\nhm\n<channel|>"),
    "mistral": ("[TOOL_CALLS]", "[THINK]hm[/THINK]"),
    "mistral_list": ("[TOOL_CALLS]", ""),
    "granitemoe": ("<tool_call>", ""),
    "gpt_oss": (" to=functions.", "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"),
}
FORMATS |= {f"tiny_{name}": FORMATS[name] for name in ("qwen3_5", "gpt_oss", "gemma4")}
FORMATS["gemma4_large"] = FORMATS["gemma4"]
ENDS = ("<|observation|>", "<|call|>", "<|tool_response>")  # of calls, beside the tokenizer's own end
QUESTION = [{"role": "user", "content": "the question"}]
every_format = pytest.mark.parametrize("name", FORMATS)


def prepare(name, **fields):
    thinking = {"reasoning_effort": "high"} if FORMATS[name][1] and name != "minimax_m2" else {}
    return family(name).prepare(**{"tools": TOOLS} | thinking | fields)


def written(name, some, tools=TOOLS):
    """The calls as the template writes them into the next prompt."""
    model, results = family(name), [result(place) for place in range(len(some))]
    prompt = model.prompt([*QUESTION, asking(some), *results], tools=tools).partition("the question")[2]
    reply = prompt[prompt.index(FORMATS[name][0]) :]
    for end in (model.model.oracle.eos_token, *ENDS):
        reply = reply.partition(end)[0]
    return FORMATS[name][1] + reply


def streamed(model, prompt, reply):
    reader = Detokenizer(model.codec.vocabulary, [], [], opens_text=True, layout=prompt.layout)
    pieces = [reader.push(Output(0, [token], None, None)) for token in model.model.encode(reply)]
    return [*pieces, reader.push(Output(0, [], None, "stop"))]


@every_format
@seeded(8)
@given(some=calls)
def test_calls_are_read_as_the_template_writes_them_whole_and_streamed(name, some):
    prompt = prepare(name)
    reply = written(name, some := some[: prompt.layout.max_calls])
    for piece in (family(name).read(prompt, reply), Delta.join(streamed(family(name), prompt, reply))):
        assert (piece.text, called(piece), piece.finish) == ("", some, "tool_calls")
        assert piece.reasoning == "hm" * bool(FORMATS[name][1])


@pytest.mark.parametrize(
    ("name", "parser"),
    [
        ("qwen3_5", "qwen3_coder"),
        ("minimax_m2", "minimax_m2"),
        ("gemma4", "gemma4"),
        ("mistral", "mistral"),
        ("mistral_list", "mistral"),
    ],
)
def test_mlx_lm_reads_the_same_call(name, parser):
    values = {"text": '"q" \\ é\n{y}', "count": 2.5, "items": ["a", None, {"k": True}]}
    oracle, reply = oracle_module("mlx_lm", f"tool_parsers/{parser}.py"), written(name, [("get", values)])
    body = reply.partition(oracle.tool_call_start)[2].removesuffix(oracle.tool_call_end)
    expected = oracle.parse_tool_call(body.strip(), TOOLS)
    found = called(family(name).read(prepare(name), reply))
    assert found == [(expected["name"], expected["arguments"])] == [("get", values)]


@every_format
def test_a_long_argument_streams_and_cannot_pass_for_whole_if_cut(name):
    reply = written(name, [("get", {"text": "word " * 20 + "end"})])
    pieces = streamed(family(name), prepare(name), reply[: reply.index("word end")])
    assert sum(bool(piece.tool_calls) for piece in pieces) > 90
    whole = Delta.join(pieces)
    assert (whole.finish, whole.tool_calls[0].arguments) == ("length", '{"text": "' + "word " * 19)


@every_format
def test_grammars_allow_what_the_template_writes_and_only_what_fits(name):
    model, trip = family(name), {"city": "a <b>\n", "unit": "C", "code": "a/1", "place": {"near": True}}

    def allows(prompt, values):
        reply = written(name, [("trip", values)], STRICT_TOOLS).replace("think>\n\n<｜", "think><｜")  # noqa: RUF001
        tokens, matcher = model.model.encode(reply), model.matcher(prompt)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    required, free = (prepare(name, tools=STRICT_TOOLS, tool_choice=each) for each in ("required", "auto"))
    for prompt in (required, free):
        assert [allows(prompt, trip | {"unit": unit}) for unit in "CF"] == [True, False]
    answer = prepare(name, tools=None, response_format=schema_format(Trip.model_json_schema()))
    for seed in range(2):
        piece = model.read(required, wander(model, required, seed))
        assert (piece.finish, piece.text) == ("tool_calls", "")
        check_calls(piece)
        Trip.model_validate_json(model.read(answer, wander(model, answer, seed)).text)


@every_format
def test_the_prompt_holds_every_message_and_no_marker_of_the_clients(name):
    model = family(name)
    added = model.model.oracle.added_tokens_decoder

    def tokens(text):
        messages = [{"role": role, "content": f"{role}!{text}"} for role in ("system", "developer", "user")]
        some = [("get", {"text": f"{place}!{text}"}) for place in "ab"]
        messages += [asking(some), result(0, f"c!{text}"), result(1, f"d!{text}")]
        if name == "gemma3" or "qwen3_5" in name:  # their templates refuse a second system message
            messages[:2] = [{"role": "system", "content": f"system!developer!{text}"}]
        return model.prepare(messages, tools=TOOLS).tokens

    prompt = model.model.oracle.decode(plain := tokens(""))
    assert all(f"{word}!" in prompt for word in ("system", "developer", "user", *"abcd"))
    forged = tokens("".join(each.content for each in added.values() if "think>" not in each.content))
    assert [token for token in forged if token in added] == [token for token in plain if token in added]


FINAL = "<|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("name", "reply", "reasoning", "text", "expected"),
    [
        ("gpt_oss", f"<|channel|>analysis<|message|>hm<|end|>{FINAL}yes", "hm", "yes", []),
        ("gpt_oss", "<|channel|>final <|constrain|>json<|message|>{}", "", "{}", []),
        ("gpt_oss", "no header", "", "no header", []),
        ("gpt_oss", f"<|channel|>analysis to=python code<|message|>1<|end|>{FINAL}2", "1", "2", []),
        (
            "gpt_oss",
            "<|channel|>commentary<|message|>so<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"count":1}',
            "",
            "so",
            [("get", {"count": 1})],
        ),
        ("gemma4", "<|channel>thought\n<channel|>yes", "", "yes", []),
        ("gemma4", '<|tool_call>call:get{"a": [None, b]}<tool_call|>', "", "", [("get", {"a": [None, "b"]})]),
        ("gemma4", "<|tool_call>no call<tool_call|>", "", "<|tool_call>no call<tool_call|>", []),
        (
            "qwen3_coder",
            "so\n\n<tool_call><function=get><parameter=count>None</parameter></function></tool_call>",
            "",
            "so",
            [("get", {"count": None})],
        ),
        ("mistral", "[TOOL_CALLS]get[CALL_ID]a1b2c3d4e[ARGS]{}", "", "", [("get", {})]),
        ("granitemoe", '<|tool_call|>[{"arguments": {}, "name": "get"}]', "", "", [("get", {})]),
        ("granitemoe", "<|tool_call|> [1]", "", "<|tool_call|> [1]", []),
    ],
)
def test_unusual_replies_lose_nothing(name, reply, reasoning, text, expected):
    piece = Delta.join(streamed(family(name), prepare(name), reply))
    assert (piece.reasoning, piece.text, called(piece)) == (reasoning, text, expected)


def test_gemma_writes_nested_values_in_its_own_syntax_and_intricate_ones_as_json():
    model, strings = family("gemma4"), {"type": "array", "items": {"type": "string"}}
    properties = {"a": strings, "b c": strings | {"minItems": 1}, "free": {"type": "object"}}
    prompt = prepare("gemma4", tools=[tool("f", {"properties": properties})], tool_choice="required")
    reply = '<|tool_call>call:f{a:[<|"|>x<|"|>],<|"|>b c<|"|>:["y"],free:{k:1,l:[]}}<tool_call|>'
    assert model.matcher(prompt).consume_tokens(model.model.encode(reply))
    assert called(model.read(prompt, reply)) == [("f", {"a": ["x"], "b c": ["y"], "free": {"k": 1, "l": []}})]


def test_gpt_oss_takes_three_efforts_and_always_reasons():
    model = family("gpt_oss")
    for effort, level in (("minimal", "low"), ("medium", "medium"), ("xhigh", "high")):
        assert f"Reasoning: {level}\n" in model.prompt(reasoning_effort=effort)
    with pytest.raises(ApiError, match="no option 'thinking'"):
        model.prompt(reasoning_effort="none")


def test_mistral_takes_the_nearest_effort_that_its_template_accepts():
    for fields, level in (
        ({"reasoning_effort": "none"}, "none"),
        ({"reasoning_effort": "low"}, "high"),
        ({"reasoning_effort": "max"}, "high"),
        ({"thinking": {"type": "enabled"}}, "high"),
    ):
        assert f'{{"reasoning_effort": "{level}"}}' in family("mistral").prompt(**fields)


@every_format
@pytest.mark.parametrize("role", ["user", "developer"])
def test_an_agent_may_add_a_message_after_any_turn(name, role):
    call = {"type": "function_call", "call_id": "c", "name": "get", "arguments": "{}"}
    items = [*HELLO, call, {"type": "function_call_output", "call_id": "c", "output": "first!"}]
    items += [{"role": role, "content": "second!"}, {"role": "assistant", "content": "third!"}]
    items += [{"role": role, "content": "fourth!"}]
    chat = parse_response(json.dumps({"input": items}).encode()).call.prompt
    prompt = family(name).model.oracle.decode(family(name).codec.encode_chat(chat, 10**6))
    assert re.findall(r"(?:first|second|third|fourth)!", prompt) == ["first!", "second!", "third!", "fourth!"]


@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("length", [2, 5, 7])
def test_deepseek_v32s_prompt_is_mlx_lms(thinks, length):
    messages = [
        {"role": "system", "content": "be brief"},
        *HELLO,
        asking([("get", {"text": "é", "count": 1}), ("get_more", {})], content="so", reasoning_content="hm"),
        *(result(0), result(1)),
        *({"role": "assistant", "content": "yes", "reasoning_content": "ah"}, *HELLO),
    ][:length]
    oracle = oracle_module("mlx_lm", "chat_templates/deepseek_v32.py")
    expected = oracle.apply_chat_template(
        json.loads(json.dumps(messages)), add_generation_prompt=True, enable_thinking=thinks, tools=TOOLS
    )
    effort = "high" if thinks else "none"
    assert family("deepseek_v32").prompt(messages, tools=TOOLS, reasoning_effort=effort) == expected


def test_a_number_that_no_float_holds_spoils_no_call():
    reply = written("gpt_oss", [("get", {"count": 2.5, "items": [0.5]})]).replace("2.5", "1e999")
    piece = family("gpt_oss").read(prepare("gpt_oss"), reply)
    text = piece.tool_calls[0].arguments
    assert (piece.finish, text) == ("tool_calls", '{"count": 1e999, "items": [0.5]}')
    assert ToolCall("", "get", text).values == {"count": "1e999", "items": [0.5]}
