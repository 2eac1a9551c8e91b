"""Bad requests get a 4xx in OpenAI's shape, and never reach a worker."""

import asyncio
import gzip
import io
import json
import threading

import openai
import pytest

from pdserve_router.text.codec import Codec
from tests.router.rig import HELLO, NAME, TEXT, text_of

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
VALID = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "the fox"}}

BAD_ON_BOTH = {
    "temperature": [-0.1, 2.1, "hot", True],
    "top_p": [-1, 1.5],
    "top_k": [-2, 1.5, 2**70],
    "min_p": [2],
    "presence_penalty": [3],
    "frequency_penalty": [-3],
    "repetition_penalty": [0, 1e300],
    "seed": [2**64, -(2**63) - 1, "7"],
    "max_tokens": [0, -1, 512, 2**70],
    "max_completion_tokens": [0],
    "logit_bias": [{"x": 1}, {"-1": 1}, {"1": 101}, {"100000": 1}, dict.fromkeys(range(1025), 1)],
    "stop_token_ids": [[-1], [100_000], ["a"]],
    "stop": [7, ["a"] * 17, "a" * 257],
    "stream_options": [7, {"include_usage": "yes"}],
    "n": [0, 129],
    "min_tokens": [-1, 512],
    "cache_salt": [1, "a" * 1025],
    "best_of": [2],
    "suffix": ["x"],
    "tools": [[{"type": "function", "function": {"name": 1}}], [{"type": "custom", "custom": {}}]],
    "tool_choice": ["required", "always", {"type": "function", "function": {"name": "f"}}],
    "response_format": [
        {"type": "xml"},
        {"type": "json_schema"},
        {"type": "text", "json_schema": {}},
        {"type": "json_object", "schema": {"type": "object"}},
        {"type": "json_schema", "json_schema": {"type": "object"}},
        {"type": "json_schema", "json_schema": {"schema": {"type": "wizard"}}},
    ],
    "temprature": [1],
}
BAD = {
    CHAT: {
        "messages": [
            None,
            [],
            "hello",
            HELLO * 4097,
            [{"role": "wizard", "content": "x"}],
            [{"role": "user"}],
            [{"role": "user", "contents": "x"}],
            [{"role": "tool", "content": "x"}],
            [{"role": "function", "content": "x"}],
            [{"role": "assistant", "content": "x", "tool_calls": [{"id": "1"}]}],
            [{"role": "user", "content": [{"type": "input_audio"}]}],
            [{"role": "user", "content": [{"type": "text"}]}],
            [{"role": "user", "content": "the " * 600}],
        ],
        "echo": [True],
        "logprobs": [3],
        "top_logprobs": [3, 21],
    },
    COMPLETIONS: {
        "prompt": [
            None,
            "",
            [],
            [[]],
            [""],
            5,
            [1, "a"],
            [-1],
            [10**5],
            [1] * 512,
            ["a", ""],
            ["a", [1]],
            [[1], [10**5]],
            ["a"] * 257,
            ["a", "the " * 600],
        ],
        "logprobs": [-1, 21, True],
    },
}


async def refusal(rig, path, method="POST", **options):
    async with rig.http.request(method, path, **options) as response:
        body = await response.json()
    assert set(body.get("error", ())) == {"message", "type", "param", "code"}, options
    assert 0 < len(body["error"]["message"]) <= 500
    return response.status, body["error"]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_bad_parameter_is_named(rig, path, stream):
    worker = await rig.add("colocated")
    for field, values in (BAD_ON_BOTH | BAD[path]).items():
        for value in values:
            status, error = await refusal(rig, path, json=VALID[path] | {"stream": stream, field: value})
            assert (status, error["param"]) == (400, field), error
    assert not worker.attempts


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_malformed_bodies(rig, path):
    worker = await rig.add("colocated")
    valid = json.dumps(VALID[path]).encode()
    extras = [
        b'"temperature": NaN',
        b'"temperature": 1e999',
        b'"stop": "\\ud800"',
        b'"stop": "\xff"',
        b'"\xff": 1',
        b'"n": "\xff"',
        b'"seed": ' + b"9" * 5000,
        b'"metadata": ' + b"[" * 100_000 + b"]" * 100_000,
        b'"%b": 1' % (b"k" * 100_000),
        b",".join(b'"%d": null' % number for number in range(128)),
    ]
    bodies = [b"", b"{", b"[]", b"null", b"\xff\xfe", *(valid[:-1] + b"," + each + b"}" for each in extras)]
    for bad in (b"\\udc00", b"\\ud800 ", b"\xed\xa0\x80"):
        bodies.append(valid.replace(b"hello", bad).replace(b"the fox", bad))
    for body in bodies:
        assert (await refusal(rig, path, data=body))[0] == 400, body[:100]
    assert (await refusal(rig, path, data=valid, headers={"Content-Encoding": "gzip"}))[0] == 400
    assert not worker.attempts


