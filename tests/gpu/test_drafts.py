"""EAGLE-3 and DFlash change no bit of a reply, and their graphs draft what eager passes do.

A GPU runs a few of Llama-3.1-8B's layers. A CPU runs a tiny model on the same overlapped and padded path.
"""

import asyncio
import gc
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.gpu.checkpoints import write_checkpoint, write_draft
from benchmarks.gpu.shapes import real_config
from pdserve_api.launch import Speculation
from pdserve_tools.tiny import write_tiny
from tests.support.drafts import intercept_drafts
from tests.support.workers import colocated, disaggregated, random_prompt

HAS_GPU = torch.cuda.is_available()
# So hot that the shared noise makes a random draft right.
REQUESTS = [
    {"prompt": random_prompt(length, length), "max_tokens": 24, "seed": length, "temperature": 8.0}
    for length in (1, 70, 700 if HAS_GPU else 90)
]

pytestmark = [pytest.mark.xdist_group("drafts"), *[pytest.mark.gpu] * HAS_GPU]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("drafts")
    if HAS_GPU:
        yield write_checkpoint(real_config("llama-8b", num_hidden_layers=4), path)
    else:
        yield write_tiny("llama", path, draft=False)
    shutil.rmtree(path)


@pytest.fixture(scope="module")
def plain(folder):
    async def run():
        async with colocated(folder, **settings(replay=False)) as pair:
            return await pair.generate_all(REQUESTS)

    return asyncio.run(run())


def settings(**own):
    gc.collect()  # an earlier worker's weights
    sizes = {"max_context": 1024, "kv_cache_tokens": 2048, "max_batch_tokens": 64}
    return {"device": "cuda" if HAS_GPU else "cpu", "pad_batches": True} | sizes | own


def reduce_vocabulary(draft, config):
    """Gives the draft a head of its own, for three quarters of the tokens."""
    whole = torch.arange(config["vocab_size"]) % 4 > 0
    ids = whole.nonzero().flatten()
    head = 0.02 * torch.randn(len(ids), config["hidden_size"], dtype=torch.bfloat16)
    tensors = {"lm_head.weight": head, "d2t": ids - torch.arange(len(ids)), "t2d": whole}
    for shard in draft.glob("*.safetensors"):
        tensors |= load_file(shard)
    save_file(tensors, draft / "model.safetensors")
    (draft / "model.safetensors.index.json").unlink()
    own = json.loads((draft / "config.json").read_text())
    (draft / "config.json").write_text(json.dumps(own | {"draft_vocab_size": len(ids)}))


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
async def test_replies_and_drafts_survive_graphs_the_handoff_and_a_resume(folder, plain, method):
    config = json.loads((folder / "config.json").read_text())
    write_draft(config, draft := folder / method, method)
    if method == "eagle3":
        reduce_vocabulary(draft, config)
    speculation = Speculation(method=method, draft=str(draft), block_size=3)

    async def run(start, **own):
        async with start(folder, **settings(speculation=speculation, **own)) as pair:
            drafts = []
            intercept_drafts(
                pair.decode.worker, lambda _, length, block: drafts.append(block.tokens.tolist())
            )
            assert await pair.generate_all(REQUESTS) == plain
            assert await pair.decode.metric("spec_accepted_tokens_total") > 12
            drafts.clear()
            resumed = await pair.generate(**REQUESTS[2], emitted=plain[2].tokens[:5])
            assert (resumed.tokens, resumed.logprobs) == (plain[2].tokens[5:], plain[2].logprobs[5:])
            return drafts[:3]

    assert await run(disaggregated) == await run(colocated, replay=False)
