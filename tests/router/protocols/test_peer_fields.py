"""The fields that users of vLLM and SGLang send."""

import json
import re

import openai
import pytest
from llguidance import LLMatcher

from pdserve_router.errors import ApiError
from pdserve_router.text.codec import Codec
from tests.router import models
from tests.router.rig import HELLO, soon
from tests.router.stand_in import Attempt
from tests.router.tool_rig import TOOLS, family, schema_format, wander

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
DIGITS = r"[ab]/\d{2,3}"
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
THOUGHT = "<think>abcdefgh</think>answer"


@pytest.mark.parametrize("name", ["qwen3", "kimi_k3", "deepseek_v4"])
@pytest.mark.parametrize(
    ("fields", "oracle"),
    [
        ({"structured_outputs": {"regex": DIGITS}}, DIGITS),
        ({"guided_regex": f"^{DIGITS}$"}, DIGITS),
        ({"regex": DIGITS}, DIGITS),
        ({"structured_outputs": {"choice": ['a"b', "é.*"]}}, r'a"b|é\.\*'),
        ({"guided_choice": ["yes", ""]}, "(yes)?"),
        ({"structured_outputs": {"grammar": 'start: "x" r0\nr0: "y" | "zz" // ends'}}, "x(y|zz)"),
        ({"guided_grammar": 'root ::= "x" tail\ntail ::= [0-3] "!"?'}, "x[0-3]!?"),
        ({"ebnf": 'root ::= "on" | "off"', "guided_decoding_backend": "outlines"}, "on|off"),
    ],
)
def test_every_reply_that_a_pattern_allows_matches_it(name, fields, oracle):
    model = family(name)
    prompt = model.prepare(**fields, **THINKING)
    texts = {model.read(prompt, wander(model, prompt, seed)).text for seed in range(6)}
    assert len(texts) > 1 and all(re.fullmatch(oracle, text) for text in texts), texts


@pytest.mark.parametrize(
    ("fields", "same"),
    [
        ({"structured_outputs": {"json": FLAG, "disable_any_whitespace": False}}, schema_format(FLAG)),
        ({"guided_json": json.dumps(FLAG)}, schema_format(FLAG)),
        ({"json_schema": json.dumps(FLAG)}, schema_format(FLAG)),
        ({"structured_outputs": {"json_object": True}}, {"type": "json_object"}),
    ],
)
def test_the_other_names_of_a_schema_mean_the_same(fields, same):
    assert family("qwen3").prepare(**fields) == family("qwen3").prepare(response_format=same)


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"regex": "a", "guided_choice": ["a"]}, "regex", "one constraint"),
        ({"structured_outputs": {}}, "structured_outputs", "needs `json`"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs", "not supported"),
        ({"guided_json": "[1"}, "guided_json", "not a JSON object"),
        ({"guided_json": {"type": "nothing"}}, "guided_json", "schema of `guided_json`"),
        ({"regex": "(?=a)b"}, "regex", "look-around"),
        ({"ebnf": "no grammar"}, "ebnf", "neither Lark nor GBNF"),
        ({"ebnf": 'start: "a"\n}\nmore: %lark {\nstart: "b"'}, "ebnf", "cannot be enforced"),
        ({"ebnf": "start: some\nsome[max_tokens=3]: /a+/"}, "ebnf", "max_tokens"),
        ({"continue_final_message": True}, "continue_final_message", "assistant's message"),
        (
            {"continue_final_message": True, "add_generation_prompt": True},
            "add_generation_prompt",
            "opposite",
        ),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "1 or more"),
        ({"include_reasoning": False, "separate_reasoning": False}, "separate_reasoning", "left out"),
    ],
)
def test_a_refusal_names_the_field(fields, param, cause):
    with pytest.raises(ApiError, match=cause) as refused:
        family("qwen3").prepare(**fields)
    assert refused.value.param == param


async def test_a_pattern_reaches_the_worker_on_both_routes_and_is_compiled_once(rig, monkeypatch):
    model = family("qwen3")
    worker = await rig.add("colocated", model=model.model)
    await rig.complete(extra_body={"regex": DIGITS})
    await rig.chat(extra_body={"regex": DIGITS})
    monkeypatch.delattr("pdserve_router.text.compiler._Lane.run")
    await rig.chat(extra_body={"regex": DIGITS})
    for attempt in worker.attempts:
        matcher = LLMatcher(model.guidance, attempt.request.grammar)
        assert [matcher.validate_tokens(model.model.encode(each)) for each in ("a/12", "a/x")] == [4, 2]


@pytest.mark.parametrize("load", [models.smollm2, models.pieces, lambda: models.tiny("qwen3")])
@pytest.mark.parametrize("begun", ["the quick", "the quick ", "<think>\nhm\n</think>\n\nthe"])
def test_a_continued_message_is_the_prompt_that_transformers_makes(load, begun):
    messages = [*HELLO, {"role": "assistant", "content": begun}]
    chat = models.chat_of(messages, continue_final_message=True, add_generation_prompt=False)
    expected = load().oracle.apply_chat_template(messages, continue_final_message=True, return_dict=False)
    assert Codec(load().files).encode_chat(chat, 512) == expected


@pytest.mark.parametrize("name", ["deepseek_v4", "kimi_k3", "qwen3"])
def test_a_continued_message_goes_on_as_text(name):
    model, messages = family(name), [*HELLO, {"role": "assistant", "content": "It is"}]
    fields = {"continue_final_message": True, "tools": TOOLS} | THINKING
    assert model.prompt(messages, **fields).endswith("It is")
    assert model.read(model.prepare(messages, **fields), " late").text == " late"


