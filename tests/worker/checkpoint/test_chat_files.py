"""Chat templates and generation configs, wherever a checkpoint keeps them, against transformers."""

import itertools

import pytest
from msgspec import structs
from transformers import AutoTokenizer, GenerationConfig

from pdserve_api.chat_template import read_given_template
from pdserve_api.errors import UserError
from pdserve_api.wire import GenerationDefaults
from pdserve_router.errors import ApiError
from pdserve_router.text.codec import Codec
from pdserve_worker.checkpoint.tokenizer_files import read_tokenizer_files, with_template
from tests.router.models import chat_of, published_template
from tests.router.tool_rig import HELLO, TOOLS, asking, result
from tests.worker.checkpoint.test_tokenizers import write

DEFAULT = "\n  {% for m in messages %}{{ m.role }}: {{ m.content | tojson(true) }}\n{% endfor %}\n  "
TOOL_USE = """  {% macro show(tool) %}{{ tool.function | tojson(indent=1, sort_keys=true) }}{% endmacro %}
{% for tool in tools %}{{ show(tool) }}{% endfor %}
{% for m in messages %}{{ m.role }}: {{ m.content }}
{% for call in m.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}{% endfor %}{{ dict.fromkeys('ab') }}

"""
NAMED = {"default": DEFAULT, "tool_use": TOOL_USE, "rag": "{{ documents[0] }}"}
TOOL_FILE = "additional_chat_templates/tool_use.jinja"
PLACES = {
    "list": ([{"name": name, "template": text} for name, text in NAMED.items()], {}),
    "mapping": (NAMED, {}),
    "files": ("stale", {"chat_template.jinja": DEFAULT + "\n", TOOL_FILE: TOOL_USE.replace("\n", "\r\n")}),
    "file over list": (NAMED, {"chat_template.jinja": published_template("qwen2_5")}),
    "config over processor": (NAMED, {"chat_template.json": {"chat_template": "stale"}}),
}


def codec_of(folder, template, files=None):
    return Codec(read_tokenizer_files(write(folder, settings={"chat_template": template}, files=files)))


@pytest.mark.parametrize(("place", "tools"), list(itertools.product(PLACES, [None, TOOLS])), ids=str)
def test_prompts_are_transformers(tmp_path, place, tools):
    codec, oracle = codec_of(tmp_path, *PLACES[place]), AutoTokenizer.from_pretrained(tmp_path)
    sent, as_objects = (asking([("get", {"text": "é"})], content="é") for _ in range(2))
    as_objects["tool_calls"][0]["function"]["arguments"] = {"text": "é"}
    if not tools:  # there transformers would leave the call out
        sent = as_objects = {"role": "assistant", "content": "é"}
    last = result(0) if tools else HELLO[0]
    expected = oracle.apply_chat_template(
        [*HELLO, as_objects, last], tools=tools, add_generation_prompt=True, return_dict=False
    )
    assert codec.encode_chat(chat_of([*HELLO, sent, last], tools=tools), 4096) == expected


def test_a_processors_template_counts_if_there_is_no_other(tmp_path):
    files = codec_of(tmp_path, None, {"chat_template.json": {"chat_template": DEFAULT}}).files
    assert files.chat_template == DEFAULT


def test_a_missing_or_broken_template_does_not_break_the_other(tmp_path):
    codec = codec_of(tmp_path, "stale", {TOOL_FILE: TOOL_USE})
    assert codec.encode_chat(chat_of(HELLO, tools=TOOLS), 4096)
    with pytest.raises(ApiError, match="no template named default"):
        codec.encode_chat(chat_of(HELLO), 4096)
    codec = codec_of(tmp_path, None, {"chat_template.jinja": DEFAULT, TOOL_FILE: "{% if %}"})
    assert codec.encode_chat(chat_of(HELLO), 4096)
    with pytest.raises(ApiError, match="template"):
        codec.encode_chat(chat_of(HELLO, tools=TOOLS), 4096)


@pytest.mark.parametrize(
    ("extra", "thinking"),
    [
        ("{# <think> is not used #}", "off"),
        ("{% if false %}<think>{% endif %}", "off"),
        ("{{ '<' ~ 'think>' }}", "begun"),
    ],
)
def test_thinking_is_learned_from_prompts(tmp_path, extra, thinking):
    assert codec_of(tmp_path, DEFAULT + extra).prepare_chat(chat_of(HELLO), 4096).layout.thinking == thinking


def test_a_switch_that_changes_no_prompt_is_refused(tmp_path):
    codec = codec_of(tmp_path, DEFAULT + "{% set unused = enable_thinking %}")
    with pytest.raises(ApiError, match="has no option"):
        codec.encode_chat(chat_of(HELLO, thinking={"type": "enabled"}), 4096)


@pytest.mark.parametrize(
    ("extra", "is_added"),
    [("{% set unused = tools %}", True), ('Put "arguments" in <tool_call>. {{ tools | tojson }}', False)],
)
def test_tools_are_declared_once(tmp_path, extra, is_added):
    tokens = codec_of(tmp_path, DEFAULT + extra).encode_chat(chat_of(HELLO, tools=TOOLS), 4096)
    prompt = AutoTokenizer.from_pretrained(tmp_path).decode(tokens)
    assert (prompt.count("get_more"), "## Tools" in prompt) == (1, is_added)


