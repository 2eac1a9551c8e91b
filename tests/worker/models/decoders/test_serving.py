"""Each family through the handoff, the prefix cache, retraction, its MTP layer and several ranks."""

import pytest

from pdserve_api.families import traits_of
from pdserve_api.launch import ParallelConfig, Speculation
from tests.support.ranks import assert_alike
from tests.support.workers import colocated, disaggregated, random_prompt
from tests.worker.models.decoders.conftest import FAMILIES

TEXT = random_prompt(37)  # longer than any tiny window
REQUESTS = [
    {"prompt": [*TEXT[:32], seed], "max_tokens": 14, "seed": seed, "temperature": 4.0} for seed in (3, 4)
]
every_family = pytest.mark.parametrize("family", [name for name in FAMILIES if name != "gemma3_text"])


@every_family
async def test_no_way_of_serving_changes_a_bit(tiny, family):
    await check_same_bits(tiny(family), family)


async def check_same_bits(folder, family, **settings):
    settings |= {"architecture": family, "page_size": 4, "max_context": 64}
    async with colocated(folder, **settings) as pair:
        expected = [await pair.generate(**request) for request in REQUESTS]
    if has_mtp := traits_of(family).mtp:
        settings["speculation"] = Speculation(method="mtp", block_size=2)
    prefill, decode = {"max_batch_tokens": 16, "prefix_cache": True}, {"kv_cache_tokens": 84}
    async with disaggregated(folder, prefill=prefill, decode=decode, **settings) as pair:
        await pair.generate(TEXT, 1)
        for _ in range(10):  # one request may end before the other has joined it
            replies = await pair.generate_all(REQUESTS)
            assert replies == expected
            assert all(reply.fills[0].cached_tokens for reply in replies)
            if await pair.decode.metric("retractions_total"):
                break
        assert await pair.decode.metric("retractions_total") > 0
        assert not has_mtp or await pair.decode.metric("spec_accepted_tokens_total") > 0
        await pair.wait_idle()


@every_family
async def test_ranks_answer_as_one_does(tiny, family):
    """Prefill's ranks split each expert, and decode's have half of the experts each."""
    settings = {"architecture": family, "dtype": "float32", "cache_rounding": False}
    requests = [request | {"max_tokens": 3} for request in REQUESTS]
    async with colocated(tiny(family), **settings) as pair:
        expected = await pair.generate_all(requests)
    prefill, decode = ({"ranks": ParallelConfig(tp=2, ep=ep)} for ep in (1, 1 + traits_of(family).experts))
    async with disaggregated(tiny(family), prefill=prefill, decode=decode, **settings) as pair:
        assert_alike(await pair.generate_all(requests), expected)
