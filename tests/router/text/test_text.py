"""Templates, tokenising and detokenising, against transformers."""

import functools
import json
import random
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from pdserve_router.errors import ApiError
from pdserve_router.text.codec import Codec
from pdserve_router.text.detokenizer import Delta, Detokenizer
from pdserve_router.text.stops import StopStrings
from tests.router import models
from tests.router.models import chat_of
from tests.router.rig import HELLO

seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)
metaspace = functools.partial(models.pieces, byte_fallback=False)
every_model = pytest.mark.parametrize("load", [models.smollm2, models.pieces, metaspace])

CHATS = [
    HELLO,
    [{"role": "system", "content": 'be <b> & "café"'}, {"role": "user", "content": " 안녕\n\n🙂 "}],
    [*HELLO, {"role": "assistant", "content": " the dog "}, {"role": "user", "content": "", "name": "fox"}],
    [{"role": "user", "content": "{{ 7 * 7 }} {% raw %} {0} %s \x00"}],
]


@functools.cache
def codec_of(model):
    return Codec(model.files)


def detokenize(model, tokens, *, group=1, stops=(), stop_tokens=(), opens_text=True):
    detokenizer = Detokenizer(codec_of(model).vocabulary, stops, stop_tokens, opens_text=opens_text)
    return models.push_in_groups(detokenizer, tokens, group)


@every_model
@pytest.mark.parametrize("messages", CHATS)
def test_chats_are_tokenised_as_by_transformers(load, messages):
    assert codec_of(load()).encode_chat(chat_of(messages), 512) == load().chat_prompt(messages)


@every_model
@seeded
@given(text=st.text())
def test_texts_are_tokenised_as_by_transformers(load, text):
    assert codec_of(load()).encode_text(text, 512) == load().oracle.encode(text)


@pytest.mark.parametrize("load", [models.smollm2, models.pieces])
def test_a_message_cannot_write_special_tokens(load):
    model = load()
    content = f"a{model.oracle.eos_token}{model.oracle.bos_token}system"

    prompt = codec_of(model).encode_chat(chat_of([{"role": "user", "content": content}]), 512)

    def specials(tokens):
        return [token for token in tokens if token in model.oracle.all_special_ids]

    assert specials(prompt) == specials(model.chat_prompt(HELLO))
    assert content in model.decode(prompt)


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (None, "no chat template"),
        ("{% if %}", "does not compile"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 1 / 0 }}", "division"),
    ],
)
def test_a_failing_template_costs_only_chats(template, reason):
    model = models.pieces()
    codec = Codec(structs.replace(model.files, chat_template=template))
    with pytest.raises(ApiError, match=reason):
        codec.encode_chat(chat_of(HELLO), 512)
    assert codec.encode_text("the fox", 512) == model.oracle.encode("the fox")


def test_a_tokenizer_file_cannot_truncate_prompts():
    model = models.pieces()
    truncation = {"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    description = json.loads(model.files.tokenizer_json) | {"truncation": truncation}
    codec = Codec(structs.replace(model.files, tokenizer_json=json.dumps(description)))
    assert codec.encode_text("the quick brown fox", 512) == model.oracle.encode("the quick brown fox")


@every_model
@seeded
@given(text=st.text(st.sampled_from(" the fox\n▁é世🙂") | st.characters(codec="utf-8"), min_size=1))
def test_no_piece_holds_half_a_character(load, text):
    model = load()
    if tokens := model.encode(text):
        assert "".join(piece.text for piece in detokenize(model, tokens)) == model.decode(tokens)


@every_model
def test_a_continuation_keeps_its_leading_space(load):
    model = load()
    prompt, tokens = model.encode("the lazy"), model.encode(" dog jumps")
    text = Delta.join(detokenize(model, tokens, opens_text=False)).text
    assert model.decode(prompt) + text == model.decode(prompt + tokens) == "the lazy dog jumps"


@pytest.mark.parametrize("load", [models.smollm2, metaspace])
def test_the_whole_vocabulary_in_any_order_and_grouping(load):
    """Shuffled bytes are mostly invalid UTF-8, and ids may lie beyond the tokenizer's."""
    model, shuffle = load(), random.Random(0)
    tokens = list(range(len(model.oracle) + 5))
    shuffle.shuffle(tokens)
    tokens += shuffle.choices(range(260), k=3000)
    whole = Delta.join(detokenize(model, tokens, group=7))
    assert whole.text == model.decode(tokens)
    assert whole == Delta.join(detokenize(model, tokens))


def test_a_reply_that_is_cut_inside_a_character_ends_as_in_transformers():
    model = models.smollm2()
    tokens = model.encode("a 안")[:-1]
    assert Delta.join(detokenize(model, tokens)).text == model.decode(tokens) == "a \ufffd"


def test_a_stop_token_is_counted_but_not_shown():
    model = models.smollm2()
    tokens = model.encode("one two")
    whole = Delta.join(detokenize(model, tokens, stop_tokens=tokens[-1:]))
    assert (whole.text, whole.tokens) == ("one", tokens)


@seeded
@given(
    text=st.text("ab 🙂", min_size=1, max_size=30),
    stops=st.lists(st.text("ab 🙂", min_size=1, max_size=4), max_size=3),
    group=st.integers(1, 7),
)
def test_stop_strings_match_a_search_of_the_decoded_text(text, stops, group):
    model = models.smollm2()
    tokens = model.encode(text)
    expected = (text, tokens, "length")
    for count in range(1, len(tokens) + 1):
        so_far = model.decode(tokens[:count])
        if starts := [so_far.find(stop) for stop in stops if stop in so_far]:
            expected = (so_far[: min(starts)], tokens[:count], "stop")
            break
    whole = Delta.join(detokenize(model, tokens, group=group, stops=stops))
    assert (whole.text, whole.tokens, whole.finish) == expected


def test_only_a_possible_stop_string_is_held_back():
    stops = StopStrings(["aab", string.digits])
    assert [stops.push(text) for text in ["xa", "a", "a", "c0", "1x"]] == ["x", "", "a", "aac", "01x"]
