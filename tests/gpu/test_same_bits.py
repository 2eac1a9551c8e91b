"""Token ids and logprobs are equal bit for bit, however a request is served.

A GPU runs the layers of Llama-3.1-8B in bfloat16, but only `SAME_BITS_LAYERS` of them. A CPU runs a tiny
model on the same overlapped and padded path; there the test that kills workers needs that variable to be set.
"""

import asyncio
import gc
import os
import shutil

import pytest
import torch
from llguidance import LLMatcher

from benchmarks.gpu.checkpoints import write_checkpoint
from benchmarks.gpu.shapes import real_config
from pdserve_api.launch import Speculation
from pdserve_tools.tiny import write_tiny
from pdserve_worker.checkpoint.tokenizer_files import read_tokenizer_files
from tests.gpu import scenarios
from tests.support.workers import colocated, disaggregated, random_prompt, until

HAS_GPU = torch.cuda.is_available()
LAYERS = int(os.environ.get("SAME_BITS_LAYERS", 8))
TOKENS = 40
SCHEMA = {
    "type": "object",
    "properties": {
        "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 4},
        "place": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
    },
    "required": ["flags", "place"],
}

pytestmark = [pytest.mark.xdist_group("same-bits"), *[pytest.mark.gpu] * HAS_GPU]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("same-bits")
    if HAS_GPU:
        yield write_checkpoint(real_config("llama-8b", num_hidden_layers=LAYERS), path, draft=True)
    else:
        yield write_tiny("llama", path, max_position_embeddings=8192)
    shutil.rmtree(path)


@pytest.fixture(scope="module")
def requests(folder):
    """On a GPU the long prompts cross the sizes at which attention splits and graphs end."""
    long, longer = (700, 2500) if HAS_GPU else (70, 150)
    constrained = {
        "grammar": LLMatcher.grammar_from_json_schema(SCHEMA),
        "stop": read_tokenizer_files(folder).eos_token_ids,
    }
    options = [
        (1, {"temperature": 0}),
        (longer, {"temperature": 0}),
        (long, {"temperature": 0.8, "top_p": 0.9, "top_k": 50}),
        (33, {"temperature": 8.0}),  # so hot that the shared noise makes a random draft right
        (64, {"temperature": 0, "logit_bias": {9: 100.0}}),  # and here a repeat is
        (65, {"temperature": 0.7, "repetition_penalty": 1.3, "frequency_penalty": 0.2, "min_p": 0.01}),
        (17, {"temperature": 0, **constrained}),
        *[(130, {"choice": choice, "arrived": -1}) for choice in range(3)],
        *[(20, {"choice": choice, "arrived": -2, **constrained}) for choice in range(2)],
    ]
    return [{"prompt": random_prompt(length, length), "max_tokens": TOKENS, **own} for length, own in options]


@pytest.fixture(scope="module")
def alone(folder, requests):
    """Each request by itself, in one chunk, with nothing cached or drafted."""

    async def run():
        async with colocated(folder, **settings()) as pair:
            return [await pair.generate(**request) for request in requests]

    replies = asyncio.run(run())
    assert all(reply.finish and len(reply.logprobs) == len(reply.tokens) for reply in replies)
    assert len({tuple(reply.tokens) for reply in replies}) == len(replies)
    return replies


def settings(**own):
    gc.collect()  # an earlier worker's weights
    sizes = {"max_context": 4096, "kv_cache_tokens": 32768 if HAS_GPU else 4096}
    return {"device": "cuda" if HAS_GPU else "cpu", "dtype": "bfloat16", "pad_batches": True} | sizes | own


def tight(requests):
    """Returns a cache size that holds the longest request, but not all of them."""
    return max(len(request["prompt"]) for request in requests) + 3 * 64


def dspark(folder, verify):
    return Speculation(method="dspark", draft=str(folder / "draft"), verify=verify)


async def retract_some(pair, requests, alone):
    """Short prompts that grow long fill the cache only once all are running."""
    count = pair.decode.worker.pool.tokens // 128 + 2
    fillers = [{"prompt": [5 + index], "max_tokens": 160} for index in range(count)]
    before = await pair.decode.metric("retractions_total")
    replies = await pair.generate_all([*fillers, fillers[0], *requests])
    assert replies[-len(requests) :] == alone
    assert replies[count] == replies[0]  # the youngest gives way first, and the oldest never
    assert await pair.decode.metric("retractions_total") > before


