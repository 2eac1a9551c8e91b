"""Drafts that the speculators package wrote, against its own models, and again in SpecForge's layout."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from speculators import SpeculatorModel, SpeculatorModelConfig
from transformers import AutoModelForCausalLM

from pdserve_api.errors import UserError
from pdserve_api.launch import Speculation
from pdserve_tools.tiny import tiny_config
from pdserve_tools.tiny.families import standalone_draft_config
from pdserve_worker.engine.preflight import build_stages
from pdserve_worker.speculation.mtp.predictor import Predictor
from tests.support.checkpoints import VOCAB_SIZE, write_tiny_model
from tests.support.drafts import draft_block, intercept_drafts
from tests.support.workers import colocated, disaggregated, launch_for, poisoned_worker, random_prompt
from tests.tools.training.runs import prefilled

STEPS = 4
SLIDING = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 7,
    "use_sliding_window": True,
}
TWO_LAYERS = {"model_type": "qwen3", "num_hidden_layers": 2}
DFLASH = {"block_size": STEPS + 1, "mask_token_id": 0, "aux_hidden_state_layer_ids": [2, 4, 6]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has so many layers that EAGLE-3's default taps differ."""
    return write_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=8)


@pytest.fixture(scope="module")
def target(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).model


def write(method, model, folder, *, layers=None, **settings):
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 48, "head_dim": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "rope_theta": 500.0}
    kind = {"model_type": "llama", "num_hidden_layers": 1} if method == "eagle3" else TWO_LAYERS
    speculation = {
        "algorithm": method,
        "default_proposal_method": "greedy",
        "proposal_methods": [{"proposal_type": "greedy"}],
        "verifier": {"name_or_path": str(model), "architectures": ["LlamaForCausalLM"]},
    }
    config = SpeculatorModelConfig.from_dict(
        {"speculators_model_type": method, "speculators_config": speculation, "draft_vocab_size": VOCAB_SIZE}
        | {"transformer_layer_config": sizes | heads | kind | (layers or {})}
        | (DFLASH if method == "dflash" else {})
        | settings
    )
    config.transformer_layer_config._attn_implementation = "eager"  # the default needs a compiler
    oracle, generator = SpeculatorModel.registry[method](config).eval(), torch.Generator().manual_seed(1)
    for name, parameter in oracle.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = 1 + 0.2 * noise if "norm" in name else 0.1 * noise
    oracle.norm.weight.data *= 0.3  # flat logits, so that shared noise gets sampled drafts accepted
    ids = torch.randperm(VOCAB_SIZE, generator=generator)[: config.draft_vocab_size].sort().values
    oracle.load_vocab_mappings(torch.isin(torch.arange(VOCAB_SIZE), ids), ids - torch.arange(len(ids)))
    oracle.load_verifier_weights()
    oracle.save_pretrained(folder)
    return oracle


def as_specforge(folder, **keys):
    """Rewrites a draft with a flat config. EAGLE-3's layer gets another name, and loses its embedding."""
    config, tensors = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    if config["speculators_model_type"] == "eagle3":
        tensors = {name.replace("layers.0.", "midlayer."): each for name, each in tensors.items()}
        del tensors["embed_tokens.weight"]
        keys |= {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": config["draft_vocab_size"]}
    else:
        keys |= {"architectures": ["DFlashDraftModel"], "block_size": STEPS + 1, "num_target_layers": 8}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config["transformer_layer_config"] | keys))


def speculation(method, folder, block_size=STEPS, **settings):
    return Speculation(method=method, draft=str(folder), block_size=block_size, **settings)


def load(method, model, folder, block_size=STEPS):
    settings = {"dtype": "float32", "kv_cache_tokens": 256, "max_batch_tokens": 16}
    return poisoned_worker(launch_for(model, speculation=speculation(method, folder, block_size), **settings))


