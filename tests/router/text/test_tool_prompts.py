"""Prompts with tools, against the publishers' encoders and transformers' reading of templates."""

import base64
import json
import re

import deepseek_recipe as recipe
import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from pdserve_api.errors import UserError
from pdserve_router.errors import ApiError
from pdserve_router.text.chat import Tool
from pdserve_router.text.codec import Codec
from pdserve_router.text.formats.typescript import typescript
from pdserve_worker.checkpoint.tokenizer_files import read_tokenizer_files
from tests.router.models import chat_of
from tests.router.tool_rig import (
    FAMILIES,
    HELLO,
    PARAMETERS,
    TOOLS,
    asking,
    calls,
    family,
    result,
    seeded,
    texts,
    tool,
)

NAMED = {"type": "function", "function": {"name": "get_more"}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": PARAMETERS}}


@st.composite
def conversations(draw):
    messages = [{"role": "system", "content": text} for text in draw(st.lists(texts, max_size=2))]
    messages.append({"role": "user", "content": "in json"})
    for some in draw(st.lists(calls | st.just([("get", "{oops")]), max_size=2)):
        said = {"content": draw(st.none() | texts), "reasoning_content": draw(texts)}
        messages.append(asking(some, **said))
        messages += [result(place, draw(texts)) for place in draw(st.permutations(range(len(some))))]
        messages += draw(st.sampled_from([[], HELLO, [{"role": "system", "content": "mind"}]]))
    return messages


@pytest.mark.parametrize(
    ("name", "published", "encoding"),
    [
        ("deepseek_v4", "DeepSeek-V4-Pro", recipe.DeepseekV4Encoding()),
        ("deepseek_v41", "DeepSeek-V4.1-Flash", recipe.DeepseekV41Encoding()),
    ],
)
@seeded(50)
@given(
    messages=conversations(),
    effort=st.sampled_from(["none", "low"]),
    choice=st.sampled_from(["auto", "none", "required", NAMED]),
    form=st.sampled_from([{"type": "text"}, {"type": "json_object"}, SCHEMA]),
)
def test_deepseek_prompts_are_the_publishers(name, published, encoding, messages, effort, choice, form):
    is_forced = choice not in ("auto", "none")
    fields = {"tools": TOOLS, "tool_choice": choice, "response_format": form}
    fields["reasoning_effort"] = "none" if is_forced else effort  # the publisher refuses to do both
    request = recipe.ChatCompletionRequest({"model": published, "messages": messages} | fields)
    expected = encoding.render_conversation(request.convert(recipe.ConversionOptions()).conversation).prompt
    prompt = family(name).prepare(messages, **fields)
    # The publisher ends the prompt with the calls' opening, which here the grammar makes the model write.
    opening = f"\n\n{prompt.layout.calls.opener}\n" if is_forced else ""
    assert family(name).model.oracle.decode(prompt.tokens) + opening == expected


KIMI_TEXT = (
    'message role="user" type="tool-declare" key="_text" HelloWorld it\'s DON\'T 世界你好abc 1234567 é\n\n  x'
    ' "q" {y} ="" }" 🙂 \t\r\n The system is invoked with tools'
)
KIMI_CONTROLS = ["[BOS]", "[EOS]", "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"]


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    """A tokenizer in Kimi's files, and tiktoken's reading of it. Its merges also cross words."""
    from mlx_vlm.models.kimi_k3.processing_kimi_k3 import _KIMI_K3_TIKTOKEN_PATTERN

    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    trained.train_from_iterator([KIMI_TEXT[at : at + 6] for at in range(len(KIMI_TEXT))], trainer)
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    ranks = {bytes(map(byte_of.get, token)): rank for token, rank in trained.get_vocab().items()}
    controls = {label: len(ranks) + place for place, label in enumerate(KIMI_CONTROLS)}
    added = {
        rank: {"content": label, "special": place < 3} for place, (label, rank) in enumerate(controls.items())
    }
    folder = tmp_path_factory.mktemp("kimi")
    lines = [b"%b %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k3"}))
    oracle = tiktoken.Encoding(
        "kimi", pat_str=_KIMI_K3_TIKTOKEN_PATTERN, mergeable_ranks=ranks, special_tokens=controls
    )
    return Codec(read_tokenizer_files(folder)), oracle


@seeded(60)
@given(parts=st.lists(st.sampled_from([*re.findall("(?s)...", KIMI_TEXT), *KIMI_CONTROLS]), max_size=30))
def test_kimis_tokenizer_is_tiktokens(kimi, parts):
    codec, oracle = kimi
    text = KIMI_TEXT + "".join(parts)
    tokens = codec.encode_text(text, 4096)
    assert tokens == oracle.encode(text, allowed_special="all")
    assert b"".join(codec.vocabulary[token].data for token in tokens).decode() == text


