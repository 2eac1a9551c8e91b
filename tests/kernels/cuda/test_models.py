"""Each sparse family's tiny model and draft on the Triton kernels alone, against the reference kernels."""

import pytest
import torch

from pdserve_api.launch import Speculation
from pdserve_kernels.cuda.triton.launch import recording
from pdserve_tools.selftest.model import check_model
from pdserve_tools.tiny import DRAFT_FOLDER, tiny_config, write_tiny
from tests.kernels.ahead_of_time import HOPPER_KERNELS, LARGE_FAMILY_KERNELS
from tests.support.slow import slow
from tests.support.workers import colocated, disaggregated, random_prompt
from tests.worker.models.deepseek.rig import record_draft_logits

# So short a prompt still passes the window, closes groups of every ratio, and outgrows each choice.
DEEPSEEK = {"sliding_window": 4, "hc_sinkhorn_iters": 2, "index_topk": 2, "n_routed_experts": 3}
KDA = tiny_config("kimi_k3")["text_config"]["linear_attn_config"]
SIZES = {
    "deepseek_v4": DEEPSEEK
    | {
        "num_hidden_layers": 2,
        "num_hash_layers": 1,
        "compress_ratios": [4, 6],
        "dspark_target_layer_ids": [0, 1],
    },
    "deepseek_v41": DEEPSEEK
    | {
        "num_hidden_layers": 3,
        "compress_ratios": [2, 1, 1],
        "kv_source_layer_ids": [0, 1],
        "index_source_layer_ids": [0, 1, 2],
        "candidate_source_layer_id": 1,
        "candidate_block_size": 2,
        "candidate_topk_blocks": 3,
        "engram_layer_ids": [1],
        "dspark_target_layer_ids": [1, 2],
    },
    "deepseek_v3": {"num_hidden_layers": 2},
    "kimi_k25": {"num_hidden_layers": 2},
    "glm_moe_dsa": {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "index_topk": 4},
    "kimi_k3": {
        "num_hidden_layers": 2,
        "attn_res_block_size": 1,
        "linear_attn_config": KDA | {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 2},
    },
}
TOKENS = 3

EXPERTS = {"route", "sort_and_spread", "general_product", "sum_experts"}
EVERY = EXPERTS | {"rotate", "rotate_tails", "write_entries"}
FOR_LONGER_PROMPTS = {"sort_lines_kernel", "spread_kernel"}
INDEXER = {"index_scores", "index_choice"}
STREAMS = {"project_streams", "mix", "collapse"}
WINDOW = EVERY | INDEXER | STREAMS | {"write_ring", "compress", "combine_indices", "sparse_attention"}
LATENT = EVERY | {"latent_attention", "merge_splits"}
KERNELS = {
    "deepseek_v4": WINDOW | {"route_by_token"},
    "deepseek_v41": WINDOW | {"rate_blocks", "ngram_embed", "ngram_update", "expand_streams"},
    "deepseek_v3": LATENT,
    "kimi_k25": LATENT,
    "glm_moe_dsa": LATENT | INDEXER | {"layer_norm"},
    "kimi_k3": LATENT | {"sigmoid_gate", "mix_depths", "delta_filters", "delta_terms", "delta_scan"},
}


def test_some_model_runs_each_kernel():
    run = {f"{name}_kernel" for names in KERNELS.values() for name in names}
    assert run == LARGE_FAMILY_KERNELS - HOPPER_KERNELS - FOR_LONGER_PROMPTS


def test_the_self_tests_model_takes_its_familys_own_draft():
    """tests/gpu runs this check for every family."""
    passed, detail = check_model(torch.device("cpu"), "glm_moe_dsa")
    assert passed, detail


@pytest.mark.parametrize(
    ("architecture", "method"),
    [
        ("deepseek_v4", "mtp"),
        ("deepseek_v41", "dspark"),
        ("glm_moe_dsa", "mtp"),
        ("kimi_k3", "dspark"),
        slow("deepseek_v3", "mtp"),
        slow("deepseek_v4", "dspark"),
        slow("kimi_k25", "dspark"),
    ],
)
async def test_the_triton_kernels_give_the_references_tokens(architecture, method, tmp_path, monkeypatch):
    folder = write_tiny(architecture, tmp_path, method=method, **SIZES[architecture])
    draft = str(folder / DRAFT_FOLDER) if (folder / DRAFT_FOLDER).exists() else None
    speculation = Speculation(method=method, draft=draft, block_size=2 if method == "mtp" else 5)
    settings = {"architecture": architecture, "dtype": "float32", "max_context": 64, "page_size": 4}

    async def run(kernels, start, **more):
        monkeypatch.setenv("PDSERVE_KERNELS", kernels)
        async with start(folder, speculation=speculation, **settings, **more) as pair:
            drafted = record_draft_logits(pair.decode.worker)
            with recording() as launches:
                reply = await pair.generate(random_prompt(13), TOKENS, temperature=1.0)
            assert await pair.decode.metric("spec_proposed_tokens_total") > 0
            return reply, drafted, {each.kernel.__name__.removesuffix("_kernel") for each in launches}

    expected, expected_drafts, ran = await run("reference", colocated)
    assert not ran
    reply, drafts, ran = await run("triton", disaggregated, prefill={"max_batch_tokens": 7})
    assert ran >= KERNELS[architecture]
    assert reply.tokens == expected.tokens
    assert len(reply.tokens) == TOKENS
    # Errors are near 1e-6, unless one of them tips a value in a quantised cache to its neighbour.
    tolerance = 5e-3 if "sparse_attention" in ran else 1e-4
    assert [each.chosen for each in reply.logprobs] == pytest.approx(
        [each.chosen for each in expected.logprobs], abs=tolerance
    )
    # While steps overlap, a draft's key ends with minus its length.
    by_length = {-key[-1]: logits for key, logits in drafts.items()}
    expected_by_length = {len(key) - 1: logits for key, logits in expected_drafts.items()}
    shared = by_length.keys() & expected_by_length.keys()
    assert shared
    for length in shared:
        torch.testing.assert_close(by_length[length], expected_by_length[length], rtol=0, atol=tolerance)
