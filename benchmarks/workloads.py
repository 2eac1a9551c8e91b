"""The workloads. Replies end naturally or at the limit, and tokens are counted from `usage`."""

import hashlib
import json
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, takewhile
from pathlib import Path

from benchmarks.client import Client, Reply
from pdserve_api import UserError

Figures = dict[str, float]
Workload = Callable[[Client, list[str]], Figures]

_LONG_PROMPT_WORDS = 1100  # about 1,500 tokens


def read_prompts(path: Path) -> list[str]:
    try:
        prompts = [json.loads(line)["prompt"] for line in path.read_bytes().splitlines() if line.strip()]
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError):
        prompts = []
    if not prompts or not all(isinstance(prompt, str) and prompt.strip() for prompt in prompts):
        raise UserError(f'{path} must hold one JSON object a line, such as {{"prompt": "Hello"}}')
    return prompts


def single(client: Client, prompts: list[str]) -> Figures:
    """8 greedy chats, one at a time."""
    return _closed_loop(client, _take(prompts, 0, 8), streams=1)


def batch(client: Client, prompts: list[str]) -> Figures:
    """32 greedy chats, 8 at a time."""
    return _closed_loop(client, _take(prompts, 8, 40), streams=8)


def mixed(client: Client, prompts: list[str]) -> Figures:
    """4 streams of greedy chats, while 6 long prompts arrive one after another."""
    done = threading.Event()

    def stream(index: int) -> list[Reply]:
        own = cycle(_take(prompts, 40, 64)[index::4])
        return [client.chat(prompt) for prompt in takewhile(lambda _: not done.is_set(), own)]

    started = time.perf_counter()
    with ThreadPoolExecutor(4) as pool:
        streams = pool.map(stream, range(4))
        try:
            time.sleep(0.5)
            longs = [client.chat(_long_prompt(prompts, index), max_tokens=8) for index in range(6)]
        finally:
            done.set()
        replies = [reply for replies in streams for reply in replies]
    return _summary(replies, time.perf_counter() - started) | {
        "long_ttft_ms": 1e3 * statistics.median(reply.first_token_seconds for reply in longs),
        "long_prompt_tokens": statistics.median(reply.prompt_tokens for reply in longs),
    }


def greedy(client: Client, prompts: list[str]) -> Figures:
    """Every prompt once, 8 at a time."""
    return _closed_loop(client, prompts, streams=8)


def sampled(client: Client, prompts: list[str]) -> Figures:
    """Every prompt once, 8 at a time, each with a seed of its own."""
    return _closed_loop(client, prompts, streams=8, temperature=0.7, top_p=0.9)


SPEED: dict[str, Workload] = {"single": single, "batch": batch, "mixed": mixed}
ACCEPTANCE: dict[str, Workload] = {"greedy": greedy, "sampled": sampled}


def _take(prompts: list[str], start: int, stop: int) -> list[str]:
    """A file of fewer than 64 prompts repeats, which favours a server that caches prefixes."""
    return list(islice(cycle(prompts), start, stop))


def _long_prompt(prompts: list[str], index: int) -> str:
    text = " ".join(_take(prompts, 5 * index, 5 * index + len(prompts)))
    words = " ".join(islice(cycle(text.split()), _LONG_PROMPT_WORDS))
    tag = hashlib.sha256(bytes([index])).hexdigest()[:8]  # so that no two share a prefix
    return f"{tag} {words}\n\nSay in one sentence what the text above is about."


def _closed_loop(client: Client, prompts: list[str], streams: int, **options: float) -> Figures:
    started = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        replies = list(pool.map(lambda at: client.chat(prompts[at], seed=at, **options), range(len(prompts))))
    return _summary(replies, time.perf_counter() - started)


def _summary(replies: list[Reply], seconds: float) -> Figures:
    tokens = sum(reply.tokens for reply in replies)
    figures = {
        "tokens": tokens,
        "tokens_per_s": tokens / seconds,
        "ttft_ms": 1e3 * statistics.median(reply.first_token_seconds for reply in replies),
    }
    if stalls := sorted(stall for reply in replies for stall in reply.stalls):
        figures["stall_p50_ms"] = 1e3 * stalls[len(stalls) // 2]
        figures["stall_p99_ms"] = 1e3 * stalls[int(len(stalls) * 0.99)]
    return figures
