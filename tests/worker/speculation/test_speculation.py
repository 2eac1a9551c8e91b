import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from pdserve_api.errors import UserError
from pdserve_api.launch import Speculation
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.engine.load import load_worker
from pdserve_worker.speculation.policy import StepCosts
from tests.support.checkpoints import write_tiny_draft
from tests.support.drafts import intercept_drafts, replace_drafts
from tests.support.workers import colocated, disaggregated, launch_for, random_prompt

SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.1},
    {"temperature": 1.5, "top_k": 200, "min_p": 0.01, "presence_penalty": 0.5, "logit_bias": {9: 2.0}},
]
REQUESTS = [
    {"prompt": random_prompt(3 + 9 * seed, seed) * 2, "max_tokens": 60, "seed": seed, **sampling}
    for seed in range(3)
    for sampling in SAMPLINGS
]


def dspark(draft, **settings):
    return Speculation(method="dspark", draft=str(draft), **settings)


def record_draft_logits(pair):
    """Fills a dict with every block's logits and confidences, by the request's seed and length."""
    recorded = {}

    def record(sequence, length, block):
        values = torch.cat([*block.logits, block.confidence])
        assert values.isfinite().all()
        recorded[sequence.request.sampling.seed, length] = values.tolist()

    intercept_drafts(pair.decode.worker, record)
    return recorded


def propose_right_for(pair, truth, correct):
    """Replaces the draft by one that knows the answer, and errs after `correct` tokens.

    Those after the error are right again, and must not be kept.
    """
    replace_drafts(
        pair.decode.worker,
        lambda _, emitted: [token ^ (index == correct) for index, token in enumerate(truth[emitted:])],
    )


@pytest.mark.parametrize("overlapped", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "dspark"},
        {"method": "dspark", "block_size": 2},
        {"method": "dspark", "verify": "adaptive"},
        {"method": "dspark", "attention_backend": "reference"},
        {"method": "ngram", "block_size": 7},
        {"method": "ngram", "verify": "adaptive"},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
async def test_speculation_changes_no_token_and_no_logprob(model, draft, settings, overlapped):
    async with colocated(model) as pair:
        expected = await pair.generate_all(REQUESTS)
    speculation = Speculation(draft=str(draft) if settings["method"] == "dspark" else None, **settings)
    roles = {"prefill": {"max_batch_tokens": 19}, "decode": {"pad_batches": overlapped}}
    async with disaggregated(model, speculation=speculation, **roles) as pair:
        if speculation.verify == "adaptive":
            use_costs_that_favour_drafting(pair)
        assert await pair.generate_all(REQUESTS) == expected
        accepted = await pair.decode.metric("spec_accepted_tokens_total")
        assert 0 < accepted < await pair.decode.metric("spec_proposed_tokens_total")
        await pair.wait_idle()


def use_costs_that_favour_drafting(pair):
    """What start-up measured depends on the machine's load, so it may never draft at all."""
    measured = pair.decode.worker.engine.speculator.policy._costs
    for threads, costs in measured.items():
        assert costs.verify == sorted(costs.verify)
        assert costs.verify[1] > 0
        verify = [1 + 0.01 * rows for rows in range(len(costs.verify))]
        measured[threads] = StepCosts(verify, [0.0] * len(costs.draft))


@pytest.mark.parametrize("sampling", SAMPLINGS)
async def test_exactly_the_right_prefix_of_a_proposal_is_kept(model, draft, sampling):
    prompt = random_prompt(13)
    async with colocated(model) as pair:
        expected = await pair.generate(prompt, 61, **sampling)
    for correct in range(6):
        async with disaggregated(model, speculation=dspark(draft)) as pair:
            propose_right_for(pair, expected.tokens, correct)
            assert await pair.generate(prompt, 61, **sampling) == expected
            steps = 60 // (correct + 1)
            assert len(pair.decode.steps) == steps
            assert await pair.decode.metric("spec_accepted_tokens_total") == steps * correct
            for position in range(1, 6):
                kept = await pair.decode.metric("spec_accepted_by_position_total", position=str(position))
                assert kept == steps * (position <= correct)


async def test_an_end_token_or_the_length_limit_may_fall_inside_a_block(model, draft):
    prompt = random_prompt(13)
    async with colocated(model) as plain, disaggregated(model, speculation=dspark(draft)) as pair:
        whole = await plain.generate(prompt, 24)
        propose_right_for(pair, whole.tokens, 5)
        for end in range(1, 10):
            for limits in ({"max_tokens": end}, {"stop": [whole.tokens[end]]}):
                assert await pair.generate(prompt, **limits) == await plain.generate(prompt, **limits)
        assert await pair.decode.metric("spec_accepted_tokens_total") > 40
        await pair.wait_idle()


async def test_a_request_may_run_up_to_the_very_end_of_the_context(model, draft):
    async with (
        colocated(model) as plain,
        disaggregated(model, speculation=dspark(draft), max_context=64, kv_cache_tokens=64) as pair,
    ):
        for length in (40, 58, 62):
            request = {"prompt": random_prompt(length), "max_tokens": 64 - length}
            assert await pair.generate(**request) == await plain.generate(**request)


