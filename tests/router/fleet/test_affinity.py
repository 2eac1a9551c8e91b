"""The router weighs cached prefixes against load, and tells a gateway its own load."""

import pytest

from pdserve_api import page_keys
from pdserve_router.fleet import prefixes
from pdserve_router.fleet.context import EncodedContext
from pdserve_worker.cache.allocator import PageAllocator
from pdserve_worker.cache.prefixes import Caching
from pdserve_worker.sequence import Sequence
from tests.router.rig import Rig, eventually
from tests.support.workers import make_request

FIRST, SECOND = [30] * 400, [31] * 400


async def add_caching(rig, role, tokens=4096, **options):
    worker = await rig.start_worker(role, **options)
    worker.keep_prefixes(tokens // 16)
    if options.get("manual"):
        worker.on_attempt = None
    rig.router.links.update(each.address for each in rig.workers)
    await rig.wait_for_state(worker, "ready")
    return worker


def ask(rig, prompt, **options):
    return rig.complete(prompt, max_tokens=2, extra_body=options)


async def test_a_prefix_returns_to_its_workers_unless_the_salt_differs(rig):
    for role in ("prefill", "prefill"):
        await add_caching(rig, role)
    decodes = [await add_caching(rig, "decode") for _ in range(2)]
    for prompt in (FIRST, SECOND, SECOND, [*SECOND[:200], 5], FIRST, FIRST):
        await ask(rig, prompt)
    ways = {(d.port, a.prefill_url, a.request.prompt[0]) for d in decodes for a in d.attempts}
    assert [len(set(column)) for column in (ways, *zip(*ways, strict=True))] == [2, 2, 2, 2]

    await ask(rig, FIRST, cache_salt="other")
    assert [each.attempts[-1].request.prompt for each in decodes] == [FIRST, FIRST]


async def test_each_choice_brings_the_keys_that_its_worker_would_have_hashed(rig):
    worker = await add_caching(rig, "colocated")
    await ask(rig, [FIRST, SECOND[:321]], n=2, cache_salt="own")
    assert len(worker.attempts) == 4
    allocator = PageAllocator(64, 16, caching=Caching(pages=64))
    for attempt in worker.attempts:
        sequence = Sequence(attempt.request)
        assert attempt.page_keys == allocator.keys(sequence, allocator.reusable(sequence)) != []


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_a_resumes_keys_go_on_from_its_prompts(looks_ahead):
    request, emitted = make_request(list(range(48)), 50), list(range(100, 134))
    scheme, of_prompt = page_keys.KeyScheme(16, looks_ahead), EncodedContext(request)
    expected = page_keys.extend_keys([], request, request.prompt + emitted, 5, scheme)
    assert of_prompt.followed_by(emitted).digests(scheme) == list(map(page_keys.digest_of, expected))
    assert of_prompt.keys(scheme) == expected[:2]


async def test_load_outweighs_a_prefix(rig):
    warm = await add_caching(rig, "colocated")
    await ask(rig, FIRST)
    warm.on_attempt = None
    cold = await add_caching(rig, "colocated", manual=True)
    calls = [ask(rig, FIRST) for _ in range(3)]

    async def all_have_arrived():
        return len(warm.attempts) + len(cold.attempts) == 4

    await eventually(all_have_arrived)
    assert (len(warm.attempts), len(cold.attempts)) == (3, 1)
    for attempt in warm.attempts[1:] + cold.attempts:
        attempt.finish()
    for call in calls:
        await call


@pytest.mark.parametrize(("tokens", "returns"), [(1024, True), (400, False)])
async def test_it_forgets_what_a_worker_has_evicted(rig, tokens, returns):
    old = await add_caching(rig, "colocated", tokens)
    await ask(rig, FIRST)
    await ask(rig, SECOND)
    await add_caching(rig, "colocated")
    await ask(rig, FIRST)
    assert len(old.attempts) == 2 + returns


@pytest.mark.parametrize("most_reported", [2**16, 128], ids=["all", "sampled"])
async def test_a_new_router_knows_what_another_has_sent(rig, monkeypatch, most_reported):
    monkeypatch.setattr(page_keys, "_MOST_REPORTED_PAGES", most_reported)
    workers = [await add_caching(rig, "colocated") for _ in range(2)]
    await ask(rig, FIRST)
    async with Rig() as other:
        await other.start()
        other.router.links.update(each.address for each in workers)
        for worker in workers:
            await other.wait_for_state(worker, "ready")
        await ask(rig, SECOND)
        for prompt in (SECOND, SECOND, FIRST, FIRST):  # without the reports, they would take turns
            assert (await ask(other, prompt)).usage.prompt_tokens_details.cached_tokens == 384
    assert (len(workers[0].inventory.whole().pages.held) == 25) == (most_reported > 256)


@pytest.mark.parametrize(("seconds", "returns"), [(30, True), (0, False)])
async def test_a_prompt_counts_as_cached_for_a_while_before_it_is_reported(
    rig, monkeypatch, seconds, returns
):
    monkeypatch.setattr(prefixes, "EXPECTED_SECONDS", seconds)
    workers = [await add_caching(rig, "colocated") for _ in range(2)]
    for worker in workers:
        worker.on_attempt = lambda attempt: attempt.finish()
    for _ in range(2):
        await ask(rig, FIRST)
    assert max(len(each.attempts) for each in workers) == 1 + returns


async def test_the_gauges_of_the_inference_extension(rig):
    _, decode = await rig.add_pair(manual=True)

    async def wait_for(*expected):
        async def check():
            names = ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc")
            return tuple([await rig.metric(f"vllm:{name}") for name in names]) == expected

        await eventually(check)

    call = rig.chat()
    attempt = await decode.next_attempt()
    await wait_for(1, 0, 0)
    attempt.emit(1)
    decode.kv_usage = 0.25
    await wait_for(0, 1, 0.25)
    attempt.finish()
    await call
    await wait_for(0, 0, 0.25)
