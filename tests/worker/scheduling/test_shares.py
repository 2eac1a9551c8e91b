"""Whatever one client or tenant has sent, another gets a slot and a prefill chunk in the next step."""

import random
from collections import Counter

import pytest
from msgspec import structs

from pdserve_worker.cache.allocator import PageAllocator
from pdserve_worker.scheduling.decode import MAX_PENDING_FILLS
from pdserve_worker.scheduling.prefill import PrefillScheduler
from pdserve_worker.sequence import Sample, Sequence
from tests.worker.scheduling.test_scheduling import PAGE, decode_scheduler, new_sequence


def choices(count, prompt=3, max_tokens=1000, **fields):
    request = new_sequence(prompt, max_tokens, **fields).request
    return [Sequence(structs.replace(request, id=f"{request.id}-{index:03}")) for index in range(count)]


def step(scheduler, *arriving):
    """As the decode service does, with fills that end at once. Returns the batch."""

    def admit():
        while admitted := scheduler.admit():
            for each in admitted:
                scheduler.filled(each, None if each.emitted else Sample(5))

    for sequence in arriving:
        scheduler.add(sequence)
    admit()
    while scheduler.retract_for_fairness():
        admit()
    batch = scheduler.begin_step().decoding
    for sequence in batch:
        scheduler.commit(sequence, [Sample(5)])
    return set(batch)


def test_requests_share_the_slots_equally_and_then_stay_put():
    scheduler, _ = decode_scheduler(pages=1000, running=9)
    first, second, single = choices(20), choices(20), choices(1)
    assert len(step(scheduler, *first)) == 9
    batch = step(scheduler, *second, *single)
    assert [len(batch.intersection(each)) for each in (first, second, single)] == [4, 4, 1]
    assert all(step(scheduler) == batch for _ in range(20))


def test_tenants_share_the_slots_however_many_requests_they_send():
    scheduler, _ = decode_scheduler(pages=1000, running=8)
    step(scheduler, *(new_sequence(3, 1000, tenant="a") for _ in range(50)))
    assert len(step(scheduler, *(other := choices(9, tenant="b"))).intersection(other)) == 4


def singles(count, **fields):
    return [new_sequence(3, 1000, **fields) for _ in range(count)]


@pytest.mark.parametrize("field", ["address", "user"])
def test_a_client_s_many_single_requests_do_not_queue_another_client(field):
    scheduler, _ = decode_scheduler(pages=1000, running=8)
    step(scheduler, *singles(50, priority=-5, **{field: "a"}))
    assert len(step(scheduler, *(other := singles(9, **{field: "b"}))).intersection(other)) == 4


def test_more_names_gain_neither_an_address_nor_a_tenant_anything():
    scheduler, _ = decode_scheduler(pages=1000, running=16)
    many_users = [new_sequence(3, 1000, tenant="a", address="x", user=str(name)) for name in range(30)]
    many_addresses = [new_sequence(3, 1000, tenant="b", address=str(name)) for name in range(30)]
    step(scheduler, *many_users, *many_addresses)
    batch = step(scheduler, *(plain := singles(30, tenant="a", address="y")))
    assert [len(batch.intersection(each)) for each in (many_users, plain, many_addresses)] == [4, 4, 8]
    assert step(scheduler) == batch


def test_a_tenant_of_higher_priority_takes_what_it_needs():
    scheduler, _ = decode_scheduler(pages=1000, running=8)
    step(scheduler, *singles(20, tenant="a", priority=-9))
    batch = step(scheduler, *(urgent := singles(7, tenant="b", tenant_priority=1, priority=9)))
    assert batch > set(urgent) and step(scheduler) == batch


@pytest.mark.parametrize(("later", "sooner", "address"), [(0, -1, ""), (5, 0, "other"), (5, 4, "other")])
def test_a_request_s_priority_counts_only_within_its_tenant(later, sooner, address):
    scheduler, _ = decode_scheduler(pages=1000, running=8)
    step(scheduler, *singles(9, tenant="a", priority=later), *(apart := singles(9, tenant="b", priority=7)))
    batch = step(scheduler, *(urgent := singles(9, tenant="a", priority=sooner, address=address)))
    assert [len(batch.intersection(each)) for each in (urgent, apart)] == [4, 4]


def test_single_requests_of_one_client_wait_their_turn():
    scheduler, _ = decode_scheduler(pages=1000, running=2)
    batch = step(scheduler, *choices(1), *choices(1))
    assert step(scheduler, *choices(1)) == batch


