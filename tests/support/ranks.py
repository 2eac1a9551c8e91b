"""Checks that workers of many ranks answer as one rank does."""

import pytest

from tests.support.workers import random_prompt

# Prompts that end on and beside page and chunk boundaries, and enough of them to share steps.
REQUESTS = [
    {
        "prompt": random_prompt(length, length),
        "max_tokens": 12,
        "seed": length,
        "temperature": 0.8 * (length % 2),
    }
    for length in (1, 16, 33, 70, 131)
]


def assert_alike(replies, expected):
    """The same tokens, and logprobs within 1e-4: ranks add in another order than one rank does."""
    assert [reply.returned for reply in replies] == [None] * len(expected)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
    found, wanted = (
        [value for reply in side for each in reply.logprobs for value in (each.chosen, *each.top_values)]
        for side in (replies, expected)
    )
    assert wanted
    assert found == pytest.approx(wanted, abs=1e-4)
