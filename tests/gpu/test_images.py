"""Prompts with images give equal tokens and logprobs, bit for bit, however they are served.

For SmolVLM, a CPU runs the same overlapped and padded path as a GPU.
"""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from pdserve_api.image_processors import Idefics3
from pdserve_api.launch import Speculation
from pdserve_kernels.cuda.triton.resize import TritonResizer
from pdserve_tools.tiny import write_tiny
from pdserve_tools.tiny.towers import TOWERS
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.engine.assemble import assemble_target, with_vision
from pdserve_worker.pixels.tiles import pixels_of, tiles_of
from pdserve_worker.runner.images import ImageEncoder
from pdserve_worker.sequence import Encoding
from tests.gpu import scenarios
from tests.support.deployment import wait_for
from tests.support.images import noise, part, prompter, saved
from tests.support.slow import slow
from tests.support.workers import colocated, disaggregated, until
from tests.worker.images.same_tiles import assert_tiles_are_pillows

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
TOKENS = 48 if HAS_GPU else 8

pytestmark = [pytest.mark.gpu] * HAS_GPU


async def has_running(served, count):
    return await served.metric("requests_running") == count


def speculation_of(folder, architecture):
    if (folder / "draft").exists():
        return Speculation(method="dspark", draft=str(folder / "draft"), verify="static")
    return Speculation(method="mtp" if architecture == "qwen3_5" else "dspark", verify="static", block_size=3)


@pytest.mark.parametrize(
    "architecture", ["idefics3", "qwen3_5", "gemma3", "deepseek_v41", slow("gemma4"), slow("kimi_k25")]
)
async def test_in_chunks_with_drafts_retraction_and_caches(tmp_path, architecture):
    folder = write_tiny(architecture, tmp_path, images=True)
    shared = {"architecture": architecture, "device": DEVICE, "page_size": 16 if HAS_GPU else 4}
    shared |= {"max_context": 512, "pad_batches": HAS_GPU or architecture == "idefics3"}
    first, second, third = noise(50, 40), noise(50, 40, 1), noise(20, 33, 2)

    def requests(prompt):
        chats = [(first, "What?"), (second, "What?"), ("And", third, "or", first, "now?")]
        # So hot that the shared noise makes a random draft right.
        return [prompt(*chat) | {"max_tokens": TOKENS, "temperature": 8.0} for chat in chats]

    async with colocated(folder, max_batch_tokens=256, **shared) as pair, prompter(pair) as prompt:
        graphs = pair.decode.worker.engine.runner.graphs
        recorded = graphs.count
        alone = [await pair.generate(**request) for request in requests(prompt)]
        assert graphs.count == recorded or not HAS_GPU
        lengths = [len(request["prompt"]) for request in requests(prompt)]
        assert await pair.decode.metric("images_total", result="encoded") == 3
    assert all(len(reply.logprobs) == TOKENS for reply in alone)
    assert alone[0].logprobs[0] != alone[1].logprobs[0]

    shared |= {"speculation": speculation_of(folder, architecture), "prefix_cache": True}
    room = max(2 * lengths[0] + 2 * TOKENS, lengths[2] + TOKENS) + shared["page_size"]
    roles = {"prefill": {"max_batch_tokens": 23}, "decode": {"kv_cache_tokens": room}}
    async with disaggregated(folder, **roles, **shared) as pair, prompter(pair) as prompt:
        longer = [request | {"max_tokens": 2 * TOKENS} for request in requests(prompt)[:2]]
        pair.decode.may_step.clear()  # until both have their pages, which they then outgrow
        both = asyncio.ensure_future(pair.generate_all(longer))
        await until(partial(has_running, pair.decode, 2))
        pair.decode.may_step.set()
        cut, last = await both, await pair.generate(**requests(prompt)[2])
        assert [(each.tokens[:TOKENS], each.logprobs[:TOKENS]) for each in (*cut, last)] == [
            (each.tokens, each.logprobs) for each in alone
        ]
        assert await pair.decode.metric("retractions_total") > 0
        assert await pair.decode.metric("spec_accepted_tokens_total") > 0
        resumed = await pair.generate(**requests(prompt)[2], emitted=last.tokens[:5], cache_salt="cold")
        assert (resumed.tokens, resumed.logprobs) == (last.tokens[5:], last.logprobs[5:])
        warm = await pair.generate(**requests(prompt)[2])
        assert warm == alone[2]
        assert warm.fills[0].cached_tokens > lengths[2] - 48
        assert await pair.prefill.metric("images_total", result="encoded") == len(prompt.asked) == 3
        assert pair.decode.worker.engine.image_encoder is None
        chunks = [chunk for step in pair.prefill.steps for chunk in step.chunks]
        cuts_image = any(
            each.start < stop < each.stop for one, _, stop in chunks for each in one.request.images
        )
        assert cuts_image == (not architecture.startswith("gemma"))
        await pair.wait_idle()


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("architecture", ["idefics3", "qwen3_5", "gemma3"])
async def test_a_prompts_logprobs_match_the_cpu(tmp_path, architecture, monkeypatch):
    folder, scores = write_tiny(architecture, tmp_path, images=True, draft=False), []
    for device, kernels in (("cuda", "triton"), ("cpu", "reference")):
        monkeypatch.setenv("PDSERVE_KERNELS", kernels)
        own = {"architecture": architecture, "device": device, "page_size": 16, "max_context": 512}
        async with colocated(folder, max_batch_tokens=256, **own) as pair, prompter(pair) as prompt:
            request = prompt("Is", noise(60, 45), "it?") | {"max_tokens": 1}
            reply = await pair.generate(**request, prompt_logprobs=True)  # which runs eagerly
            assert (await pair.generate(**request)).logprobs == reply.logprobs
        scores.append(torch.tensor([each.chosen for each in reply.prompt_logprobs]))
    print(f"mean difference of logprobs: {(difference := (scores[0] - scores[1]).abs().mean()):.4f}")
    assert difference < 0.03


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_every_tower_matches_the_cpu(tmp_path):
    for architecture in TOWERS:
        folder, found = write_tiny(architecture, tmp_path / architecture, images=True, draft=False), []
        for device, dtype in (("cuda", "bfloat16"), ("cpu", "float32")):
            target = with_vision(assemble_target(Checkpoint(folder), torch.device(device), dtype), "prefill")
            encoder = ImageEncoder(target.vision.tower, target.model, 1)
            file, size, processor = saved(noise(171, 118)), (171, 118), target.vision.processor
            pixels = tiles_of(file, processor, size) if encoder.takes_tiles(size) else pixels_of(file, size)
            encoder.advance(Encoding(0, b"", size, 1, [pixels]))
            found.append(encoder.embeddings[b""].float().cpu())
        print(
            f"{architecture}: relative error {(error := (found[0] - found[1]).norm() / found[1].norm()):.4f}"
        )
        assert error < 0.05


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("resample", sorted(TritonResizer.filters))
def test_a_gpu_makes_pillows_tiles(resample):
    """At these sizes, all versions of Pillow resize the width first."""
    smol = Idefics3(token_id=0, patch=16, merge=4, longest_side=2048, tile=512, resample=resample)
    for size in ((1280, 720), (333, 217), (3001, 1999)):
        assert_tiles_are_pillows(noise(*size), smol, "cuda")


