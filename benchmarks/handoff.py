"""Measures a handoff over each transfer backend: its share of the time to first token.

Rounds are interleaved. Each ratio is taken within a round, and the tables show medians.
"""

import argparse
import contextlib
import json
import os
import random
import sys
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median, quantiles

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.servers import PdServe, running
from pdserve_api import UserError
from pdserve_cli.endpoint import Endpoint
from pdserve_worker.transfer import BACKENDS

_WARM_ROUNDS = 1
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


def first_token(url: str, model: str, tokens: int, seed: int) -> None:
    body = {"model": model, "prompt": random.Random(seed).choices(range(3, 250), k=tokens), "max_tokens": 1}
    headers = {"Content-Type": "application/json"}
    with _OPENER.open(
        urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    ) as reply:
        reply.read()


def bytes_sent(url: str) -> int:
    return int(prefill_metric(url, "pdserve_kv_transfer_bytes_total"))


def prefill_metric(url: str, name: str) -> float:
    """Summed over the workers that compute prompts."""
    workers = [worker for worker in json.loads(Endpoint(url).get("/workers")) if worker["role"] != "decode"]
    families = (text_string_to_metric_families(Endpoint(worker["url"]).get("/metrics")) for worker in workers)
    samples = (sample for each in families for family in each for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == name)


def _time_first_tokens(servers: dict[str, PdServe], tokens: int, rounds: int) -> tuple[Timings, int]:
    """Also returns the bytes of one handoff. The servers all stay up, since an idle one uses no core."""
    with contextlib.ExitStack() as stack:
        urls = {name: stack.enter_context(running(server)).url for name, server in servers.items()}
        model = Endpoint(urls["colocated"]).first_model()
        seconds = _interleaved(
            {name: partial(first_token, urls[name], model, tokens) for name in urls}, rounds
        )
        sent = {bytes_sent(urls[backend]) for backend in BACKENDS}
    if len(sent) != 1 or 0 in sent:
        raise UserError(f"the backends should each have moved the same bytes, but moved {sent}")
    return seconds, sent.pop() // (_WARM_ROUNDS + rounds)


def _ratio(above: list[float], below: list[float]) -> str:
    low, middle, high = quantiles([a / b for a, b in zip(above, below, strict=True)], method="inclusive")
    return f"{middle:.3f} ({low:.3f} to {high:.3f})"


def _report(first: Timings, size: int) -> None:
    print("\n| backend | first token, ms | to colocated |\n|---|---|---|")
    print(f"| colocated | {median(first['colocated']) * 1e3:.0f} | |")
    for name in BACKENDS:
        print(f"| {name} | {median(first[name]) * 1e3:.0f} | {_ratio(first[name], first['colocated'])} |")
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
    servers["colocated"] = PdServe(options.manifest, "off+colocated", [])
    _report(*_time_first_tokens(servers, options.tokens, options.rounds))


if __name__ == "__main__":
    try:
        _main()
    except UserError as error:
        sys.exit(f"error: {error}")
