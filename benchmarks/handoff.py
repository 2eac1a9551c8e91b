"""Measures a handoff over each transfer backend: its speed, and its share of the time to first token.

Rounds are interleaved. Each ratio is taken within a round, and the tables show medians.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import random
import sys
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median, quantiles

import torch
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.servers import PdServe, running
from pdserve_api import UserError
from pdserve_api.layout import CPU_PAGE_SIZE
from pdserve_cli.endpoint import Endpoint
from pdserve_worker.engine.batch_limits import CPU_DEFAULTS
from pdserve_worker.transfer import BACKENDS, load_transport
from pdserve_worker.transfer.interface import Piece

_WARM_ROUNDS = 1
_WRITES_PER_ROUND = 10  # a write is much shorter than a prompt's computation, and noisier
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))

Timings = dict[str, list[float]]


def _interleaved(jobs: dict[str, Callable[[int], object]], rounds: int) -> Timings:
    """Each job gets the round's number. Who goes first rotates."""
    seconds: Timings = defaultdict(list)
    names = list(jobs)
    for number in range(_WARM_ROUNDS + rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            started = time.perf_counter()
            jobs[name](number)
            seconds[name].append(time.perf_counter() - started)
        print(".", end="", file=sys.stderr, flush=True)
    return {name: values[_WARM_ROUNDS:] for name, values in seconds.items()}


def _first_token(url: str, model: str, tokens: int, seed: int) -> None:
    body = {"model": model, "prompt": random.Random(seed).choices(range(3, 250), k=tokens), "max_tokens": 1}
    headers = {"Content-Type": "application/json"}
    with _OPENER.open(
        urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    ) as reply:
        reply.read()


def _bytes_sent(url: str) -> int:
    workers = [worker for worker in json.loads(Endpoint(url).get("/workers")) if worker["role"] == "prefill"]
    families = (text_string_to_metric_families(Endpoint(worker["url"]).get("/metrics")) for worker in workers)
    samples = (sample for each in families for family in each for sample in family.samples)
    return int(sum(sample.value for sample in samples if sample.name == "pdserve_kv_transfer_bytes_total"))


def _time_first_tokens(servers: dict[str, PdServe], tokens: int, rounds: int) -> tuple[Timings, int]:
    """Also returns the bytes of one handoff. The servers all stay up, since an idle one uses no core."""
    with contextlib.ExitStack() as stack:
        urls = {name: stack.enter_context(running(server)).url for name, server in servers.items()}
        model = Endpoint(urls["colocated"]).first_model()
        seconds = _interleaved(
            {name: partial(_first_token, urls[name], model, tokens) for name in urls}, rounds
        )
        sent = {_bytes_sent(urls[backend]) for backend in BACKENDS}
    if len(sent) != 1 or 0 in sent:
        raise UserError(f"the backends should each have moved the same bytes, but moved {sent}")
    return seconds, sent.pop() // (_WARM_ROUNDS + rounds)


def _receive(pipe: Connection, backend: str, size: int) -> None:
    memory = torch.zeros(size, dtype=torch.uint8)
    with contextlib.closing(load_transport(backend, "tcp", "127.0.0.1").open(memory)) as channel:
        pipe.send((channel.endpoint, memory.data_ptr()))
        with contextlib.suppress(EOFError):
            pipe.recv()


@contextlib.contextmanager
def _writer(backend: str, size: int) -> Iterator[Callable[[list[list[Piece]], int], None]]:
    """Yields a function that makes writes to another process. Its pieces hold offsets."""
    memory = torch.ones(size, dtype=torch.uint8)
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=_receive, args=(theirs, backend, size)).start()
    theirs.close()
    with ours, contextlib.closing(load_transport(backend, "tcp", "127.0.0.1").open(memory)) as channel:
        (endpoint, destination), source = ours.recv(), memory.data_ptr()

        def write(writes: list[list[Piece]], _round: int) -> None:
            for pieces in writes:
                channel.write(
                    endpoint, [Piece(source + a, destination + b, length) for a, b, length in pieces]
                )

        yield write


def _time_writes(size: int, pages: int, pages_per_chunk: int, rounds: int) -> Timings:
    """The handoff at its worst: one write for each chunk, and no two pages that could merge."""
    page = size // pages
    scattered = [Piece(index * page, (pages - 1 - index) * page, page) for index in range(pages)]
    shapes = {
        "contiguous": [[Piece(0, 0, size)]],
        "handoff": [scattered[start : start + pages_per_chunk] for start in range(0, pages, pages_per_chunk)],
    }
    with contextlib.ExitStack() as stack:
        writers = {backend: stack.enter_context(_writer(backend, size)) for backend in BACKENDS}
        jobs = {
            f"{name} {shape}": partial(writers[name], shapes[shape]) for name in writers for shape in shapes
        }
        return _interleaved(dict(jobs), rounds * _WRITES_PER_ROUND)


def _ratio(above: list[float], below: list[float]) -> str:
    low, middle, high = quantiles([a / b for a, b in zip(above, below, strict=True)], method="inclusive")
    return f"{middle:.3f} ({low:.3f} to {high:.3f})"


def _report(first: Timings, writes: Timings, size: int) -> None:
    print("\n| backend | contiguous, GB/s | handoff, GB/s | speed ratio | first token, ms | to colocated |")
    print(f"|---|---|---|---|---|---|\n| colocated | | | | {median(first['colocated']) * 1e3:.0f} | |")
    for name in BACKENDS:
        whole, paged = writes[f"{name} contiguous"], writes[f"{name} handoff"]
        print(
            f"| {name} | {size / median(whole) / 1e9:.2f} | {size / median(paged) / 1e9:.2f} "
            f"| {_ratio(whole, paged)} | {median(first[name]) * 1e3:.0f} "
            f"| {_ratio(first[name], first['colocated'])} |"
        )
    print(f"\nA handoff is {size / 1e6:.1f} MB. Ratios are medians, with their quartiles.")


def _main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.handoff", description=__doc__)
    parser.add_argument("--manifest", type=Path, default=Path(__file__).parents[1] / "examples/smollm2.yaml")
    parser.add_argument("--tokens", type=int, default=1500, help="in the prompt")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cores", type=int, nargs="+", default=sorted(os.sched_getaffinity(0))[:2])
    options = parser.parse_args()
    if options.rounds < 2 or options.tokens < 1:
        parser.error("it takes at least 2 rounds and 1 token")
    os.sched_setaffinity(0, options.cores)

    servers = {name: PdServe(options.manifest, f"off+transfer.backend={name}", []) for name in BACKENDS}
    spec = next(iter(servers.values())).spec
    chunk_tokens, page_tokens = (
        spec.prefill.max_batch_tokens or CPU_DEFAULTS.chunk_tokens,
        spec.kv_cache.page_size or CPU_PAGE_SIZE,
    )
    servers["colocated"] = PdServe(options.manifest, "off+colocated", [])
    first, size = _time_first_tokens(servers, options.tokens, options.rounds)
    pages = math.ceil(options.tokens / page_tokens)
    _report(first, _time_writes(size, pages, math.ceil(chunk_tokens / page_tokens), options.rounds), size)


if __name__ == "__main__":
    try:
        _main()
    except UserError as error:
        sys.exit(f"error: {error}")
