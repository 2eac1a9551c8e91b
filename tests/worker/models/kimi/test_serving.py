"""Real workers and real transfers, with unused state poisoned."""

import logging

import pytest
import torch

from pdserve_api.errors import UserError
from pdserve_api.launch import ParallelConfig
from tests.support.drafts import replace_drafts
from tests.support.ranks import REQUESTS, assert_alike
from tests.support.workers import disaggregated, random_prompt
from tests.worker.models.deepseek.rig import fresh_draft_logits, load, record_draft_logits
from tests.worker.models.deepseek.test_handoff import Forgetful
from tests.worker.models.deepseek.test_serving import plain_replies, requests_of, retract_each_request_once
from tests.worker.models.kimi.rig import GREEDY, KIMI, SAMPLED, dspark


def test_target_and_draft_start_with_different_backends_and_caches(folder, caplog):
    with caplog.at_level(logging.INFO):
        worker = load(folder, speculation=dspark(folder))
    assert "attention backends: reference for the model, reference for the draft" in caplog.messages
    shapes = {each.name: (each.heads, each.width) for each in worker.pool.layout.scoped(request=False)}
    assert shapes == {"latents": (1, 48), "draft_keys": (2, 16), "draft_values": (2, 16)}


@pytest.mark.parametrize("backend", ["reference-mla", "triton-mla"])
def test_an_mla_backend_is_refused_for_the_draft(folder, backend):
    with pytest.raises(UserError, match=f"no attention backend '{backend}'; choose from native"):
        load(folder, speculation=dspark(folder, attention_backend=backend))


@pytest.mark.parametrize(
    ("length", "sampling", "pad_batches"), [(2, GREEDY, False), (37, SAMPLED, True)], ids=["short", "padded"]
)
async def test_every_accepted_length_rolls_back_exactly(folder, length, sampling, pad_batches):
    """Request `k` is proposed `k` right tokens in each step. All of them wrap the ring."""
    prompt, least = random_prompt(length), 22
    (expected,) = await plain_replies(folder, [{"prompt": prompt, "max_tokens": least + 11, **sampling}])
    async with disaggregated(folder, speculation=dspark(folder), pad_batches=pad_batches, **KIMI) as pair:
        drafted = record_draft_logits(pair.decode.worker)

        def right_for_k_tokens(sequence, emitted):
            k = sequence.request.max_tokens - least
            return [token ^ (index == k) for index, token in enumerate(expected.tokens[emitted:])]

        replace_drafts(pair.decode.worker, right_for_k_tokens)
        counts = [least + k for k in range(6)]
        replies = await pair.generate_all([{"prompt": prompt, "max_tokens": n, **sampling} for n in counts])
        verified = [each.request.max_tokens for step in pair.decode.steps for each in step.decoding]
    for k, (count, reply) in enumerate(zip(counts, replies, strict=True)):
        assert (reply.tokens, reply.logprobs) == (expected.tokens[:count], expected.logprobs[:count])
        assert 0 <= verified.count(count) + -(count - 1) // (k + 1) <= pad_batches  # one was launched ahead
    shared = [blocks for blocks in drafted.values() if len(blocks) > 1]
    assert len(shared) > 4
    assert all(torch.equal(block, blocks[0]) for blocks in shared for block in blocks)


