"""Replies, as the official client reads them."""

import asyncio
import math

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from pdserve_api.wire import Logprobs, Sampling
from tests.router import models, stand_in
from tests.router.rig import HELLO, NAME, TEXT, WITH_USAGE, eventually, soon, text_of
from tests.router.stand_in import logprobs_at

WITH_IDS = {"return_token_ids": True}


@pytest.mark.parametrize("load", [models.smollm2, models.pieces])
async def test_chat_streamed_and_not(rig, load):
    model = load()
    prefill, decode = await rig.add_pair(model=model)
    prompt = model.chat_prompt(HELLO)

    reply = await rig.chat(extra_body=WITH_IDS)
    chunks = [chunk async for chunk in await rig.chat(extra_body=WITH_IDS, **WITH_USAGE)]

    ChatCompletion.model_validate(reply.to_dict())  # the client itself does not validate
    assert (reply.model, reply.prompt_token_ids) == (NAME, prompt)
    choice = reply.choices[0]
    assert (choice.message.content, choice.finish_reason, choice.token_ids) == (TEXT, "stop", decode.script)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(decode.script))
    assert decode.attempts[0].request.prompt == prompt
    assert decode.attempts[0].prefill_url == prefill.address.url

    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    choices = [chunk.choices[0] for chunk in chunks[:-1]]
    assert choices[0].delta.role == "assistant"
    assert "".join(each.delta.content for each in choices) == TEXT
    assert [token for each in choices for token in each.token_ids] == decode.script
    assert [each.finish_reason for each in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert (chunks[-1].choices, chunks[-1].usage) == ([], reply.usage)
    assert len({chunk.id for chunk in chunks}) == 1


async def test_text_completion_continues_its_prompt(rig):
    worker = await rig.add("colocated")
    model = worker.model

    reply = await rig.complete("the fox")
    chunks = [chunk async for chunk in await rig.complete("the fox", stream=True)]

    request = worker.attempts[0].request
    assert (request.prompt, request.max_tokens) == (model.oracle.encode("the fox"), 16)
    assert worker.attempts[0].prefill_url is None
    assert reply.choices[0].finish_reason == "length"
    assert reply.choices[0].text.startswith(" the quick brown fox")
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text
    assert all(chunk.usage is None for chunk in chunks)


@pytest.mark.parametrize("prompt", [[5, 6, 7], [[5, 6, 7]]])
async def test_token_id_prompts_pass_unchanged(rig, prompt):
    worker = await rig.add("colocated")
    await rig.complete(prompt)
    assert worker.attempts[0].request.prompt == [5, 6, 7]


async def test_sampling_parameters_reach_the_worker(rig):
    worker = await rig.add("colocated")
    official = {"temperature": 0.7, "top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": -0.5}
    extra = {"top_k": 40, "min_p": 0.05, "repetition_penalty": 1.1}

    await rig.chat(
        seed=-2,
        logit_bias={"7": -100},
        max_completion_tokens=99,
        extra_body=extra | {"ignore_eos": True, "stop_token_ids": [0]},
        **official,
    )

    request = worker.attempts[0].request
    assert request.sampling == Sampling(seed=2**64 - 2, logit_bias={7: -100}, **official, **extra)
    assert (request.max_tokens, request.stop_token_ids, request.logprobs) == (99, [0], None)


async def test_every_request_gets_its_own_seed(rig):
    worker = await rig.add("colocated")
    await asyncio.gather(*(rig.chat() for _ in range(4)))
    assert len({attempt.request.sampling.seed for attempt in worker.attempts}) == 4


@pytest.mark.parametrize("options", [{"temperature": 1e-40}, {"top_p": 0}, {"top_p": 1e-60}])
async def test_vanishing_values_mean_greedy(rig, options):
    worker = await rig.add("colocated")
    await rig.chat(seed=1, extra_body={"top_k": 10**9}, **options)
    assert worker.attempts[0].request.sampling == Sampling(seed=1, temperature=0)


async def test_content_parts_and_echoed_replies(rig):
    worker = await rig.add("colocated")
    earlier = (await rig.chat()).choices[0].message.model_dump()
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]

    await rig.chat([{"role": "developer", "content": parts}, *HELLO, earlier, *HELLO])

    plain = [
        {"role": "system", "content": "one\ntwo"},
        *HELLO,
        {"role": "assistant", "content": TEXT},
        *HELLO,
    ]
    assert worker.attempts[1].request.prompt == worker.model.chat_prompt(plain)


