from types import SimpleNamespace

import pytest
import torch
from scipy.stats import chisquare
from transformers import generation

from pdserve_api.layout import Component, StateLayout
from pdserve_kernels.select import load_ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.engine.engine import Engine
from pdserve_worker.runner.sampler import read_logprobs
from pdserve_worker.sequence import Guess, Sample, Sequence, Step
from pdserve_worker.speculation.interface import Draft
from tests.support.workers import make_request

VOCABULARY = 32
LOGITS = torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(0)) * 1.5
PROMPT, EMITTED, DRAFTED = [1, 2, 3, 3, 7], [4, 4, 9], (9, 4, 20)


def sample(sequences):
    """Returns what each samples after `DRAFTED`, from a model whose logits are always `LOGITS`."""
    ops = load_ops("native", torch.device("cpu"), torch.float32)
    sizes = {"vocab_size": VOCABULARY, "max_context": 16, "head": ops.pack(LOGITS[:, None])}
    model = SimpleNamespace(
        forward=lambda token_ids, *_: (torch.ones(len(token_ids), 1), []), tails=lambda *_: (), **sizes
    )
    layout = StateLayout(
        page_size=16, components=(Component(name="keys", layer=0, width=4, row_format="float32"),)
    )
    engine = Engine(model, Draft(len(DRAFTED)), ops, Pool(layout, 1, ops.device, len(sequences)), 16, "off")
    for slot, sequence in enumerate(sequences):
        sequence.slot, sequence.pages = slot, [0]
    guess = Guess(len(DRAFTED), len(PROMPT + EMITTED), list(DRAFTED))
    (work,) = engine.codec.encode(Step(sequences, guesses=dict.fromkeys(sequences, guess))).works
    engine.launch(work, 1)
    results = engine.sampler.sample(work.samples, work.top)[len(DRAFTED) :: 1 + len(DRAFTED)].numpy()
    return [
        Sample(row[0], None if (top := each.request.logprobs) is None else read_logprobs(row[None], top)[0])
        for each, row in zip(sequences, results, strict=True)
    ]


def draw(**settings):
    return Sequence(make_request(PROMPT, emitted=EMITTED, **settings))


def exact_probabilities(
    temperature=1.0,
    top_k=VOCABULARY,
    top_p=1.0,
    min_p=0.0,
    repetition_penalty=1.0,
    presence_penalty=0.0,
    frequency_penalty=0.0,
    logit_bias=None,
):
    output = [*EMITTED, *DRAFTED]
    history, scores = torch.tensor([PROMPT + output]), LOGITS[None].double()
    if logit_bias:
        biases = [[[token], bias] for token, bias in logit_bias.items()]
        scores = generation.SequenceBiasLogitsProcessor(biases)(history, scores)
    scores = generation.RepetitionPenaltyLogitsProcessor(repetition_penalty)(history, scores)
    counts = torch.tensor(output).bincount(minlength=VOCABULARY)
    scores = scores - counts * frequency_penalty - (counts > 0) * presence_penalty  # OpenAI's formula
    warpers = [
        generation.TemperatureLogitsWarper(temperature),
        generation.TopKLogitsWarper(top_k),
        generation.TopPLogitsWarper(top_p),
        generation.MinPLogitsWarper(min_p),
    ]
    return generation.LogitsProcessorList(warpers)(history, scores).softmax(-1)[0]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.7, "top_p": 0.9},
        {"temperature": 1.5, "top_k": 12, "min_p": 0.2},
        {"repetition_penalty": 1.8},
        {"presence_penalty": 0.6, "frequency_penalty": -0.5},
        {"logit_bias": {3: 2.5, 5: -1.0, 9: 2.0}, "repetition_penalty": 1.3, "top_k": 20, "top_p": 0.95},
    ],
)
def test_the_distribution_passes_a_chi_squared_test(settings):
    count, probabilities = 6000, exact_probabilities(**settings)
    samples = sample([draw(seed=seed, logprobs=None, **settings) for seed in range(count)])
    observed = torch.tensor([each.token for each in samples]).bincount(minlength=VOCABULARY).double()
    possible = probabilities > 0
    assert not observed[~possible].any()
    assert chisquare(observed[possible], count * probabilities[possible]).pvalue > 1e-3
    if settings:  # the test has the power to notice that a setting was ignored
        assert chisquare(observed, count * exact_probabilities()).pvalue < 1e-9


def test_logprobs_are_the_models_own_and_as_many_as_each_request_asks():
    forced, plain, silent = sample(
        [draw(logit_bias={5: 100.0}, logprobs=4), draw(temperature=0, logprobs=0), draw(logprobs=None)]
    )
    expected = LOGITS.log_softmax(-1)
    assert forced.token == 5
    assert forced.logprobs.chosen == pytest.approx(expected[5].item(), abs=1e-6)
    assert forced.logprobs.top_ids == expected.topk(4).indices.tolist()
    assert forced.logprobs.top_values == pytest.approx(expected.topk(4).values.tolist(), abs=1e-6)
    assert (plain.token, plain.logprobs.top_ids) == (LOGITS.argmax(), [])
    assert silent.logprobs is None


def test_extreme_settings_take_the_best_token():
    draws = [draw(temperature=1e-40), draw(top_p=1e-30), draw(min_p=1.0, top_k=2**40, seed=2**64 - 1)]
    assert {each.token for each in sample(draws)} == {LOGITS.argmax().item()}


def test_choices_of_one_seed_differ():
    assert len({each.token for each in sample([draw(choice=choice) for choice in range(20)])}) > 3
