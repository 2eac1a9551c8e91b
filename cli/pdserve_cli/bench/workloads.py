"""Sends patterns of requests to a server, and sums up their timings."""

import queue
import secrets
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, cycle, islice, takewhile
from typing import Any, TypeVar

from pdserve_api.prompts import Prompt
from pdserve_cli.bench.client import Client, Outcome, Reply

Figures = dict[str, float]
Job = TypeVar("Job")
Result = TypeVar("Result")

_LONG_PROMPT_WORDS = 1100  # about 1,500 tokens
# Opens each long prompt, so that none finds an earlier run's in the server's prefix cache.
_RUN_TAG = secrets.token_hex(4)
_END = object()


def in_parallel(work: Callable[[Job], Result], jobs: Iterable[Job], streams: int) -> Iterator[Result]:
    """Results as they come. The threads are daemons, so that Ctrl-C does not wait for their replies."""
    waiting, lock, left = iter(jobs), threading.Lock(), threading.Event()
    results: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run() -> None:
        try:
            while not left.is_set():
                with lock:
                    taken = list(islice(waiting, 1))
                if not taken:
                    break
                results.put([work(taken[0])])
        except Exception as error:
            results.put(error)
        results.put(_END)

    for _ in range(streams):
        threading.Thread(target=run, daemon=True).start()
    try:
        for _ in range(streams):
            while (item := results.get()) is not _END:
                if isinstance(item, Exception):
                    raise item
                yield item[0]
    finally:
        left.set()


def closed_loop(
    client: Client, prompts: Sequence[Prompt], streams: int, *, seed: int = 0, **options: float
) -> Figures:
    """Each prompt once, with a seed of its own. A stream sends its next when its last has ended."""
    started = time.perf_counter()
    jobs = zip(prompts, count(seed))
    outcomes = list(in_parallel(lambda job: client.chat(job[0], seed=job[1], **options), jobs, streams))
    return summary(outcomes, time.perf_counter() - started)


def mixed(client: Client, prompts: Sequence[Prompt]) -> Figures:
    """4 streams of chats, while 6 long prompts arrive one after another."""
    done = threading.Event()
    longs: list[Outcome] = []

    def stream(index: int) -> list[Outcome]:
        if index < 4:
            own = cycle(take(prompts, 40, 64)[index::4])
            return [client.chat(prompt) for prompt in takewhile(lambda _: not done.is_set(), own)]
        try:
            time.sleep(0.5)
            longs.extend(client.chat(_long_prompt(prompts, number), max_tokens=8) for number in range(6))
        finally:
            done.set()
        return [outcome for outcome in longs if not isinstance(outcome, Reply)]

    started = time.perf_counter()
    outcomes = [outcome for outcomes in in_parallel(stream, range(5), 5) for outcome in outcomes]
    return summary(outcomes, time.perf_counter() - started) | _long_figures("long", longs)


def repeated_prefix(client: Client, prompts: Sequence[Prompt]) -> Figures:
    """3 long texts, each with one question and then with another."""
    started, cold, warm = time.perf_counter(), [], []
    for number in range(6, 9):
        cold.append(client.chat(_long_prompt(prompts, number), max_tokens=8))
        warm.append(client.chat(_long_prompt(prompts, number, "Give the text above a title."), max_tokens=8))
    figures = summary(cold + warm, time.perf_counter() - started)
    return figures | _long_figures("cold", cold) | _long_figures("warm", warm)


def take(prompts: Sequence[Prompt], start: int, stop: int) -> list[Prompt]:
    """Too few prompts repeat, which favours a server that caches prefixes."""
    return list(islice(cycle(prompts), start, stop))


def summary(outcomes: Sequence[Outcome], seconds: float) -> Figures:
    """Times and tokens are of the requests that succeeded."""
    replies = [outcome for outcome in outcomes if isinstance(outcome, Reply)]
    tokens = sum(reply.tokens for reply in replies)
    figures = {
        "requests": len(outcomes),
        "errors": len(outcomes) - len(replies),
        "seconds": seconds,
        "tokens": tokens,
        "tokens_per_s": tokens / seconds,
    }
    streamed = [reply for reply in replies if len(reply.arrivals) > 1 and reply.tokens > 1]
    times = {
        "ttft": [reply.first_token_seconds for reply in replies],
        "per_token": [(reply.arrivals[-1] - reply.arrivals[0]) / (reply.tokens - 1) for reply in streamed],
        "stall": [stall for reply in replies for stall in reply.stalls],
    }
    for name, values in times.items():
        if values:
            figures[f"{name}_p50_ms"] = 1e3 * statistics.median(values)
            figures[f"{name}_p99_ms"] = 1e3 * sorted(values)[int(len(values) * 0.99)]
    return figures | acceptance(
        sum(reply.spec_steps for reply in replies), sum(reply.spec_accepted for reply in replies)
    )


def acceptance(steps: float, accepted: float) -> Figures:
    return {"spec_steps": steps, "acceptance_length": 1 + accepted / steps} if steps > 0 else {}


def _long_figures(name: str, outcomes: Sequence[Outcome]) -> Figures:
    if not (replies := [outcome for outcome in outcomes if isinstance(outcome, Reply)]):
        return {}
    return {
        f"{name}_ttft_ms": 1e3 * statistics.median(reply.first_token_seconds for reply in replies),
        f"{name}_prompt_tokens": statistics.median(reply.prompt_tokens for reply in replies),
    }


def _long_prompt(
    prompts: Sequence[Prompt],
    number: int,
    question: str = "Say in one sentence what the text above is about.",
) -> str:
    chosen = take(prompts, 5 * number, 5 * number + min(len(prompts), _LONG_PROMPT_WORDS))
    text = " ".join(prompt.text for prompt in chosen)
    words = " ".join(islice(cycle(text.split()), _LONG_PROMPT_WORDS))
    return f"{_RUN_TAG}{number} {words}\n\n{question}"