@pytest.mark.parametrize(
    ("config", "encoder", "preambles"),
    [
        ({"dspark_block_size": 5}, "REASONING_EFFORT_MAX = ''\nraise SystemExit", ["", "", "Absolute"]),
        ({}, "REASONING_EFFORT_PROMPTS: dict = {}", ["", "Absolute", "Beyond"]),
        ({}, None, ["", "", "Absolute"]),
        ({"dspark_block_size": 5}, None, ["", "Absolute", "Beyond"]),
        ({"dsv4_reasoning_effort_profile": "official"}, None, ["", "Absolute", "Beyond"]),
    ],
)
def test_each_deepseek_v4_gets_its_own_efforts(tmp_path, config, encoder, preambles):
    files = {"config.json": {"model_type": "deepseek_v4"} | config}
    codec = codec_of(tmp_path, None, files | ({"encoding/encoding_dsv4.py": encoder} if encoder else {}))
    for effort, expected in zip(("low", "high", "max"), preambles, strict=True):
        tokens = codec.encode_chat(chat_of(HELLO, reasoning_effort=effort), 4096)
        prompt = b"".join(codec.vocabulary[token].data for token in tokens).decode()
        assert prompt.partition("Reasoning Effort: ")[2].partition(" ")[0] == expected


def generation_of(folder, config, generation):
    files = {"config.json": {"model_type": "llama"} | config}
    return codec_of(
        folder, None, files | ({"generation_config.json": generation} if generation else {})
    ).files


@pytest.mark.parametrize(
    ("config", "generation"),
    [
        ({"eos_token_id": 7, "top_p": 0.5}, {"eos_token_id": [8, 9], "do_sample": True, "temperature": 0.6}),
        ({"eos_token_id": [7, 8], "do_sample": True, "top_p": 0.5, "repetition_penalty": 1.2}, None),
        ({"text_config": {"eos_token_id": [7]}}, None),
    ],
)
def test_defaults_and_stops_are_transformers(tmp_path, config, generation):
    files = generation_of(tmp_path, config, generation)
    oracle = (
        GenerationConfig.from_pretrained(tmp_path)
        if generation
        else GenerationConfig.from_model_config(config)
    )
    given = {name: getattr(oracle, name) for name in GenerationDefaults.__struct_fields__}
    assert files.generation_defaults == GenerationDefaults(
        **{k: v for k, v in given.items() if v is not None}
    )
    assert files.eos_token_ids == oracle.eos_token_id


def test_a_checkpoint_that_forbids_sampling_is_greedy(tmp_path):
    assert (
        generation_of(tmp_path, {"do_sample": False, "top_k": 50}, None).generation_defaults.temperature == 1
    )
    files = generation_of(tmp_path, {}, {"do_sample": False, "num_beams": 1, "stop_strings": ["</s>"]})
    assert (files.generation_defaults.temperature, files.eos_token_ids) == (0, [2])


@pytest.mark.parametrize(
    "setting",
    [
        {"num_beams": 4},
        {"no_repeat_ngram_size": 3},
        {"suppress_tokens": [5]},
        {"forced_bos_token_id": 0},
        {"typical_p": 0.9},
        {"min_p": 7},
        {"stop_strings": "fox"},
        {"eos_token_id": "2"},
    ],
    ids=str,
)
def test_what_is_not_computed_is_refused_by_name(tmp_path, setting):
    with pytest.raises(
        UserError, match=rf"generation_config\.json is not supported: .*{next(iter(setting))}"
    ):
        generation_of(tmp_path, {}, setting)


@pytest.mark.parametrize("architecture", ["llama", "deepseek_v4"])
def test_the_manifest_s_template_replaces_any_format_and_changes_the_fingerprint(
    tmp_path, monkeypatch, architecture
):
    folder = write(tmp_path, settings={"chat_template": "stale"})
    files = structs.replace(read_tokenizer_files(folder), architecture=architecture)
    (tmp_path / "own.jinja").write_bytes(DEFAULT.replace("\n", "\r\n").encode("utf-8-sig"))
    monkeypatch.chdir(tmp_path)
    from_file, inline = with_template(files, "own.jinja"), with_template(files, DEFAULT)
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        HELLO, chat_template=DEFAULT, add_generation_prompt=True, return_dict=False
    )
    assert Codec(from_file).encode_chat(chat_of(HELLO), 4096) == expected
    assert from_file == inline and inline.fingerprint != files.fingerprint


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("missing.jinja", "cannot read"),
        ("{% for m in messages %}", "does not compile"),
        ("{{ prompt }}", "never reads `messages`"),
        ("two\nlines", "neither"),
        ("{{ messages }}" + "世" * 20_000, "larger than 48 KiB"),
    ],
    ids=range(5),
)
def test_a_template_that_cannot_work_is_refused_at_the_start(tmp_path, given, cause):
    with pytest.raises(UserError, match=f"spec.model.chatTemplate.*{cause}"):
        read_given_template(given, tmp_path)
