"""`pdserve up` with prefill and decode on one GPU: Triton kernels, graphs, speculation and transfers.

Each group runs in a process of its own. The two large models share one, since a card holds only one of them.
"""

import json
import shutil

import pytest
import torch

from benchmarks.gpu.checkpoints import write_checkpoint
from benchmarks.gpu.shapes import real_config
from pdserve_tools.tiny import write_tiny
from tests.gpu import scenarios
from tests.gpu.scenarios import new_streams, serving
from tests.support.deployment import wait_for

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

# It gives about 140 retractions. Less would give more, but fewer streams would share a step.
SMALL_CACHE = 1024
_WORKER_OVERHEAD = 3 * 2**30  # beside its weights


@pytest.fixture
def write_real(tmp_path):
    """Writes a checkpoint with its draft, and waits until other tests leave room for two workers of it."""

    def write(name):
        folder = write_checkpoint(real_config(name, draft=True), tmp_path / name, draft=True)
        weights = sum(path.stat().st_size for path in folder.rglob("*.safetensors"))
        needed = 2 * (weights + _WORKER_OVERHEAD)
        print(
            f"{weights / 2**30:.1f} GiB of weights; {torch.cuda.mem_get_info()[0] / 2**30:.1f} GiB are free"
        )
        wait_for(lambda: torch.cuda.mem_get_info()[0] > needed, f"{needed / 2**30:.0f} GiB of the GPU")
        return folder

    yield write
    shutil.rmtree(tmp_path)


def retract_then_kill(model, dtype):
    settings = {"dtype": dtype, "kvCache": {"pageSize": 16}}  # so that all 32 streams begin at once
    with serving(model, "deepseek_v41", device="cuda", decode_tokens=SMALL_CACHE, **settings) as deployment:
        scenarios.sample(deployment, new_streams(32, 512), retractions=101)
        scenarios.kill_decode_then_prefill(deployment, new_streams(8, 512, first_seed=32))


@pytest.mark.xdist_group("large")
def test_deepseek_v41_at_real_widths_survives_retractions_and_kills(write_real):
    retract_then_kill(write_real("v41-served"), "bfloat16")


@pytest.mark.xdist_group("large")
def test_llama_8b_with_dspark_chats_through_the_official_client(write_real):
    with serving(write_real("llama-8b"), "llama", device="cuda", decode_tokens=4096) as deployment:
        scenarios.chat(deployment, length=96)


@pytest.mark.xdist_group("tiny-v41")
def test_tiny_deepseek_v41_survives_retractions_and_kills(tmp_path):
    """In bfloat16, rounding alone moves so narrow a model's logprobs as much as wrong state would.

    It reads more entries than the usual four, or a wrong page would hardly show.
    """
    model = write_tiny("deepseek_v41", tmp_path, index_topk=128, candidate_topk_blocks=64)
    retract_then_kill(model, "float32")


@pytest.mark.xdist_group("tiny-glm")
def test_tiny_glm_with_mtp_over_nixl(tmp_path):
    """With the usual eight keys, rounding would decide which are read. Contexts still outgrow these 128."""
    model = write_tiny("glm_moe_dsa", tmp_path, method="mtp", index_topk=128)
    settings = {"dtype": "float32", "method": "mtp", "way": "nixl"}
    with serving(model, "glm_moe_dsa", device="cuda", decode_tokens=768, **settings) as deployment:
        scenarios.sample(deployment, new_streams(8, 192, prompt_tokens=64), retractions=3)


@pytest.mark.xdist_group("tiny-kimi")
def test_tiny_kimi_k3_with_its_sliding_window_draft_over_mooncake(tmp_path):
    model, streams = write_tiny("kimi_k3", tmp_path), new_streams(8, 192, prompt_tokens=64)
    layers = json.loads((model / "draft" / "config.json").read_text())["transformer_layer_config"]
    assert layers["layer_types"] == ["sliding_attention"] and layers["sliding_window"] < len(
        streams[0].prompt
    )
    with serving(model, "kimi_k3", device="cuda", decode_tokens=768, way="mooncake") as deployment:
        scenarios.sample(deployment, streams, retractions=3)
