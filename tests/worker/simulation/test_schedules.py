"""The real services, schedulers and allocators, under schedules of delay, loss, cancellation and death."""

from collections import Counter

import pytest

from pdserve_api.page_keys import KeyScheme
from pdserve_worker.cache import allocator
from pdserve_worker.cache.allocator import PageAllocator
from pdserve_worker.cache.host_tier import HostTier
from pdserve_worker.scheduling.decode import DecodeScheduler
from pdserve_worker.scheduling.prefill import PrefillScheduler
from pdserve_worker.scheduling.snapshots import Snapshots
from pdserve_worker.sequence import Step
from pdserve_worker.serving.decode import DecodeService
from pdserve_worker.serving.remote_filler import PrefillPeer
from tests.support.slow import slow
from tests.worker.simulation.peers import PeerLink, PullLink
from tests.worker.simulation.tier import HostMemory
from tests.worker.simulation.world import World

EVENTS = [
    *("cancels", "retractions", "hits", "restores", "pages not sent", "draining", "steps launched ahead"),
    *("prefill deaths", "decode deaths", "colocated deaths", "prefill_lost", "prefill_unavailable"),
    *("failed writes", "short writes", "writes fenced off", "writes after the link's end"),
    *("pulls", "orders withdrawn", "pulls from a dead worker", "pulls that outlast their order"),
    *("page stores", "page loads", "snapshot stores", "snapshot loads", "stores ahead"),
    *("moves that waited", "steps that waited"),
]


def run(seeds):
    counts = Counter()
    for seed in seeds:
        try:
            counts.update(World(seed).run())
        except Exception as error:
            error.add_note(f"World({seed}).run() repeats this")
            raise
    return counts


@pytest.mark.parametrize("schedules", [1000, slow(10_000)])
def test_no_page_is_leaked_shared_or_written_late_and_every_request_ends_once(schedules):
    counts = run(range(schedules))
    assert {event: counts[event] for event in EVENTS if counts[event] < schedules // 200} == {}


def test_a_seed_decides_its_schedule():
    assert [World(seed).run() for seed in range(100)] == [World(seed).run() for seed in range(100)]


def free_without_waiting_for_prefill(patch):
    handle = PrefillPeer.handle

    def cancel(peer, sequence):
        peer._fills = {attempt: each for attempt, each in peer._fills.items() if each is not sequence}
        peer._listener.fill_failed(sequence, "prefill_unavailable", "cancelled")

    def handle_unless_late(peer, message):
        if getattr(message, "attempt", None) in peer._fills:
            handle(peer, message)

    patch(PrefillPeer, "cancel", cancel)
    patch(PrefillPeer, "handle", handle_unless_late)


def forget_the_fence(patch):
    patch(PeerLink, "fence", lambda link: None)


def close_during_a_pull(patch):
    patch(PullLink, "may_close", lambda link: True)


def pull_after_prefill_has_hung_up(patch):
    patch(PullLink, "is_abandoned", lambda link: False)


def wipe_the_source_of_a_write(patch):
    commit = PrefillScheduler.commit

    def hasty(scheduler, chunk, first_token):
        write = commit(scheduler, chunk, first_token)
        if write and write.last:
            scheduler.allocator.on_free(chunk.sequence.pages[-1:], [])
        return write

    patch(PrefillScheduler, "commit", hasty)


def keep_a_snapshot_held(patch):
    patch(PageAllocator, "return_snapshot", lambda allocator, lease: None)


def skip_a_restore(patch):
    plan = Snapshots.plan
    patch(Snapshots, "plan", lambda snapshots, chunk, step: plan(snapshots, chunk, Step(saves=step.saves)))


def ignore_the_token_after_a_page(patch):
    patch(allocator, "KeyScheme", lambda tokens, looks_ahead: KeyScheme(tokens, False))


def cache_the_boundary_token(patch):
    offer = PageAllocator.offer
    patch(PageAllocator, "offer", lambda allocator, sequence, tokens: offer(allocator, sequence, tokens + 1))


def trust_any_byte_count(patch):
    patch(PrefillPeer, "_check", lambda peer, filled, sequence: None)


def free_at_the_last_token(patch):
    patch(DecodeScheduler, "_end", DecodeScheduler._stop_running)


def reserve_for_one_step_only(patch):
    patch(DecodeScheduler, "_missing", lambda own, each: max(0, own._pages_to_step(each) - len(each.pages)))


def write_a_page_before_it_is_stored(patch):
    patch(HostTier, "moves_before", lambda tier, step: None)


def start_before_the_prefix_is_loaded(patch):
    patch(PageAllocator, "is_loading", lambda allocator, sequence: False)


def let_loads_overtake_stores(patch):
    patch(HostMemory, "may_start", lambda host, move: True)


def drop_a_failed_fill(patch):
    def silent(service, sequence, cause, detail):
        service.scheduler[sequence].fill_failed(sequence)

    patch(DecodeService, "fill_failed", silent)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (free_without_waiting_for_prefill, "written after release"),
        (forget_the_fence, "written after release"),
        (close_during_a_pull, "written after release"),
        (pull_after_prefill_has_hung_up, "freed pages are read"),
        (wipe_the_source_of_a_write, "a wrong row is read"),
        (keep_a_snapshot_held, "leaked|ended 0 times"),
        (skip_a_restore, "a wrong slot is read"),
        (ignore_the_token_after_a_page, "a wrong row is read"),
        (cache_the_boundary_token, "a cached page is written|a wrong row is read"),
        (trust_any_byte_count, "a wrong row is read"),
        (free_at_the_last_token, "released during a step"),
        (reserve_for_one_step_only, "a row has no page"),
        (write_a_page_before_it_is_stored, "a wrong (row|slot) is read"),
        (start_before_the_prefix_is_loaded, "a wrong (row|slot) is read"),
        (let_loads_overtake_stores, "a wrong (row|slot) is read"),
        (drop_a_failed_fill, "ended 0 times"),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, plant, symptom):
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=symptom):
        run(range(1000))
