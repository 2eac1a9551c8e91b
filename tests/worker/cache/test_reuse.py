"""A dense model with pages of 16 tokens. Evicted pages are poisoned."""

import pytest

from pdserve_api.launch import ParallelConfig
from tests.support.workers import colocated, disaggregated, linked, random_prompt, served, until

CACHED = {"prefix_cache": True}
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.1}
TEXT = random_prompt(200)

both_modes = pytest.mark.parametrize("start", [colocated, disaggregated])


def cached(*replies):
    return [reply.fills[0].cached_tokens for reply in replies]


async def uncached_replies(model, requests):
    async with colocated(model) as pair:
        return await pair.generate_all(requests)


@both_modes
async def test_a_warm_cache_changes_no_bit_and_spares_whole_pages(model, start):
    prompts = [TEXT[:100], TEXT[:100], TEXT[:96], TEXT[:40] + random_prompt(30, 1), TEXT[:16], TEXT, TEXT[1:]]
    requests = [{"prompt": prompt, "max_tokens": 8, "seed": i, **SAMPLED} for i, prompt in enumerate(prompts)]
    expected = await uncached_replies(model, requests)
    async with start(model, max_batch_tokens=37, **CACHED) as pair:
        replies = [await pair.generate(**request) for request in requests]
        assert replies == expected
        assert cached(*replies) == [0, 96, 80, 32, 0, 96, 0]
        metric, total = (pair.prefill or pair.decode).metric, sum(map(len, prompts))
        assert await metric("prefix_cache_queried_tokens_total") == total
        assert await metric("prefix_cache_hit_tokens_total") == 304
        assert await metric("prefilled_tokens_total") == total - 304
        await pair.wait_idle()
        assert await metric("prefix_cache_tokens") > 0


async def test_only_equal_salts_share_on_either_worker(model):
    async with disaggregated(model, **CACHED) as pair:
        replies = [await pair.generate(TEXT[:40], 2, cache_salt=salt) for salt in ("", "a", "b", "a", "")]
        assert cached(*replies) == [0, 0, 0, 32, 32]
        pages = (
            await pair.decode.metric("kv_transfer_bytes_total") / pair.decode.worker.pool.layout.page_bytes
        )
        assert pages == 3 + 3 + 3 + 1 + 1


async def test_each_side_uses_what_it_has_whatever_the_other_has(model):
    (expected,) = await uncached_replies(model, [{"prompt": TEXT[:100]}])
    async with (
        disaggregated(model, **CACHED) as pair,
        served(model, "prefill", **CACHED) as cold_prefill,
        served(model, "decode", **CACHED) as cold_decode,
        linked(cold_decode, pair.prefill) as other,
    ):
        await pair.generate(TEXT[:100])
        replies = [await pair.generate(TEXT[:100], via=cold_prefill.url), await other.generate(TEXT[:100])]
        assert (replies, cached(*replies)) == ([expected] * 2, [0, 96])
        page_bytes = cold_decode.worker.pool.layout.page_bytes
        assert await cold_prefill.metric("kv_transfer_bytes_total") == 1 * page_bytes
        assert await cold_decode.metric("kv_transfer_bytes_total") == 7 * page_bytes


async def test_the_least_recently_used_prompt_goes_first_and_from_its_end(model):
    first, second, third = (random_prompt(65, seed) for seed in range(3))
    async with colocated(model, kv_cache_tokens=11 * 16, **CACHED) as pair:
        replies = [await pair.generate(prompt, 2) for prompt in (first, second, first, third, first, second)]
    assert cached(*replies) == [0, 0, 64, 0, 64, 32]
    assert (replies[4], replies[5]) == (replies[0], replies[1])


async def test_a_pool_that_nobody_sized_keeps_two_contexts_on_a_cpu(model):
    async with colocated(model, kv_cache_tokens=None, max_context=64, **CACHED) as pair:
        for seed in range(5):
            await pair.generate(random_prompt(50, seed), 1)
        assert await pair.decode.metric("prefix_cache_tokens") == 128 < pair.decode.worker.pool.tokens