@pytest.mark.slow
def test_after_killed_workers(tmp_path):
    """Decode holds few of the streams, so with prefill frozen, those that were retracted cannot end."""
    folder, length = write_tiny("idefics3", tmp_path, images=True), 320

    def receive(deployment, seed, into):
        content = [part(noise(40, 40, seed)), {"type": "text", "text": "What?"}]
        options = {"seed": seed, "max_tokens": length, "logprobs": True, "extra_body": {"ignore_eos": True}}
        for chunk in deployment.client.chat.completions.create(
            model=deployment.model, messages=[{"role": "user", "content": content}], stream=True, **options
        ):
            if logprobs := chunk.choices[0].logprobs:
                into += [(each.bytes, each.logprob) for each in logprobs.content]

    own = {"device": DEVICE, "decode_tokens": 480, "kvCache": {"pageSize": 16}}
    with scenarios.serving(folder, "idefics3", **own) as deployment, ThreadPoolExecutor(6) as pool:
        (prefill,), (decode,) = deployment.workers("prefill"), deployment.workers("decode")
        calm, disturbed = [[] for _ in range(6)], [[] for _ in range(6)]
        for seed, into in enumerate(calm):
            receive(deployment, seed, into)
        running = [pool.submit(receive, deployment, seed, into) for seed, into in enumerate(disturbed)]
        wait_for(lambda: deployment.metrics("decode")["pdserve_retractions_total"], "a retraction")
        os.kill(prefill["pid"], signal.SIGSTOP)
        wait_for(
            lambda: not deployment.metrics("decode")["pdserve_requests_running"], "decode to need prefill"
        )
        assert any(0 < len(each) < length for each in disturbed)
        os.kill(prefill["pid"], signal.SIGKILL)
        wait_for(lambda: scenarios._failovers(deployment), "a failover")
        os.kill(decode["pid"], signal.SIGKILL)
        for each in running:
            each.result()
        assert deployment.metrics("prefill")['pdserve_images_total{result="encoded"}'] > 0
        assert deployment.output.count("restarting it") == 2
    assert disturbed == calm
    assert {len(each) for each in calm} == {length}
