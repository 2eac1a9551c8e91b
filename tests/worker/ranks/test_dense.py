import pytest

from pdserve_api.errors import UserError
from pdserve_api.launch import ParallelConfig, Speculation
from pdserve_tools.tiny import write_tiny
from pdserve_worker.distributed.group import Group
from tests.support.checkpoints import write_tiny_draft, write_tiny_model
from tests.support.ranks import REQUESTS, assert_alike
from tests.support.slow import slow
from tests.support.workers import colocated, disaggregated, random_prompt, served, until
from tests.worker.speculation.mtp.rig import assert_same_drafts, record_drafts
from tests.worker.speculation.test_speculation import dspark, record_draft_logits

FLOAT32 = {"dtype": "float32"}


@pytest.mark.parametrize("backend", ["mooncake", slow("nixl")])
@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        pytest.param(ParallelConfig(tp=2), ParallelConfig(tp=2), id="tp2-tp2"),
        pytest.param(ParallelConfig(), ParallelConfig(tp=2), id="tp1-tp2"),
        pytest.param(ParallelConfig(tp=4), ParallelConfig(tp=2), id="tp4-tp2"),
        pytest.param(ParallelConfig(tp=2), ParallelConfig(tp=4), id="more-ranks-than-kv-heads"),
        pytest.param(ParallelConfig(pp=3), ParallelConfig(tp=2), id="uneven-pp3-tp2"),
    ],
)
async def test_many_ranks_answer_as_one_does(model, prefill, decode, backend):
    async with colocated(model, **FLOAT32) as pair:
        expected = await pair.generate_all(REQUESTS)
    roles = {"prefill": {"ranks": prefill, "max_batch_tokens": 32}, "decode": {"ranks": decode}}
    async with disaggregated(model, transfer_backend=backend, **roles, **FLOAT32) as pair:
        assert_alike(await pair.generate_all(REQUESTS), expected)
        await pair.wait_idle()
        sent, taken = [await each.metric("kv_transfer_bytes_total") for each in (pair.prefill, pair.decode)]
        copies = max(1, decode.tp // 2)
        assert sent == taken == copies * 19 * pair.decode.worker.info.compatibility.layout.page_bytes


async def test_a_pipeline_has_a_chunk_in_each_stage_and_survives_a_cancel(model):
    request = {"prompt": random_prompt(200), "max_tokens": 4}
    async with colocated(model) as pair:
        expected = await pair.generate(**request)
    async with disaggregated(model, prefill={"ranks": ParallelConfig(pp=3), "max_batch_tokens": 16}) as pair:
        pair.prefill.may_step.clear()
        cancelled = pair.start(random_prompt(300, 1))
        await until(lambda: len(pair.prefill.steps) >= 3)
        assert [work.chunks[0].start for work in pair.prefill.steps] == [0, 16, 32]
        pair.cancel(cancelled)
        pair.prefill.may_step.set()
        assert await pair.generate(**request) == expected  # stages add nothing up, so every bit is equal
        await pair.wait_idle()


@pytest.mark.parametrize("padded", [False, True])
async def test_a_draft_is_split_too_and_survives_retraction(tmp_path, padded):
    model, draft = write_tiny_model(tmp_path / "model"), write_tiny_draft(tmp_path / "draft", vocab_size=240)
    requests = [
        {"prompt": random_prompt(20 + seed, seed), "max_tokens": 40, "seed": seed} for seed in range(3)
    ]
    settings = {"speculation": dspark(draft), **FLOAT32}
    async with colocated(model, **settings) as pair:
        expected_logits = record_draft_logits(pair)
        expected = await pair.generate_all(requests)
    small = {"kv_cache_tokens": 128, "pad_batches": padded}
    async with disaggregated(model, ranks=ParallelConfig(tp=2), decode=small, **settings) as pair:
        logits = record_draft_logits(pair)
        assert_alike(await pair.generate_all(requests), expected)
        assert await pair.decode.metric("retractions_total") > 0
        assert await pair.decode.metric("spec_accepted_tokens_total") > 0
    assert len(expected_logits) > 50
    for key, wanted in expected_logits.items():  # the other rank's blocks have only their confidences
        assert logits[key] == pytest.approx(wanted[-len(logits[key]) :], abs=1e-4)
    assert 20 < sum(logits[key][5:] != [] for key in expected_logits) < len(expected_logits)


@pytest.mark.parametrize("method", ["dflash", "eagle3"])
async def test_no_rank_gathers_a_drafts_logits(tmp_path, monkeypatch, method):
    folder = write_tiny("llama", tmp_path, method=method, num_hidden_layers=6)
    settings = {
        "speculation": Speculation(method=method, draft=str(folder / "draft"), block_size=3),
        **FLOAT32,
    }
    requests = [{"prompt": random_prompt(9, seed), "max_tokens": 12, "seed": seed} for seed in range(3)]
    async with colocated(folder, **settings) as pair:
        expected_drafts, expected = record_drafts(pair.decode.worker), await pair.generate_all(requests)
    async with colocated(folder, ranks=ParallelConfig(tp=2), **settings) as pair:
        worker, widths, gather = pair.decode.worker, set(), Group.gather
        monkeypatch.setattr(Group, "gather", lambda group, x: widths.add(x.shape[-1]) or gather(group, x))
        drafts = record_drafts(worker)
        assert_alike(await pair.generate_all(requests), expected)
    assert_same_drafts({key: drafts[key] for key in expected_drafts}, expected_drafts, 1e-4)
    assert len({len(each) for each in drafts.values()}) == 2  # both ranks drew some
    assert max(widths) == worker.engine.sampler.head.inputs < worker.info.vocab_size // 2


async def test_ranks_make_the_same_adaptive_choices(model):
    requests = [
        {"prompt": [5, 6, 7] * 4, "max_tokens": 60, "logit_bias": {5: 8.0}, "seed": s} for s in range(3)
    ]
    async with colocated(model, **FLOAT32) as pair:
        expected = await pair.generate_all(requests)
    adaptive = Speculation(method="ngram", verify="adaptive")
    async with colocated(model, ranks=ParallelConfig(tp=2), speculation=adaptive, **FLOAT32) as pair:
        assert_alike(await pair.generate_all(requests), expected)


@pytest.mark.parametrize(
    ("ranks", "cause"),
    [
        (ParallelConfig(tp=3), "has 4 attention heads, which 3 ranks cannot share evenly"),
        (ParallelConfig(pp=6), "pp is 6, but this model can be cut into 5 stages at most"),
    ],
)
async def test_a_split_that_the_model_does_not_allow_is_named(model, ranks, cause):
    with pytest.raises(UserError, match=cause):
        async with served(model, "prefill", ranks=ranks):
            pass
