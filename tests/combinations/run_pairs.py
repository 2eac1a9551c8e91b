"""Every pair of features meets: `make test ARGS=tests/combinations/run_pairs.py`.

PDSERVE_TEST_SEED draws other combinations.
"""

import os

import pytest

from pdserve_api import RULES
from tests.combinations.check import check
from tests.combinations.features import SEED, covering, every_pair, plainest_with, refusals

COMBINATIONS = list(covering(int(os.environ.get("PDSERVE_TEST_SEED", SEED))))


def test_each_pair_is_served_or_refused_by_a_rule():
    served, known = set().union(*(each.pairs for each in COMBINATIONS)), {rule.id for rule in RULES}
    for pair in set(every_pair()) - served:
        broken = list(map(refusals, plainest_with(pair)))
        assert broken and all(rules and set(rules) <= known | {"text-only"} for rules in broken), pair


@pytest.mark.parametrize("combination", COMBINATIONS, ids=str)
async def test_a_combination_gives_the_bits_of_its_reference(combination, tmp_path):
    await check(combination, tmp_path)
