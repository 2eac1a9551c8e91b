"""Long contexts decode in turns, but only where that shortens another's step."""

from collections import Counter

import pytest

from pdserve_worker.cache.allocator import PageAllocator
from pdserve_worker.scheduling.decode import DecodeScheduler
from pdserve_worker.sequence import Limits
from tests.worker.scheduling.test_scheduling import PAGE
from tests.worker.scheduling.test_shares import choices, step

TURN = 1000


def batches(*sequences, steps=20):
    limits = Limits(tokens=4000 * PAGE, chunk_tokens=8, running=64, lookahead=0)
    scheduler = DecodeScheduler(PageAllocator(4000, PAGE), limits, TURN)
    return [step(scheduler, *sequences), *(step(scheduler) for _ in range(steps - 1))]


def singles(count, prompt, **fields):
    return [each for _ in range(count) for each in choices(1, prompt, **fields)]


@pytest.mark.parametrize(
    "heavy",
    [
        lambda: choices(20, 200),
        lambda: choices(10, 200) + choices(10, 200),
        lambda: singles(20, 200, user="bob"),
        lambda: [each for user in range(20) for each in singles(1, 200, tenant="bob", user=str(user))],
    ],
    ids=["a request", "two requests", "a client", "a tenant"],
)
def test_heavy_owners_take_equal_turns_and_the_light_one_is_in_every_step(heavy):
    (light,), heavy = choices(1), heavy()
    found = batches(*heavy, light)
    assert all(light in batch for batch in found)
    assert all(TURN - 250 < sum(200 for each in batch - {light}) <= TURN for batch in found)
    turns = Counter(each for batch in found for each in batch - {light})
    rotating = sorted(turns[each] for each in heavy if turns[each] < len(found))
    assert len(rotating) >= 18
    assert 0 < rotating[-1] - 1 <= rotating[0]


@pytest.mark.parametrize(
    "sequences",
    [
        lambda: choices(20, 200),
        lambda: choices(10, 200, tenant="ada") + choices(10, 200, tenant="bob"),
        lambda: singles(20, 200) + choices(1),
        lambda: choices(20, 200, tenant="ada", tenant_priority=1) + choices(1, tenant="bob"),
        lambda: choices(1, 2 * TURN) + choices(1),
    ],
    ids=["alone", "all heavy", "one client's requests", "a higher priority", "one sequence"],
)
def test_nobody_rests_where_nobody_is_owed_a_shorter_step(sequences):
    sequences = sequences()
    assert all(batch == set(sequences) for batch in batches(*sequences, steps=3))


def test_a_heavy_tenants_own_short_stream_is_in_every_step_too():
    short = choices(1, tenant="ada") + choices(1, tenant="bob")
    found = batches(*choices(20, 200, tenant="bob"), *short)
    assert all(batch >= set(short) and len(batch) <= 7 for batch in found)
