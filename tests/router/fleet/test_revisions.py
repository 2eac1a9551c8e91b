"""Probes, canaries, the evidence against a revision, and sleep, as the operator sees and steers them."""

import asyncio
import math

import aiohttp
import msgspec
import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from pdserve_api.fleet_report import FleetReport, Traffic
from pdserve_api.keys import authorization
from pdserve_api.wire import Logprobs
from pdserve_router.fleet.revisions import Revisions
from pdserve_router.http.control import control_app
from pdserve_router.shared import Shared
from pdserve_router.timeouts import Timeouts
from tests.router.rig import HELLO, NAME, eventually
from tests.router.stand_in import SECRET, Attempt

ROLLOUT = {"stable": "old", "candidate": "new"}


class Control:
    """Plays the operator."""

    def __init__(self, client):
        self.client = client

    async def send(self, **traffic):
        (await self.client.put("/traffic", data=msgspec.json.encode(Traffic(**traffic)))).raise_for_status()

    async def report(self):
        return msgspec.json.decode(await (await self.client.get("/fleet")).read(), type=FleetReport)

    async def until(self, check):
        async def holds():
            return check(await self.report())

        await eventually(holds)


@pytest.fixture
async def control(unstarted):
    await unstarted.start(new_request=0.05, replacement=0)
    links = unstarted.router.links
    app = control_app(links._fleet, links, Timeouts(replacement=0), SECRET)
    async with TestClient(TestServer(app), headers=authorization(SECRET)) as client:
        yield Control(client)


@pytest.fixture
def rig(unstarted, control):
    return unstarted


async def add(rig, role, revision, partner_port=0, **options):
    worker = await rig.start_worker(role, **options)
    info = worker._info
    worker._info = lambda: msgspec.structs.replace(info(), revision=revision, partner_port=partner_port)
    rig.router.links.update(each.address for each in rig.workers)
    await rig.wait_for_state(worker, "ready")
    return worker


@pytest.fixture
async def both(rig, control):
    await control.send(**ROLLOUT)
    workers = [await add(rig, "colocated", revision) for revision in ("old", "new")]
    await control.until(lambda report: not report.unproven)
    return workers


async def revision_of(rig, messages=HELLO):
    body = {"model": NAME, "messages": messages, "max_tokens": 1}
    async with rig.http.post("/v1/chat/completions", json=body) as response:
        assert response.status == 200
        return response.headers["Pdserve-Revision"]


def opening(number):
    return [{"role": "user", "content": f"the fox {number}"}]


async def test_a_new_revision_takes_no_request_until_its_own_pair_has_answered_a_probe(rig, control):
    await control.send(**ROLLOUT, percent=100)
    old_prefill, old = await add(rig, "prefill", "old"), await add(rig, "decode", "old")
    new = await add(rig, "decode", "new", manual=True)
    assert (await revision_of(rig), new.attempts) == ("old", [])  # it would pair with the old prefill

    prefill = await add(rig, "prefill", "new")
    probe = await new.next_attempt()
    assert probe.prefill_url == prefill.address.url != old_prefill.address.url
    assert ((await control.report()).unproven, await revision_of(rig)) == ({"new": ""}, "old")
    probe.give_back("prefill_lost", "a write failed")
    probe = await new.next_attempt()
    assert (await control.report()).unproven == {"new": "prefill_lost: a write failed"}

    new.on_attempt = Attempt.finish
    probe.finish()
    await control.until(lambda report: not report.unproven)
    assert (await revision_of(rig), len(old.attempts)) == ("new", 2)  # the stable one was never probed


async def test_half_of_a_paired_pod_takes_no_other_partner(rig, control):
    await control.send(stable="old")
    await add(rig, "prefill", "old")
    await add(rig, "decode", "old", partner_port=1)
    report = await control.report()
    assert not report.can_serve and "do not form a ready pair" in report.problems["127.0.0.1"]
    assert [each.url for each in rig.router.links.partners] == ["http://127.0.0.1:1"]


async def test_a_model_that_computes_nan_fails_its_probe(rig, control, monkeypatch):
    monkeypatch.setattr("tests.router.stand_in.logprobs_at", lambda *_: Logprobs(math.nan, [], []))
    await add(rig, "colocated", "new")
    await control.until(lambda report: "not finite" in report.unproven["new"])
    assert not (await control.report()).can_serve


async def test_a_canary_gets_its_share_and_keeps_its_conversations(rig, control, both):
    async def on_canary(percent, before=(), after=()):
        await control.send(**ROLLOUT, percent=percent)
        sides = await asyncio.gather(*(revision_of(rig, [*before, *opening(n), *after]) for n in range(200)))
        return {number for number, side in enumerate(sides) if side == "new"}

    first = await on_canary(20)
    assert 25 <= len(first) <= 55
    assert len(both[1].attempts) == len(first) + 1
    later = [{"role": "assistant", "content": "the dog"}, *opening("again")]
    assert await on_canary(20, [{"role": "system", "content": "a new date"}], later) == first
    assert await on_canary(50) > first
    assert await on_canary(0) == set()