def test_when_pages_run_out_the_request_with_most_choices_gives_way_and_still_ends():
    scheduler, allocator = decode_scheduler(pages=40)
    step(scheduler, *(many := choices(30, max_tokens=40)))
    scheduler.add(young := new_sequence(20, 40))
    assert all(young in step(scheduler) for _ in range(39))
    while scheduler.running or scheduler.waiting:
        assert step(scheduler)
    assert ({each.emitted for each in [young, *many]}, allocator.usage) == ({40}, 0)


def test_a_request_that_needs_the_whole_pool_does_not_wait_for_every_choice_of_another():
    scheduler, _ = decode_scheduler(pages=20)
    step(scheduler, *choices(30, max_tokens=10))
    scheduler.add(large := new_sequence(19 * PAGE, 2))
    assert any(large in step(scheduler) for _ in range(12))


def test_a_request_that_cannot_fit_yet_neither_retracts_nor_blocks_other_tenants_and_still_runs():
    scheduler, allocator = decode_scheduler(pages=200, running=64)
    streams = step(scheduler, *(new_sequence(3, 12, tenant="a") for _ in range(20)))
    large = new_sequence(199 * PAGE, 2, tenant="b")
    assert step(scheduler, large) == streams
    late = []
    for _ in range(12):  # newcomers overlap, so the pool is never empty of them
        late.append(new_sequence(3, 30, tenant="c"))
        batch = step(scheduler, late[-1])
        if large in batch:
            break
        assert late[-1] in batch
    assert large.emitted and len(late) > 5
    while scheduler.running or scheduler.waiting:
        assert step(scheduler)
    assert ({each.emitted for each in late}, allocator.usage) == ({30}, 0)


@pytest.mark.parametrize("seed", range(40))
def test_every_request_of_any_size_and_tenant_ends(seed):
    rng, sent = random.Random(seed), []
    scheduler, allocator = decode_scheduler(pages=120, running=rng.choice([2, 6, 30]))
    for _ in range(40):
        prompt = rng.choice([3, 3, 20, 50 * PAGE, 120 * PAGE - 20])
        owners = {"tenant": rng.choice("abc"), "address": rng.choice("xy"), "user": rng.choice("uuv")}
        owners |= {"tenant_priority": rng.choice([0, 0, seed % 2]), "priority": rng.choice([-1, 0, 0, 1])}
        arriving = choices(rng.choice([0, 1, 1, 4]), prompt, rng.randint(2, 20), **owners)
        sent += arriving
        step(scheduler, *arriving)
    while scheduler.running or scheduler.waiting:
        assert step(scheduler)
    assert not any(each.remaining for each in sent) and allocator.usage == 0


def test_the_fills_of_one_request_do_not_hold_up_another():
    scheduler, _ = decode_scheduler(pages=1000)
    for sequence in choices(50):
        scheduler.add(sequence)
    assert len(scheduler.admit()) == MAX_PENDING_FILLS
    scheduler.add(other := new_sequence(3, 3))
    assert (scheduler.admit(), scheduler.retract_for_fairness()) == ([other], None)


@pytest.mark.parametrize(
    "earlier",
    [
        lambda: choices(1, prompt=2100),
        lambda: choices(1, prompt=1500, user="other"),
        lambda: choices(100, prompt=10),
        lambda: [new_sequence(10, 1, tenant="other") for _ in range(100)],
        lambda: [new_sequence(10, 1, user="other") for _ in range(100)],
    ],
    ids=["long", "another's", "choices", "tenant", "client"],
)
def test_a_short_prompt_is_prefilled_in_the_next_step_and_the_oldest_goes_on(earlier):
    scheduler, earlier = PrefillScheduler(PageAllocator(1000, PAGE), chunk_tokens=32), earlier()
    for sequence in [*earlier, short := new_sequence(12, 1)]:
        scheduler.add(sequence)
    chunks = {chunk.sequence: chunk for chunk in scheduler.begin_step().chunks}
    assert chunks[short].is_last and earlier[0] in chunks
    assert sum(chunk.stop - chunk.start for chunk in chunks.values()) == 32


def test_a_client_s_short_prompts_do_not_slow_its_prompt_of_a_few_steps():
    scheduler, chunks = PrefillScheduler(PageAllocator(1000, PAGE), chunk_tokens=256), []
    scheduler.add(long := new_sequence(6 * 256, 1))
    for _ in range(6):
        scheduler.add(new_sequence(100, 1))
        chunks += scheduler.begin_step().chunks
    assert [chunk.sequence for chunk in chunks] == [long] * 6 and chunks[-1].is_last


