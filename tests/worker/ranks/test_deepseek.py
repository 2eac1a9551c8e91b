import pytest

from pdserve_api.errors import UserError
from pdserve_api.launch import ParallelConfig, Speculation
from pdserve_tools.tiny import write_tiny
from tests.support.ranks import REQUESTS, assert_alike
from tests.support.workers import colocated, disaggregated, random_prompt, served
from tests.worker.speculation.test_speculation import record_draft_logits

# Quantised, with experts wide enough for two ranks to split each.
_COMMON = {
    "hc_sinkhorn_iters": 2,
    "moe_intermediate_size": 64,
    "sliding_window": 24,
    "num_nextn_predict_layers": 1,
}
_LAYERS = {
    "deepseek_v4": {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "dspark_target_layer_ids": [2]},
    "deepseek_v41": {
        "num_hidden_layers": 4,
        "compress_ratios": [0, 2, 1, 1],
        "kv_source_layer_ids": [1, 2],
        "index_source_layer_ids": [1, 2, 3],
        "candidate_source_layer_id": 2,
        "engram_layer_ids": [1],
        "dspark_target_layer_ids": [2, 3],
    },
}
UNROUNDED = {"dtype": "float32", "cache_rounding": False}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: write_tiny(name, tmp_path_factory.mktemp(name), **_COMMON | layers)
        for name, layers in _LAYERS.items()
    }


@pytest.fixture(scope="module")
def one_rank():
    return {}


@pytest.mark.parametrize(
    ("architecture", "backend", "prefill", "decode"),
    [
        pytest.param("deepseek_v4", "mooncake", ParallelConfig(cp=2), ParallelConfig(), id="v4-cp2-tp1"),
        pytest.param("deepseek_v41", "nixl", ParallelConfig(cp=2, ep=2), ParallelConfig(), id="v41-cp2-tp1"),
        pytest.param(
            "deepseek_v4", "nixl", ParallelConfig(dp=2, ep=2), ParallelConfig(dp=2, ep=2), id="v4-dp2-ep2"
        ),
        pytest.param(
            "deepseek_v41",
            "mooncake",
            ParallelConfig(dp=2, ep=2),
            ParallelConfig(dp=2, ep=2),
            id="v41-dp2-ep2",
        ),
        pytest.param(
            "deepseek_v4",
            "mooncake",
            ParallelConfig(pp=2),
            ParallelConfig(tp=4, ep=2),
            id="v4-uneven-pp2-tp4",
        ),
        pytest.param(
            "deepseek_v41", "nixl", ParallelConfig(pp=3), ParallelConfig(tp=2), id="v41-uneven-pp3-tp2"
        ),
    ],
)
async def test_many_ranks_answer_as_one_does(folders, one_rank, architecture, backend, prefill, decode):
    folder, settings = folders[architecture], {"architecture": architecture, **UNROUNDED}
    if architecture not in one_rank:
        async with colocated(folder, **settings) as pair:
            one_rank[architecture] = await pair.generate_all(REQUESTS)
    roles = {"prefill": {"ranks": prefill, "max_batch_tokens": 45}, "decode": {"ranks": decode}}
    async with disaggregated(folder, transfer_backend=backend, **roles, **settings) as pair:
        assert_alike(await pair.generate_all(REQUESTS), one_rank[architecture])
        await pair.wait_idle()
        if decode.dp > 1:  # alone, a request leaves the other group idle
            assert_alike([await pair.generate(**REQUESTS[1])], one_rank[architecture][1:2])
            assert {len(step.of_group(0).decoding) for step in pair.decode.steps} >= {1, 3}  # of five


async def test_dp_groups_pad_to_one_replayed_shape(folders):
    folder, settings = folders["deepseek_v4"], {"architecture": "deepseek_v4", **UNROUNDED}
    requests = [
        {"prompt": [5, 6] * (2 + seed), "max_tokens": 9 + seed, "logit_bias": {5: 9.0}} for seed in range(3)
    ]
    async with colocated(folder, **settings) as pair:
        expected = await pair.generate_all(requests)
    gpu_like = {
        "pad_batches": True,
        "speculation": Speculation(method="ngram"),
        "ranks": ParallelConfig(dp=2),
    }
    async with colocated(folder, **gpu_like, **settings) as pair:
        assert_alike(await pair.generate_all(requests), expected)
        assert await pair.decode.metric("spec_accepted_tokens_total") > 0


async def test_a_rows_bits_do_not_depend_on_its_data_parallel_group(tmp_path):
    folder, request = write_tiny("glm4_moe", tmp_path, draft=False), {"prompt": [5, 6, 7], "max_tokens": 8}
    async with colocated(
        folder, architecture="glm4_moe", dtype="float32", ranks=ParallelConfig(dp=2)
    ) as pair:
        first, second = await pair.generate_all([request, request])
        assert {chunk.sequence.group for step in pair.decode.steps for chunk in step.chunks} == {0, 1}
    assert first == second


@pytest.mark.slow
async def test_v41_at_tp4_with_dspark_and_retraction_equals_the_same_ranks_colocated(folders):
    folder, settings = (
        folders["deepseek_v41"],
        {"architecture": "deepseek_v41", "ranks": ParallelConfig(tp=4, ep=4)},
    )
    # A random draft agrees only where the shared noise decides, so the temperature is high.
    requests = [
        {"prompt": random_prompt(25 + seed, seed), "max_tokens": 22, "seed": seed, "temperature": 3.0}
        for seed in range(2)
    ]
    async with colocated(folder, **settings) as pair:
        expected = await pair.generate_all(requests)
    async with disaggregated(
        folder, speculation=Speculation(method="dspark"), decode={"kv_cache_tokens": 80}, **settings
    ) as pair:
        logits = record_draft_logits(pair)
        assert await pair.generate_all(requests) == expected
        assert await pair.decode.metric("retractions_total") > 0
        assert await pair.decode.metric("spec_accepted_tokens_total") > 0
        retracted = dict(logits)
        assert await pair.generate(**requests[1]) == expected[1]
    for key, values in retracted.items():  # another rank's blocks have only their confidences
        assert logits[key][-len(values) :] == values
    assert any(values[5:] for (seed, _), values in retracted.items() if seed == 1)


async def test_a_split_that_the_model_does_not_allow_is_named(folders):
    ranks = ParallelConfig(pp=4)
    with pytest.raises(UserError, match="can be cut into 3 stages at most"):
        async with served(folders["deepseek_v41"], "prefill", architecture="deepseek_v41", ranks=ranks):
            pass
