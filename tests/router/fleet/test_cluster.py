"""What a router does on a cluster: DNS, the control port, and changes of workers and routers under load."""

import asyncio
import socket

import aiohttp
import msgspec
import openai
import pytest

from pdserve_api.fleet_report import FleetReport
from pdserve_api.keys import authorization
from pdserve_api.launch import ClusterRouting, Listener, RouterLaunch
from pdserve_router.server import open_router
from pdserve_router.timeouts import Timeouts
from tests.router import models
from tests.router.rig import HELLO, NAME, TEXT, eventually, text_of
from tests.router.stand_in import SECRET


@pytest.fixture
async def pod(unstarted, monkeypatch):
    """A router that finds one colocated `worker` through a resolver whose `answer` the test sets."""
    rig = unstarted
    rig.worker = await rig.start_worker("colocated", manual=True)
    rig.answer, rig.lookups = [], 0

    async def resolve(name, *_, **__):
        assert name == "workers.test"
        rig.lookups += 1
        if isinstance(rig.answer, Exception):
            raise rig.answer
        return [(0, 0, 0, "", (host, 0)) for host in rig.answer]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", resolve)
    with rig.bind():
        rig.control_url, control_port = rig.url, rig.port
    rig.bind().close()
    services = {"colocated": "workers.test"}
    launch = RouterLaunch(
        listener=Listener(host="127.0.0.2", port=rig.port),  # the clients use 127.0.0.1, as port-forward does
        served_name=NAME,
        workers=[],
        cluster=ClusterRouting(services=services, worker_port=rig.worker.port, control_port=control_port),
    )
    timeouts = Timeouts(reconnect=0.02, discovery=0.01, new_request=0, late_requests=0)
    rig.router = await rig.enter_async_context(open_router(launch, SECRET, None, timeouts))
    await rig.open_clients(None)
    return rig


async def answer(pod, value):
    pod.answer, before = value, pod.lookups

    async def is_read():
        return pod.lookups > before + 1

    await eventually(is_read)


async def link(pod):
    await answer(pod, ["127.0.0.1"])
    await pod.wait_for_state(pod.worker, "ready")


async def control(pod, path, secret=None):
    url = pod.control_url.replace("127.0.0.1", "127.0.0.2") + path
    async with aiohttp.request("GET", url, headers=secret and authorization(secret)) as response:
        return response.status, await response.read()


async def test_dns_introduces_workers_but_takes_none_away_that_answers(pod):
    await link(pod)
    stream, attempt = await pod.open_stream(pod.worker)
    await answer(pod, socket.gaierror(socket.EAI_NONAME, "unknown"))
    attempt.finish()
    assert (await text_of(stream), len(pod.worker.attempts)) == (TEXT, 1)

    await pod.worker.kill()

    async def is_forgotten():
        return (await pod.get("/workers"))[1] == []

    await eventually(is_forgotten)


async def test_a_failing_resolver_changes_nothing(pod):
    await answer(pod, ["::1"])
    await answer(pod, socket.gaierror(socket.EAI_AGAIN, "try again"))
    assert [each["url"] for each in (await pod.get("/workers"))[1]] == [f"http://[::1]:{pod.worker.port}"]


async def test_it_stays_ready_and_holds_requests_while_a_worker_is_replaced(pod):
    assert [(await control(pod, path))[0] for path in ("/live", "/ready")] == [200, 503]
    await link(pod)
    assert [(await control(pod, "/fleet", secret))[0] for secret in (None, "wrong")] == [401, 401]
    report = msgspec.json.decode((await control(pod, "/fleet", SECRET))[1], type=FleetReport)
    assert (report.can_serve, report.ready) == (True, {"127.0.0.1": 0})
    assert report.compatibilities == [msgspec.json.decode(msgspec.json.encode(pod.worker.compatibility))]

    await pod.worker.kill()
    await pod.wait_for_state(pod.worker, "unavailable")
    call = pod.chat()

    async def is_waiting():
        return await pod.metric("open_requests") == 1

    await eventually(is_waiting)
    assert ((await control(pod, "/ready"))[0], (await pod.get("/health"))[0]) == (200, 503)
    await pod.worker.start()
    (await pod.worker.next_attempt()).finish()
    assert (await call).choices[0].message.content == TEXT


async def test_a_leaving_router_answers_late_requests_and_closes_their_connections(pod):
    await link(pod)
    stream, attempt = await pod.open_stream(pod.worker)
    leaving = asyncio.create_task(pod.router.shutdown.serve_late_requests(600, 0))

    call = asyncio.create_task(
        pod.client.chat.completions.with_raw_response.create(model=NAME, messages=HELLO)
    )
    (await pod.worker.next_attempt()).finish()

    assert (await call).headers["Connection"] == "close"
    assert not leaving.done()
    attempt.finish()
    assert await text_of(stream) == TEXT
    assert 0 < await leaving < 600


@pytest.mark.parametrize("overtime", [0, 600])
async def test_a_leaving_router_finishes_a_stream_that_outlasts_its_drain(pod, overtime):
    await link(pod)
    stream, attempt = await pod.open_stream(pod.worker)

    async def leave():
        await pod.router.gate.drain(await pod.router.shutdown.serve_late_requests(0.01, overtime))

    leaving = asyncio.create_task(leave())
    await asyncio.wait([leaving], timeout=0.3 if overtime else 30)
    if overtime:
        attempt.finish()
        assert await text_of(stream) == TEXT
    else:
        with pytest.raises(openai.APIError, match="shut down before"):
            await text_of(stream)
    await asyncio.wait_for(leaving, 30)


@pytest.mark.parametrize(
    ("successor", "moves"),
    [({}, True), (None, True), ({"weights": "b"}, False), ({"pool_tokens": 100}, False)],
)
async def test_an_overdue_worker_keeps_only_the_streams_that_would_be_lost(rig, successor, moves):
    old = await rig.add("colocated", manual=True)
    stream, attempt = await rig.open_stream(old)
    if successor is not None:
        await rig.add("colocated", **successor)

    old.drain(is_overdue=True)

    await rig.wait_for_state(old, "draining")
    assert await rig.metric("failovers_total", cause="draining") == moves
    if moves:
        await asyncio.wait_for(attempt.cancelled.wait(), 30)
        await rig.add("colocated")
    else:
        attempt.finish()
    assert await text_of(stream) == TEXT


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_without_a_token_moves_to_the_model_that_is_left(rig, stream):
    old = await rig.add("colocated", manual=True)
    call = rig.chat(stream=stream)
    await old.next_attempt()
    new = await rig.add("colocated", model=models.smollm2(), weights="b")

    await old.kill()

    reply = await call
    assert (await text_of(reply) if stream else reply.choices[0].message.content) == TEXT
    assert new.attempts[0].request.prompt == new.model.chat_prompt(HELLO)


async def test_a_worker_of_another_wire_version_is_reported_and_never_linked(pod, monkeypatch, caplog):
    await pod.worker.kill()
    monkeypatch.setattr("pdserve_api.wire.ROUTER_LINK_PATH", "/wire/0/router")
    await pod.worker.start()
    await answer(pod, ["127.0.0.1"])

    async def report():
        return msgspec.json.decode((await control(pod, "/fleet", SECRET))[1], type=FleetReport)

    async def is_reported():
        return (await report()).other_wire == ["127.0.0.1"]

    await eventually(is_reported)
    assert "another wire version" in (await report()).problems["127.0.0.1"]
    assert "another wire version" in caplog.text
    assert (await control(pod, "/ready"))[0] == 503