@pytest.mark.parametrize("transfer_backend", ["mooncake", "nixl"])
async def test_chunks_handoffs_and_retractions_change_nothing(folder, monkeypatch, transfer_backend):
    requests = requests_of((1, 3, 17, 18, 45) if transfer_backend == "mooncake" else (21,), 7)
    expected = await plain_replies(folder, requests)
    retract_each_request_once(monkeypatch)
    settings = KIMI | {"speculation": dspark(folder), "transfer_backend": transfer_backend}
    sizes = {"prefill": {"max_batch_tokens": 19}, "decode": {"max_batch_tokens": 24, "pad_batches": True}}
    async with disaggregated(folder, **sizes, **settings) as pair:
        drafted = record_draft_logits(pair.decode.worker)
        assert await pair.generate_all(requests) == expected
        assert await pair.decode.metric("retractions_total") == len(requests)
        assert await pair.decode.metric("spec_steps_total") > 3 * len(requests)
        assert pair.decode.worker.pool.requests.units == 4  # so slots were reused
        assert not any(step.chunks for step in pair.decode.steps)
        await pair.wait_idle()

    worker, prompt = load(folder, **settings), requests[-1]["prompt"]
    keys = [key for key in drafted if key[: len(prompt) + 1] == (SAMPLED["seed"], *prompt)]
    for key in (keys[0], keys[-1]):  # after the first handoff, and after the second
        tokens = [*prompt, *expected[-1].tokens][: -key[-1]]  # steps overlap, so a key ends in its length
        assert torch.equal(drafted[key][0], fresh_draft_logits(worker, tokens, **SAMPLED))


async def test_a_prefix_hit_restores_the_recurrent_state(folder):
    shared = random_prompt(37)
    requests = [{"prompt": shared + random_prompt(3, tail), "max_tokens": 5, **SAMPLED} for tail in (1, 2)]
    expected = await plain_replies(folder, requests)
    async with disaggregated(folder, speculation=dspark(folder), prefix_cache=True, **KIMI) as pair:
        assert [await pair.generate(**request) for request in requests] == expected
        assert [chunk.start for step in pair.prefill.steps for chunk in step.chunks] == [0, 32, 32]


async def test_leaving_any_one_component_out_of_the_handoff_shows(folder):
    """The last chunk is short, so that decode cannot guess how far the matrices lag."""
    forgetful = Forgetful()
    prefill = {"prepare": forgetful, "max_batch_tokens": 20}
    async with disaggregated(folder, prefill=prefill, speculation=dspark(folder), **KIMI) as pair:
        pool, drafted = pair.prefill.worker.pool, record_draft_logits(pair.decode.worker)

        async def outcome():
            drafted.clear()
            reply = await pair.generate(random_prompt(45), 3)
            assert reply.finish == "length"
            return reply, torch.cat([blocks[0] for blocks in drafted.values()]).tolist()

        expected = await outcome()
        request_scoped = {component.name for component in pool.layout.scoped(request=True)}
        assert request_scoped == {"delta_end", "delta_matrix", "delta_ring", "delta_inputs"}
        for component in pool.layout.components:
            forgetful.omitted = pool[component]
            assert await outcome() != expected, f"nothing missed {component.label}"
        forgetful.omitted = None
        assert await outcome() == expected


@pytest.mark.parametrize(
    ("prefill", "decode", "speculates"),
    [
        (ParallelConfig(pp=3), ParallelConfig(tp=2), False),
        (ParallelConfig(tp=2, ep=2), ParallelConfig(tp=2), True),
    ],
    ids=["stages cut blocks, and decode splits their heads", "with the draft"],
)
async def test_ranks_answer_as_one_does(folder, prefill, decode, speculates):
    requests, settings = REQUESTS[:3], KIMI | {"dtype": "float32"}
    expected = await plain_replies(folder, requests, **settings)
    roles = {"prefill": {"ranks": prefill, "max_batch_tokens": 24}, "decode": {"ranks": decode}}
    async with disaggregated(
        folder, speculation=dspark(folder) if speculates else None, **roles, **settings
    ) as pair:
        assert_alike(await pair.generate_all(requests), expected)
        layouts = [rank.layout.scoped(request=True) for rank in pair.decode.worker.ranks]
        matrices = {(each.first_head, each.heads) for parts in layouts for each in parts if each.width == 256}
        assert matrices == {(0, 2), (2, 2)}
        assert not speculates or await pair.decode.metric("spec_steps_total") > 0