@pytest.mark.parametrize(
    "earlier", [lambda: choices(7, prompt=1500), lambda: [new_sequence(500, 1) for _ in range(20)]]
)
def test_a_short_prompt_waits_for_only_2048_tokens_of_its_client_s_backlog(earlier):
    scheduler = PrefillScheduler(PageAllocator(4000, PAGE), chunk_tokens=256)
    for sequence in [*earlier(), short := new_sequence(12, 1)]:
        scheduler.add(sequence)
    steps = [[chunk.sequence for chunk in scheduler.begin_step().chunks] for _ in range(9)]
    assert [short in each for each in steps] == [False] * 8 + [True]


def test_equal_prompts_are_prefilled_one_after_another():
    scheduler = PrefillScheduler(PageAllocator(1000, PAGE), chunk_tokens=32)
    for sequence in (sequences := [new_sequence(96, 1) for _ in range(3)]):
        scheduler.add(sequence)
    order = [chunk.sequence for _ in range(9) for chunk in scheduler.begin_step().chunks]
    assert order == [sequence for sequence in sequences for _ in range(3)]


# For each tenant: how many requests it keeps open, their choices, and the size of each.
LOADS = {"flood": (60, 1, 40), "choices": (5, 6, 10), "few": (6, 1, 90), "short": (12, 1, 6)}


def assert_equal_shares(tokens):
    mean = tokens.total() / len(LOADS)
    assert dict(tokens) == pytest.approx(dict.fromkeys(LOADS, mean), rel=0.1)


@pytest.mark.parametrize(("running", "pages"), [(3, 1000), (16, 1000), (64, 80)])
def test_under_overload_tenants_generate_equally_many_tokens(running, pages):
    scheduler, _ = decode_scheduler(pages=pages, running=running)
    rng, tokens, sent = random.Random(0), Counter(), {name: [] for name in LOADS}
    for _ in range(1000):
        arriving = []
        for name, (count, n, size) in LOADS.items():
            sent[name] = [request for request in sent[name] if any(each.remaining for each in request)]
            while len(sent[name]) < count:
                sent[name].append(choices(n, 3, rng.randint(size // 2, size), tenant=name))
                arriving += sent[name][-1]
        live = [each for requests in sent.values() for request in requests for each in request]
        before = [each.emitted for each in live]
        step(scheduler, *arriving)
        for each, emitted in zip(live, before, strict=True):
            tokens[each.request.tenant] += each.emitted - emitted
        assert scheduler.waiting
    assert_equal_shares(tokens)


def test_under_overload_tenants_have_equally_many_tokens_prefilled_and_long_prompts_end():
    scheduler = PrefillScheduler(PageAllocator(1000, PAGE), chunk_tokens=32)
    rng, tokens, sent = random.Random(0), Counter(), Counter()
    scheduler.add(long := new_sequence(400, 1, tenant="flood"))
    for _ in range(300):
        for name, (count, n, size) in LOADS.items():
            while sent[name] < count * n:
                sent[name] += n
                for each in choices(n, rng.randint(size // 2, size), 1, tenant=name):
                    scheduler.add(each)
        for chunk in scheduler.begin_step().chunks:
            tokens[chunk.sequence.request.tenant] += chunk.stop - chunk.start
            if scheduler.commit(chunk, None):
                scheduler.write_ended(chunk.sequence)
        for outcome in scheduler.take_outcomes():
            sent[outcome.sequence.request.tenant] -= 1
            long = None if outcome.sequence is long else long
    assert_equal_shares(tokens)
    assert long is None


def test_a_large_request_of_a_low_priority_never_displaces_a_higher_one_that_passed_it():
    scheduler, _ = decode_scheduler(pages=200, running=64)
    step(scheduler, *(new_sequence(3, 6, tenant="a") for _ in range(2)))
    step(scheduler, large := new_sequence(199 * PAGE, 2, tenant="b"), new_sequence(3, 6, tenant="c"))
    scheduler.add(urgent := new_sequence(3, 30, tenant="d", tenant_priority=1))
    assert all(urgent in step(scheduler) for _ in range(29))
    assert any(large in step(scheduler) for _ in range(3))


def test_prefill_takes_a_higher_tenant_first_and_then_a_tenant_s_sooner_request():
    scheduler = PrefillScheduler(PageAllocator(1000, PAGE), chunk_tokens=32)
    owners = [{"priority": 1}, {}, {"priority": -1}, {"tenant": "b", "tenant_priority": 1, "priority": 9}]
    for sequence in (sequences := [new_sequence(32, 1, **each) for each in owners]):
        scheduler.add(sequence)
    assert [chunk.sequence for _ in owners for chunk in scheduler.begin_step().chunks] == sequences[::-1]