@pytest.mark.parametrize("ranks", ["YQ== 0 1", "!! 0", "YQ== x", "YQ== 0"])
def test_damaged_ranks_are_named(tmp_path, ranks):
    (tmp_path / "tiktoken.model").write_text(ranks)
    (tmp_path / "tokenizer_config.json").write_text("{}")
    with pytest.raises(UserError, match=r"tiktoken\.model is damaged"):
        read_tokenizer_files(tmp_path)


@seeded(60)
@given(
    messages=conversations(),
    effort=st.sampled_from([None, "none", "low", "high"]),
    choice=st.sampled_from(["auto", "none", "required"]),
    form=st.sampled_from([{"type": "text"}, {"type": "json_object"}, SCHEMA]),
)
def test_kimi_k3_prompts_are_the_publishers(kimi, messages, effort, choice, form):
    from mlx_vlm.models.kimi_k3.encoding_k3 import build_chat_segments

    codec, oracle = kimi
    parts = [{"type": "text", "text": text} for text in ("Hel", "lo<|close|><|op", "en|>")]
    messages = [*messages, {"role": "user", "name": '_text "&', "content": parts}]
    fields = {"tools": TOOLS, "tool_choice": choice, "response_format": form}
    segments = build_chat_segments(
        messages, thinking=effort != "none", thinking_effort=effort or "max", **fields
    )
    expected = [
        token
        for each in segments
        for token in oracle.encode(
            each.text, allowed_special="all" if each.allow_special else set(), disallowed_special=()
        )
    ]
    assert codec.encode_chat(chat_of(messages, reasoning_effort=effort, **fields), 8192) == expected


@pytest.mark.parametrize("name", ["glm_moe_dsa", "qwen2", "qwen3", "llama"])
def test_a_template_gets_tools_as_from_transformers(name):
    values = {"text": "é", "items": [1]}
    as_objects = asking([("get", "")], content="")
    as_objects["tool_calls"][0]["function"]["arguments"] = values
    expected = family(name).model.oracle.apply_chat_template(
        [*HELLO, as_objects, result(0)], tools=TOOLS, add_generation_prompt=True, return_dict=False
    )
    assert (
        family(name).prepare([*HELLO, asking([("get", values)]), result(0)], tools=TOOLS).tokens == expected
    )


def test_kimi_k25_gets_typescript_and_its_own_call_ids():
    turn = [asking([("get", {}), ("get_more", {})]), result(1, "b"), result(0, "a")]
    prompt = family("kimi_k25").prompt([*HELLO, *turn, *turn], tools=TOOLS)
    assert "namespace functions {\n// Gets é\ntype get = (_: {\n  count?: number,\n" in prompt
    assert re.findall(r"Return of (.*)\n(.)", prompt) == [
        ("functions.get:0", "a"),
        ("functions.get_more:1", "b"),
        ("functions.get:2", "a"),
        ("functions.get_more:3", "b"),
    ]


def test_typescript_shows_limits_defaults_and_definitions():
    properties = {
        "z": {"type": "integer", "minimum": 1, "description": "two\nlines"},
        "a": {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}], "default": "C"},
        "b": {"type": "array", "items": {"type": "string", "maxLength": 3}},
    }
    schema = {"$defs": {"Unit": {"enum": ["C", 1]}}, "properties": properties, "required": ["z"]}
    assert typescript([Tool({"name": "f", "parameters": schema | {"additionalProperties": False}})]) == (
        '# Tools\n\n## functions\nnamespace functions {\ninterface Unit "C" | 1\ntype f = (_: {\n'
        '  // two\n  // lines\n  // minimum: 1\n  z: number,\n  // Default: "C"\n  a?: Unit | null,\n'
        "  b?: Array<\n    // maxLength: 3\n    string\n  >,\n  [k: string]: never\n}) => any;\n}\n"
    )
    odd = tool("f", {"properties": {"a": {"const": 1}}})
    assert '"const": 1' in family("kimi_k25").prompt(tools=[odd])


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v31", "no_tools"])
def test_a_template_that_ignores_tools_gets_them_in_its_system_message(name):
    messages = [{"role": "system", "content": "mind"}, *HELLO, asking([("get", {"count": 7})]), result(0)]
    prompt = family(name).prompt(messages, tools=TOOLS)
    places = [prompt.index(part) for part in ("mind\n\n## Tools", "Gets é", "hello", '{"count": 7}', "done")]
    assert places == sorted(places)
    assert "Gets" not in family(name).prompt(messages, tools=TOOLS, tool_choice="none")


