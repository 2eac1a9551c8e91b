"""Retraction, resuming and draining."""

import asyncio

import pytest

from pdserve_api import link
from pdserve_worker.serving.step_loop import StallError
from tests.support.workers import colocated, disaggregated, random_prompt, until

SAMPLED = {"temperature": 1.0, "top_k": 100, "presence_penalty": 0.4, "repetition_penalty": 1.2}


async def test_a_resume_continues_from_any_boundary_token(model):
    async with disaggregated(model) as pair:
        whole = await pair.generate(prompt := random_prompt(14), 24, **SAMPLED)
        for count in (1, 2, 3, 4, 23):
            rest = await pair.generate(prompt, 24, emitted=whole.tokens[:count], **SAMPLED)
            assert (rest.tokens, rest.logprobs) == (whole.tokens[count:], whole.logprobs[count:])


async def test_the_boundary_token_is_not_sampled_again(model):
    async with disaggregated(model) as pair:
        whole = await pair.generate(prompt := random_prompt(14), 8)
        unlikely = whole.tokens[0] + 1
        resumed = await pair.generate(prompt, 8, emitted=[unlikely])
        assert resumed == await pair.generate([*prompt, unlikely], 7)


@pytest.mark.parametrize("start", [colocated, disaggregated])
async def test_retraction_changes_no_token_and_no_logprob(model, start):
    requests = [
        {"prompt": random_prompt(5 + index, index), "max_tokens": 200, "seed": index, **SAMPLED}
        for index in range(8)
    ]
    async with colocated(model) as pair:
        expected = await pair.generate_all(requests)
        assert await pair.decode.metric("retractions_total") == 0
    async with start(model, kv_cache_tokens=512) as pair:
        assert await pair.generate_all(requests) == expected
        assert await pair.decode.metric("retractions_total") >= 4
        assert await (pair.prefill or pair.decode).metric("recomputed_tokens_total") > 200
        await pair.wait_idle()


@pytest.mark.parametrize("start", [colocated, disaggregated])
async def test_a_long_prompt_is_recalled_from_prefill_when_an_older_stream_needs_its_pages(model, start):
    requests = [
        {"prompt": random_prompt(8), "max_tokens": 100},
        {"prompt": random_prompt(980), "max_tokens": 4},
    ]
    async with colocated(model) as pair:
        expected = await pair.generate_all(requests)
    async with start(model, kv_cache_tokens=1024, max_batch_tokens=2) as pair:
        assert await pair.generate_all(requests) == expected
        assert await pair.decode.metric("retractions_total") == 1
        assert 988 < await (pair.prefill or pair.decode).metric("prefilled_tokens_total") < 1500
        await pair.wait_idle()


async def test_prefill_needs_room_only_for_the_context(model):
    async with disaggregated(model, prefill={"kv_cache_tokens": 32}) as pair:
        assert len((await pair.generate(random_prompt(30), 50)).tokens) == 50


async def test_a_request_that_needs_the_whole_pool_gets_it(model):
    async with disaggregated(model, kv_cache_tokens=128) as pair:
        replies = await pair.generate_all(
            [{"prompt": random_prompt(n), "max_tokens": 128 - n} for n in (1, 9, 127)]
        )
        assert [len(reply.tokens) for reply in replies] == [127, 119, 1]


async def test_a_draining_pair_takes_nothing_new_and_finishes_what_it_has(model):
    async with disaggregated(model, kv_cache_tokens=512, drain_seconds=60) as pair:
        pair.decode.may_step.clear()
        replies = [pair.start(random_prompt(8, seed), 300) for seed in range(3)]
        await until(lambda: all(reply.tokens for reply in replies))
        pair.prefill.stop.set(), pair.decode.stop.set()
        assert (await pair.generate(random_prompt(8))).returned.cause == "draining"
        pair.decode.may_step.set()
        await until(lambda: pair.decode.task.done() and pair.prefill.task.done())
        assert [(reply.finish, len(reply.tokens)) for reply in replies] == [("length", 300)] * 3
        resumes = [chunk for step in pair.prefill.steps for chunk in step.chunks if chunk.sequence.emitted]
        assert resumes, "the draining prefill worker had to serve a retraction"


async def test_at_the_drain_deadline_requests_are_handed_over(model):
    async with disaggregated(model, drain_seconds=0.05) as pair:
        pair.decode.may_step.clear()
        reply = pair.start(random_prompt(8))
        await until(lambda: reply.tokens)
        pair.decode.stop.set()
        await until(reply.ended.is_set)
        assert reply.returned.cause == "draining"


async def test_an_overdue_pair_finishes_what_no_router_takes_back(model, monkeypatch):
    monkeypatch.setattr(link, "HEARTBEAT_SECONDS", 0.02)
    async with disaggregated(model, kv_cache_tokens=512, drain_seconds=0.3, overtime_seconds=60) as pair:
        pair.decode.may_step.clear()
        replies = [pair.start(random_prompt(8, seed), 300) for seed in range(3)]
        await until(lambda: all(reply.tokens for reply in replies))
        pair.prefill.stop.set(), pair.decode.stop.set()
        await until(lambda: pair.is_overdue)
        await asyncio.sleep(0.1)
        pair.decode.may_step.set()
        await until(lambda: pair.decode.task.done() and pair.prefill.task.done())
        assert [(reply.finish, len(reply.tokens)) for reply in replies] == [("length", 300)] * 3
        assert any(chunk.sequence.emitted for step in pair.prefill.steps for chunk in step.chunks)


async def test_a_step_that_hangs_ends_the_worker(model, monkeypatch):
    async def hang():
        async with colocated(model) as pair:
            pair.decode.may_step.clear()
            pair.start(random_prompt(8))
            await until(pair.decode.task.done)

    monkeypatch.setattr("pdserve_worker.serving.step_loop.STALL_SECONDS", 0.1)
    with pytest.raises(StallError, match="a step has not ended"):
        await hang()


async def test_steps_that_wait_for_masks_do_not_add_up_to_a_hang(model, monkeypatch):
    """Each step commits the one before it while it is launched, and puts the loop's clock forward."""
    loop, steps = asyncio.get_running_loop(), []
    monkeypatch.setattr(loop, "time", lambda real=loop.time: real() + 0.2 * len(steps))
    monkeypatch.setattr("pdserve_worker.serving.step_loop.STALL_SECONDS", 5)
    monkeypatch.setattr("pdserve_worker.serving.masks.WAIT_SECONDS", 1)
    async with colocated(model, pad_batches=True) as pair:
        steps = pair.decode.steps
        reply = pair.start([5], 60, grammar="start: /[ab]{99}/")
        await until(lambda: reply.finish or pair.decode.task.done())
        assert len(reply.tokens) == 60
