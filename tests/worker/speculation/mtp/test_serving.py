"""MTP changes no token, and the draft's own results depend on nothing but the request."""

import functools

import pytest
import torch
from torch.utils._pytree import tree_leaves

from pdserve_api.launch import ParallelConfig
from pdserve_worker.speculation.policy import AdaptivePolicy, StepCosts
from tests.support.drafts import replace_drafts
from tests.support.ranks import assert_alike
from tests.support.workers import colocated, disaggregated, random_prompt
from tests.worker.models.deepseek.test_handoff import Forgetful
from tests.worker.speculation.mtp.rig import (
    REQUESTS,
    assert_same_drafts,
    exact,
    mtp,
    record_drafts,
    speculation_counts,
)

HANDED_OVER = {"draft_hidden", "draft_token", "draft_confidence"}
DRAFT_STATE = {
    "deepseek_v4": HANDED_OVER | {"draft_window"},
    "deepseek_v3": HANDED_OVER | {"draft_latents"},
    "glm_moe_dsa": HANDED_OVER | {"draft_latents", "draft_index_keys", "dsa_topk_indices"},
}


@pytest.fixture(scope="module")
def one_rank():
    """Returns a colocated rank's replies without MTP, then its counts and drafts with it."""
    known = {}

    async def run(folder):
        if folder not in known:
            async with colocated(folder, **exact(folder)) as pair:
                replies = await pair.generate_all(REQUESTS)
            async with colocated(folder, **exact(folder, speculation=mtp())) as pair:
                drafts = record_drafts(pair.decode.worker)
                assert await pair.generate_all(REQUESTS) == replies
                known[folder] = replies, await speculation_counts(pair), drafts
            assert known[folder][1][1] > 0
        return known[folder]

    return run


def share_memory_as_graphs_do(ops):
    """Spoils each recorded pass's results when the next pass begins."""
    results = []

    def run(function):
        for tensor in filter(torch.is_tensor, tree_leaves(results)):
            tensor.fill_(3)
        results[:] = [function()]
        return results[0]

    ops.capture = lambda function: functools.partial(run, function)


@pytest.mark.parametrize("pad_batches", [False, True], ids=["eager", "as on a gpu"])
async def test_chunks_transfer_and_retraction_change_no_token_or_draft_logit(folder, one_rank, pad_batches):
    replies, counts, drafts = await one_rank(folder)
    prefill, decode = (
        {"speculation": mtp(1), "max_batch_tokens": 13},
        {"speculation": mtp(), "kv_cache_tokens": 72},
    )
    settings = exact(folder, pad_batches=pad_batches)
    async with disaggregated(folder, prefill=prefill, decode=decode, **settings) as pair:
        found = record_drafts(pair.decode.worker)
        share_memory_as_graphs_do(pair.decode.worker.engine.ops)
        assert await pair.generate_all(REQUESTS) == replies
        assert await speculation_counts(pair) == counts
        assert await pair.decode.metric("retractions_total") > 0
    # A step that is launched ahead may draft for a request that turns out to have ended.
    assert_same_drafts({key: found[key] for key in drafts}, drafts)


@pytest.mark.parametrize("steps", [1, 16])
async def test_the_draft_recovers_from_every_accepted_length(folders, steps):
    """V4's window is a ring, which the later steps and the rejected rows both write to."""
    folder, request = (
        folders["deepseek_v4"],
        {"prompt": random_prompt(30), "max_tokens": 40, "temperature": 0},
    )
    async with colocated(folder, **exact(folder, speculation=mtp(steps))) as pair:
        truth, lengths = await pair.generate(**request), [16, 0, 3, 1, *[16] * 40]
        drafts, accepted = record_drafts(pair.decode.worker), (await speculation_counts(pair))[1]

        def partly_right(sequence, emitted):
            return truth.tokens[emitted:][: lengths.pop(0)] + [2] * steps if lengths else []

        replace_drafts(pair.decode.worker, partly_right)
        assert await pair.generate(**request) == truth
        assert (await speculation_counts(pair))[1] - accepted >= 18
        rolled_back = dict(drafts)
        lengths.clear()
        for _, length in list(rolled_back)[:5]:
            emitted = truth.tokens[: length - 30]
            await pair.generate(**request | {"emitted": emitted, "max_tokens": len(emitted) + 2})
        assert sum(drafts[key] is not rolled_back[key] for key in rolled_back) == min(5, len(rolled_back))
        assert_same_drafts(drafts, rolled_back)


async def test_the_draft_stays_up_to_date_while_a_policy_has_it_off(folders, one_rank):
    folder = folders["glm_moe_dsa"]
    replies, _, drafts = await one_rank(folder)
    async with colocated(folder, **exact(folder, speculation=mtp())) as pair:
        engine, found = pair.decode.worker.engine, record_drafts(pair.decode.worker)
        choices = iter([False, False, True] * 20)
        engine.speculator.policy = AdaptivePolicy({1: StepCosts([1.0] * 1000, [0.0] * 1000)})
        engine.speculator.policy.should_draft = lambda load: next(choices)
        assert await pair.generate_all(REQUESTS) == replies
    shared = found.keys() & drafts.keys()
    assert_same_drafts({key: found[key] for key in shared}, {key: drafts[key] for key in shared})


