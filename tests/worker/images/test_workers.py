import json
import shutil

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file

from pdserve_api import wire
from pdserve_api.errors import UserError
from pdserve_api.launch import ParallelConfig
from pdserve_cli.plan.report import report
from pdserve_cli.plan.sizes import plan_deployment
from pdserve_tools.tiny import write_tiny
from tests.support.deployment import write_manifest
from tests.support.images import Prompter, noise, prompter, saved
from tests.support.workers import colocated, disaggregated, launch_for, poisoned_worker, until

SMOL = {"architecture": "idefics3"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny("idefics3", tmp_path_factory.mktemp("smol"), draft=False, images=True)


@pytest.mark.parametrize("serve", [colocated, disaggregated])
async def test_an_image_that_cannot_be_had_ends_only_its_own_request(folder, serve, monkeypatch):
    async with serve(folder, **SMOL) as pair, prompter(pair) as prompt:
        good, cut = prompt(noise(9, 9)), prompt("Look", saved(noise(300, 300))[:-999])
        fine, *damaged = await pair.generate_all([good, cut, cut])
        assert fine.finish
        for reply in damaged:
            assert reply.returned.cause == "invalid"
            assert reply.returned.detail.startswith("`part 1` is damaged")
        moved = [msgspec.structs.replace(good["images"][0], stop=good["images"][0].stop - 1)]
        assert "not have the tokens" in (await pair.generate(good["prompt"], images=moved)).returned.detail

        unheld = Prompter(pair.decode.worker)(noise(9, 9, 1))
        waiting, asked = pair.start(**unheld), len(prompt.asked)
        await until(lambda: len(prompt.asked) > asked)
        assert await pair.generate(**good) == fine
        pair.cancel(waiting)
        await pair.wait_idle()
        monkeypatch.setattr(wire, "SILENCE_SECONDS", 0.05)
        assert (await pair.generate(**unheld)).returned.cause == "prefill_unavailable"
        await pair.wait_idle()


async def test_a_stream_goes_on_while_the_tower_runs(folder):
    async with colocated(folder, max_batch_tokens=16, **SMOL) as pair, prompter(pair) as prompt:
        request = prompt(noise(64, 64))
        stream = pair.start([5], 2000)
        await until(lambda: stream.tokens)
        await pair.generate(**request, max_tokens=1)
        steps = [step for step in pair.decode.steps if step.images]
        assert len(steps) > 3
        assert all(step.decoding for step in steps)


@pytest.mark.parametrize(
    ("architecture", "ranks"),
    [
        ("qwen3_5", ParallelConfig(pp=2)),
        ("deepseek_v41", ParallelConfig(dp=2, ep=2)),
        ("deepseek_v41", ParallelConfig(cp=2)),
    ],
    ids=["pipeline", "data", "context"],
)
async def test_several_ranks_agree_with_one(tmp_path, architecture, ranks):
    folder, found = write_tiny(architecture, tmp_path, draft=False, quantised=False, images=True), []
    exact = {"architecture": architecture, "dtype": "float32", "cache_rounding": False}
    for each in (ParallelConfig(), ranks):
        async with (
            disaggregated(folder, prefill={"ranks": each, "max_batch_tokens": 32}, **exact) as pair,
            prompter(pair) as prompt,
        ):
            chats = [prompt("Is", noise(40, 25, seed), "it?") for seed in range(2)]
            replies = await pair.generate_all([chat | {"max_tokens": 3, "temperature": 0} for chat in chats])
        found.append([[one.top_values for one in reply.logprobs] for reply in replies])
    torch.testing.assert_close(*map(torch.tensor, found), atol=1e-4, rtol=0)


def test_plan_gives_the_tower_only_to_workers_that_compute_prompts(folder, tmp_path):
    manifest = write_manifest(tmp_path / "manifest.yaml", folder, "idefics3")
    split, joined = (plan_deployment(manifest, [f"topology={each}"], 80) for each in ("split", "colocated"))
    tensors = load_file(folder / "model.safetensors")
    values = sum(
        each.numel() for name, each in tensors.items() if "vision_model" in name or "connector" in name
    )
    prefill, decode = (split.roles[role].rank.device_bytes for role in ("prefill", "decode"))
    assert prefill - decode == 2 * values
    assert joined.roles["decode"].rank.device_bytes == prefill
    assert "image of 1280 x 720" in report(split)


@pytest.mark.parametrize("setting", [{"image_mean": [float("nan")] * 3}, {"resample": 9}])
def test_a_setting_that_would_spoil_every_image_is_refused(folder, tmp_path, setting):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(setting))
    with pytest.raises(UserError, match=next(iter(setting))):
        poisoned_worker(launch_for(tmp_path, **SMOL))


def test_a_checkpoint_without_its_towers_tensors_serves_text(tmp_path):
    path = write_tiny("deepseek_v41", tmp_path, draft=False, images=True) / "model.safetensors"
    of_images = ("vision.", "aligner.", "image_", "bias_vl")
    save_file(
        {name: each for name, each in load_file(path).items() if not any(map(name.count, of_images))}, path
    )
    assert poisoned_worker(launch_for(tmp_path, architecture="deepseek_v41")).info.image_processor is None
