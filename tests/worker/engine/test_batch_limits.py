"""What a step may hold when the manifest does not say, and when it does."""

from types import SimpleNamespace

import pytest
import torch

from pdserve_api.layout import Component, StateLayout
from pdserve_worker.cache.sizing import fit_streams, gpu_memory, measure_memory, stream_workspace
from pdserve_worker.engine.batch_limits import batch_limits, turn_tokens
from pdserve_worker.engine.load import load_worker
from pdserve_worker.serving.step_loop import stall_seconds
from tests.support.workers import colocated, launch_for, random_prompt, until

GIB = 2**30
LLAMA_8B = StateLayout(
    page_size=16, components=(Component(name="kv", layer=0, width=2**16, row_format="bfloat16"),)
)


@pytest.mark.parametrize(
    ("role", "settings", "on_gpu", "expected"),
    [
        ("colocated", {}, False, (512, 128, 85)),
        ("colocated", {}, True, (8192, 1024, 4096)),
        ("colocated", {"max_batch_tokens": 600}, True, (600, 600, 100)),
        ("prefill", {}, True, (8192, 1024, 256)),
    ],
)
def test_limits_follow_the_device_unless_stated(role, settings, on_gpu, expected):
    assert batch_limits(launch_for("model", role, **settings), 6, on_gpu=on_gpu)[:3] == expected


@pytest.mark.parametrize(
    ("weight_bytes", "on_gpu", "tokens"),
    [(2**20, False, 2**16), (16 * GIB, False, 2**20), (16 * GIB, True, 1_800_000)],
)
def test_a_turn_is_long_beside_a_steps_fixed_cost(weight_bytes, on_gpu, tokens):
    assert turn_tokens(LLAMA_8B, 900_000, weight_bytes, on_gpu=on_gpu) == tokens


@pytest.mark.parametrize("rows", [1, 6])
def test_free_memory_sets_the_number_of_streams(rows):
    workspace = stream_workspace(LLAMA_8B, rows, 4096, 128256, 2**17)

    def streams(free):
        memory = gpu_memory(free * GIB, 80 * GIB, requests=4096)
        count, left = fit_streams(LLAMA_8B, memory, workspace, 4096)
        assert left.default + count * workspace == memory.default
        return count

    assert streams(60) > 512
    assert streams(30) == streams(60) // 2


@pytest.mark.parametrize("taken_by_the_other", [0, 16, 36])
def test_workers_on_one_gpu_get_equal_shares_in_any_order(monkeypatch, taken_by_the_other):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: ((64 - taken_by_the_other) * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 16 * GIB)
    assert measure_memory(torch.device("cuda", 0), workers=2, requests=1).default == (40 - 16 - 4) * GIB


@pytest.mark.parametrize(
    ("device", "stated", "seconds"), [("cuda", None, 120), ("cpu", None, 120), ("cpu", 1024, 240)]
)
def test_a_hung_step_is_noticed_in_two_minutes_by_default(device, stated, seconds):
    limits = batch_limits(launch_for("model", max_batch_tokens=stated), 1, on_gpu=device == "cuda")
    engine = SimpleNamespace(ops=SimpleNamespace(device=torch.device(device)))
    assert stall_seconds(SimpleNamespace(limits=limits, engine=engine)) == seconds


async def test_a_colocated_worker_uses_small_chunks_only_beside_streams(model):
    async with colocated(model) as pair:
        alone = await pair.generate(random_prompt(700), 4)
        stream = pair.start(random_prompt(8), 2000)
        await until(lambda: stream.tokens)
        assert await pair.generate(random_prompt(700), 4) == alone
        steps = [step for step in pair.decode.steps if step.chunks]
    sizes = [(bool(step.decoding), step.chunks[0].stop - step.chunks[0].start) for step in steps]
    assert sizes == [(False, 512), (False, 188), (False, 8), *[(True, 128)] * 5, (True, 60)]


def test_a_restarted_worker_keeps_its_cache_size_while_it_fits(model, monkeypatch):
    def tokens(available, earlier=None):
        monkeypatch.setattr("pdserve_worker.cache.sizing.available_host_memory", lambda: available)
        launch = launch_for(model, kv_cache_tokens=None, earlier_cache_tokens=earlier)
        return load_worker(launch).info.pool_tokens

    first = tokens(2**20)
    assert tokens(2**19) < first == tokens(2**19, earlier=first)