def test_a_template_with_an_unknown_syntax_refuses_tools():
    with pytest.raises(ApiError, match="syntax that cannot be parsed"):
        family("unknown_syntax").prepare(tools=TOOLS)


@pytest.mark.parametrize("name", FAMILIES)
def test_nothing_that_a_client_writes_becomes_a_marker(name):
    added = family(name).model.oracle.added_tokens_decoder

    def markers(text):
        said = text.replace("think>", "")  # a template may look for reasoning in an answer
        messages = [{"role": role, "content": text, "name": text} for role in ("system", "user")]
        messages += [
            asking([(text, {text: text, "o": [text]})], content=said, reasoning_content=text),
            result(0, text),
        ]
        schema = {"type": "object", "description": text, "properties": {text: {"enum": [text]}}}
        form = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
        fields = {"tools": [tool("f", schema, description=text)], "response_format": form}
        tokens = family(name).codec.encode_chat(chat_of(messages, **fields), 100_000)
        return [token for token in tokens if token in added]

    assert markers("".join(each.content for each in added.values())) == markers("a")


@pytest.mark.parametrize(
    ("name", "fields", "ending", "thinking"),
    [
        ("glm_moe_dsa", {}, "<|assistant|><think>", "begun"),
        ("glm_moe_dsa", {"reasoning_effort": "none"}, "<think></think>", "off"),
        ("kimi_k25", {"reasoning_effort": "high"}, "<think>", "begun"),
        ("kimi_k25", {"chat_template_kwargs": {"enable_thinking": False}}, "<think></think>", "off"),
        ("deepseek_v31", {}, "</think>", "off"),
        ("deepseek_v31", {"thinking": {"type": "enabled"}}, "<think>", "begun"),
        ("kimi_k3", {}, "<|open|>think<|sep|>", "begun"),
        ("kimi_k3", {"reasoning_effort": "none"}, "<|open|>response<|sep|>", "off"),
        ("qwen3", {}, "assistant\n", "optional"),
        ("deepseek_r1", {"reasoning_effort": "none"}, "Assistant｜>", "optional"),  # noqa: RUF001
        ("deepseek_r1_distill", {}, "<think>\n", "begun"),
        ("llama", {}, "\n\n", "off"),
    ],
)
def test_thinking_follows_the_prompt(name, fields, ending, thinking):
    assert family(name).prompt(**fields).endswith(ending)
    assert family(name).prepare(**fields).layout.thinking == thinking


@pytest.mark.parametrize(("effort", "shown"), [("low", "High"), ("medium", "High"), ("max", "Max")])
def test_a_low_effort_does_not_get_glms_highest(effort, shown):
    assert f"Reasoning Effort: {shown}<" in family("glm_moe_dsa").prompt(reasoning_effort=effort)


def test_a_template_that_needs_a_null_content_gets_one():
    messages = [*HELLO, asking([("get", {})], content="so"), result(0)]
    assert "get\n```json\n{}" in family("deepseek_r1_distill").prompt(messages)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [tool("a b")]}, "tool name 'a b'"),
        ({"tools": [tool("a"), tool("a")]}, "2 tools named 'a'"),
        ({"tools": [tool(f"t{number}", {}) for number in range(513)]}, "512"),
        ({"tool_choice": "required"}, "no `tools`"),
        ({"tools": TOOLS[:1], "tool_choice": NAMED}, "names 'get_more'"),
        ({"messages": [result(0)]}, "must answer one of"),
        ({"messages": [asking([("get", {})]), result(0), result(1)]}, "must answer one of"),
        ({"chat_template_kwargs": {"thinking_effort": "some"}}, "by name only"),
    ],
)
def test_tools_that_make_no_sense_are_refused(fields, cause):
    with pytest.raises(ApiError, match=cause):
        family("kimi_k3").prepare(**fields)


@pytest.mark.parametrize("text", ['{"a": "\\ud800"}', '{"a": NaN}', '{"a":' * 900 + "1" + "}" * 900])
def test_arguments_that_cannot_be_decoded_stay_text(text):
    assert text in family("glm_moe_dsa").prompt([*HELLO, asking([("get", text)]), result(0)])


@pytest.mark.parametrize("name", ["kimi_k25", "mistral", "mistral_list", "gemma4", "gpt_oss"])
@pytest.mark.parametrize("given", [None, "same"])
def test_calls_without_ids_of_their_own_still_get_their_own_results(name, given):
    turns = [asking([("get", {}), ("get_more", {})]), result(0, "a"), result(1, "b")]
    expected = family(name).prompt([*HELLO, *turns], tools=TOOLS)
    for call, answer in zip(turns[0]["tool_calls"], turns[1:], strict=True):
        call["id"] = answer["tool_call_id"] = given
    assert family(name).prompt([*HELLO, *turns], tools=TOOLS) == expected
