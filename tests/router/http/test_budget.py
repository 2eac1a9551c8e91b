"""Requests, replies and connections share one budget of bytes, and a quiet client is answered throughout."""

import asyncio
import json
import resource
import socket

import openai
import pytest

from pdserve_router import server
from pdserve_router.http import connections, gate
from tests.router import models
from tests.router.rig import HELLO, TEXT, eventually, soon
from tests.router.stand_in import Attempt

CHAT = "/v1/chat/completions"
LONG = {"max_context": 50_000, "pool_tokens": 50_000}
LOGPROBS = {"logprobs": True, "top_logprobs": 20}


@pytest.fixture
async def small(unstarted, monkeypatch):
    """A budget of 24 MiB, and clients that stall at once."""
    for module in (gate, connections):
        monkeypatch.setattr(module, "STALL_SECONDS", 0.05)
    await unstarted.start(memory_mib=64)
    return unstarted


def until(check):
    return eventually(lambda: asyncio.sleep(0, check()))


def held_by_requests(rig):
    return sum(each.size for each in rig.router.budget.accounts if each.tenant is not None)


async def is_closed(reader):
    try:
        await asyncio.wait_for(reader.read(), 30)
    except ConnectionResetError:
        return True
    return reader.at_eof()


async def test_an_unread_reply_counts_until_it_has_to_make_way(small):
    model = (await small.add("colocated", model=models.smollm2())).model
    (token,) = model.encode("-" * 64)
    data, writers, loop = json.dumps({"tokens": [token] * 12_000}).encode(), [], asyncio.get_running_loop()
    for count in range(1, 13):
        writers.append(peer := socket.create_connection(("127.0.0.1", small.port)))
        peer.setblocking(False)
        await loop.sock_sendall(
            peer, b"POST /detokenize HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data)
        )
        assert b" 200 " in await loop.sock_recv(peer, 20)
        await asyncio.sleep(0.1)
        if count == 3:
            assert await small.metric("open_requests") == 3
            assert held_by_requests(small) > 3 * 12_000 * 64
    assert small.router.gate.open_requests < 9
    assert (await small.chat()).choices[0].message.content == TEXT
    for writer in writers:
        writer.close()
    await until(lambda: held_by_requests(small) == 0)


async def test_the_largest_backlog_ends_and_the_other_stream_goes_on(small):
    worker = await small.add("colocated", manual=True, **LONG)
    quiet, attempt = await small.open_stream(worker)
    _, writer = await small.post_by_hand({"messages": HELLO, "stream": True, "ignore_eos": True} | LOGPROBS)
    flood = await worker.next_attempt()
    for _ in range(200):
        flood.emit(100)
    await soon(flood.cancelled)
    attempt.finish()
    assert "".join([chunk.choices[0].delta.content async for chunk in quiet]) == TEXT
    writer.close()
    await until(lambda: held_by_requests(small) == 0)


async def test_a_reply_that_cannot_fit_is_refused_before_it_is_generated_and_can_be_streamed(small):
    worker = await small.add("colocated", **LONG)
    large = {"n": 4, "max_tokens": 1000, "extra_body": {"ignore_eos": True}} | LOGPROBS
    with pytest.raises(openai.APIStatusError, match="stream the reply") as refused:
        await small.chat(**large)
    assert (refused.value.status_code, refused.value.code, worker.attempts) == (413, "request_too_large", [])
    body = {"messages": HELLO, "stream": True} | large.pop("extra_body") | large
    async with small.http.post(CHAT, json=body) as response:
        assert (await response.read()).count(b'"finish_reason":"length"') == 4


async def test_running_requests_do_not_make_way_for_new_ones_of_their_size(small):
    worker = await small.add("colocated", manual=True, **LONG)
    body, calls = {"messages": HELLO, "metadata": "x" * 700_000}, []

    async def post():
        async with small.http.post(CHAT, json=body) as response:
            return response.status

    while not calls or not calls[-1].done():
        calls.append(asyncio.create_task(post()))
        await until(lambda: calls[-1].done() or len(worker.attempts) == len(calls))
    worker.on_attempt = Attempt.finish
    assert (await small.chat()).choices[0].message.content == TEXT
    for attempt in worker.attempts[:-1]:
        attempt.finish()
    assert await asyncio.gather(*calls) == [200] * (len(calls) - 1) + [429]