async def test_harmless_values_are_accepted(rig):
    await rig.add("colocated")
    harmless = {"n": 1, "user": "u", "metadata": {"a": "b"}, "tools": [], "tool_choice": "auto", "stop": ""}
    harmless |= {"response_format": {"type": "text"}, "echo": False, "store": False, "logprobs": False}
    harmless |= dict.fromkeys(["seed", "max_tokens", "temperature", "logit_bias", "stream", "unheard_of"])
    for path, valid in VALID.items():
        async with rig.http.post(path, json=valid | harmless) as response:
            assert response.status == 200, await response.text()


async def test_the_body_limit_grows_with_the_context(rig):
    large = json.dumps(VALID[CHAT]).encode().ljust(4 * 2**20 + 1)
    assert (await refusal(rig, CHAT, data=io.BytesIO(large)))[0] == 413
    assert (await refusal(rig, CHAT, data=io.BytesIO(large), chunked=True))[0] == 413
    packed = {"data": gzip.compress(large, 1), "headers": {"Content-Encoding": "gzip"}}
    assert (await refusal(rig, CHAT, **packed))[0] == 413

    await rig.add("colocated", max_context=140_000, pool_tokens=140_000)
    async with rig.http.post(CHAT, data=io.BytesIO(large)) as response:
        assert response.status == 200


async def test_a_body_that_never_arrives(unstarted):
    await unstarted.start(body=0.05)
    reader, writer = await asyncio.open_connection("127.0.0.1", unstarted.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
    assert b" 408 " in await reader.readline()
    writer.close()


async def test_a_prompt_that_cannot_fit_is_refused_untokenised(rig):
    await rig.add("colocated")
    status, error = await refusal(rig, COMPLETIONS, json={"prompt": "the " * 100_000})
    assert (status, error["code"]) == (400, "context_length_exceeded")
    assert "400000 characters" in error["message"]


async def test_others_are_served_while_a_long_prompt_is_tokenised(rig, monkeypatch):
    await rig.add("colocated", max_context=20_000, pool_tokens=20_000)
    began, release, encode = threading.Event(), threading.Event(), Codec.encode_text

    def slow_encode(*arguments):
        began.set()
        release.wait(60)
        return encode(*arguments)

    monkeypatch.setattr(Codec, "encode_text", slow_encode)
    long_call = rig.complete("the " * 10_000)
    await asyncio.to_thread(began.wait, 30)

    assert await text_of(await rig.chat(stream=True)) == TEXT
    assert not long_call.done()
    release.set()
    assert (await long_call).usage.prompt_tokens > 10_000


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [({"pool_tokens": 64}, {}), ({}, {"pool_tokens": 64}), ({"max_context": 64}, {})],
)
async def test_the_least_limit_of_any_worker_holds(rig, prefill, decode):
    await rig.add_pair()
    await rig.add("prefill", **prefill)
    await rig.add("decode", **decode)
    endless = {"extra_body": {"ignore_eos": True}}

    assert (await rig.chat(**endless)).usage.total_tokens == 64
    assert (await rig.complete([5] * 60, **endless)).usage.total_tokens == 64
    assert (await rig.complete([5] * 60, max_tokens=4)).usage.total_tokens == 64
    with pytest.raises(openai.BadRequestError, match="limited to 64 tokens"):
        await rig.complete([5] * 60, max_tokens=5)


async def test_unknown_routes_methods_and_models(rig):
    assert (await refusal(rig, "/v1/embeddings"))[0] == 404
    assert (await refusal(rig, CHAT, method="GET"))[0] == 405
    assert (await refusal(rig, "/v1/models/other", method="GET"))[0] == 404
    status, error = await refusal(rig, CHAT, json=VALID[CHAT] | {"model": "other"})
    assert (status, error["code"]) == (404, "model_not_found")
    assert NAME in error["message"]
