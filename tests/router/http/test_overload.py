"""More requests than the workers can take, bodies past their limits, and streams that are quiet or unread."""

import asyncio
import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve_api.keys import KeyFile
from pdserve_router.http.json_meter import JsonMeter
from tests.router.rig import HELLO, TEXT, WAITING, eventually, soon, text_of
from tests.router.stand_in import Attempt

CHAT = "/v1/chat/completions"

AWKWARD_TEXT = st.text('\\"[]{},:é\n', max_size=6)
JSON = st.recursive(
    AWKWARD_TEXT | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(AWKWARD_TEXT, inner, max_size=4),
)


async def test_a_full_queue_refuses_until_a_first_token_frees_a_place(unstarted):
    rig = unstarted
    await rig.start(max_queue=3)
    worker = await rig.add("colocated", manual=True)
    calls = [rig.chat() for _ in range(3)]
    attempts = [await worker.next_attempt() for _ in range(3)]

    with pytest.raises(openai.RateLimitError, match="all 3 places") as refused:
        await rig.chat(stream=True)
    assert (refused.value.code, refused.value.response.headers["Retry-After"]) == ("queue_full", "1")
    reader, writer = await rig.post_by_hand(None, length=2**18)  # a large one is refused without its body
    assert b" 429 " in await reader.readline()
    writer.close()
    assert (await rig.get("/health"))[0] == 200

    attempts[0].emit(1)
    await rig.wait_for_metric(WAITING, 2)
    worker.on_attempt = Attempt.finish
    assert len((await rig.chat(n=5)).choices) == 5  # one place is enough
    for attempt in attempts:
        attempt.finish()
    await asyncio.gather(*calls)
    assert await rig.metric(WAITING) == 0


async def test_neither_a_request_nor_a_key_can_keep_others_out_of_the_queue(unstarted, tmp_path):
    rig, path = unstarted, tmp_path / "keys"
    path.write_text("first\nsecond")
    await rig.start(max_queue=3, api_key=KeyFile(path, 2))
    worker = await rig.add("colocated", manual=True)
    calls = []

    async def is_admitted(key, n=1):
        calls.append(call := rig.chat(n=n, extra_headers={"Authorization": f"Bearer {key}"}))
        wanted = len(worker.attempts) + n
        await eventually(lambda: asyncio.sleep(0, call.done() or len(worker.attempts) == wanted))
        return not (call.done() and call.exception().code == "queue_full")

    assert [await is_admitted("first", n) for n in (8, 8, 1, 1, 1)] == [True, False, True, True, False]
    assert [await is_admitted("second") for _ in range(2)] == [True, False]
    for call in calls:
        call.cancel()


async def test_the_queue_grows_with_the_workers_and_leavers_free_their_places(unstarted):
    rig = unstarted
    await rig.start(max_queue=1)
    workers = [await rig.add("colocated", manual=True) for _ in range(2)]
    calls = [rig.chat(), rig.chat()]
    for worker in workers:
        await worker.next_attempt()
    with pytest.raises(openai.RateLimitError):
        await rig.chat()
    for call in calls:
        call.cancel()
    await rig.wait_for_metric(WAITING, 0)


async def test_a_quiet_stream_gets_comments_before_and_between_its_tokens(unstarted):
    rig = unstarted
    await rig.start(keep_alive=0.02)
    worker = await rig.add("colocated", manual=True)
    official = await rig.chat(stream=True)  # its headers came with a comment
    first = await worker.next_attempt()
    async with rig.http.post(CHAT, json={"messages": HELLO, "stream": True}) as response:
        attempt = await worker.next_attempt()
        assert await response.content.readuntil(b"\n\n") == b": keep-alive\n\n"
        attempt.emit(1)
        await response.content.readuntil(b"data: ")
        await response.content.readuntil(b": keep-alive\n\n")
        attempt.give_back("invalid", "too late for a status")
        assert b"too late for a status" in (rest := await response.content.read())
        assert rest.endswith(b"data: [DONE]\n\n")
    first.finish()
    assert await text_of(official) == TEXT


async def test_an_unread_stream_still_stops_its_worker_and_is_dropped_in_the_end(unstarted):
    rig = unstarted
    await rig.start(reader=1)
    worker = await rig.add(
        "colocated", manual=True, text="the " * 9000 + "dog", max_context=20_000, pool_tokens=20_000
    )
    request = {"messages": HELLO, "stream": True, "logprobs": True, "top_logprobs": 20, "stop": "dog"}
    _, writer = await rig.post_by_hand(request)  # its reply is far larger than the sockets' buffers
    attempt = await worker.next_attempt()
    for _ in range(90):
        attempt.emit(100)
    attempt.emit(len(worker.script) - 9001)

    await soon(attempt.cancelled)
    await rig.wait_for_metric("requests_total", 1, route=CHAT, status="499")
    assert await rig.metric("open_requests") == 0
    writer.close()


def measured(value):
    """Depth, and the number of objects, arrays and fields."""
    if not isinstance(value, list | dict):
        return 0, 0
    inner = [measured(each) for each in (value.values() if isinstance(value, dict) else value)]
    fields = len(value) if isinstance(value, dict) else 0
    return 1 + max((depth for depth, _ in inner), default=0), 1 + fields + sum(nodes for _, nodes in inner)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(JSON, st.integers(1, 9))
def test_a_body_is_measured_alike_wherever_it_is_cut(value, size):
    data, shape = json.dumps(value, ensure_ascii=False).encode(), JsonMeter(10**6)
    for start in range(0, len(data), size):
        shape.feed(data[start : start + size])
    assert (shape.deepest, shape.nodes) == measured(value)


@pytest.mark.parametrize("escaped", [False, True])
@pytest.mark.parametrize(("text", "width"), [("a\n", 1), ("a안b", 2), ("a🙂안", 4)])
def test_a_bodys_widest_character_is_found_wherever_it_is_cut(text, width, escaped):
    shape = JsonMeter(10)
    for byte in json.dumps(text, ensure_ascii=escaped).encode():
        shape.feed(bytes([byte]))
    assert shape.character_bytes == width


@pytest.mark.parametrize(
    ("metadata", "status", "message"),
    [
        (b"[" * 127 + b"]" * 127, 200, ""),
        (b'"' + b"[{,:" * 500_000 + b'"', 200, ""),
        (b"[" * 128 + b"]" * 128, 400, "128 levels"),
        (b"[" + b"{}," * 2**17 + b"0]", 413, "131072 objects"),
        (b"[" + b"0," * (2**20 + 512) + b"0]", 413, "1049088 values"),
    ],
    ids=["deep", "text", "deeper", "nodes", "values"],
)
async def test_limits_on_a_body_s_shape(rig, metadata, status, message):
    await rig.add("colocated")
    reader, writer = await rig.post_by_hand(b'{"prompt": "a", "metadata": %b}' % metadata, "/v1/completions")
    assert b" %d " % status in await reader.readline()
    assert message.encode() in await reader.readuntil(b"}")
    writer.close()
