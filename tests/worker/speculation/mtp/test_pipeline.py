"""Tiny GLM with PP4 prefill and TP4 decode over NIXL, against one colocated rank."""

import json
import shutil

import pytest
import torch

from pdserve_api.launch import ParallelConfig
from tests.support.ranks import assert_alike
from tests.support.slow import slow
from tests.support.workers import colocated, disaggregated
from tests.worker.models.deepseek.rig import edit_config
from tests.worker.speculation.mtp.rig import (
    REQUESTS,
    assert_same_drafts,
    exact,
    mtp,
    record_drafts,
    speculation_counts,
)
from tests.worker.speculation.mtp.toy import fit, toy_sequences

TOY_REQUESTS = [
    {"prompt": prompt, "max_tokens": 29, "seed": seed, "temperature": 1.0}
    for seed, prompt in enumerate(toy_sequences(3, 11, torch.Generator().manual_seed(1)).tolist())
]


async def assert_pipeline_answers_as_one_rank(folder, requests, *, prefill_steps, cache_tokens):
    """Returns the acceptance length."""
    async with colocated(folder, **exact(folder)) as pair:
        replies = await pair.generate_all(requests)
    async with colocated(folder, **exact(folder, speculation=mtp())) as pair:
        drafts = record_drafts(pair.decode.worker)
        assert await pair.generate_all(requests) == replies
        steps, accepted = await speculation_counts(pair)

    prefill = {"ranks": ParallelConfig(pp=4), "speculation": mtp(prefill_steps), "max_batch_tokens": 13}
    decode = {"ranks": ParallelConfig(tp=4), "speculation": mtp(), "kv_cache_tokens": cache_tokens}
    async with disaggregated(
        folder, prefill=prefill, decode=decode, **exact(folder, transfer_backend="nixl")
    ) as pair:
        found = record_drafts(pair.decode.worker)
        assert_alike(await pair.generate_all(requests), replies)
        assert await speculation_counts(pair) == [steps, accepted]
        assert await pair.decode.metric("retractions_total") > 0
        assert await pair.decode.metric("kv_transfer_bytes_total") > 0
        assert_stages_are_awkward(folder, [rank.layout.components for rank in pair.prefill.worker.ranks])
    assert_same_drafts({key: found[key] for key in drafts}, drafts, 1e-4)  # a step launched ahead adds some
    return 1 + accepted / steps


def assert_stages_are_awkward(folder, stages):
    kinds = json.loads((folder / "config.json").read_text())["indexer_types"]
    layers = [[each.layer for each in stage if each.name == "latents"] for stage in stages]
    assert len(set(map(len, layers))) > 1
    assert "shared" in {kinds[own[0]] for own in layers}
    hosts = [index for index, stage in enumerate(stages) if any(each.layer == len(kinds) for each in stage)]
    assert hosts == [3]


@pytest.mark.parametrize(("prefill_steps", "has_seed"), [(3, True), slow(1, True), slow(1, False)])
async def test_a_random_model_answers_and_drafts_alike(folders, tmp_path, prefill_steps, has_seed):
    folder = shutil.copytree(folders["glm_moe_dsa"], tmp_path / "copy")
    edit_config(folder, index_share_for_mtp_iteration=has_seed)
    length = await assert_pipeline_answers_as_one_rank(
        folder, [REQUESTS[0], REQUESTS[3]], prefill_steps=prefill_steps, cache_tokens=48
    )
    assert length > 1


@pytest.mark.slow
async def test_a_fitted_model_has_the_same_high_acceptance(folders, tmp_path):
    folder = fit(shutil.copytree(folders["glm_moe_dsa"], tmp_path / "fitted"))
    length = await assert_pipeline_answers_as_one_rank(folder, TOY_REQUESTS, prefill_steps=3, cache_tokens=96)
    assert 3 < length < 4
