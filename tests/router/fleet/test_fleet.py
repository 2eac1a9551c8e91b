"""Links, pairing, and the routes that describe them."""

import asyncio
from collections import Counter

import openai
import pytest
from msgspec import structs

from pdserve_router.protocols.routes import PARSERS
from tests.router import models
from tests.router.rig import HELLO, NAME, TEXT, eventually, soon, text_of


async def test_health_needs_a_compatible_pair(rig, caplog):
    await rig.add("decode")
    assert (await rig.get("/health"))[0] == 503
    stranger = await rig.add("prefill", page_size=32)
    assert (await rig.get("/health"))[0] == 503
    partner = await rig.add("prefill")
    assert (await rig.get("/health"))[0] == 200

    await asyncio.gather(rig.chat(), rig.chat())

    assert {attempt.prefill_url for attempt in rig.workers[0].attempts} == {partner.address.url}
    assert caplog.text.count("layout.page_size: prefill has 32, decode has 16") == 1
    assert sum(worker.tokenizer_fetches for worker in rig.workers) == 1
    await soon(stranger.heard_heartbeat)


async def test_without_a_pair_a_request_gets_503(unstarted):
    await unstarted.start(new_request=0.05, replacement=0.05)
    prefill, _ = await unstarted.add_pair()
    prefill.drain()
    await unstarted.wait_for_state(prefill, "draining")
    with pytest.raises(openai.InternalServerError) as refused:
        await unstarted.chat(stream=True)
    assert (refused.value.status_code, refused.value.response.headers["Retry-After"]) == (503, "1")


async def test_a_request_waits_for_a_worker_that_is_about_to_come(unstarted):
    await unstarted.start(new_request=30)
    call = unstarted.chat()

    async def is_waiting():
        return await unstarted.metric("open_requests") == 1

    await eventually(is_waiting)
    await unstarted.add("colocated")
    assert (await call).choices[0].message.content == TEXT


async def test_requests_go_to_the_least_loaded_workers(rig):
    prefills = [await rig.add("prefill") for _ in range(2)]
    busy = await rig.add("decode", manual=True)
    waiting = rig.chat()
    held = await busy.next_attempt()
    idle = await rig.add("decode")

    for _ in range(3):
        await rig.chat()

    (other,) = {each.address.url for each in prefills} - {held.prefill_url}
    assert [attempt.prefill_url for attempt in idle.attempts] == [other] * 3
    held.finish()
    await waiting


async def test_idle_workers_take_turns(rig):
    (_, first), (_, second) = await rig.add_pair(), await rig.add_pair()
    for _ in range(4):
        await rig.chat()
    assert (len(first.attempts), len(second.attempts)) == (2, 2)
    assert list(Counter(each.prefill_url for each in first.attempts + second.attempts).values()) == [2, 2]


async def test_two_models_each_get_their_own_tokens(rig):
    old = await rig.add("colocated", model=models.pieces())
    new = await rig.add("colocated", model=models.smollm2(), weights="b")
    for _ in range(2):
        assert (await rig.chat()).choices[0].message.content == TEXT
    for worker in (old, new):
        (attempt,) = worker.attempts
        assert attempt.request.prompt == worker.model.chat_prompt(HELLO)
        assert attempt.request.model == worker.compatibility.model


async def test_a_worker_that_leaves_the_list_loses_its_requests(rig):
    leaving = await rig.add("colocated", manual=True)
    stream, _ = await rig.open_stream(leaving)
    staying = await rig.add("colocated")
    rig.router.links.update([staying.address])
    assert await text_of(stream) == TEXT
    assert [entry["url"] for entry in (await rig.get("/workers"))[1]] == [staying.address.url]


@pytest.mark.parametrize(
    ("damage", "detail"),
    [({"tokenizer_json": "{}"}, "cannot load"), ({"fingerprint": "other"}, "not the one")],
)
async def test_a_worker_with_a_bad_tokenizer_is_tried_again(rig, damage, detail):
    worker = await rig.start_worker("colocated")
    sound = worker.model
    worker.model = models.Model(structs.replace(sound.files, **damage), sound.oracle)
    rig.router.links.update([worker.address])

    async def is_explained():
        return detail in (await rig.entry(worker))["detail"]

    await eventually(is_explained)
    worker.model = sound
    await rig.wait_for_state(worker, "ready")


@pytest.mark.parametrize("local", [True, False])
async def test_workers_route(unstarted, local):
    rig = unstarted
    await rig.start(local=local)
    prefill, decode = await rig.add_pair()
    expected = {"role": "prefill", "url": prefill.address.url, "state": "ready"}
    entry = await rig.entry(prefill)
    if local:  # what `up` needs to restart it alike
        assert entry.pop("pin")["weights"] == "a"
        expected |= {"pid": prefill.pid, "cache_tokens": 4096}
    assert entry == expected

    await decode.kill()

    await rig.wait_for_state(decode, "unavailable")
    assert "pid" not in await rig.entry(decode)
    assert [await rig.metric("ready_workers", role=role) for role in ("prefill", "decode")] == [1, 0]


async def test_models_route(rig):
    (card,) = (await rig.client.models.list()).data
    assert card.id == NAME
    assert await rig.client.models.retrieve(NAME) == card


async def test_metrics_agree_with_usage(rig):
    worker = await rig.add("colocated")
    worker.group = 3
    usage = (await rig.chat()).usage
    await rig.get("/anything/a/client/types")

    assert await rig.metric("prompt_tokens_total") == usage.prompt_tokens
    assert await rig.metric("completion_tokens_total") == usage.completion_tokens
    assert await rig.metric("inter_token_latency_seconds_count") == usage.completion_tokens - 3
    assert await rig.metric("time_to_first_token_seconds_count") == 1
    assert await rig.metric("request_duration_seconds_count") == 1
    assert await rig.metric("requests_total", route="/v1/chat/completions", status="200") == 1
    assert await rig.metric("requests_total", route="other", status="404") == 1
    async with rig.http.get("/metrics") as response:
        page = await response.text()
    for route in PARSERS:  # an alert's `rate` sees a first failure only in a series that exists already
        assert f'requests_total{{route="{route}",status="503"}} 0' in page