async def test_half_sent_headers_count_and_are_closed_to_make_room(small):
    await small.add("colocated")
    peers = [await asyncio.open_connection("127.0.0.1", small.port) for _ in range(200)]
    for _, writer in peers:
        writer.write(b"POST / HTTP/1.1\r\n" + b"X: %b\r\n" % (b"x" * 8000) * 15)
    await until(lambda: sum(reader.at_eof() or bool(reader.exception()) for reader, _ in peers) >= 90)
    await asyncio.sleep(0.06)
    assert (await small.chat()).choices[0].message.content == TEXT
    for _, writer in peers:
        writer.close()


async def test_each_requests_headers_are_limited_and_its_body_does_not_count(small):
    await small.add("colocated")
    reader, writer = await asyncio.open_connection("127.0.0.1", small.port)
    body = json.dumps({"prompt": "Hi", "metadata": "x" * 200_000}).encode()
    start, line = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n", b"X: %b\r\n" % (b"x" * 8000)
    for _ in range(2):
        writer.write(start + line * 16 + b"Content-Length: %d\r\n\r" % len(body))
        await asyncio.sleep(0.02)
        writer.write(b"\n" + body)
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200")
        await reader.readexactly(int(head.partition(b"Content-Length: ")[2].split()[0]))
    await until(lambda: small.router.gate.open_requests == 0)
    writer.write((start + line * 17)[: connections.MAX_HEAD_BYTES])
    assert (await reader.read()).startswith(b"HTTP/1.1 431")
    writer.close()


async def test_idle_connections_are_closed_and_a_waiting_request_is_not(unstarted):
    rig = unstarted
    await rig.start(idle=0.3)
    worker = await rig.add("colocated", manual=True)
    stream, attempt = await rig.open_stream(worker)
    starts = (b"", b"POST / HTTP/1.1\r\nHo", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
    peers = [await asyncio.open_connection("127.0.0.1", rig.port) for _ in starts]
    for (_, writer), start in zip(peers, starts, strict=True):
        writer.write(start)
    for reader, writer in peers:
        assert await is_closed(reader)
        writer.close()
    attempt.finish()
    assert [chunk async for chunk in stream][-1].choices[0].finish_reason == "stop"


async def test_connections_that_are_left_at_once_are_all_closed(unstarted):
    await unstarted.start()
    peers = [await asyncio.open_connection("127.0.0.1", unstarted.port) for _ in range(200)]
    for _, writer in peers:
        writer.write_eof()
    for reader, writer in peers:
        assert await is_closed(reader)
        writer.close()


async def test_at_the_limit_of_connections_the_longest_idle_one_makes_way(unstarted, monkeypatch):
    monkeypatch.setattr(server, "raise_open_files_limit", lambda: 4)
    await unstarted.start()
    await unstarted.add("colocated")
    peers = [await asyncio.open_connection("127.0.0.1", unstarted.port) for _ in range(6)]
    assert (await unstarted.chat()).choices[0].message.content == TEXT
    assert await is_closed(peers[0][0]) and not peers[-1][0].at_eof()
    for _, writer in peers:
        writer.close()


async def test_at_the_limit_of_requests_only_a_stalled_one_makes_way(small, monkeypatch):
    monkeypatch.setattr(gate, "MAX_OPEN_REQUESTS", 1)
    worker = await small.add("colocated", manual=True)
    reader, writer = await small.post_by_hand(None)
    await small.wait_for_metric("open_requests", 1)
    await asyncio.sleep(0.06)
    stream, _ = await small.open_stream(worker)
    assert b" 429 " in await reader.readline()
    await asyncio.sleep(0.06)
    with pytest.raises(openai.RateLimitError, match="1 open requests"):
        await small.chat()
    writer.close()
    await stream.close()


@pytest.mark.parametrize(("hard", "soft", "fitting"), [(2**20, 12288, 8192), (3000, 3000, 2000)])
def test_the_limit_of_open_files_is_raised_to_fit(monkeypatch, hard, soft, fitting):
    limits = [(1024, hard)]
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda kind, new: limits.append(new))
    assert (connections.raise_open_files_limit(), limits[-1]) == (fitting, (soft, hard))