@both_modes
async def test_a_burst_computes_its_common_prefix_once(model, start):
    requests = [{"prompt": TEXT[:100], "max_tokens": 4, "choice": choice} for choice in range(6)]
    expected = await uncached_replies(model, requests)
    async with start(model, **CACHED) as pair:
        assert await pair.generate_all(requests) == expected
        assert await (pair.prefill or pair.decode).metric("prefilled_tokens_total") == 100 + 5 * 4


async def test_a_colocated_worker_reuses_an_answer_in_the_next_turn(model):
    async with colocated(model, **CACHED) as pair:
        answer = await pair.generate(TEXT[:10], 38)
        warm, cold = [await pair.generate(TEXT[:10] + answer.tokens + [5], cache_salt=s) for s in ("", "a")]
    assert (warm, cached(warm)) == (cold, [32])  # the 48th token was never an input


@both_modes
async def test_prompt_logprobs_need_every_row(model, start):
    async with start(model, max_batch_tokens=37, **CACHED) as pair:
        cold, warm = [await pair.generate(TEXT[:100], 2, prompt_logprobs=True) for _ in range(2)]
        assert cached(cold, warm, await pair.generate(TEXT[:100], 2)) == [0, 0, 96]
    assert (warm, len(warm.prompt_logprobs)) == (cold, 99)


@both_modes
async def test_requests_that_share_pages_survive_retraction_and_eviction(model, start):
    requests = [
        {"prompt": TEXT[: 33 + 16 * (seed % 3)], "max_tokens": 90, "seed": seed, **SAMPLED}
        for seed in range(6)
    ]
    expected = await uncached_replies(model, requests)
    async with start(model, kv_cache_tokens=320, **CACHED) as pair:
        replies = await pair.generate_all(requests)
        assert replies == expected
        fills = [fill for reply in replies for fill in reply.fills]
        assert sum(fill.retractions for fill in fills) == await pair.decode.metric("retractions_total") > 0
        assert any(fill.cached_tokens for fill in fills if fill.retractions)
        assert all(fill.prefill_seconds > 0 and fill.queue_seconds > 0 for fill in fills)
        assert all((fill.transfer_seconds > 0) == (start is disaggregated) for fill in fills)
        await pair.wait_idle()


async def test_a_cancelled_prompt_leaves_only_finished_pages(model):
    (expected,) = await uncached_replies(model, [{"prompt": TEXT}])
    async with disaggregated(model, prefill={"max_batch_tokens": 40}, **CACHED) as pair:
        pair.prefill.may_step.clear()
        doomed = pair.start(TEXT)
        await until(lambda: pair.prefill.steps)
        pair.cancel(doomed)
        await pair.generate([])  # refused at once, so decode has passed the cancel on
        pair.prefill.may_step.set()
        await pair.wait_idle()
        reply = await pair.generate(TEXT)
    assert reply == expected
    assert cached(reply)[0] >= 32


async def test_a_request_goes_to_the_group_of_ranks_that_has_its_prefix(model):
    requests = [{"prompt": random_prompt(50, seed), "max_tokens": 4} for seed in range(2)]
    async with disaggregated(model, ranks=ParallelConfig(dp=2), **CACHED) as pair:
        pair.prefill.may_step.clear()
        cold = [pair.start(**request) for request in requests]
        await until(lambda: all(each.leases for each in pair.decode.worker.allocators))
        await until(lambda: has_requests(pair.prefill, 2))
        pair.prefill.may_step.set()
        await until(lambda: all(reply.finish for reply in cold))
        assert [each.cached_tokens for each in pair.prefill.worker.allocators] == [48, 48]
        warm = [await pair.generate(**request) for request in requests]
        assert (warm, cached(*warm)) == (cold, [48, 48])


async def has_requests(worker, count):
    return await worker.metric("requests_running") + await worker.metric("requests_waiting") == count
