import itertools
import math
import random

import pytest

from pdserve_worker.engine.calibration import cost_curve
from pdserve_worker.sequence import Limits, Sequence
from pdserve_worker.speculation.interface import Proposal
from pdserve_worker.speculation.ngram import continuation
from pdserve_worker.speculation.policy import AdaptivePolicy, Load, StepCosts
from pdserve_worker.speculation.speculator import Speculator
from tests.support.workers import make_request

# Up to 6 rows cost as much as one, as when a step waits for memory; then each row costs its arithmetic.
COSTS = StepCosts(
    verify=[max(10.0, 1.7 * rows) for rows in range(200)], draft=[1 + 0.5 * count for count in range(33)]
)


def proposal(*confidence):
    return Proposal([0] * len(confidence), list(confidence))


def rate(proposals, lengths):
    survivals = [
        math.prod(item.confidence[: kept + 1])
        for item, length in zip(proposals, lengths, strict=True)
        for kept in range(length)
    ]
    count = len(proposals)
    return (count + sum(survivals)) / (COSTS.draft[count] + COSTS.verify[count + sum(lengths)])


@pytest.mark.parametrize("seed", range(20))
def test_lengths_are_the_best_of_all_that_could_be_chosen(seed):
    rng = random.Random(seed)
    proposals = [proposal(*(rng.random() ** 0.3 for _ in range(rng.randint(0, 5)))) for _ in range(4)]
    choices = itertools.product(*(range(len(item.tokens) + 1) for item in proposals))
    best = max(rate(proposals, lengths) for lengths in choices)
    policy = AdaptivePolicy({2: COSTS})
    survivals = [policy.drafts.survival(item.confidence) for item in proposals]
    assert rate(proposals, policy.lengths(survivals, Load(4, 0, 2), drafted=4)) == pytest.approx(best)


def simulate(policy, costs, load, confidence, truth=None, steps=2000):
    """Returns the share of steps that draft, and tokens per second. Drafts are right with chance `truth`."""
    rng, count, drafted, tokens, seconds = random.Random(0), load.sequences, 0, 0.0, 0.0
    truth = confidence if truth is None else truth
    for _ in range(steps):
        lengths = []
        if policy.should_draft(load):
            lengths = policy.lengths([policy.drafts.survival([confidence] * 5)] * count, load, drafted=count)
            for _ in range(min(count, 16)):
                policy.drafts.observe(proposal(*[confidence] * 5), [int(rng.random() >= truth)])
            drafted += 1
        tokens += count + sum(truth**kept for length in lengths for kept in range(1, length + 1))
        seconds += costs.of_verifying(load, sum(lengths)) + costs.of_drafting(load, len(lengths))
    return drafted / steps, tokens / seconds


def test_probes_that_change_nothing_become_rare():
    policy, load = AdaptivePolicy({2: COSTS}), Load(16, 0, 2)
    simulate(policy, COSTS, load, 0.6)
    share = simulate(policy, COSTS, load, 0.6, steps=10_000)[0]
    assert share * COSTS.of_drafting(load, 16) / COSTS.of_verifying(load, 0) == pytest.approx(0.001, rel=0.2)


def test_drafting_stops_under_load_and_starts_again():
    policy = AdaptivePolicy({2: COSTS})
    assert simulate(policy, COSTS, Load(1, 0, 2), 0.6)[0] == 1
    assert 0 < simulate(policy, COSTS, Load(16, 0, 2), 0.6)[0] < 0.03
    assert simulate(policy, COSTS, Load(1, 0, 2), 0.6)[0] == 1


def test_drafting_starts_again_once_contexts_are_long_enough_to_pay_for_it():
    policy = AdaptivePolicy({2: (costs := StepCosts(COSTS.verify, COSTS.draft, key=0.01))})
    assert simulate(policy, costs, Load(16, 100, 2), 0.6)[0] < 0.03
    assert simulate(policy, costs, Load(16, 30_000, 2), 0.6, steps=20)[0] == 1


def test_a_draft_that_gets_better_is_noticed():
    policy = AdaptivePolicy({2: COSTS})
    assert simulate(policy, COSTS, Load(2, 0, 2), 0.01)[0] < 0.04
    assert simulate(policy, COSTS, Load(2, 0, 2), 0.9)[0] > 0.4


