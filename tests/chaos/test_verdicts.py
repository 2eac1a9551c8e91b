"""`make chaos` runs outside CI. These show that its checks can fail."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.chaos.faults import own_process
from tests.chaos.load import Choice, Stream, difference
from tests.chaos.resources import MOMENTS, growth, not_returned

WHOLE = Choice("abc", [1, 2, 3], [-0.1, -0.2, -0.3], "stop")
START = Choice("ab", [1, 2], [-0.1, -0.2])


@pytest.mark.parametrize(
    ("stream", "verdict"),
    [
        (Stream({0: replace(WHOLE)}), None),
        (Stream({0: START}, cancelled=True), None),
        (Stream(cancelled=True), None),
        (Stream({0: START}), "tokens differ at 2"),
        (Stream({0: replace(START, tokens=[1, 1])}, cancelled=True), "tokens differ at 1"),
        (Stream({0: replace(WHOLE, tokens=[1, 2, 3, 3])}), "tokens differ at 3"),
        (Stream({0: replace(WHOLE, logprobs=[-0.1, -0.2, -0.30000001])}), "logprobs differ at 2"),
        (Stream({0: replace(WHOLE, text="abd")}), "text differ at 2"),
        (Stream({0: replace(WHOLE, finish=None)}), "it ended with None"),
        (Stream(), "it has choices []"),
        (Stream({0: WHOLE}, error="status 503"), "status 503"),
    ],
)
def test_a_stream_must_equal_its_undisturbed_run(stream, verdict):
    found = difference(stream, Stream({0: WHOLE}))
    assert found is None if verdict is None else found.startswith(verdict)


def test_a_leak_is_told_from_warming_up_and_from_peaks():
    flat = [100] * 20 + [400, 400, 900, 400] * 20
    leaking = [400 + second / 2 for second in range(100)]
    assert growth({("flat", "MiB resident"): flat, ("leaking", "MiB resident"): leaking}) == [
        "leaking grew from 418 to 444 MiB resident"
    ]


@pytest.mark.parametrize(
    ("sizes", "verdicts"),
    [
        ((600, 60_000, 60_190, 600), []),
        ((600, 60_000, 60_512, 600), ["60,512 MiB on the GPUs are in use after the faults"]),
        ((600, 60_000, 59_000, 728), ["728 MiB on the GPUs are in use after the end"]),
    ],
)
def test_memory_must_return_to_where_it_began(sizes, verdicts):
    memory = {moment: {"MiB on the GPUs": size} for moment, size in zip(MOMENTS, sizes, strict=True)}
    assert [each.partition(", and")[0] for each in not_returned(memory, workers=3)] == verdicts


def test_only_a_child_of_its_own_deployment_can_be_signalled():
    with pytest.raises(RuntimeError, match="not a worker of this run"):
        own_process(SimpleNamespace(process=SimpleNamespace(pid=os.getpid())), os.getpid())
