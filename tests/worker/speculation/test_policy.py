import itertools
import math
import random

import pytest

from pdserve_worker.sequence import Sequence
from pdserve_worker.speculation.interface import Proposal
from pdserve_worker.speculation.ngram import continuation, with_repeats
from pdserve_worker.speculation.policy import AdaptivePolicy, StepCosts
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
    assert rate(proposals, AdaptivePolicy({2: COSTS}).lengths(proposals, 2)) == pytest.approx(best)


def drafting_share(policy, sequences, confidence, threads=2):
    drafted = 0
    for _ in range(640):
        if policy.should_draft(sequences, threads):
            policy.lengths([proposal(*[confidence] * 5)] * sequences, threads)
            drafted += 1
    return drafted / 640


def test_drafting_stops_under_load_and_starts_again():
    policy = AdaptivePolicy({2: COSTS})
    assert drafting_share(policy, 1, 0.6) == 1
    assert 0 < drafting_share(policy, 16, 0.6) < 0.03
    assert drafting_share(policy, 1, 0.6) == 1


def test_a_draft_that_gets_better_is_noticed():
    policy = AdaptivePolicy({2: COSTS})
    assert drafting_share(policy, 2, 0.01) < 0.03
    assert drafting_share(policy, 2, 0.9) > 0.4


def test_the_costs_are_those_of_the_steps_thread_count():
    compute_bound = StepCosts(verify=[5.0 * rows for rows in range(200)], draft=COSTS.draft)
    policy, proposals = AdaptivePolicy({1: compute_bound, 8: COSTS}), [proposal(*[0.6] * 5)]
    assert (policy.lengths(proposals, 1), policy.lengths(proposals, 7)) == ([0], [5])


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
        continuation(sequence, 4)
        sequence.tokens.append(token)
    assert continuation(sequence, 4).tokens == expected


@pytest.mark.parametrize(
    ("tokens", "confidence", "expected", "draft_runs"),
    [
        ([1, 2, 3, 4], 0.1, [0, 0], True),
        ([1, 2, 3, 4, 1, 2], 0.1, [3, 4], True),
        ([1, 2, 3, 4, 1, 2], 0.9, [0, 0], True),
        ([1, 2, 3, 4, 5, 6, 7, 1, 2, 3, 4, 5], 0.9, [6, 7], False),
    ],
)
def test_a_repeat_replaces_a_draft_that_promises_less(tokens, confidence, expected, draft_runs):
    calls = []

    def draft(sequences):
        calls.append(sequences)
        return [proposal(confidence, confidence)]

    (chosen,) = with_repeats(draft, 2)([Sequence(make_request(tokens))])
    assert (chosen.tokens, bool(calls)) == (expected, draft_runs)