@torch.no_grad()
def oracle_logits(oracle, target, tokens, taps, *, shift, **inputs):
    """Returns each call of the oracle's head. EAGLE-3 pairs a token with the state `shift` before it."""
    tokens, logits = torch.tensor([tokens]), []
    states = target(tokens, output_hidden_states=True).hidden_states
    inputs |= {
        "hidden_states": torch.cat([states[tap] for tap in taps], dim=2)[:, : tokens.shape[1] - shift],
        "input_ids": tokens[:, shift:],
        "document_ids": torch.zeros_like(tokens[:, shift:]),
    }
    with (
        oracle.lm_head.register_forward_hook(lambda _, x, y: logits.append(y[0])),
        mock.patch("speculators.models.dflash.core.compute_metrics", return_value=(0, {})),
    ):
        oracle(**inputs)
    return logits


def assert_drafted(oracle, tokens, found, expected):
    assert expected.std() > 0.01
    torch.testing.assert_close(found, expected, atol=2e-4 * float(expected.abs().max()), rtol=0)
    best = expected.argmax(1)
    assert tokens == (best if oracle.d2t is None else best + oracle.d2t[best]).tolist()


EAGLE3_1 = {"fc_norm": True, "norm_output": True}


@pytest.mark.parametrize(
    ("settings", "specforge"),
    [
        pytest.param({}, None, id="plain"),
        pytest.param({"draft_vocab_size": 200, "norm_before_residual": True}, None, id="reduced"),
        pytest.param({"eagle_aux_hidden_state_layer_ids": [0, 7], "norm_before_fc": True}, None, id="taps"),
        pytest.param({"layers": TWO_LAYERS | {"attention_bias": True}, **EAGLE3_1}, None, id="qwen3"),
        pytest.param({"layers": TWO_LAYERS | SLIDING}, None, id="window"),
        pytest.param({"draft_vocab_size": 200}, {"sliding_window": 4}, id="specforge"),
        pytest.param(
            {"eagle_aux_hidden_state_layer_ids": [1, 3, 6], **EAGLE3_1},
            {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 5]}, **EAGLE3_1},
            id="specforge-taps",
        ),
    ],
)
def test_eagle3_matches_the_oracle(model, target, tmp_path, monkeypatch, settings, specforge):
    oracle, logits, draw = write("eagle3", model, tmp_path, **settings), [], Predictor.draw
    if specforge:
        as_specforge(tmp_path, **specforge)
        oracle.embed_tokens = target.embed_tokens
    # In training, a window stays where it is for the later steps.
    steps = 1 if oracle.uses_sliding_window_attn else STEPS
    monkeypatch.setattr(Predictor, "draw", lambda *given: logits.append((drawn := draw(*given))[2]) or drawn)
    worker = load("eagle3", model, tmp_path, steps)
    sequence = prefilled(worker, prompt := random_prompt(41), temperature=0)
    (proposal,) = worker.engine.propose([sequence], 1)

    taps, tokens = oracle.target_layer_ids or [2, 4, 5], sequence.tokens + proposal.tokens
    by_step = oracle_logits(oracle, target, tokens, taps, shift=1, ttt_steps=steps)
    expected = torch.stack([each[len(prompt) - 1] for each in by_step])
    assert_drafted(oracle, proposal.tokens, torch.cat(logits[-steps:]), expected)
    assert proposal.confidence == pytest.approx(expected.softmax(1).amax(1).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "specforge"),
    [
        pytest.param({}, None, id="plain"),
        pytest.param({"draft_vocab_size": 200, "layers": SLIDING}, None, id="reduced-window"),
        pytest.param({}, {"mask_token_id": 0, "target_layer_ids": [1, 3, 5]}, id="specforge"),
        pytest.param({"aux_hidden_state_layer_ids": [2, 6]}, {"mask_token_id": 0}, id="specforge-taps"),
    ],
)
def test_dflash_matches_the_oracle(model, target, tmp_path, settings, specforge):
    oracle = write("dflash", model, tmp_path, **settings)
    if specforge:
        as_specforge(tmp_path, dflash_config=specforge)
    worker = load("dflash", model, tmp_path)
    block = draft_block(worker, sequence := prefilled(worker, random_prompt(41), temperature=0))

    tokens = sequence.tokens + [0] * (STEPS + 1)
    inputs = {
        "loss_mask": torch.arange(len(tokens))[None] == 41,
        "verifier_last_hidden_states": torch.zeros(1, len(tokens), 64),
    }
    (expected,) = oracle_logits(
        oracle, target, tokens, oracle.target_layer_ids, shift=0, max_anchors=1, **inputs
    )
    assert_drafted(oracle, block.tokens.tolist(), torch.cat(block.logits), expected[1:])