@pytest.mark.slow
async def test_the_triton_kernels_draft_as_the_reference_does(folder, monkeypatch):
    requests, outcomes = (
        [{"prompt": random_prompt(10 + seed), "max_tokens": 3, "seed": seed} for seed in (0, 1)],
        [],
    )
    for kernels in ("reference", "triton"):
        monkeypatch.setenv("PDSERVE_KERNELS", kernels)
        async with colocated(
            folder, **exact(folder, speculation=mtp(2), pad_batches=True, max_context=32)
        ) as pair:
            assert pair.decode.worker.engine.ops.name == kernels
            outcomes.append((record_drafts(pair.decode.worker), await pair.generate_all(requests)))
    (drafts, replies), (found, found_replies) = outcomes
    assert_alike(found_replies, replies)
    shared = found.keys() & drafts.keys()
    assert_same_drafts({key: found[key] for key in shared}, {key: drafts[key] for key in shared}, 1e-4)


async def test_leaving_out_any_one_of_the_drafts_components_shows(folder):
    forgetful, settings = Forgetful(), exact(folder, speculation=mtp())
    async with disaggregated(folder, prefill={"prepare": forgetful}, **settings) as pair:
        pool, drafts = pair.prefill.worker.pool, record_drafts(pair.decode.worker)

        async def outcome():
            drafts.clear()
            return await pair.generate(random_prompt(21), 4, temperature=0), [
                row.tolist() for row in drafts.values()
            ]

        reply, drafted = await outcome()
        layers = max(component.layer for component in pool.layout.components)
        own = [component for component in pool.layout.components if component.layer == layers]
        assert {component.name for component in own} == DRAFT_STATE[settings["architecture"]]
        for component in own:
            forgetful.omitted = pool[component]
            same_reply, other_drafts = await outcome()
            assert same_reply == reply
            assert other_drafts != drafted, f"nothing missed {component.label}"
        forgetful.omitted = None
        assert await outcome() == (reply, drafted)


@pytest.mark.parametrize(
    ("architecture", "prefill", "decode", "pad_batches"),
    [
        pytest.param(
            "deepseek_v4", ParallelConfig(pp=2, cp=2), ParallelConfig(dp=2, ep=2), True, id="v4-pp2-cp2-dp2"
        ),
        pytest.param(
            "deepseek_v3", ParallelConfig(dp=2), ParallelConfig(dp=2, tp=2), False, id="v3-dp2-dp2-tp2"
        ),
    ],
)
async def test_many_ranks_draft_as_one_does(folders, one_rank, architecture, prefill, decode, pad_batches):
    folder = folders[architecture]
    replies, counts, drafts = await one_rank(folder)
    roles = {"prefill": {"ranks": prefill, "max_batch_tokens": 13}, "decode": {"ranks": decode}}
    async with disaggregated(
        folder, **roles, **exact(folder, speculation=mtp(), pad_batches=pad_batches)
    ) as pair:
        found = record_drafts(pair.decode.worker)  # the first DP group's
        assert_alike(await pair.generate_all(REQUESTS[:3]), replies[:3])
        assert_alike(await pair.generate_all(REQUESTS[3:]), replies[3:])  # the other group has nothing to do
        assert await speculation_counts(pair) == counts
    shared = found.keys() & drafts.keys()
    assert_same_drafts({key: found[key] for key in shared}, {key: drafts[key] for key in shared}, 1e-4)


async def test_an_absent_seed_stands_for_the_latest_positions_on_every_rank(folders, one_rank):
    folder = folders["glm_moe_dsa"]
    replies, _, drafts = await one_rank(folder)
    short, long = {"prompt": random_prompt(7), "max_tokens": 3, "seed": 99}, REQUESTS[0] | {"max_tokens": 3}
    settings = exact(folder, speculation=mtp(), pad_batches=True)
    async with disaggregated(folder, decode={"ranks": ParallelConfig(tp=2)}, **settings) as pair:
        worker, found = pair.prefill.worker, record_drafts(pair.decode.worker)
        (component,) = (each for each in worker.pool.layout.components if each.name == "dsa_topk_indices")
        decode, seeds = worker.engine.codec.decode, {}

        def replacing(encoded, outputs):
            for sequence, _, _ in encoded.step.chunks:
                if (seed := seeds.get(len(sequence.tokens))) is not None:
                    worker.pool[component][sequence.slot, 0, 0].numpy()[:] = seed
            return decode(encoded, outputs)

        async def first_drafts(replaced):
            seeds.update(replaced)
            await pair.generate(**short)  # alone, so that this rank has its logits
            assert (await pair.generate(**long)).tokens == replies[0].tokens[:3]
            return found[99, 8], found[16, 17]

        worker.engine.codec.decode = replacing
        present, absent, latest = [
            await first_drafts(each) for each in ({}, {7: -1, 16: -1}, {16: range(8, 16)})
        ]
    torch.testing.assert_close(present[1], drafts[16, 17], atol=1e-4, rtol=0)
    assert all(map(torch.equal, absent, latest))
    assert absent[0].equal(present[0])  # a short context is selected whole
    assert not absent[1].equal(present[1])


async def test_a_cached_page_serves_the_draft_only_before_the_same_next_token(folders):
    folder, start = folders["glm_moe_dsa"], random_prompt(16)
    first, second = ({"prompt": [*start, token, 9, 9], "max_tokens": 6, "seed": token} for token in (5, 6))
    outcomes = []
    for prefix_cache in (False, True):
        settings = exact(folder, speculation=mtp(), prefix_cache=prefix_cache)
        async with disaggregated(folder, **settings) as pair:
            drafts = record_drafts(pair.decode.worker)
            outcomes.append((drafts, [await pair.generate(**request) for request in (first, second)]))
            (chunk,) = pair.prefill.steps[-1].chunks
            assert chunk.start == (12 if prefix_cache else 0)
    assert outcomes[1][1] == outcomes[0][1]
    assert_same_drafts(outcomes[1][0], outcomes[0][0])
