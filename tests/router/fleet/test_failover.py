"""A request outlives its workers."""

import asyncio

import openai
import pytest
from msgspec import structs

from pdserve_api import link
from tests.router.rig import TEXT, text_of
from tests.router.stand_in import Attempt


@pytest.mark.parametrize("tokens", [1, 7, 8])  # the later two end inside a character
async def test_streams_continue_on_a_replacement(rig, tokens):
    _, decode = await rig.add_pair(manual=True)
    opened = [await rig.open_stream(decode, tokens, logprobs=True) for _ in range(4)]

    await decode.kill()
    decode.on_attempt = Attempt.finish
    await decode.start()

    undisturbed = (await rig.chat(logprobs=True)).choices[0].logprobs.content
    for stream, first in opened:
        choices = [chunk.choices[0] async for chunk in stream]
        assert "".join(choice.delta.content for choice in choices) == TEXT
        assert [entry for choice in choices for entry in choice.logprobs.content] == undisturbed
        _, resumed = (each.request for each in decode.attempts if each.request.id == first.request.id)
        assert resumed == structs.replace(first.request, emitted=decode.script[:tokens])
    assert await rig.metric("failovers_total", cause="decode_lost") == 4


async def test_silence_counts_as_failure(rig, monkeypatch):
    worker = await rig.add("colocated", manual=True)
    stream, attempt = await rig.open_stream(worker)
    worker.on_attempt = Attempt.finish

    monkeypatch.setattr(link, "SILENCE_SECONDS", 0.2)  # shorter than a heartbeat
    attempt.emit(1)  # the router's next wait has the short limit
    await worker.next_attempt()

    assert await text_of(stream) == TEXT
    assert await rig.metric("failovers_total", cause="decode_lost") >= 1


@pytest.mark.parametrize("cause", ["prefill_lost", "prefill_unavailable"])
async def test_a_failed_prefill_worker_is_avoided(rig, cause):
    failing, decode = await rig.add_pair(manual=True)
    call = rig.chat()
    attempt = await decode.next_attempt()
    other = await rig.add("prefill")
    other_call = rig.chat()  # makes `other` the busier one
    other_attempt = await decode.next_attempt()

    attempt.give_back(cause)

    resumed = await decode.next_attempt()
    assert (attempt.prefill_url, resumed.prefill_url) == (failing.address.url, other.address.url)
    resumed.finish()
    other_attempt.finish()
    assert (await call).choices[0].message.content == (await other_call).choices[0].message.content == TEXT
    assert await rig.metric("failovers_total", cause=cause) == 1


async def test_a_resume_may_use_a_draining_prefill_but_no_draining_decode(rig):
    prefill, leaving = await rig.add_pair(manual=True)
    stream, attempt = await rig.open_stream(leaving)
    staying = await rig.add("decode")
    prefill.drain()
    await rig.wait_for_state(prefill, "draining")

    leaving.drain()
    attempt.give_back("draining")

    assert await text_of(stream) == TEXT
    assert (len(leaving.attempts), staying.attempts[0].prefill_url) == (1, prefill.address.url)


async def test_a_request_never_resumes_on_another_model(unstarted):
    rig = unstarted
    await rig.start(resume=0.2)
    old = await rig.add("colocated", manual=True)
    stream, _ = await rig.open_stream(old)
    new = await rig.add("colocated", weights="b")

    await old.kill()

    with pytest.raises(openai.APIError, match=r"no worker could resume this request within 0\.2 s"):
        await text_of(stream)
    assert not new.attempts
    assert await rig.metric("requests_total", route="/v1/chat/completions", status="503") == 1


async def test_retries_slow_down_and_end(unstarted):
    await unstarted.start(resume=0.3, first_retry=0.05)
    _, decode = await unstarted.add_pair()
    decode.on_attempt = lambda attempt: attempt.give_back("prefill_unavailable", "connection refused")
    with pytest.raises(openai.InternalServerError, match=r"could resume.*connection refused"):
        await unstarted.chat()
    assert 2 <= len(decode.attempts) <= 5  # the delays of five add up to more than the deadline


async def test_three_crashes_without_a_token_end_the_request(rig):
    _, decode = await rig.add_pair(manual=True)
    stream, _ = await rig.open_stream(decode)

    await decode.kill()
    await decode.start()
    (await decode.next_attempt()).give_back("prefill_unavailable")  # not a crash
    (await decode.next_attempt()).give_back("prefill_lost")
    await decode.next_attempt()
    await decode.kill()

    with pytest.raises(openai.APIError, match="3 workers failed"):
        await text_of(stream)
    assert len(decode.attempts) == 4


