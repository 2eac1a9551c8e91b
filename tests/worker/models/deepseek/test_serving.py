"""Real workers and real transfers, with cache rounding on and unused state poisoned."""

import msgspec
import pytest
import torch

from pdserve_api.launch import Speculation
from pdserve_tools.tiny import write_tiny
from pdserve_worker.scheduling.decode import DecodeScheduler, Plan
from tests.support.drafts import replace_drafts
from tests.support.workers import colocated, disaggregated, random_prompt
from tests.worker.models.deepseek.rig import (
    DSPARK,
    fresh_draft_logits,
    load,
    record_draft_logits,
    settings_for,
)

LENGTHS = (1, 2, 3, 4, 5, 127, 128, 129, 255, 256, 257, 600)
GREEDY, SAMPLED = {"temperature": 0, "seed": 1}, {"temperature": 0.9, "top_p": 0.95, "seed": 2}


def requests_of(lengths, max_tokens):
    return [
        {"prompt": random_prompt(length, length), "max_tokens": max_tokens, **sampling}
        for length in lengths
        for sampling in (GREEDY, SAMPLED)
    ]


async def plain_replies(folder, requests, **settings):
    async with colocated(folder, **settings_for(folder, **settings)) as pair:
        replies = [
            await pair.generate_all(requests[start : start + 8]) for start in range(0, len(requests), 8)
        ]
    replies = [reply for group in replies for reply in group]
    assert [len(reply.logprobs) for reply in replies] == [request["max_tokens"] for request in requests]
    return replies


def retract_each_request_once(monkeypatch):
    real, retracted = DecodeScheduler.begin_step, set()

    def begin_step(scheduler):
        due = [each for each in scheduler._running if each.emitted >= 3 and each not in retracted]
        if due and scheduler.is_decoding:  # as the scheduler itself does, it waits for the steps in flight
            return Plan([], [], [])
        for sequence in due:
            scheduler._stop_running(sequence)
            scheduler.add(sequence)
            retracted.add(sequence)
        plan = real(scheduler)
        plan.retracted.extend(due)
        return plan

    monkeypatch.setattr(DecodeScheduler, "begin_step", begin_step)


async def test_disaggregated_with_dspark_equals_colocated_without(folder, monkeypatch):
    requests = requests_of(LENGTHS, 9)
    expected = await plain_replies(folder, requests)
    retract_each_request_once(monkeypatch)
    settings = settings_for(folder, speculation=DSPARK)
    sizes = {"prefill": {"max_batch_tokens": 151}, "decode": {"max_batch_tokens": 48}}
    async with disaggregated(folder, **sizes, **settings) as pair:
        drafted = record_draft_logits(pair.decode.worker)
        replies = [pair.start(**request) for request in requests]
        for reply in replies:
            await reply.ended.wait()
        assert replies == expected
        assert await pair.decode.metric("retractions_total") == len(requests)
        assert await pair.decode.metric("spec_steps_total") > 3 * len(requests)
        assert pair.decode.worker.pool.requests.units == 8  # so slots were reused
        assert not any(step.chunks for step in pair.decode.steps)
        inner_ends = {chunk.stop for step in pair.prefill.steps for chunk in step.chunks if not chunk.is_last}
        assert {end % 4 for end in inner_ends} >= {1, 2, 3}
        await pair.wait_idle()

    worker = load(folder, **settings)
    for request in requests[1:18:2]:
        keys = [key for key in drafted if key[:-1][: len(request["prompt"]) + 1] == (2, *request["prompt"])]
        for key in keys[:: len(keys) - 1]:  # after the first handoff, and after the second
            assert torch.equal(drafted[key][0], fresh_draft_logits(worker, key[1:], **SAMPLED))


@pytest.mark.parametrize(("length", "max_tokens"), [(2, 14), (121, 32)])
async def test_every_accepted_length_rolls_back_exactly(folder, length, max_tokens):
    """The longer one crosses the window and the largest group at 128, and wraps the rings at 145."""
    prompt = random_prompt(length)
    (expected,) = await plain_replies(folder, [{"prompt": prompt, "max_tokens": max_tokens + 11, **SAMPLED}])
    async with disaggregated(folder, **settings_for(folder, speculation=DSPARK)) as pair:
        drafted = record_draft_logits(pair.decode.worker)

        def right_for_k_tokens(sequence, emitted):
            k = sequence.request.max_tokens - max_tokens
            return [token ^ (index == k) for index, token in enumerate(expected.tokens[emitted:])]

        replace_drafts(pair.decode.worker, right_for_k_tokens)
        counts = [max_tokens + k for k in range(6)]
        replies = await pair.generate_all([{"prompt": prompt, "max_tokens": n, **SAMPLED} for n in counts])
        for k, (count, reply) in enumerate(zip(counts, replies, strict=True)):
            assert (reply.tokens, reply.logprobs) == (expected.tokens[:count], expected.logprobs[:count])
            steps = sum(
                each.request.max_tokens == count for step in pair.decode.steps for each in step.decoding
            )
            assert steps == -(-(count - 1) // (k + 1))
    shared = [blocks for blocks in drafted.values() if len(blocks) > 1]
    assert len(shared) > 4
    assert all(torch.equal(block, blocks[0]) for blocks in shared for block in blocks)


async def test_a_full_pool_retracts_while_steps_are_padded_as_on_a_gpu(folder):
    requests = requests_of((120, 122), 12)[1:] + requests_of((3,), 4)
    expected = await plain_replies(folder, requests)
    decode = {"kv_cache_tokens": 384 if "v41" in folder.name else 512, "pad_batches": True}
    async with disaggregated(folder, decode=decode, **settings_for(folder, speculation=DSPARK)) as pair:
        assert await pair.generate_all(requests) == expected
        assert await pair.decode.metric("retractions_total") > 0


@pytest.mark.parametrize("ratios", [[0, 0, 0], [128, 0, 128], [6, 4, 5]], ids=str)
async def test_any_set_of_ratios_is_served(tmp_path, ratios):
    layers = {"num_hidden_layers": 3, "compress_ratios": ratios, "dspark_target_layer_ids": [2]}
    folder = write_tiny("deepseek_v4", tmp_path, sliding_window=8, hc_sinkhorn_iters=2, **layers)
    requests = requests_of((125,), 7)
    expected = await plain_replies(folder, requests)
    settings = settings_for(folder, speculation=DSPARK, prefill={"max_batch_tokens": 49})
    async with disaggregated(folder, **settings) as pair:
        assert await pair.generate_all(requests) == expected
        assert pair.decode.worker.pool.layout.present_ratios == tuple(sorted(set(ratios) - {0}))


async def test_other_drafts_and_policies_change_no_token(folder, tmp_path):
    requests = [{"prompt": random_prompt(4) * 3, "max_tokens": 6, "logit_bias": {9: 30.0}, **SAMPLED}]
    expected = await plain_replies(folder, requests)
    verify = "static" if "v41" in folder.name else "adaptive"
    standalone = write_tiny("qwen3", tmp_path) / "draft"
    for speculation in (
        Speculation(method="ngram"),
        msgspec.structs.replace(DSPARK, block_size=2, attention_backend="reference", verify=verify),
        msgspec.structs.replace(DSPARK, draft=str(standalone)),
    ):
        async with disaggregated(folder, **settings_for(folder, speculation=speculation)) as pair:
            assert await pair.generate_all(requests) == expected
            assert speculation.verify == "adaptive" or await pair.decode.metric("spec_steps_total") > 0
