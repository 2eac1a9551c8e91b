"""Faults that other servers have had where speculation meets stop strings, seeds, schemas and scoring."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

from tests.e2e.streams import EXAMPLE, PLAIN, POISONED, PROMPTS, ask, ask_all
from tests.support.deployment import Deployment, wait_for

COLOURS = ["red", "green", "blue", "black", "white"]
FLAG = {
    "type": "object",
    "properties": {"salty": {"type": "boolean"}},
    "required": ["salty"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def reference():
    with Deployment(
        EXAMPLE, PLAIN, "model.maxContext=512", "model.aliases=[chat]", colocated=True
    ) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def served():
    small = ("model.maxContext=512", "decode.kvCacheTokens=512", "prefill.maxBatchTokens=32")
    with Deployment(EXAMPLE, "speculative={method: ngram}", *small, env=POISONED) as deployment:
        yield deployment
        deployment.wait_idle()


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def complete(deployment, prompt, **options):
    return deployment.client.completions.create(model=deployment.model, prompt=prompt, **options)


def counter(deployment, name):
    return deployment.metrics("decode")[f"pdserve_{name}_total"]


def test_a_stop_string_inside_an_accepted_block_cuts_tokens_and_logprobs_too(reference, served):
    def outcome(documents):
        choices = [choice for document in documents for choice in document.choices]
        logprobs = [value for choice in choices for value in choice.logprobs.token_logprobs]
        return "".join(choice.text for choice in choices), logprobs, documents[-1].usage.completion_tokens

    prompt, accepted = " ".join(COLOURS * 6), counter(served, "spec_accepted_tokens")
    for count, colour in enumerate(COLOURS, start=1):
        options = {"stop": colour, "logprobs": 1, "temperature": 0}
        expected = outcome([complete(reference, prompt, **options)])
        assert len(expected[1]) == expected[2] == count
        assert outcome([complete(served, prompt, **options)]) == expected
        stream = complete(served, prompt, stream=True, stream_options={"include_usage": True}, **options)
        assert outcome(list(stream)) == expected
    assert counter(served, "spec_accepted_tokens") > accepted


def test_prompt_logprobs_do_not_depend_on_chunks_or_the_prefix_cache(reference, served):
    tokens = complete(reference, " ".join(PROMPTS), max_tokens=1, extra_body={"return_token_ids": True})
    prompts = [tokens.choices[0].prompt_token_ids[:length] for length in (1, 31, 32, 33, 64, 100)]
    options = {"echo": True, "logprobs": 2, "max_tokens": 1, "temperature": 0}
    expected = complete(reference, prompts, **options).choices
    for choice, prompt in zip(expected, prompts, strict=True):
        first, *rest = choice.logprobs.token_logprobs
        assert (first, len(rest)) == (None, len(prompt))
        assert all(math.isfinite(value) and -50 < value <= 0 for value in rest)
    for _ in range(2):
        assert complete(served, prompts, **options).choices == expected


def test_seeds_and_schemas_hold_alone_and_while_a_crowd_is_retracted(reference, served):
    seeded = {"prompt": PROMPTS[6], "temperature": 1, "seed": 7, "max_tokens": 48}
    constrained = {"prompt": PROMPTS[0], "temperature": 0, "response_format": json_format(FLAG)}
    listing = {"type": "array", "items": FLAG, "minItems": 12, "maxItems": 12}
    long = {"prompt": PROMPTS[0], "temperature": 0, "response_format": json_format(listing)}
    crowd = [
        {"prompt": each, "temperature": 0, "max_tokens": 80, "ignore_eos": True} for each in PROMPTS[1:7]
    ]
    requests = [seeded, constrained, long]
    expected = ask_all(reference, requests)
    for answer, schema in zip(expected[1:], (FLAG, listing), strict=True):
        jsonschema.validate(json.loads(answer.text), schema)
        assert answer.finish == "stop"

    accepted = counter(served, "spec_accepted_tokens")
    assert [ask(served, **request) for request in requests] == expected
    assert counter(served, "spec_accepted_tokens") > accepted
    retractions = counter(served, "retractions")
    assert ask_all(served, crowd + requests)[len(crowd) :] == expected
    assert counter(served, "retractions") > retractions
    assert ask(served, **seeded | {"seed": 8, "max_tokens": 12}).tokens != expected[0].tokens[:12]


def test_choices_differ_and_the_first_is_the_reply_without_n(reference, served):
    options = {"temperature": 1, "seed": 7, "max_tokens": 10, "extra_body": {"min_tokens": 10}}
    with ThreadPoolExecutor() as pool:
        alone = pool.submit(complete, reference, "Once upon a time", **options)
        reply = complete(served, "Once upon a time", n=3, **options)
    assert reply.choices[0] == alone.result().choices[0]
    assert (len({choice.text for choice in reply.choices}), reply.usage.completion_tokens) == (3, 30)


def test_no_chunk_splits_a_character(served):
    constant = "안녕 世界 🙂🙂"
    request = {
        "model": served.model,
        "messages": [{"role": "user", "content": "Greet me."}],
        "temperature": 0,
    }
    request["response_format"] = json_format({"const": constant})
    stream = served.client.chat.completions.create(**request, stream=True)
    chunks = [chunk.choices[0].delta.content for chunk in stream]
    whole = served.client.chat.completions.create(**request).choices[0].message.content
    assert ("".join(chunks), json.loads(whole)) == (whole, constant)
    assert len(chunks) > 3
    assert "🙂" in whole  # not escaped, or this would prove nothing


def test_a_required_tool_is_called_with_valid_arguments(served):
    tool = {"type": "function", "function": {"name": "report", "parameters": FLAG}}
    (choice,) = served.client.chat.completions.create(
        model=served.model,
        messages=[{"role": "user", "content": PROMPTS[0]}],
        tools=[tool],
        tool_choice={"type": "function", "function": {"name": "report"}},
        temperature=0,
    ).choices
    (call,) = choice.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), FLAG)
    assert call.function.name == "report"


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_cannot_be_compiled_is_the_client_s_fault(served, stream):
    workers = served.workers()
    for schema, cause in [
        ({"type": "wizard"}, "wizard"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "string", "pattern": "(open"}, "unclosed"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            complete(served, "Hi", stream=stream, extra_body={"response_format": json_format(schema)})
        with pytest.raises(openai.BadRequestError, match=cause):
            ask(served, "Hi", response_format=json_format(schema), stream=stream)
    assert ask(served, "Hi", max_tokens=2).tokens
    assert served.workers() == workers


def test_the_router_prints_a_line_of_json_for_a_request(served):
    reply = complete(served, " ".join(COLOURS * 6), temperature=0)

    (line,) = wait_for(
        lambda: [
            each for each in served.output.splitlines() if reply.id in each and each.startswith("router")
        ],
        "its record",
    )
    record = json.loads(line.partition("| ")[2])
    assert record["workers"] == [served.workers(role)[0]["url"] for role in ("prefill", "decode")]
    assert min(record[f"{stage}_seconds"] for stage in ("prefill", "transfer", "decode")) > 0
    assert record["acceptance_length"] > 2
    assert "green" not in served.output


def test_a_worker_answers_to_its_alias_and_keeps_to_a_regular_expression(reference):
    reply = reference.client.completions.create(model="chat", prompt="Call", extra_body={"regex": r" \d{3}"})
    assert re.fullmatch(r" \d{3}", reply.choices[0].text) and reply.model != "chat"