def test_an_eagle3_draft_that_calls_its_target_llama_suits_any_family(tmp_path):
    """The trainer of speculators 0.3 writes that name for every target."""
    target = tiny_config("qwen3", architectures=["Qwen3ForCausalLM"])
    draft = standalone_draft_config(target, "eagle3")
    launch = launch_for(tmp_path, architecture="qwen3", speculation=speculation("eagle3", tmp_path))

    def made_for(name):
        return draft | {"speculators_config": {"verifier": {"architectures": [name]}}}

    build_stages(launch, target, made_for("LlamaForCausalLM"))
    with pytest.raises(UserError, match="it expects architecture GptOssForCausalLM"):
        build_stages(launch, target, made_for("GptOssForCausalLM"))


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
async def test_no_bit_changes_with_the_handoff_a_resume_or_the_cache(model, tmp_path, method):
    write(method, model, tmp_path, draft_vocab_size=240)
    start = random_prompt(16)  # the prompts part right after a page
    requests = [
        {"prompt": start + random_prompt(4 + seed, seed), "max_tokens": 60, "seed": seed, "temperature": 2.0}
        for seed in range(5)
    ]

    async def run(serve, **settings):
        async with serve(model, speculation=speculation(method, tmp_path), **settings) as pair:
            drafts = {}

            def record(sequence, length, block):
                values = torch.cat([*block.logits, block.confidence])
                assert values.isfinite().all()
                drafts[sequence.request.sampling.seed, length] = values.tolist(), block.tokens.tolist()

            intercept_drafts(pair.decode.worker, record)
            replies = await pair.generate_all(requests)
            assert await pair.decode.metric("spec_accepted_tokens_total") > 20
            return (replies, drafts), await pair.decode.metric("retractions_total")

    expected, _ = await run(colocated)
    async with colocated(model) as plain:
        assert await plain.generate_all(requests) == expected[0]
    roles = {"prefill": {"max_batch_tokens": 7, "prefix_cache": True}, "decode": {"kv_cache_tokens": 208}}
    found, retractions = await run(disaggregated, **roles)
    assert found == expected
    assert retractions >= 2
    assert any(fill.cached_tokens for reply in found[0] for fill in reply.fills)


@pytest.mark.parametrize(
    ("method", "change", "cause"),
    [
        (
            "eagle3",
            {"speculators_model_type": "dflash"},
            "method is eagle3, but the draft in .* needs dflash",
        ),
        ("eagle3", {"speculators_model_type": "peagle"}, "is no eagle3 draft"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, r"taps layers \[1, 2, 9\]"),
        ("eagle3", {"target_hidden_size": 128}, "expects hidden size 128"),
        ("eagle3", {"fc_norm": False}, "fc_norm.0.weight .* has no place"),
        ("dflash", {"block_size": STEPS}, "proposes at most 3"),
        ("dflash", {"mask_token_id": None}, "mask_token_id"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(model, tmp_path, method, change, cause):
    write(method, model, tmp_path, **EAGLE3_1 if method == "eagle3" else {})
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=cause):
        load(method, model, tmp_path)