async def test_chat_logprobs_are_exact_and_their_bytes_make_up_the_text(rig):
    worker = await rig.add("colocated", model=models.smollm2())

    entries = (await rig.chat(logprobs=True, top_logprobs=3)).choices[0].logprobs.content

    expected = [logprobs_at(position, token, 3) for position, token in enumerate(worker.script)]
    assert [entry.logprob for entry in entries] == [each.chosen for each in expected]
    assert [[top.logprob for top in entry.top_logprobs] for entry in entries] == [
        each.top_values for each in expected
    ]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == TEXT + "<|im_end|>"
    assert not any("\ufffd" in entry.token for entry in entries)


@pytest.mark.parametrize("alternatives", [0, 2])
async def test_text_logprobs(rig, alternatives):
    worker = await rig.add("colocated", model=models.smollm2(), text="one two three")

    report = (await rig.complete(logprobs=alternatives, max_tokens=3)).choices[0].logprobs

    assert (report.tokens, report.text_offset) == (["one", " two", " three"], [0, 3, 7])
    assert report.token_logprobs == [logprobs_at(i, worker.script[i], 0).chosen for i in range(3)]
    for token, value, top in zip(report.tokens, report.token_logprobs, report.top_logprobs, strict=True):
        assert (top[token], len(top)) == (value, max(alternatives, 1))


async def test_an_impossible_token_has_a_finite_logprob(rig, monkeypatch):
    monkeypatch.setattr(stand_in, "logprobs_at", lambda *_: Logprobs(-1.0, [40], [-math.inf]))
    await rig.add("colocated")
    entries = (await rig.chat(logprobs=True, top_logprobs=1)).choices[0].logprobs.content
    assert entries[0].top_logprobs[0].logprob == -9999


@pytest.mark.parametrize("group", [1, 2, 6, 100])
async def test_a_stop_string_cuts_everything_at_its_token(rig, group):
    worker = await rig.add("colocated", model=models.smollm2(), text="red green blue black white " * 6)
    worker.group = group
    options = {"stop": ["n blu", "never"], "logprobs": True, "extra_body": WITH_IDS}

    reply = await rig.chat(**options)
    chunks = [chunk async for chunk in await rig.chat(**options, **WITH_USAGE)]

    choice, choices = reply.choices[0], [chunk.choices[0] for chunk in chunks[:-1]]
    assert (choice.message.content, choice.finish_reason) == ("red gree", "stop")
    assert [entry.token for entry in choice.logprobs.content] == ["red", " green", " blue"]
    assert (choice.token_ids, reply.usage.completion_tokens) == (worker.script[:3], 3)
    assert "".join(each.delta.content for each in choices) == "red gree"
    assert [entry for each in choices for entry in each.logprobs.content] == choice.logprobs.content
    assert [token for each in choices for token in each.token_ids] == choice.token_ids
    assert chunks[-1].usage == reply.usage


async def test_a_stop_string_cancels_the_attempt(rig):
    worker = await rig.add("colocated", manual=True)
    stream, attempt = await rig.open_stream(worker, tokens=8, stop="quick")
    assert await text_of(stream) == "the "
    await soon(attempt.cancelled)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens", [0, 3])
async def test_a_disconnect_cancels_the_attempt(rig, stream, tokens):
    worker = await rig.add("colocated", manual=True)
    reader, writer = await rig.post_by_hand({"messages": HELLO, "stream": stream})
    attempt = await worker.next_attempt()
    if tokens:
        attempt.emit(tokens)
    if tokens and stream:
        await reader.readuntil(b"data: ")

    writer.close()

    await soon(attempt.cancelled)
    assert await rig.metric("open_requests") == 0
    assert await rig.metric("requests_total", route="/v1/chat/completions", status="499") == 1


async def test_a_client_that_does_not_read_holds_up_nobody(rig):
    worker = await rig.add("colocated", max_context=20_000, pool_tokens=20_000)
    worker.group = 50
    body = {"messages": HELLO, "stream": True, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    reader, writer = await rig.post_by_hand(body)  # its reply is far larger than the sockets' buffers
    await reader.readuntil(b"data: ")

    assert await text_of(await rig.chat(stream=True)) == TEXT
    assert await rig.metric("open_requests") == 1

    async def is_idle():
        return await rig.metric("open_requests") == 0

    writer.close()
    await eventually(is_idle)
