"""Every kind of state, with drafts and ranks: cold, warm and from the host tier, all logits are equal."""

import pytest
import torch

from pdserve_api.launch import ParallelConfig, Speculation
from pdserve_tools.tiny import write_tiny
from tests.support.checkpoints import write_tiny_draft, write_tiny_model
from tests.support.drafts import intercept_drafts
from tests.support.workers import colocated, disaggregated, random_prompt

TEXT = random_prompt(45)
# The second parts from the first right after a page. The third and fourth part where no snapshot is yet.
PROMPTS = [TEXT, [*TEXT[:32], 2, 3], TEXT[:22] + [2] * 5, [*TEXT[:22], 1], TEXT]
SIZES = {
    "deepseek_v4": {
        "num_hidden_layers": 2,
        "compress_ratios": [0, 4],
        "sliding_window": 8,
        "hc_sinkhorn_iters": 2,
    },
    "deepseek_v41": {
        "num_hidden_layers": 3,
        "compress_ratios": [0, 2, 1],
        "kv_source_layer_ids": [1, 2],
        "index_source_layer_ids": [1, 2],
        "candidate_source_layer_id": 2,
        "engram_layer_ids": [1],
        "dspark_target_layer_ids": [1, 2],
        "sliding_window": 8,
        "hc_sinkhorn_iters": 2,
    },
    "glm_moe_dsa": {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "index_topk": 8},
    "kimi_k3": {},
}


def write_model(architecture, method, folder):
    if architecture == "llama":
        write_tiny_draft(folder / "draft")
        write_tiny_model(folder)
    else:
        write_tiny(architecture, folder, method=method, quantised=False, **SIZES[architecture])
    draft = str(folder / "draft") if (folder / "draft").exists() else None
    return Speculation(method=method, draft=draft, block_size=2 if method == "mtp" else 5)


def record_draft_logits(worker):
    recorded = {}

    def record(sequence, length, block):
        if length < len(sequence.request.prompt) + sequence.request.max_tokens - 1:  # not a step too many
            recorded[*sequence.request.prompt, -length] = torch.stack(block.logits)

    intercept_drafts(worker, record)
    return recorded


@pytest.mark.parametrize(
    ("architecture", "method", "roles", "hits"),
    [
        pytest.param("llama", "dspark", {}, [0, 32, 20, 20, 44], id="pages"),
        pytest.param(
            "glm_moe_dsa",
            "mtp",
            {"prefill": {"ranks": ParallelConfig(pp=2)}},
            [0, 28, 20, 20, 44],
            id="mtp-pp2",
        ),
        pytest.param("deepseek_v4", "mtp", None, [0, 16, 16, 20, 44], id="rings-mtp-colocated"),
        pytest.param(
            "deepseek_v4",
            "mtp",
            {"prefill": {"ranks": ParallelConfig(pp=2)}},
            [0, 16, 16, 20, 44],
            id="rings-pp2",
        ),
        pytest.param("deepseek_v41", "dspark", {}, [0, 32, 16, 20, 44], id="rings"),
        pytest.param(
            "kimi_k3", "dspark", {"ranks": ParallelConfig(tp=2)}, [0, 32, 16, 20, 44], id="recurrent-tp2"
        ),
    ],
)
async def test_a_warm_cache_changes_no_bit(tmp_path, architecture, method, roles, hits):
    settings = {
        "architecture": architecture,
        "speculation": write_model(architecture, method, tmp_path),
        "dtype": "float32",
        "prefix_cache": True,
        "page_size": 4,
        "kv_cache_tokens": 256,
        "max_batch_tokens": 16,
    }
    filler = {"host_memory": 64 << 20} | (roles or {}).get("prefill", {})
    settings |= filler if roles is None else roles | {"prefill": filler}
    async with (colocated if roles is None else disaggregated)(tmp_path, **settings) as pair:
        drafts = record_draft_logits(pair.decode.worker)

        async def run(index, salt):
            drafts.clear()
            reply = await pair.generate(PROMPTS[index], 3, seed=index, temperature=4.0, cache_salt=salt)
            assert reply.finish == "length", reply.returned
            logits = torch.cat(list(drafts.values()))
            assert logits.isfinite().all()
            return reply, logits.tolist()

        warm = [await run(index, "") for index in range(len(PROMPTS))]
        cold = [await run(index, str(index)) for index in range(1, len(PROMPTS))]
        assert [reply.fills[0].cached_tokens for reply, _ in warm + cold] == hits + [0] * len(cold)
        assert warm[1:] == cold

        worker = pair.prefill or pair.decode
        await pair.wait_idle()
        for allocator in worker.worker.allocators:
            allocator.free(allocator.allocate(allocator.available))  # evicts all
        assert await worker.metric("prefix_cache_tokens") == 0
        before = await worker.metric("host_cache_loaded_tokens_total")
        assert (loaded := await run(len(PROMPTS) - 1, "")) == cold[-1]
        assert loaded[0].fills[0].cached_tokens == 44
        assert await worker.metric("host_cache_loaded_tokens_total") == before + 44
        await pair.wait_idle()