async def test_the_drafts_logits_survive_the_handoff_and_retraction(model, draft):
    requests = [
        {"prompt": random_prompt(20 + seed, seed), "max_tokens": 150, "seed": seed} for seed in range(8)
    ]

    async def run(start, **settings):
        async with start(model, speculation=dspark(draft), **settings) as pair:
            logits = record_draft_logits(pair)
            replies = await pair.generate_all(requests)
            counts = [await pair.decode.metric(f"spec_{name}_total") for name in ("steps", "accepted_tokens")]
            return (logits, replies, counts), await pair.decode.metric("retractions_total")

    expected, retractions = await run(colocated)
    assert retractions == 0
    assert min(expected[2]) > 100
    assert await run(disaggregated, prefill={"max_batch_tokens": 7}) == (expected, 0)
    retracted, retractions = await run(disaggregated, decode={"kv_cache_tokens": 400})
    assert retractions >= 4
    assert retracted == expected


async def test_the_three_checkpoint_formats_read_alike(tmp_path, model):
    """Two count taps from a layer's output, and DeepSpec stores the embedding and the head too."""
    recorded = []
    for style in ("speculators", "deepspec", "specforge"):
        folder = write_tiny_draft(tmp_path / style, style=style)
        if style == "deepspec":
            target = load_file(model / "model.safetensors")
            shared = {"embed_tokens.weight": "model.embed_tokens.weight", "lm_head.weight": "lm_head.weight"}
            rewrite(
                folder, lambda tensors, t=target, s=shared: tensors.update({k: t[v] for k, v in s.items()})
            )
        async with colocated(model, speculation=dspark(folder)) as pair:
            recorded.append(record_draft_logits(pair))
            await pair.generate(random_prompt(9))
    assert recorded[0]
    assert recorded[0] == recorded[1] == recorded[2]


@pytest.mark.parametrize(
    ("prefill", "named"),
    [
        (
            lambda draft, other: dspark(draft, block_size=4),
            ["dspark_block_size: prefill has 4, decode has 5"],
        ),
        (lambda draft, other: dspark(other), ["draft_weights"]),
        (
            lambda draft, other: Speculation(method="ngram"),
            ["speculative_method: prefill has ngram", "layout.draft_keys[0]: only decode has it"],
        ),
    ],
)
async def test_the_handshake_compares_speculation(tmp_path, model, draft, prefill, named):
    other = write_tiny_draft(tmp_path, seed=1, vocab_size=240)
    async with disaggregated(
        model, prefill={"speculation": prefill(draft, other)}, decode={"speculation": dspark(draft)}
    ) as pair:
        detail = (await pair.generate(random_prompt(9))).returned.detail
        assert all(field in detail for field in named), detail
        assert await pair.prefill.metric("kv_transfer_bytes_total") == 0


def rewrite(folder, change):
    change(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"layers": {"hidden_size": 128}}, "another model: it expects hidden size 128, but the model has 64"),
        ({"layers": {"vocab_size": 300}}, "another model: it expects vocabulary size 300"),
        ({"aux_hidden_state_layer_ids": [1, 9]}, r"taps layers \[1, 9\], but the model has 3"),
        ({"style": "deepspec", "num_target_layers": 36}, "expects layer count 36"),
        ({"target_fingerprint": "0123"}, "expects weights fingerprint 0123"),
        (
            {"speculators_config": {"verifier": {"name_or_path": "a/b", "architectures": ["Other"]}}},
            r"another model \(a/b\): it expects architecture Other",
        ),
        ({"block_size": 4}, "blockSize is 5, but the draft .* proposes at most 4"),
        ({"sample_from_anchor": False}, "proposes at most 4"),
        ({"markov_head_type": "rnn"}, "rnn.*markov_head_type"),
        ({"speculators_model_type": "eagle3"}, "method is dspark, but the draft in .* needs eagle3"),
        ({"speculators_model_type": "medusa"}, "is no dspark draft"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(tmp_path, model, overrides, cause):
    with pytest.raises(UserError, match=cause):
        load_worker(launch_for(model, speculation=dspark(write_tiny_draft(tmp_path, **overrides))))


def test_a_draft_that_names_this_target_is_accepted(tmp_path, model):
    folder = write_tiny_draft(tmp_path, target_fingerprint=Checkpoint(model).tensor_fingerprint)
    assert load_worker(launch_for(model, speculation=dspark(folder))).info.compatibility.draft_weights


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors: tensors.pop("fc.weight"), "has no tensor fc.weight"),
        (lambda tensors: tensors["lm_head.weight"][3, 3].fill_(torch.nan), "lm_head.weight .* holds NaN"),
        (lambda tensors: tensors["d2t"][7].fill_(10**6), "d2t and t2d name different tokens"),
    ],
)
def test_a_damaged_draft_is_refused(tmp_path, model, draft, damage, cause):
    rewrite(folder := shutil.copytree(draft, tmp_path / "draft"), damage)
    with pytest.raises(UserError, match=cause):
        load_worker(launch_for(model, "prefill", speculation=dspark(folder)))


async def test_while_drafting_is_off_repeats_are_still_verified(model, draft):
    request = {"prompt": random_prompt(9), "max_tokens": 50, "logit_bias": {9: 100.0}}
    async with colocated(model, speculation=dspark(draft, verify="adaptive")) as pair:
        use_costs_that_favour_drafting(pair)
        engine = pair.decode.worker.engine
        engine.speculator.policy.should_draft = lambda load: False
        engine.proposer = lambda shape: pytest.fail("the draft ran")
        assert (await pair.generate(**request)).tokens == [9] * 50
        assert await pair.decode.metric("spec_accepted_tokens_total") > 30