@pytest.mark.parametrize("losses", [9, 10])
async def test_a_worker_that_comes_back_did_not_crash_but_its_losses_are_limited(unstarted, losses):
    await unstarted.start(longest_retry=0.01)
    _, decode = await unstarted.add_pair(manual=True)
    stream, attempt = await unstarted.open_stream(decode)
    for _ in range(9):
        decode.drop_links()
        attempt = await decode.next_attempt()

    if losses == 9:
        attempt.finish()
        assert await text_of(stream) == TEXT
    else:
        decode.drop_links()
        with pytest.raises(openai.APIError, match="10 workers failed"):
            await text_of(stream)


async def test_one_prefill_worker_that_fails_several_attempts_is_one_crash(rig):
    _, decode = await rig.add_pair(manual=True)
    stream, attempt = await rig.open_stream(decode)
    for _ in range(4):
        attempt.give_back("prefill_lost")
        attempt = await decode.next_attempt()
    attempt.finish()
    assert TEXT.endswith(rest := await text_of(stream))
    assert rest


async def test_a_new_token_forgives_earlier_crashes(rig):
    _, decode = await rig.add_pair()
    decode.on_attempt = lambda attempt: attempt.emit(2) or attempt.give_back("prefill_lost")
    reply = await rig.chat()
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == (TEXT, len(decode.script))
    assert len(decode.attempts) > 3


@pytest.mark.parametrize("stream", [False, True])
async def test_an_invalid_request_is_a_400_and_is_not_retried(rig, stream):
    _, decode = await rig.add_pair()
    decode.on_attempt = lambda attempt: attempt.give_back("invalid", "too long for the pool")
    with pytest.raises(openai.BadRequestError, match="too long for the pool"):
        await rig.chat(stream=stream)
    assert len(decode.attempts) == 1


async def on_a_smaller_replacement(rig, role, emitted, **options):
    """Returns a call and its request, once its worker of that role is back with room for 100 tokens."""
    prefill, decode = await rig.add_pair(manual=True)
    call = rig.chat(logprobs=True, **options)
    (first := await decode.next_attempt()).emit(emitted)
    await rig.wait_for_metric("completion_tokens_total", emitted)
    small = prefill if role == "prefill" else decode
    await prefill.kill(), await decode.kill()
    small.pool_tokens, decode.on_attempt = 100, Attempt.finish
    await prefill.start(), await decode.start()
    for worker in (prefill, decode):
        await rig.wait_for_state(worker, "ready")
    return call, first.request


@pytest.mark.parametrize(
    ("role", "emitted", "limit"), [("decode", 3, None), ("decode", 110, 150), ("prefill", 3, 150)]
)
async def test_a_reply_that_outgrows_a_replacement_waits_for_a_larger_one(rig, role, emitted, limit):
    options = {"max_tokens": limit, "extra_body": {"ignore_eos": True}}
    call, request = await on_a_smaller_replacement(rig, role, emitted, **options)
    await rig.wait_for_metric("completion_tokens_total", max(emitted, 100 - len(request.prompt)))
    assert not call.done()

    await rig.add("colocated")

    reply = await call
    assert reply.usage.completion_tokens == request.max_tokens
    options["max_tokens"] = request.max_tokens
    for worker in [each for each in rig.workers if each.pool_tokens == 100]:
        await worker.kill()
        await rig.wait_for_state(worker, "unavailable")
    assert reply.choices == (await rig.chat(logprobs=True, **options)).choices


async def test_a_reply_that_ends_early_needs_no_larger_replacement(rig):
    call, request = await on_a_smaller_replacement(rig, "decode", 3, max_tokens=150)
    assert ((await call).choices[0].message.content, request.max_tokens) == (TEXT, 150)


async def test_a_reply_that_no_replacement_can_hold_is_an_error(unstarted):
    await unstarted.start(resume=0.5)
    call, _ = await on_a_smaller_replacement(unstarted, "decode", 3, extra_body={"ignore_eos": True})
    with pytest.raises(openai.InternalServerError, match="needs room for 101 tokens, and they hold 100"):
        await call


async def test_a_client_that_leaves_during_a_failover_is_not_resumed(rig):
    worker = await rig.add("colocated", manual=True)
    stream, _ = await rig.open_stream(worker)
    await worker.kill()
    await stream.close()
    await asyncio.wait_for(rig.router.gate.drain(60), 30)

    await worker.start()

    await rig.wait_for_state(worker, "ready")
    assert len(worker.attempts) == 1


async def test_a_burst_of_large_requests_waits_for_the_link_and_does_not_end_it(rig, monkeypatch):
    monkeypatch.setattr(link, "MAX_BACKLOG_BYTES", 8192)
    await rig.add("colocated")
    reply = await rig.chat(n=16, max_tokens=1, logit_bias=dict.fromkeys(map(str, range(200)), 0.5))
    assert len(reply.choices) == 16
    assert await rig.metric("failovers_total", cause="decode_lost") == 0
