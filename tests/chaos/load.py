"""The requests of a chaos run, and clients that keep all of a stream that must not change."""

import asyncio
import json
import random
from collections import Counter
from dataclasses import dataclass, field

import aiohttp

from pdserve_cli.bench.prompts import BUILT_IN

_HUNG_SECONDS = 600
_SCHEMA = {
    "type": "object",
    "properties": {"answer": {"type": "string", "maxLength": 80}, "sure": {"type": "boolean"}},
    "required": ["answer", "sure"],
    "additionalProperties": False,
}


def make_requests(count, seed):
    """Bodies of each kind in turn. Two long texts recur, so that different requests share prefixes."""
    rng = random.Random(seed)
    texts = [" ".join(rng.sample(BUILT_IN, len(BUILT_IN))) for _ in range(2)]

    def chat(content, **options):
        return {"messages": [{"role": "user", "content": content}], "logprobs": True, **options}

    def long(prompt):
        return f"{rng.choice(texts)[: rng.randint(900, 1500)]}\n\n{prompt}"

    json_schema = {"type": "json_schema", "json_schema": {"name": "reply", "schema": _SCHEMA}}
    kinds = [
        lambda prompt: chat(prompt, temperature=0),
        lambda prompt: chat(long(prompt), top_p=0.9),
        lambda prompt: chat(prompt, max_tokens=256, ignore_eos=True, repetition_penalty=1.1),
        lambda prompt: {"prompt": long(prompt), "logprobs": 2, "frequency_penalty": 0.5},
        lambda prompt: chat(prompt, response_format=json_schema),
        lambda prompt: chat(long(prompt), stop=["\n\n", " and "], top_logprobs=3),
        lambda prompt: chat(prompt, n=2, top_k=40, min_tokens=16),
        lambda prompt: chat(long(prompt), temperature=0, ignore_eos=True),
    ]
    common = {"temperature": 0.8, "stream": True, "return_token_ids": True}
    return [
        common
        | {"seed": rng.getrandbits(32), "max_tokens": rng.randint(24, 128)}
        | kinds[index % len(kinds)](rng.choice(BUILT_IN))
        for index in range(count)
    ]


@dataclass
class Choice:
    """Collects one choice of a streamed reply."""

    text: str = ""
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish: str | None = None

    def take(self, chunk):
        delta, logprobs = chunk.get("delta") or {}, chunk.get("logprobs") or {}
        self.text += chunk.get("text") or delta.get("reasoning_content") or ""
        self.text += delta.get("content") or ""
        self.tokens += chunk.get("token_ids") or []
        self.logprobs += logprobs.get("content") or zip(
            logprobs.get("token_logprobs", []), logprobs.get("top_logprobs", []), strict=True
        )
        self.finish = chunk.get("finish_reason") or self.finish


@dataclass
class Stream:
    """Holds what one client received."""

    choices: dict = field(default_factory=dict)
    cancelled: bool = False
    error: str | None = None


def difference(stream, undisturbed):
    """Why a stream is wrong, or None. What a cancelled stream did get must be right too."""
    if stream.error:
        return stream.error
    if not stream.cancelled and stream.choices.keys() != undisturbed.choices.keys():
        return f"it has choices {sorted(stream.choices)}, not {sorted(undisturbed.choices)}"
    for index, choice in stream.choices.items():
        expected = undisturbed.choices[index]
        for part in ("tokens", "logprobs", "text"):
            got, wanted = getattr(choice, part), getattr(expected, part)
            if got != (wanted[: len(got)] if stream.cancelled else wanted):
                same = next((at for at, each in enumerate(wanted[: len(got)]) if each != got[at]), None)
                at = min(len(got), len(wanted)) if same is None else same
                return f"{part} differ at {at}: {got[at : at + 3]!r}, not {wanted[at : at + 3]!r}"
        if not stream.cancelled and choice.finish != expected.finish:
            return f"it ended with {choice.finish!r}, not {expected.finish!r}"
    return None


async def ask(session, body, *, leave_after_seconds=None, leave_after_chunks=None):
    stream, chunks = Stream(), 0
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    try:
        async with (
            asyncio.timeout(leave_after_seconds or _HUNG_SECONDS),
            session.post(path, json=body) as response,
        ):
            if response.status != 200:
                return Stream(error=f"status {response.status}: {await response.text()}")
            async for line in response.content:
                if line.startswith(b"data: [DONE]"):
                    return stream
                if not line.startswith(b"data: "):
                    continue
                if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                    return Stream(stream.choices, error=str(event["error"]))
                for chunk in event["choices"]:
                    stream.choices.setdefault(chunk["index"], Choice()).take(chunk)
                if (chunks := chunks + 1) == leave_after_chunks:
                    response.close()
                    return Stream(stream.choices, cancelled=True)
        stream.error = "the stream ended without [DONE]"
    except TimeoutError:
        stream.cancelled = leave_after_seconds is not None
        stream.error = None if stream.cancelled else f"no end within {_HUNG_SECONDS} s"
    except aiohttp.ClientError as error:
        stream.error = f"the connection failed: {error!r}"
    return stream


class Load:
    """Sends the run's requests, and keeps their streams."""

    def __init__(self, session, requests, streams, log):
        self.counts = Counter()
        self.wrong = []
        self._session, self._requests, self._streams, self._log = session, requests, streams, log
        self._undisturbed = []

    async def record_undisturbed(self):
        """One at a time and with cold caches, so that nothing is batched, retracted or shared."""
        for index, body in enumerate(self._requests):
            stream = await ask(self._session, body | {"cache_salt": f"undisturbed {index}"})
            whole = [
                each for each in stream.choices.values() if each.finish and each.logprobs and each.tokens
            ]
            if stream.error or len(whole) != body.get("n", 1):
                raise RuntimeError(f"request {index} fails even undisturbed: {stream.error or stream}")
            self._undisturbed.append(stream)

    async def run(self, seed, stop):
        async def client(rng):
            while not stop.is_set():
                # A salt of its own makes a request compute and transfer all of its pages.
                salt = {"cache_salt": str(rng.getrandbits(64))} if rng.random() < 0.5 else {}
                leaving = [
                    {"leave_after_seconds": rng.uniform(0.01, 2)},
                    {"leave_after_chunks": rng.randint(1, 24)},
                ]
                await self._check(rng.randrange(len(self._requests)), salt, **rng.choice(leaving + [{}] * 6))

        await asyncio.gather(*(client(random.Random(f"{seed} {each}")) for each in range(self._streams)))

    async def check_all(self):
        """Unsalted, so that it reads whatever the faults have left in the prefix caches."""
        waiting = iter(range(len(self._requests)))

        async def client():
            for index in waiting:
                await self._check(index, {})

        await asyncio.gather(*(client() for _ in range(self._streams)))

    async def _check(self, index, salt, **leaving):
        stream = await ask(self._session, self._requests[index] | salt, **leaving)
        self.counts["streams cancelled" if stream.cancelled else "streams run to their end"] += 1
        self.counts["tokens compared"] += sum(len(choice.tokens) for choice in stream.choices.values())
        if how := difference(stream, self._undisturbed[index]):
            self.wrong.append(f"request {index}: {how}")
            self._log(f"WRONG {self.wrong[-1]}")