async def test_in_any_batch_and_with_a_warm_prefix_cache(folder, requests, alone):
    async with colocated(folder, **settings(prefix_cache=True)) as pair:
        for others in (0, 40, 290) if HAS_GPU else (0, 20):
            streams = [pair.start([5 + index % 200], 4000 if others < 50 else 60) for index in range(others)]
            await until(lambda streams=streams: all(stream.tokens for stream in streams))
            assert await pair.generate_all([each | {"cache_salt": str(others)} for each in requests]) == alone
            for stream in streams:
                pair.cancel(stream)
            assert max(len(step.decoding) for step in pair.decode.steps) > max(5, others // 2)
        warm = await pair.generate_all([each | {"cache_salt": "0"} for each in requests])
        assert warm == alone
        assert warm[1].fills[0].cached_tokens > len(requests[1]["prompt"]) - 65
        assert any(step.decoding and step.chunks for step in pair.decode.steps)


@pytest.mark.parametrize("start", [colocated, disaggregated])
async def test_from_the_host_tier(folder, requests, alone, start):
    tier = {
        "prefix_cache": True,
        "kv_cache_tokens": tight(requests),
        "host_memory": 1 << (30 if HAS_GPU else 24),
    }
    own = tier if start is colocated else {"prefill": tier}
    async with start(folder, **settings(speculation=dspark(folder, "static"), **own)) as pair:
        for salt in "abab":
            replies = await pair.generate_all([each | {"cache_salt": salt} for each in requests[1:4]])
            assert replies == alone[1:4]
        longest = len(requests[1]["prompt"])
        assert replies[0].fills[0].cached_tokens > longest - 65
        assert await (pair.prefill or pair.decode).metric("host_cache_loaded_tokens_total") > longest


async def test_in_small_chunks_with_ngram_drafts_and_retraction(folder, requests, alone):
    own = {"speculation": Speculation(method="ngram"), "kv_cache_tokens": tight(requests)}
    async with colocated(folder, **settings(max_batch_tokens=211 if HAS_GPU else 61, **own)) as pair:
        await retract_some(pair, requests, alone)
        assert await pair.decode.metric("spec_accepted_tokens_total") > TOKENS / 2
        assert any(not chunk.is_last for step in pair.decode.steps for chunk in step.chunks)


async def test_disaggregated_with_dspark_retraction_and_resumes(folder, requests, alone):
    roles = {"prefill": {"max_batch_tokens": 300}, "decode": {"kv_cache_tokens": tight(requests)}}
    async with disaggregated(folder, **roles, **settings(speculation=dspark(folder, "static"))) as pair:
        await retract_some(pair, requests, alone)
        assert await pair.decode.metric("spec_accepted_tokens_total") > 0
        cuts = [len(reply.tokens) // 2 for reply in alone]
        resumes = [
            each | {"emitted": reply.tokens[:cut]}
            for each, reply, cut in zip(requests, alone, cuts, strict=True)
        ]
        for resumed, reply, cut in zip(await pair.generate_all(resumes), alone, cuts, strict=True):
            assert (resumed.tokens, resumed.logprobs) == (reply.tokens[cut:], reply.logprobs[cut:])


async def test_with_adaptive_verification(folder, requests, alone):
    async with colocated(folder, **settings(speculation=dspark(folder, "adaptive"))) as pair:
        assert [await pair.generate(**request) for request in requests[3:7]] == alone[3:7]
        assert await pair.generate_all(requests) == alone
        assert await pair.decode.metric("spec_accepted_tokens_total") > 0


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_GPU and "SAME_BITS_LAYERS" not in os.environ, reason="needs a GPU")
def test_after_killed_workers(folder):
    calm, disturbed = (scenarios.new_streams(8, 384) for _ in range(2))
    own = {"device": "cuda" if HAS_GPU else "cpu", "decode_tokens": 768, "kvCache": {"pageSize": 16}}
    with scenarios.serving(folder, "llama", **own) as deployment:
        scenarios.sample(deployment, calm, retractions=3)
        scenarios.kill_decode_then_prefill(deployment, disturbed)
    assert disturbed == calm
