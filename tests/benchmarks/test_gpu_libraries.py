"""The comparison with libraries, as far as a CPU can run it."""

import numpy as np
import pytest

from benchmarks.gpu.libraries import timing
from benchmarks.gpu.libraries.__main__ import table
from benchmarks.gpu.libraries.problem import OWN, Size
from benchmarks.gpu.libraries.timing import Timed

PROBLEMS = timing.problems(tiny=True)


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_probe_has_the_same_inputs_at_every_size(name, monkeypatch):
    monkeypatch.setattr(timing.timeit, "repeat", lambda *_, **__: [1.0])
    timing.prepare(name, OWN, tiny=True)
    first, *others = (each.probe for each in timing.measure())
    assert np.isfinite(first).all() and first.any()
    assert others and all(np.array_equal(first, each) for each in others)


def test_the_table_shows_changed_bits_and_other_work():
    def timed(*values):
        return [Timed(20.0, np.full(4, value, np.float32)) for value in values]

    own = [each._replace(microseconds=10.0) for each in timed(1, 1)]
    results = {OWN: own, "a": timed(1, 1.01), "b": timed(np.nan, np.nan), "c": "not installed: c"}
    assert list(table("product", (Size(1), Size(2, 8)), results)) == [
        "| product | 1 | 2 x 8 | same bits | difference |",
        "|---|---|---|---|---|",
        "| pdserve | 10.0 | 10.0 | yes |  |",
        "| a | 20.0 (2.00) | 20.0 (2.00) | no | 1.0e-02 |",
        "| b | 20.0 (2.00) | 20.0 (2.00) | yes | nan: not the same work |",
        "| c | not installed: c |",
    ]
