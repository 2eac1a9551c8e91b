"""Our two DSpark models, for training and for serving, against the speculators package's own."""

import json
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from speculators import SpeculatorModel, SpeculatorModelConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from pdserve_api.hub import fetch_checkpoint
from pdserve_tools.training.backbone import Backbone, Rows
from pdserve_tools.training.evaluation import Calibration
from pdserve_tools.training.export import export_draft
from pdserve_tools.training.output import Output
from pdserve_tools.training.pipeline import build_model
from pdserve_tools.training.plan import make_plan
from pdserve_tools.training.trainer import Trainer
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.speculation.dspark.config import read_dspark_config
from pdserve_worker.speculation.dspark.heads import Heads
from tests.support.checkpoints import write_tiny_draft, write_tiny_model
from tests.support.drafts import draft_block
from tests.support.workers import random_prompt
from tests.tools.training.runs import prefilled, serving_worker

SHIPPED = Path(__file__).parents[3] / "examples/drafts/smollm2-135m"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def sliding(*layer_types):
    return {"layer_types": list(layer_types), "sliding_window": 7, "use_sliding_window": True}


VARIANTS = {
    "whole vocabulary": {},
    "reduced vocabulary": {"vocab_size": 200},
    "causal window": {"layers": sliding("sliding_attention", "sliding_attention")},
    "non-causal window": {
        "layers": sliding("sliding_attention", "sliding_attention"),
        "sliding_window_non_causal": True,
    },
    "mixed layers": {"layers": sliding("full_attention", "sliding_attention"), "vocab_size": 200},
    "masks alone predict": {"sample_from_anchor": False, "vocab_size": 200},
}


class Expected(NamedTuple):
    """Each is `[anchors, block size, ...]`."""

    hidden: torch.Tensor
    base_logits: torch.Tensor
    logits: torch.Tensor
    confidence_logits: torch.Tensor


class Oracle:
    def __init__(self, model, draft):
        config = SpeculatorModelConfig.from_pretrained(draft)
        config.transformer_layer_config._attn_implementation = "eager"  # the default needs a compiler
        self.draft = SpeculatorModel.from_pretrained(draft, config=config, dtype=torch.float32).eval()
        self._target = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).model
        self._target.norm = torch.nn.Identity()  # so that the last hidden state is a tap like the others

    @torch.no_grad()
    def taps(self, tokens):
        states = self._target(tokens[None], output_hidden_states=True).hidden_states
        return torch.cat([states[index][0] for index in self.draft.target_layer_ids], dim=1)

    @torch.no_grad()
    def __call__(self, tokens, taps, anchors):
        """Its forward pass returns only a loss, so the logits are taken on their way there."""
        seen = {}
        with (
            self.draft.lm_head.register_forward_hook(lambda _, x, y: seen.update(hidden=x[0], base=y)),
            mock.patch("speculators.models.dspark.core.compute_metrics", return_value=(0, {})) as metrics,
        ):
            self.draft(
                hidden_states=taps[None],
                input_ids=tokens[None],
                loss_mask=torch.isin(torch.arange(len(tokens)), anchors)[None],
                verifier_last_hidden_states=torch.zeros(1, len(tokens), self.draft.hidden_size),
                document_ids=torch.zeros(1, len(tokens), dtype=torch.long),
                max_anchors=len(anchors),
            )
        logits, _, confidence = metrics.call_args.args[:3]
        parts = seen["hidden"], seen["base"], logits, confidence
        return Expected(*(part[0].unflatten(0, (len(anchors), -1)) for part in parts))


def assert_close(found, expected, tolerance=2e-4):
    assert expected.std() > 0.01
    torch.testing.assert_close(found, expected, atol=tolerance * float(expected.abs().max()), rtol=0)


def check_serving(oracle, model, draft, prompt):
    first = 0 if oracle.draft.config.sample_from_anchor else 1
    worker = serving_worker(model, draft, block_size=oracle.draft.block_size - first)
    sequence = prefilled(worker, prompt, temperature=0)
    base_logits, compute = [], Heads.base_logits

    def spy(heads, hidden):
        base_logits.append(compute(heads, hidden))
        return base_logits[-1]

    with mock.patch.object(Heads, "base_logits", spy):
        block = draft_block(worker, sequence)
    proposals = block.tokens.long()

    tokens = torch.tensor([*sequence.tokens, *proposals, 0])
    expected = oracle(tokens, oracle.taps(tokens), torch.tensor([len(prompt)]))
    assert_close(base_logits[-1], expected.base_logits[0])
    assert_close(torch.cat(block.logits), expected.logits[0, first:])
    assert_close(block.confidence.logit(), expected.confidence_logits[0, first:])
    best = expected.logits[0, first:].argmax(1)
    assert (
        proposals.tolist() == (best if oracle.draft.d2t is None else best + oracle.draft.d2t[best]).tolist()
    )


