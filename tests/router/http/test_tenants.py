"""Keys with names, limits and priorities, and the clients that share one key."""

import asyncio
import logging
import os

import openai
import pytest

from pdserve_api.key_format import TenantSettings
from pdserve_api.keys import KeyFile
from pdserve_router import reports, tenant_limits, tenants
from pdserve_router.http import gate
from pdserve_router.shared import Shared
from tests.router.rig import eventually
from tests.router.stand_in import Attempt


def key(name, **headers):
    return {"extra_headers": {"Authorization": f"Bearer {name}", **headers}}


@pytest.fixture
async def start(unstarted, tmp_path):
    async def start(keys, **options):
        (path := tmp_path / "keys").write_text(keys)
        await unstarted.start(api_key=KeyFile(path, 256), **options)
        return unstarted, await unstarted.add("colocated", manual=True)

    return start


class Sent(list):
    """Sends requests that stay in the queue."""

    def __init__(self, rig, worker):
        self.rig, self.worker = rig, worker

    async def is_admitted(self, **options):
        self.append(call := self.rig.chat(**options))
        wanted = len(self.worker.attempts) + 1
        await eventually(lambda: asyncio.sleep(0, call.done() or len(self.worker.attempts) == wanted))
        return not (call.done() and call.exception().status_code == 429)

    async def admitted(self, **options):
        """How many get in before the first refusal."""
        for count in range(20):
            if not await self.is_admitted(**options):
                return count
        pytest.fail("none was refused")

    async def finish(self):
        for attempt in self.worker.attempts:
            attempt.finish()
        return await asyncio.gather(*self, return_exceptions=True)


async def test_keys_of_one_name_share_a_cache_and_a_limit_on_requests(start):
    rig, worker = await start("old name=a maxRequests=2 priority=3\nnew name=a\nplain")
    calls = [rig.chat(**key("old")), rig.chat(**key("new"), extra_body={"priority": 7})]
    first, second = [await worker.next_attempt() for _ in calls]
    assert first.request.cache_salt == second.request.cache_salt == first.request.tenant
    assert {(each.request.tenant_priority, each.request.priority) for each in (first, second)} == {
        (3, 0),
        (3, 7),
    }
    with pytest.raises(openai.RateLimitError, match="2 requests at once") as refused:
        await rig.chat(**key("new"))
    assert (refused.value.code, refused.value.response.headers["Retry-After"]) == ("rate_limit_exceeded", "1")
    await rig.wait_for_metric("tenant_limited_total", 1, tenant="a")

    worker.on_attempt = Attempt.finish
    await rig.chat(**key("plain"))
    assert worker.attempts[-1].request.cache_salt != first.request.cache_salt
    for call in calls:
        call.cancel()
    await rig.wait_for_metric("open_requests", 0)
    await rig.chat(**key("new"))


async def test_a_burst_cannot_pass_the_limit_on_tokens_and_retry_after_says_when_it_refills(
    start, monkeypatch
):
    rig, worker = await start("sesame tokensPerMinute=120")
    worker.on_attempt = Attempt.finish
    calls = [rig.complete([5] * 99, max_tokens=1) for _ in range(6)]
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert len(worker.attempts) == 2 == sum(not isinstance(each, openai.RateLimitError) for each in results)

    now, passed = tenant_limits.time.monotonic_ns(), 0
    monkeypatch.setattr(tenant_limits.time, "monotonic_ns", lambda: now + passed * 10**9)
    with pytest.raises(openai.RateLimitError, match="120 tokens a minute") as refused:
        await rig.complete()
    wait = int(refused.value.response.headers["Retry-After"])
    assert 30 < wait <= 40  # 80 tokens too many, at 2 a second
    passed = wait - 1
    with pytest.raises(openai.RateLimitError):
        await rig.complete()
    passed = wait
    await rig.complete()


