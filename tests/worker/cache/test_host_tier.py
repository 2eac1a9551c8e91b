"""A pool that holds one prompt, and a host tier behind it. Stored pages are poisoned in the pool."""

import asyncio
import threading

import pytest

from pdserve_api.errors import UserError
from pdserve_api.page_keys import digest_of
from pdserve_worker.cache.host_pool import HostPool
from pdserve_worker.engine.load import load_worker
from tests.support.workers import colocated, disaggregated, launch_for, random_prompt, until

PAGE_BYTES = 3 * 2 * 2 * 16 * 16 * 2
PROMPTS = [random_prompt(100, seed) for seed in range(4)]


def tiered(pages=64, **settings):
    memory = (pages + 1) * PAGE_BYTES
    return {"prefix_cache": True, "kv_cache_tokens": 128, "host_memory": memory} | settings


async def test_evicted_prompts_come_back_and_routers_are_told(model):
    async with disaggregated(model, prefill=tiered(max_batch_tokens=32)) as pair:
        cold = [await pair.generate(prompt, 4) for prompt in PROMPTS]
        warm = await pair.generate_all([{"prompt": prompt, "max_tokens": 4} for prompt in PROMPTS * 2])
        assert warm == cold * 2
        assert [reply.fills[0].cached_tokens for reply in cold + warm] == [0] * 4 + [96] * 8
        await pair.wait_idle()
        metric, worker = pair.prefill.metric, pair.prefill.worker
        assert await metric("host_cache_loaded_tokens_total") >= 3 * 96
        await until(lambda: worker.allocators[0].tier.moves.is_quiet)
        stored = await metric("host_cache_stored_tokens_total")
        assert stored == await metric("host_cache_tokens") == 4 * 96  # each page is stored once
        assert await metric("host_cache_capacity_tokens") == 64 * 16 == worker.info.prefix_tokens - 128
        keys = {
            key for step in pair.prefill.steps for chunk in step.chunks for key in chunk.sequence.page_keys
        }
        assert set(worker.allocators[0].inventory.whole().pages.held) == set(map(digest_of, keys))


async def test_a_tier_smaller_than_the_pool_adds_to_it(model):
    async with colocated(model, **tiered(pages=7, kv_cache_tokens=16 * 13)) as pair:
        cold = [await pair.generate(prompt, 4) for prompt in PROMPTS]
        warm = [await pair.generate(prompt, 4) for prompt in reversed(PROMPTS)]
        assert warm == cold[::-1]
        assert [reply.fills[0].cached_tokens for reply in warm] == [96, 96, 96, 0]


async def test_streams_go_on_during_a_load_and_its_request_may_leave(model, monkeypatch):
    may_load, copy = threading.Event(), HostPool._copy

    def slow(host, move):
        assert move.direction == "store" or may_load.wait(60)
        copy(host, move)

    monkeypatch.setattr(HostPool, "_copy", slow)
    async with colocated(model, **tiered(kv_cache_tokens=256)) as pair:
        cold = [await pair.generate(prompt, 4) for prompt in PROMPTS]
        leaving, staying = pair.start(PROMPTS[0], 4), pair.start(PROMPTS[0], 4)
        assert (await pair.generate([5], 8)).finish == "length"
        assert not leaving.tokens + staying.tokens
        pair.cancel(leaving)
        await pair.generate([6], 2)
        may_load.set()
        await until(staying.ended.is_set)
        assert (staying, staying.fills[0].cached_tokens) == (cold[0], 96)
        await pair.wait_idle()


async def test_a_failed_copy_ends_the_worker(model, monkeypatch):
    monkeypatch.setattr(HostPool, "_copy", lambda host, move: 1 / 0)

    async def serve():
        async with colocated(model, **tiered()) as pair:
            pair.start(PROMPTS[0], 4)
            await asyncio.wait([pair.decode.task], timeout=60)

    with pytest.raises(ZeroDivisionError):
        await serve()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"host_memory": 2 * PAGE_BYTES - 1}, f"the smallest tier takes {2 * PAGE_BYTES:,}"),
        ({"host_memory": 2**50}, "lower kvCache.hostMemory or add memory"),
    ],
)
def test_a_size_that_cannot_be_had_is_refused(model, settings, message):
    with pytest.raises(UserError, match=message):
        load_worker(launch_for(model, **tiered(**settings)))
