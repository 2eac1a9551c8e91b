"""From a file's bytes to logprobs, every family against an outside implementation."""

import itertools

import pytest
import torch

from pdserve_tools.tiny import write_tiny
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.engine.assemble import assemble_target, with_vision
from pdserve_worker.pixels.tiles import tiles_of
from pdserve_worker.runner.images import ImageEncoder
from pdserve_worker.runner.tower_graphs import TowerGraphs
from pdserve_worker.sequence import Encoding
from tests.support.images import noise, prompter, saved
from tests.support.workers import colocated
from tests.worker.images.oracles import IMAGE_TOKEN, ORACLES


@pytest.mark.parametrize("architecture", ORACLES)
async def test_logprobs_match_an_outside_implementation(tmp_path, architecture):
    """Chunks end inside both pictures. The first shrinks, and takes the tower several blocks."""
    folder = write_tiny(architecture, tmp_path, quantised=False, draft=False, images=True)
    pictures = [noise(171, 118), noise(13, 30, 1)]
    if architecture == "kimi_k3":
        pictures[1].putalpha(pictures[1].convert("1"))
    exact = {"dtype": "float32", "cache_rounding": False, "page_size": 4, "max_batch_tokens": 29}
    async with colocated(folder, architecture=architecture, **exact) as pair, prompter(pair) as prompt:
        request = prompt("Is", pictures[0], "like", pictures[1], "or not?")
        options = {"max_tokens": 4, "logit_bias": {IMAGE_TOKEN: -100.0}}
        reply = await pair.generate(**request, **options, prompt_logprobs=True)
    assert reply.finish, reply.returned
    expected = ORACLES[architecture](folder, pictures, request["prompt"] + reply.tokens[:-1]).log_softmax(1)
    found = reply.prompt_logprobs + reply.logprobs
    ids, values = (
        torch.tensor([getattr(each, name) for each in found]) for name in ("top_ids", "top_values")
    )
    assert expected.std() > 0.3
    torch.testing.assert_close(values, expected.gather(1, ids), atol=3e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["idefics3", "gemma3"])
def test_a_towers_graphs_keep_images_apart_that_take_turns(tmp_path, architecture):
    folder = write_tiny(architecture, tmp_path, images=True, draft=False)
    target = with_vision(assemble_target(Checkpoint(folder), torch.device("cpu"), "float32"), "prefill")
    tower, sizes = target.vision.tower, {b"square": (40, 40), b"wide": (90, 20)}
    eager = ImageEncoder(tower, target.model, 1)
    replayed = ImageEncoder(tower, target.model, 1, TowerGraphs(tower, target.ops))
    replayed.warm_up()
    for digest, size in sizes.items():
        pixels = [tiles_of(saved(noise(*size)), tower.processor, size)]
        eager.advance(Encoding(0, digest, size, 1, pixels))
        replayed.advance(Encoding(0, digest, size, 0, pixels))
    for step, (digest, size) in itertools.product(range(1, 21), sizes.items()):
        replayed.advance(Encoding(0, digest, size, step / 20, []))
    torch.testing.assert_close(replayed.embeddings, eager.embeddings)
