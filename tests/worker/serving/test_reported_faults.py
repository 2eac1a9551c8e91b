"""Kinds of fault that users of other disaggregated servers have reported, and faults of a reader."""

import asyncio
import contextlib
import gc
import weakref

import pytest

from pdserve_api import wire
from pdserve_api.link import LinkError, connect
from pdserve_worker.sequence import Decoded, Sample, Sequence
from tests.support.workers import SECRET, colocated, disaggregated, random_prompt, until


async def test_decode_never_goes_on_from_a_prompt_that_prefill_refused(model):
    async with disaggregated(model, prefill={"kv_cache_tokens": 256}) as pair:
        expected = await pair.generate(random_prompt(20))
        refused = await pair.generate(random_prompt(400))
        assert (refused.tokens, refused.returned.cause) == ([], "prefill_unavailable")
        assert "the prefill worker's limit is 256" in refused.returned.detail
        await pair.wait_idle()
        assert await pair.generate(random_prompt(20)) == expected


async def test_a_prompt_cancelled_in_mid_prefill_spoils_none_that_follows(model):
    prompts = [random_prompt(800, seed) for seed in range(3)]
    async with colocated(model) as pair:
        expected = [await pair.generate(prompt, 4) for prompt in prompts]
    roles = {"prefill": {"max_batch_tokens": 32}, "decode": {"kv_cache_tokens": 1024}}
    async with disaggregated(model, prefix_cache=True, **roles) as pair:
        for prompt, reply in zip(prompts, expected, strict=True):
            pair.prefill.steps.clear()
            doomed = pair.start(prompt[::-1], 4)
            await until(lambda: len(pair.prefill.steps) >= 2)
            pair.cancel(doomed)
            assert await pair.generate(prompt, 4) == reply
        await pair.wait_idle()


async def test_nothing_is_kept_of_requests_that_were_cancelled_after_a_retraction(model):
    async with disaggregated(model, kv_cache_tokens=256, prefix_cache=True) as pair:
        seen = weakref.WeakSet()
        for _ in range(3):
            before = await pair.decode.metric("retractions_total")
            replies = [pair.start(random_prompt(8, seed), 200) for seed in range(8)]

            async def has_retracted(before=before):
                return await pair.decode.metric("retractions_total") > before

            await until(has_retracted)
            for reply in replies:
                pair.cancel(reply)
            await pair.wait_idle()
        for worker in (pair.prefill, pair.decode):
            seen |= {each for step in worker.steps for each in step.decoding + [c[0] for c in step.chunks]}
        assert len(seen) > 24
        await pair.generate([5], 2)  # so that the latest step, which may linger, has none of them
        pair.prefill.steps.clear(), pair.decode.steps.clear()
        gc.collect()
        assert not seen


async def test_nothing_is_kept_of_a_grammar_whose_resume_failed(model):
    async with disaggregated(model, kv_cache_tokens=128) as pair:
        pair.decode.may_step.clear()
        replies = [pair.start(random_prompt(40), 80, grammar="start: /[ab]{99}/") for _ in range(2)]
        await until(lambda: all(reply.tokens for reply in replies))
        pair.prefill.stop.set()
        await pair.prefill.task
        pair.decode.may_step.set()
        await until(lambda: all(reply.ended.is_set() for reply in replies))
        assert (replies[0].finish, replies[1].returned.cause) == ("length", "prefill_unavailable")
        returned = weakref.ref(
            max((s for step in pair.decode.steps for s in step.decoding), key=Sequence.age)
        )
        pair.decode.steps.clear()
        gc.collect()
        assert returned() is None


async def test_a_void_token_ends_its_request_after_the_tokens_before_it(model):
    async with disaggregated(model) as pair:
        engine = pair.decode.worker.engine
        real = engine.codec.decode

        def decode(encoded, outputs):
            result = real(encoded, outputs)
            result.decoded[0] = Decoded([Sample(9), Sample(0, None, "the grammar is too complex")], 1)
            return result

        engine.codec.decode = decode
        reply = await pair.generate(random_prompt(8), logprobs=None)
        assert reply.tokens[1:] == [9]
        assert (reply.returned.cause, reply.returned.detail) == ("invalid", "the grammar is too complex")
        await pair.wait_idle()


@pytest.mark.parametrize("backlog", [2**28, 2**20], ids=["kept", "dropped"])
async def test_a_router_that_does_not_read_delays_no_other(model, monkeypatch, backlog):
    """Its replies, with their prompts' logprobs, are larger than the sockets can hold."""
    monkeypatch.setattr("pdserve_api.link.MAX_BACKLOG_BYTES", backlog)
    async with colocated(model) as pair:
        expected = await pair.generate(random_prompt(8))
        scores = [wire.Logprobs(0.0, [0] * 20, [0.0] * 20)] * 10_000
        monkeypatch.setattr("pdserve_worker.serving.fill_meter.FillMeter.report", bulky_report(scores))
        url = pair.decode.url + wire.ROUTER_LINK_PATH
        async with connect(pair.decode.session, url, SECRET, wire.ToRouter) as deaf:
            deaf.start_heartbeats()
            for attempt in range(12):
                request = pair.request(random_prompt(4), 2, cache_salt="bulky")
                deaf.send(wire.Generate.of(attempt, request, None))
            await until(lambda: has_generated(pair.decode, 24 + 2))
            assert await pair.generate(random_prompt(8)) == expected
            await pair.wait_idle()
            assert (await asyncio.wait_for(count_finished(deaf, 12), 60) == 12) == (backlog > 2**20)


def bulky_report(scores):
    return lambda meter, sequence: wire.FillReport(
        prompt_logprobs=scores if sequence.request.cache_salt else None
    )


async def has_generated(worker, tokens):
    return await worker.metric("generated_tokens_total") >= tokens


async def count_finished(link, most):
    finished = 0
    with contextlib.suppress(LinkError):
        while finished < most:
            if isinstance(message := await link.receive(), wire.Outputs):
                finished += sum(output.finish is not None for output in message.items)
    return finished
