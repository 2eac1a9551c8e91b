"""Seeded random schedules against the real schedulers. A stand-in pool records what each row holds."""

import random

import pytest

from pdserve_worker.cache.allocator import PageAllocator
from pdserve_worker.scheduling.decode import MAX_PENDING_FILLS, DecodeScheduler
from pdserve_worker.scheduling.prefill import PrefillScheduler
from pdserve_worker.sequence import Limits, Sample, Sequence
from tests.support.workers import make_request

PAGE = 4


def decode_scheduler(pages, lookahead=0, running=64):
    allocator = PageAllocator(pages, PAGE)
    limits = Limits(tokens=pages * PAGE, chunk_tokens=8, running=running, lookahead=lookahead)
    return DecodeScheduler(allocator, limits), allocator


def new_sequence(prompt, max_tokens, **kwargs):
    return Sequence(make_request([1] * prompt, max_tokens, **kwargs))


def assert_pages_add_up(sequences, allocator):
    owned = [page for sequence in sequences for page in sequence.pages]
    assert len(set(owned)) == len(owned) == allocator.total - allocator.available


def run_decode_schedule(seed):
    rng = random.Random(seed)
    scheduler, allocator = decode_scheduler(pages=40, lookahead=3)
    sequences = [new_sequence(rng.randint(1, 40), rng.randint(1, 120)) for _ in range(12)]
    arriving, live, filling, stepping = list(sequences), [], [], []
    retractions = 0

    def take(sequence, emission):
        if emission:
            assert sequence in live
            if emission.finish:
                live.remove(sequence)
                assert sequence.emitted == sequence.request.max_tokens

    for _ in range(20_000):
        event = rng.choices(["arrive", "admit", "fill", "fail", "step", "cancel"], [9, 30, 30, 1, 90, 0.5])[0]
        if event == "arrive" and arriving:
            live.append(arriving.pop(0))
            scheduler.add(live[-1])
        elif event == "admit":
            filling += scheduler.admit()
        elif event == "fill" and filling:
            sequence = filling.pop(rng.randrange(len(filling)))
            take(sequence, scheduler.filled(sequence, None if sequence.emitted else Sample(5)))
        elif event == "fail" and filling:
            if not scheduler.fill_failed(sequence := filling.pop()):
                live = [other for other in live if other is not sequence]
        elif event == "cancel" and live:
            sequence = live.pop(rng.randrange(len(live)))
            assert scheduler.cancel(sequence) == (sequence in filling)
        elif event == "step" and stepping:
            for sequence in stepping:
                take(sequence, scheduler.commit(sequence, [Sample(5)] * rng.randint(1, 4)))
            stepping = []
        elif event == "step":
            holders = [sequence for sequence in live if sequence.pages]
            stepping, retracted, recalled = scheduler.begin_step()
            retractions += len(evicted := retracted + recalled)
            assert not evicted or set(evicted) == set(holders[1:][-len(evicted) :]), "only the youngest"
            assert all(len(s.pages) * PAGE >= min(len(s.tokens) + 3, 160) for s in stepping)
        assert all(sequence.pages for sequence in filling + stepping), "freed while it may be written"
        assert_pages_add_up(sequences, allocator)
        if not (arriving or live or filling or stepping):
            assert (allocator.usage, scheduler.running, scheduler.waiting) == (0, 0, 0)
            return retractions
    pytest.fail(f"a request starved with seed {seed}")


def test_decode_ends_every_request_and_never_shares_or_leaks_a_page():
    assert sum(run_decode_schedule(seed) for seed in range(150)) > 150


def test_a_younger_fill_gives_way_to_running_requests():
    scheduler, _ = decode_scheduler(pages=12)
    older, old, young = new_sequence(3, 20), new_sequence(3, 20), new_sequence(39, 4)
    for sequence in (older, old, young):
        scheduler.add(sequence)
    assert scheduler.admit() == [older, old, young]
    for sequence in (older, old):
        scheduler.filled(sequence, Sample(5))
    for sequence in scheduler.begin_step().decoding:
        scheduler.commit(sequence, [Sample(5)])

    assert scheduler.begin_step() == ([], [], [young])
    assert scheduler.begin_step() == ([], [], [])
    assert scheduler.fill_failed(young)
    assert scheduler.admit() == []
    assert scheduler.begin_step() == ([older, old], [], [])


