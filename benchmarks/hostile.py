"""The loads of `benchmarks.neighbours`: the costliest things that one client can send."""

import asyncio
import contextlib
import json
import random
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import urlsplit

import uvloop

Json = dict[str, object]

CONTEXT = 2**20
KEY, OTHER_KEY = "shared-with-the-quiet-client", "another-tenant"
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"

_LONGEST_TOKEN = 2  # a special one
_FOREVER: Json = {"max_tokens": 4000, "ignore_eos": True, "stream": True}


class Load(NamedTuple):
    """The bytes that each connection sends once."""

    data: list[bytes]
    reads: bool = True


def _post(path: str, body: Json, connections: int = 1, *, reads: bool = True, key: str = KEY) -> Load:
    data = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\nConnection: close"
    return Load([f"{head}\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data] * connections, reads)


def _choices(**fields: object) -> Load:
    return _post(TEXT, _FOREVER | {"prompt": ["a", "b"], "n": 128} | fields)


def _chat(text: str, connections: int = 1, **fields: object) -> Load:
    return _post(CHAT, {"messages": [{"role": "user", "content": text}], **fields}, connections)


def _prompts(count: int, tokens: int) -> list[list[int]]:
    return [random.Random(seed).choices(range(20, 250), k=tokens) for seed in range(count)]


def _alternatives(factors: int) -> Json:
    """A schema that expands to 2 ** factors alternatives."""

    def branch(name: str, kind: str) -> Json:
        return {"type": "object", "properties": {name: {"type": kind}}}

    parts = [{"anyOf": [branch(f"a{i}", "string"), branch(f"b{i}", "integer")]} for i in range(factors)]
    return {"allOf": parts}


def _constrained(schema: Json, n: int = 128) -> Load:
    wanted = {"type": "json_schema", "json_schema": {"name": "slow", "schema": schema}}
    return _chat("Hi", n=n, response_format=wanted)


def _distinct(schema: Json) -> Load:
    """Sixteen requests at once, whose schemas differ so that none can use another's compilation."""
    wrapped: list[Json] = [
        {"type": "object", "properties": {f"k{i}": schema}, "required": [f"k{i}"]} for i in range(16)
    ]
    return Load([data for each in wrapped for data in _constrained(each, n=8).data])


def _headers(count: int) -> Load:
    return Load([b"POST / HTTP/1.1\r\n" + b"X: %b\r\n" % (b"x" * 8000) * count] * 2000)


_WIDE: Json = {"type": "object", "properties": {f"p{i}": {} for i in range(512)}}
_AMBIGUOUS: Json = {"type": "string", "pattern": r"^(\w{1,30}\s?){20,50}$"}

LOADS: dict[str, Callable[[], Load]] = {
    "nothing": lambda: Load([]),
    "full batch": _choices,
    "1,000 requests of another key": lambda: _post(TEXT, _FOREVER | {"prompt": "a"}, 1000, key=OTHER_KEY),
    "256 unstreamed choices": lambda: _choices(stream=False, max_tokens=1000),
    "logprobs": lambda: _choices(logprobs=20),
    "bias and penalties": lambda: _choices(
        logit_bias=dict.fromkeys(range(256), 1), repetition_penalty=1.1, frequency_penalty=0.1
    ),
    "penalties on long prompts": lambda: _choices(prompt=_prompts(2, 4096), repetition_penalty=1.1),
    "stop ids": lambda: _choices(stop_token_ids=list(range(256)), min_tokens=4000),
    "stop strings": lambda: _choices(stop=["a" * 128 + f"{number:0128}" for number in range(16)]),
    "256 long prompts": lambda: _choices(prompt=_prompts(256, 4096), n=1),
    "one long prompt": lambda: _chat("word " * 200_000, max_tokens=1),
    "128 alternatives": lambda: _constrained(_alternatives(7)),
    "512 alternatives": lambda: _constrained(_alternatives(9)),
    "512 optional keys": lambda: _constrained(_WIDE),
    "16 schemas of 128 alternatives": lambda: _distinct(_alternatives(7)),
    "16 schemas of 8,192 alternatives": lambda: _distinct(_alternatives(13)),
    "16 schemas of 512 optional keys": lambda: _distinct(_WIDE),
    "16 ambiguous patterns": lambda: _distinct(_AMBIGUOUS),
    "12 MB of emoji": lambda: _chat("🙂" * 3_000_000, 4),
    "12 MB of words": lambda: _chat("a b " * 3_000_000, 16),
    "unread tokenize": lambda: _post(
        "/tokenize", {"prompt": "a b " * 250_000, "return_token_strs": True}, 16, reads=False
    ),
    "unread detokenize": lambda: _post(
        "/detokenize", {"tokens": [_LONGEST_TOKEN] * 690_000}, 16, reads=False
    ),
    "unread echo": lambda: _post(
        TEXT,
        {"prompt": _prompts(1, 384), "n": 128, "echo": True, "logprobs": 20, "max_tokens": 0},
        16,
        reads=False,
    ),
    "unstreamed logprobs": lambda: _chat(
        "Hi", 4, n=128, logprobs=True, top_logprobs=20, max_tokens=100, ignore_eos=True
    ),
    "idle connections": lambda: Load([b""] * 10_000),
    "half-sent headers": lambda: _headers(16),
    "too many headers": lambda: _headers(100),
    "half-sent bodies": lambda: Load([_chat("x" * 30_000_000).data[0][:-1]] * 64),
}


def send_load(name: str, url: str, seconds: float) -> Counter[str]:
    """Keeps the load up for that long, and counts what became of its connections."""
    return uvloop.run(_send(LOADS[name](), urlsplit(url).port or 80, seconds))


async def _send(load: Load, port: int, seconds: float) -> Counter[str]:
    answers = ["open"] * len(load.data)

    async def connect(index: int) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(load.data[index])
            status = await reader.readline()
            answers[index] = f"× {status.split()[1].decode()}" if status else "closed"  # noqa: RUF001
            while load.reads and await reader.read(2**20):
                pass
            await asyncio.Future[None]()
        except ConnectionError:
            answers[index] = "closed"
        finally:
            writer.transport.abort()

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as group:
            for index in range(len(load.data)):
                group.create_task(connect(index))
                await asyncio.sleep(0)
            await asyncio.Future[None]()
    return Counter(answers)