@pytest.mark.parametrize(("confidence", "truth"), [(0.8, 0.8), (0.5, 0.0), (0.9, 0.3), (0.3, 0.9)])
@pytest.mark.parametrize(("sequences", "context"), [(1, 100), (1, 8000), (4, 2000), (16, 100)])
def test_it_loses_to_neither_off_nor_static_even_if_confidences_lie(sequences, context, confidence, truth):
    costs, load = (
        StepCosts(COSTS.verify, COSTS.draft, 1e-3, 5e-4, 2e-4),
        Load(sequences, sequences * context, 2),
    )
    off = sequences / costs.of_verifying(load, 0)
    seconds = costs.of_verifying(load, 5 * sequences) + costs.of_drafting(load, sequences)
    static = sequences * sum(truth**kept for kept in range(6)) / seconds
    assert simulate(AdaptivePolicy({2: costs}), costs, load, confidence, truth)[1] > 0.97 * max(off, static)


@pytest.mark.parametrize("slow", [{8}, {12}, {8, 12}])
def test_sizes_that_were_timed_in_a_slow_moment_do_not_make_rows_look_free(slow):
    measured = {rows: COSTS.verify[rows] * (1.5 if rows in slow else 1) for rows in (1, 2, 4, 6, 8, 12, 24)}
    assert cost_curve(measured, 48, is_padded=False)[6:] == pytest.approx(COSTS.verify[6:49])


def test_the_costs_are_those_of_the_steps_thread_count():
    compute_bound = StepCosts(verify=[5.0 * rows for rows in range(200)], draft=COSTS.draft)
    policy = AdaptivePolicy({1: compute_bound, 8: COSTS})
    survivals = [policy.drafts.survival([0.6] * 5)]
    assert [policy.lengths(survivals, Load(1, 0, threads), drafted=1) for threads in (1, 7)] == [[0], [5]]


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 1, 2], [3, 4, 5, 6]),
        ([1, 2, 7, 1, 2, 8, 0, 1, 2], [8, 0, 1, 2]),  # the latest match
        ([5, 1, 2, 7, 0, 1, 2, 8, 5, 1, 2], [7, 0, 1, 2]),  # but the longest first
        ([5, 1, 2, 7, 5, 1, 2, 8, 1, 2, 9, 5, 1, 2], [8, 1, 2, 9]),
        ([4, 5, 4, 5], [4, 5, 4, 5]),
        ([1, 2, 3, 4], []),
        ([1], []),
        ([256, 512, 0, 9, 1, 2], []),  # equal bytes that straddle tokens
    ],
)
def test_ngram_continues_the_longest_repeat(tokens, expected):
    sequence = Sequence(make_request(tokens[:1]))
    for token in tokens[1:]:
        continuation(sequence, 4, 100)
        sequence.tokens.append(token)
    assert continuation(sequence, 4, 100).tokens == expected


@pytest.mark.parametrize(
    ("tokens", "confidence", "expected", "draft_runs"),
    [
        ([1, 2, 3, 4], 0.1, [], True),
        ([1, 2, 3, 4, 1, 2], 0.1, [3, 4], True),
        ([1, 2, 3, 4, 1, 2], 0.9, [], True),
        ([1, 2, 3, 4, 5, 6, 7, 1, 2, 3, 4, 5], 0.9, [6, 7], False),
    ],
)
def test_a_repeat_replaces_a_draft_that_promises_less(tokens, confidence, expected, draft_runs):
    """A guess without tokens is the draft model's."""
    speculator = Speculator(2, Limits(tokens=99, chunk_tokens=8, running=1, lookahead=2), has_model=True)
    speculator.policy = AdaptivePolicy({2: COSTS})
    guessing = speculator.begin([Sequence(make_request(tokens))], 2)
    guessing.drafted = [proposal(confidence, confidence) for _ in guessing.drafting]
    (guess,) = speculator.choose(guessing).values()
    assert (guess.tokens, bool(guessing.drafting)) == (expected, draft_runs)


@pytest.mark.parametrize(("row_seconds", "found"), [(0.1, 2), (1.2, 1), (1.5, 0), (20, 0)])
def test_a_step_without_drafts_looks_only_for_repeats_that_would_clearly_pay(row_seconds, found):
    costs = StepCosts([2 + row_seconds * rows for rows in range(9)], draft=[1000] * 3)
    speculator = Speculator(2, Limits(tokens=99, chunk_tokens=8, running=2, lookahead=2), has_model=True)
    speculator.policy = AdaptivePolicy({2: costs})
    speculator.policy.drafts.recent.extend([[0.1, 0.1]] * 8)
    short, long = (Sequence(make_request([*range(9), *range(length)])) for length in (2, 5))
    guessing = speculator.begin([long, short], 2)
    assert not guessing.drafting
    assert list(guessing.repeats) == [long, short][:found]
