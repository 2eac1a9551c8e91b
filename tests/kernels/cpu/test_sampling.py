import pytest
import torch
from scipy import stats
from torch.testing import assert_close
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from pdserve_kernels.reference.sampling import gumbel_noise, splitmix64
from tests.kernels.cases import ints, sampling_rows, strided

DRAWS = 10_000
SIGNIFICANCE = 1e-3  # the draws are seeded, so a test that passes once passes always


def exact_probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    scores = TemperatureLogitsWarper(temperature)(None, logits[None].double())
    for warper in (TopKLogitsWarper(top_k or len(logits)), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    return scores.softmax(1)[0]


def assert_distributed(tokens, probabilities):
    counts, possible = tokens.bincount(minlength=len(probabilities)), probabilities > 0
    assert counts[~possible].sum() == 0
    assert stats.chisquare(counts[possible], probabilities[possible] * len(tokens)).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.7, "top_p": 0.9},
        {"temperature": 1.5, "top_k": 7},
        {"min_p": 0.2},
        {"temperature": 2.0, "top_k": 20, "top_p": 0.6, "min_p": 0.4},
    ],
    ids=str,
)
def test_distribution(sampler, settings):
    logits = torch.randn(37)
    tokens = sampler.sample(logits.expand(DRAWS, -1), sampling_rows(DRAWS, **settings))
    assert_distributed(tokens, exact_probabilities(logits, **settings))


@pytest.mark.parametrize(("seed_step", "position_step"), [(1, 0), (0, 1), (1, -1), (2**32, 0), (-(2**63), 0)])
def test_neighbouring_draws_are_independent(sampler, seed_step, position_step):
    logits, positions = torch.randn(5) / 2, torch.arange(1, 2 * DRAWS, 2)
    first, second = (
        sampler.sample(logits.expand(DRAWS, -1), sampling_rows(DRAWS, seed=seed, position=position))
        for seed, position in [(7, positions), (7 + seed_step, positions + position_step)]
    )
    probabilities = exact_probabilities(logits)
    assert_distributed(first * 5 + second, probabilities.outer(probabilities).flatten())


def test_a_long_tail_gets_its_share(make_ops):
    logits = torch.full((49152,), -13.0)
    logits[0] = 0
    tokens = make_ops(None, torch.float32).sample(logits.expand(3000, -1), sampling_rows(3000))
    head = exact_probabilities(logits)[0]
    assert_distributed((tokens > 0).int(), torch.stack([head, 1 - head]))


def test_the_generator_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423, 4593380528125082431]
    assert [bits % 2**64 for bits in splitmix64(torch.tensor(1234567), torch.arange(4)).tolist()] == published


def test_the_noise_is_gumbel():
    noise = gumbel_noise(torch.tensor(0), torch.tensor(0), torch.arange(200_000))
    assert stats.kstest(noise, stats.gumbel_r.cdf).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("columns", [1, 19, 1003])
def test_native_draws_the_reference_tokens(make_ops, isa, columns):
    def pick(*choices):
        return torch.tensor(choices)[torch.randint(len(choices), (300,))]

    logits = strided(300, columns)
    logits[::2] = logits[::2].round()  # ties at every cut
    logits[::3, ::4] = -torch.inf
    rows = sampling_rows(
        300,
        temperature=pick(0, 1e-40, 0.3, 0.7, 1, 2),
        top_k=pick(0, 0, 1, 5, 900, 2**31 - 1),
        top_p=pick(1, 1, 0.913, 0.317, 1e-9, 0),
        min_p=pick(0, 0, 0, 0.05, 1),
        seed=torch.randint(-(2**63), 2**63 - 1, (300,)),
        position=torch.randint(2**31, (300,)),
    )
    native, reference = make_ops(isa, torch.float32), make_ops("reference", torch.float32)
    for ids in (None, torch.arange(columns, dtype=torch.int32) * 3):
        expected = reference.sample(logits, rows, token_ids=ids)
        assert torch.equal(native.sample(logits, rows, token_ids=ids), expected)


def test_a_reduced_vocabulary_shares_the_noise(sampler):
    logits, ids, rows = torch.randn(200, 50), ints([1, 8, 9, 30, 49]), sampling_rows(200)
    masked = torch.full_like(logits, -torch.inf)
    masked[:, ids] = logits[:, ids]
    assert torch.equal(sampler.sample(logits[:, ids], rows, token_ids=ids), sampler.sample(masked, rows))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"temperature": 0}, {3}), ({"top_k": 2}, {3, 20}), ({"top_p": 0.6}, {3, 20, 21})],
)
def test_of_equal_logits_the_lower_column_is_kept(sampler, settings, expected):
    logits = torch.full((100, 40), -30.0)
    logits[:, [3, 20, 21, 39]] = 1
    assert set(sampler.sample(logits, sampling_rows(100, **settings)).tolist()) == expected


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 3, "top_p": 0.5, "min_p": 0.1}])
def test_broken_logits_still_give_a_token(sampler, settings):
    logits = torch.tensor([torch.nan, -torch.inf, torch.nan, 0])[:, None].repeat(1, 21)
    logits[2, 18] = -5
    logits[3, [7, 19]] = torch.inf
    assert sampler.sample(logits, sampling_rows(4, **settings)).tolist() == [0, 0, 18, 7]


@pytest.mark.parametrize(("columns", "top"), [(49152, 20), (37, 0), (37, 5), (3, 5)])
def test_logprobs(sampler, columns, top):
    logits, tokens = strided(3, columns).mul_(4), torch.randint(columns, (3,), dtype=torch.int32)
    logits[0, 1] = -torch.inf
    exact = logits.double().log_softmax(1).float()
    order = logits.argsort(dim=1, descending=True, stable=True)[:, :top]
    chosen, ids, values = sampler.logprobs(logits, tokens, top)
    assert_close(chosen, exact[torch.arange(3), tokens], atol=2e-6, rtol=2e-7)
    assert_close(ids, order.int())
    assert_close(values, exact.gather(1, order), atol=2e-6, rtol=2e-7)
