"""Tokens that are written straight from the link look like all others."""

import asyncio
import http.client
import io
import json
from types import SimpleNamespace

import pytest

from tests.router import models
from tests.router.rig import HELLO


@pytest.mark.parametrize("version", ["1.0", "1.1"])
async def test_events_are_the_same_from_a_template_as_rendered_whole(rig, version):
    name, text = '100%b "\0"', 'a %b "\0" 100% 🙂 b\nc'
    worker = await rig.add("colocated", model=models.smollm2(), text=text, name=name, manual=True)
    body, replies = json.dumps({"messages": HELLO, "stream": True}), []
    head = f"POST /v1/chat/completions HTTP/{version}\r\nHost: localhost\r\nConnection: close"
    for fields in ("", ', "return_token_ids": true'):  # ids make each event be rendered whole
        data = body[:-1] + fields + "}"
        reader, writer = await asyncio.open_connection("127.0.0.1", rig.port)
        writer.write(f"{head}\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode())
        attempt = await worker.next_attempt()
        while not attempt.emit(1):  # noqa: ASYNC110 - each token gets a frame of its own
            await asyncio.sleep(0.002)
        raw = io.BytesIO(await reader.read())
        writer.close()
        (response := http.client.HTTPResponse(SimpleNamespace(makefile=lambda mode, raw=raw: raw))).begin()
        *events, done, _ = response.read().decode().split("\n\n")
        chunks = [json.loads(each.removeprefix("data: ")) for each in events]
        assert (done, {each["model"] for each in chunks}) == ("data: [DONE]", {name})
        replies.append([delta for each in chunks if (delta := each["choices"][0]["delta"])["content"]])
    assert replies[0] == replies[1]
    assert "".join(delta["content"] for delta in replies[0]) == text