def test_a_resume_goes_before_new_requests_and_holds_them_back():
    scheduler, _ = decode_scheduler(pages=25)
    running, small, resume = new_sequence(40, 8), new_sequence(1, 8), new_sequence(70, 8, emitted=[5])
    scheduler.add(running)
    assert scheduler.admit() == [running]
    scheduler.add(small)
    scheduler.add(resume)
    assert scheduler.admit() == []
    scheduler.fill_failed(running)
    assert scheduler.admit() == [resume, small]


def test_admission_leaves_room_to_grow_unless_the_request_is_alone():
    scheduler, _ = decode_scheduler(pages=200)
    scheduler.add(first := new_sequence(3, 3))
    scheduler.add(second := new_sequence(198 * PAGE, 3))
    assert scheduler.admit() == [first]
    scheduler.fill_failed(first)
    assert scheduler.admit() == [second]


@pytest.mark.parametrize(("running", "admitted"), [(5, 5), (200, MAX_PENDING_FILLS)])
def test_admission_is_capped(running, admitted):
    scheduler, _ = decode_scheduler(pages=2000, running=running)
    for _ in range(100):
        scheduler.add(new_sequence(3, 3))
    assert len(scheduler.admit()) == admitted


@pytest.mark.parametrize("user", ["", "another"])
def test_a_frozen_prefill_worker_holds_up_only_its_own_requests(user):
    scheduler, _ = decode_scheduler(pages=2000, running=200)

    def add(count, source, **fields):
        sequences = [new_sequence(3, 3, **fields) for _ in range(count)]
        for sequence in sequences:
            sequence.source = source
            scheduler.add(sequence)
        return sequences

    stuck = add(MAX_PENDING_FILLS + 5, "frozen")
    assert scheduler.admit() == stuck[:MAX_PENDING_FILLS]
    others = add(MAX_PENDING_FILLS + 1, "healthy", user=user)
    assert scheduler.admit() == others[:-1]
    scheduler.filled(others[0], Sample(5))
    assert scheduler.admit() == others[-1:]
    scheduler.filled(stuck[0], Sample(5))
    assert scheduler.admit() == [stuck[MAX_PENDING_FILLS]]


@pytest.mark.parametrize("seed", range(5))
def test_prefill_sends_each_page_once_and_frees_it_only_afterwards(seed):
    rng = random.Random(seed)
    scheduler = PrefillScheduler(allocator := PageAllocator(20, PAGE), chunk_tokens=rng.randint(1, 30))
    sequences = [new_sequence(rng.randint(1, 80), 4) for _ in range(60)]
    computed, sent = dict.fromkeys(sequences, 0), {sequence: [] for sequence in sequences}
    live, cancelled, chunks, writes = list(sequences), set(), [], []
    for sequence in sequences:
        scheduler.add(sequence)

    while live:
        event = rng.choices(["step", "write", "cancel"], [20, 10, 1])[0]
        if event == "cancel":
            cancelled.add(sequence := rng.choice(live[:8]))
            scheduler.cancel(sequence)
        elif event == "write" and writes:
            sequence, pages, _ = writes.pop(0)
            assert min(pages.stop * PAGE, sequence.context_length) <= computed[sequence]
            sent[sequence] += range(pages.start, pages.stop)
            scheduler.write_ended(sequence)
        elif event == "step" and chunks:
            for chunk in chunks:
                assert chunk.start == computed[chunk.sequence]
                computed[chunk.sequence] = chunk.stop
                writes += filter(None, [scheduler.commit(chunk, Sample(5) if chunk.is_last else None)])
            chunks = []
        elif event == "step":
            chunks = scheduler.begin_step().chunks
        for outcome in scheduler.take_outcomes():
            live.remove(sequence := outcome.sequence)
            assert outcome.cancelled == (sequence in cancelled)
            if not outcome.cancelled:
                assert sent[sequence] == list(range(allocator.pages_for(sequence.context_length)))
                assert outcome.first_token == Sample(5)
        assert all(user.sequence.pages for user in chunks + writes), "freed while in use"
        assert_pages_add_up(sequences, allocator)
    assert allocator.usage == 0
    assert 0 < len(cancelled) < len(sequences)