@torch.no_grad()
def check_training_backbone(oracle, draft, tokens, anchors):
    config = read_dspark_config(Checkpoint(draft))
    tensors = {name: value.float() for name, value in load_file(draft / "model.safetensors").items()}
    backbone = Backbone(
        config.layers, len(tokens), causal_windows=not config.settings.sliding_window_non_causal
    )
    backbone.load_state_dict({name: tensors[name] for name in backbone.state_dict()})
    taps, rows = oracle.taps(tokens), Rows.of_blocks(anchors, torch.ones(len(anchors), 5, dtype=torch.bool))
    inputs = tokens[rows.positions].where(rows.offsets == 0, config.settings.mask_token_id)
    hidden = backbone(oracle.draft.embed_tokens(inputs), taps @ tensors["fc.weight"].T, rows)
    assert_close(hidden, oracle(tokens, taps, anchors).hidden.flatten(0, 1))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(params=VARIANTS.values(), ids=VARIANTS)
def draft(request, model, tmp_path):
    speculation = {
        "algorithm": "dspark",
        "default_proposal_method": "greedy",
        "proposal_methods": [{"proposal_type": "greedy"}],
        "verifier": {"name_or_path": str(model), "architectures": ["LlamaForCausalLM"]},
    }
    return write_tiny_draft(
        tmp_path, speculators_config=speculation, **{"sample_from_anchor": True} | request.param
    )


@pytest.mark.parametrize("prompt_length", [3, 41])
def test_the_serving_draft(model, draft, prompt_length):
    check_serving(Oracle(model, draft), model, draft, random_prompt(prompt_length))


def test_the_training_backbone(model, draft):
    check_training_backbone(Oracle(model, draft), draft, torch.tensor(random_prompt(90)), torch.arange(2, 80))


def test_the_trained_model_is_the_one_that_it_exports(trained, tmp_path):
    plan = make_plan(trained.options)
    model = build_model(plan)
    Trainer(model, [], None).restore(trained.options.work / "checkpoint.safetensors")
    export_draft(
        Output(tmp_path, plan.target.checkpoint),
        model,
        plan.target,
        Calibration(slope=0.5, offset=-1.0, error=0),
    )
    oracle = Oracle(trained.options.model, tmp_path)
    tokens, anchors = torch.tensor(random_prompt(60)), torch.arange(10, 50)
    taps = oracle.taps(tokens)
    # Training cuts blocks short, which must not change the rows that remain.
    kept = torch.arange(5) <= (anchors % 5)[:, None]
    with torch.no_grad():
        found = model(tokens, taps, Rows.of_blocks(anchors, kept))
        logits = model.logits(found)

    def compare(tolerance):
        expected = oracle(tokens, taps, anchors)
        assert_close(found.hidden @ model.spaces.head.T, expected.base_logits[kept], tolerance)
        assert_close(logits, expected.logits[kept], tolerance)
        assert_close(0.5 * found.confidence_logits - 1, expected.confidence_logits[kept], tolerance)

    compare(tolerance=0.05)  # as written, in bfloat16
    assert not oracle.draft.load_state_dict(model.tensors(0.5, -1.0), strict=False).unexpected_keys
    compare(tolerance=2e-4)


def test_a_trained_draft_is_served(trained):
    model, draft = trained.options.model, trained.options.output
    check_serving(Oracle(model, draft), model, draft, random_prompt(30))


@pytest.mark.slow
def test_the_shipped_draft():
    assert (SHIPPED / "model.safetensors").stat().st_size <= 40_000_000
    model = fetch_checkpoint(SMOLLM2)
    oracle = Oracle(model, SHIPPED)
    text = " ".join(f"Line {number} of the list is about {number * number}." for number in range(44))
    prompt = AutoTokenizer.from_pretrained(model).encode(text)
    window = json.loads((SHIPPED / "config.json").read_text())["transformer_layer_config"]["sliding_window"]
    assert len(prompt) > window + 10
    check_serving(oracle, model, SHIPPED, prompt)
    check_training_backbone(oracle, SHIPPED, torch.tensor(prompt), torch.arange(5, len(prompt) - 5, 13))