async def test_a_continuation_keeps_its_first_space(rig):
    await rig.add("colocated", text="brown fox")
    messages = [*HELLO, {"role": "assistant", "content": "the quick"}]
    reply = await rig.chat(messages, extra_body={"continue_final_message": True})
    assert reply.choices[0].message.content == " brown fox"


async def test_a_prompt_is_truncated_however_long_it_was(rig):
    worker = await rig.add("colocated", model=models.smollm2(), text="!")
    text = "one two three four " * 5000
    messages, tokens = [{"role": "user", "content": text}], worker.model.encode(text)
    echoed = await rig.complete(text, echo=True, extra_body={"truncate_prompt_tokens": 3})
    await rig.complete(tokens, extra_body={"truncate_prompt_tokens": 3, "truncation_side": "right"})
    await rig.chat(messages, max_tokens=12, extra_body={"truncate_prompt_tokens": -1})
    expected = [tokens[-3:], tokens[:3], worker.model.chat_prompt(messages)[-500:]]
    assert [attempt.request.prompt for attempt in worker.attempts] == expected
    assert (echoed.choices[0].text, echoed.usage.prompt_tokens) == (" three four !", 3)


async def test_special_tokens_can_be_shown_but_never_the_end_token(rig):
    text = "a<|im_start|>b"
    await rig.add("colocated", model=models.smollm2(), text=text)
    assert (await rig.complete()).choices[0].text == "ab"
    assert (await rig.chat(extra_body={"skip_special_tokens": False})).choices[0].message.content == text


async def parts(rig, stream, **fields):
    """Returns the reply's reasoning, its text and its token ids."""
    reply = await rig.chat(stream=stream, extra_body={"return_token_ids": True} | fields)
    choices = [chunk.choices[0] async for chunk in reply] if stream else reply.choices
    messages = [(each.delta if stream else each.message).to_dict() for each in choices]
    reasoning, text = (
        "".join(each.get(key, "") for each in messages) for key in ("reasoning_content", "content")
    )
    return reasoning, text, [token for each in choices for token in each.to_dict().get("token_ids", [])]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("flags", ["published", "special"])
async def test_reasoning_can_be_left_out_or_left_in_the_text(rig, stream, flags):
    worker = await rig.add("colocated", model=models.tiny("qwen3", flags), text=THOUGHT)
    assert await parts(rig, stream) == ("abcdefgh", "answer", worker.script)
    assert await parts(rig, stream, include_reasoning=False) == ("", "answer", [])
    assert await parts(rig, stream, include_reasoning=False, return_token_ids=False) == ("", "answer", [])
    assert await parts(rig, stream, separate_reasoning=False) == ("", THOUGHT, worker.script)


def answer_after_reasoning(worker):
    """Like a model, the worker answers once it sees the end of its reasoning, wherever that is."""

    def answer(attempt):
        if (emitted := attempt.request.emitted) and emitted[-1:] == worker.model.encode("</think>"):
            attempt.script = [*emitted, *worker.model.encode("answer"), worker.model.eos]
        Attempt.finish(attempt)

    worker.on_attempt = answer


@pytest.mark.parametrize("group", [1, 3, 100])
@pytest.mark.parametrize(
    ("budget", "reasoning", "attempts"),
    [(0, "", 2), (2, "ab", 2), (3, "ab世", 2), (5, "ab世", 2), (8, "ab世cd", 1), (-1, "ab世cd", 1)],
)
async def test_a_budget_ends_reasoning_at_one_place_however_tokens_come(
    rig, group, budget, reasoning, attempts
):
    worker = await rig.add("colocated", model=models.tiny("qwen3"), text="<think>ab世cd</think>answer")
    worker.group = group
    answer_after_reasoning(worker)
    tokens = [*worker.model.encode(f"<think>{reasoning}</think>answer"), worker.model.eos]
    assert await parts(rig, True, thinking_token_budget=budget, logprobs=True) == (
        reasoning,
        "answer",
        tokens,
    )
    assert len(worker.attempts) == attempts


async def test_a_budget_survives_a_failover_and_keeps_to_max_tokens(rig):
    worker = await rig.add("colocated", model=models.tiny("qwen3"), text=THOUGHT, manual=True)
    call = rig.chat(extra_body={"thinking_token_budget": 5})
    (await worker.next_attempt()).emit(4)
    await rig.wait_for_metric("completion_tokens_total", 4)
    worker.drop_links()
    answer = await worker.next_attempt()
    answer_after_reasoning(worker)
    answer.emit(4)
    await soon(answer.cancelled)
    message = (await call).choices[0].message
    assert (message.reasoning_content, message.content) == ("abcde", "answer")
    cut = await rig.chat(max_tokens=7, extra_body={"thinking_token_budget": 5})
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 7)
    with pytest.raises(openai.BadRequestError, match="thinking_token_budget"):
        await rig.chat(extra_body={"thinking_token_budget": -2})


@pytest.mark.parametrize("name", ["kimi_k3", "deepseek_v4"])
@pytest.mark.parametrize("budget", [0, 2, 3, 4])
async def test_a_grammar_accepts_the_marker_that_a_budget_puts_in(rig, name, budget):
    model = family(name)
    end = model.prepare(**THINKING).layout.envelope.think_end
    worker = await rig.add("colocated", model=model.model, text=f"世{end}", manual=True)
    call = rig.chat(extra_body={"thinking_token_budget": budget, "regex": "x"} | THINKING)
    first = await worker.next_attempt()
    first.emit(len(worker.script) - 1)
    if budget < 4:
        request = (await worker.next_attempt()).request
        assert request.emitted == model.model.encode(("世" if budget else "") + end)
        assert LLMatcher(model.guidance, request.grammar).consume_tokens(request.emitted)
    else:  # it ends inside the model's own marker, or after it
        first.emit(1)
        assert (await call).usage.completion_tokens == len(worker.script)
    call.cancel()
