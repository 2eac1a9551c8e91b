"""A few of the combinations that `run_pairs.py` has. They have C kernels and few ranks, and so are quick."""

import itertools

import pytest

from pdserve_api.families import traits_of
from tests.combinations.check import check
from tests.combinations.features import covering

_QUICK = (each for each in covering() if traits_of(each.family).int8 and each.ranks in ("1", "pp"))
SAMPLE = list(itertools.islice(_QUICK, 4))


@pytest.mark.parametrize("combination", SAMPLE, ids=str)
async def test_a_combination_gives_the_bits_of_its_reference(combination, tmp_path):
    await check(combination, tmp_path)