async def test_a_running_reply_is_charged_and_never_cut(start, monkeypatch):
    monkeypatch.setattr(tenant_limits, "_CHARGE_SECONDS", 0.01)
    rig, worker = await start("sesame tokensPerMinute=100")
    call = rig.complete([5], max_tokens=400, extra_body={"ignore_eos": True})
    (attempt := await worker.next_attempt()).emit(300)
    worker.on_attempt = Attempt.finish

    async def is_refused():
        (result,) = await asyncio.gather(rig.complete([5], max_tokens=1), return_exceptions=True)
        return isinstance(result, openai.RateLimitError)

    await eventually(is_refused)
    assert len(worker.attempts) < 40, "the probes alone would need 50"
    attempt.finish()
    assert (await call).usage.completion_tokens == 400


def test_the_processes_of_a_router_count_towards_one_limit():
    one = Shared(2)
    first, second = tenant_limits.Limits(one), tenant_limits.Limits(Shared(2, 1, one.descriptor))
    tenant = tenants.Tenant.of("sesame", TenantSettings(max_requests=1, tokens_per_minute=60))
    with first.admit(tenant, int), pytest.raises(tenant_limits.OverLimitError, match="at once"):
        second.admit(tenant, int).__enter__()

    async def spend(limits):
        with limits.admit(tenant, lambda: 25) as allowance:
            allowance.begin(25)

    asyncio.run(spend(first))
    asyncio.run(spend(second))
    with pytest.raises(tenant_limits.OverLimitError, match="a minute") as refused:
        asyncio.run(spend(first))
    assert 30 < refused.value.retry_after <= 40
    os.close(one.descriptor)


async def test_a_full_queue_admits_another_client_and_a_higher_priority_but_not_a_lower(start):
    rig, worker = await start("team\nother\nbatch priority=-1\nurgent priority=1", max_queue=4)
    sent = Sent(rig, worker)
    assert await sent.admitted(**key("team")) == 4
    assert await sent.admitted(**key("team"), user="ann") == 2
    assert await sent.admitted(**key("team", **{"X-Forwarded-For": "192.0.2.1"})) == 1
    assert [await sent.admitted(**key(name)) for name in ("batch", "other", "urgent")] == [0, 2, 4]
    users = [each.request.user for each in worker.attempts[:7]]
    assert len(set(users)) == 3 and "ann" not in str(users)
    await sent.finish()


async def test_a_higher_priority_takes_the_last_open_request(start, monkeypatch):
    monkeypatch.setattr(gate, "MAX_OPEN_REQUESTS", 2)
    sent = Sent(*await start("batch\nurgent priority=1"))
    assert [await sent.is_admitted(**key(name)) for name in ("batch", "batch", "urgent")] == [True] * 3
    assert not await sent.is_admitted(**key("batch"))
    refused = [isinstance(each, openai.RateLimitError) for each in await sent.finish()]
    assert refused == [False, True, False, True]


async def test_usage_is_logged_and_counted_by_name_as_replies_report_it(start, caplog):
    caplog.set_level(logging.INFO, "pdserve.requests")
    rig, worker = await start("sesame name=team-a\nsecond\nthird")
    worker.on_attempt, worker.cached_tokens = Attempt.finish, 3
    usage = (await rig.chat(n=2, **key("sesame"))).usage
    await rig.chat(**key("second"))
    await rig.chat(**key("third"))
    await rig.wait_for_metric("tenant_requests_total", 2, tenant="unnamed", status="200")

    line, *others = [each.fields for each in caplog.records if each.name == "pdserve.requests"]
    reported = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens
    for kind, count in zip(("prompt", "cached", "completion"), reported, strict=True):
        counted = await rig.metric("tenant_tokens_total", tenant="team-a", kind=kind)
        assert line[f"{kind}_tokens"] == counted == count > 0
    assert line["tenant"] == "team-a" and len({each["tenant"] for each in others}) == 2
    assert "sesame" not in str([line, others])


async def test_renamed_keys_cannot_add_labels_without_end(start, monkeypatch, tmp_path):
    monkeypatch.setattr(reports, "MAX_TENANT_LABELS", 2)
    rig, worker = await start("sesame name=t0")
    worker.on_attempt = Attempt.finish
    for number in range(5):
        (tmp_path / "keys").write_text(f"sesame name=t{number}")
        await rig.chat()
    await rig.wait_for_metric("tenant_requests_total", 3, tenant="other", status="200")