async def test_a_canarys_lower_limit_binds_only_its_own_side(rig, control):
    await control.send(**ROLLOUT, percent=0)
    await add(rig, "colocated", "old")
    await add(rig, "colocated", "new", max_context=24)
    await control.until(lambda report: not report.unproven)
    assert (await rig.chat(max_tokens=100)).system_fingerprint == "old"


async def test_a_rejected_revision_answers_while_the_stable_one_only_resumes(rig, control):
    await control.send(**ROLLOUT, rejected=True)
    prefill, _ = await add(rig, "prefill", "old"), await add(rig, "decode", "old")
    await add(rig, "colocated", "new")
    await control.until(lambda report: not report.unproven)
    prefill.drain()
    await rig.wait_for_state(prefill, "draining")
    assert await revision_of(rig) == "new"


async def test_a_rejected_revision_answers_only_if_no_other_can(rig, control, both):
    await control.send(**ROLLOUT, percent=100, rejected=True)
    assert {await revision_of(rig, opening(number)) for number in range(4)} == {"old"}
    await both[0].kill()
    await rig.wait_for_state(both[0], "unavailable")
    assert await revision_of(rig) == "new"


async def test_faults_are_reported_though_failover_hides_them(rig, control, both, monkeypatch):
    monkeypatch.setattr("pdserve_router.fleet.revisions._FAULT_SECONDS", math.inf)
    await control.send(**ROLLOUT, percent=100)
    both[1].on_attempt = lambda attempt: attempt.give_back("prefill_lost", "a write failed")
    assert {await revision_of(rig, opening(number)) for number in range(3)} == {"old"}
    report = await control.report()
    assert (len(report.candidate.faults), report.candidate.succeeded, report.others.succeeded) == (1, 0, 3)
    assert "a write failed" in report.candidate.cause and not report.others.faults
    attempts = {
        (revision, result): await rig.metric("revision_attempts_total", revision=revision, result=result)
        for revision in ("old", "new")
        for result in ("ok", "failed")
    }
    assert (attempts["old", "ok"], attempts["old", "failed"], attempts["new", "ok"]) == (3, 0, 0)
    assert attempts["new", "failed"] >= 1

    both[1].on_attempt = lambda attempt: attempt.give_back("draining")
    await control.send(stable="old", candidate="next")
    await control.send(**ROLLOUT, percent=100)
    await revision_of(rig)
    assert not (await control.report()).candidate.faults


async def test_refusals_count_once_for_each_conversation_and_quote_nothing(rig, control, both):
    await control.send(**ROLLOUT, percent=100)
    for number in (1, 1, 1, 2):
        with pytest.raises(openai.BadRequestError):
            await rig.chat(opening(number), max_tokens=10**6)
    outcomes = (await control.report()).candidate
    assert len(outcomes.faults) == 2
    assert outcomes.cause == "status 400 (context_length_exceeded) before any worker had it"


async def test_a_sleeping_router_stays_ready_and_holds_a_request(rig, control):
    async def states():
        return (await control.client.get("/ready")).status, (await rig.get("/health"))[0]

    assert await states() == (503, 503)
    await control.send(stable="old", asleep=True)
    assert await states() == (200, 200)
    await rig.client.models.list()
    assert (await control.report()).idle_seconds is None

    call = asyncio.create_task(revision_of(rig))
    await control.until(lambda report: report.held == 1)
    await asyncio.sleep(0.2)  # past the time for which a router that is awake would hold it
    await add(rig, "colocated", "old")
    assert (await rig.chat()).system_fingerprint == "old"
    assert (await call, (await control.report()).held) == ("old", 0)


async def test_a_large_image_wakes_a_deployment_whose_router_has_seen_no_worker(rig, control):
    await control.send(stable="old", asleep=True)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * (5 << 20)}}
    call = rig.chat([{"role": "user", "content": [image]}])
    await control.until(lambda report: report.held == 1 or call.done())
    await add(rig, "colocated", "old")
    with pytest.raises(openai.BadRequestError, match="takes only text"):
        await call


async def test_only_the_operator_steers_traffic(control):
    assert (await control.client.put("/traffic", data='{"percent": 101}')).status == 400
    async with aiohttp.request(
        "PUT", control.client.make_url("/traffic"), data='{"asleep": true}'
    ) as response:
        assert response.status == web.HTTPUnauthorized.status_code
    assert (await control.report()).traffic == Traffic()


@pytest.mark.parametrize(("value", "expected"), [('{"asleep":true}', Traffic(asleep=True)), ("{", Traffic())])
def test_a_router_starts_with_the_recorded_traffic(monkeypatch, value, expected):
    monkeypatch.setenv("PDSERVE_TRAFFIC", value)
    assert Revisions(Shared(), lambda: None).traffic == expected


def test_the_first_process_steers_and_reports_for_all():
    first = Shared(2)
    second = Shared(2, 1, first.descriptor)
    first.send, second.send = second.deliver, first.deliver
    asked, serving = (Revisions(each, lambda: None) for each in (first, second))
    asked.follow(Traffic(**ROLLOUT))
    serving.note_request()
    serving.held.add(1)
    serving.note_success("old")
    serving.note_fault("new", "worker", "it crashed")
    assert serving.traffic == asked.traffic and asked.held.total == 1 and asked.idle_seconds < 60
    assert [(each.succeeded, each.cause) for each in asked.outcomes()] == [(0, "it crashed"), (1, "")]
