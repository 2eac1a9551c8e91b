"""Times the first token of a long prompt from the host tier, against computing it, in one run.

The pool holds one prompt, so two prompts in turn evict each other.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.gpu.serving import Setting, Up
from benchmarks.handoff import first_token, prefill_metric
from benchmarks.servers import running
from pdserve_api import UserError
from pdserve_cli.endpoint import Endpoint

_CASES = ("computed", "computed", "loaded, while as much is stored", "loaded")


def _measure(url: str, tokens: int, rounds: int) -> None:
    model, seconds = Endpoint(url).first_model(), {case: list[float]() for case in _CASES}
    for number in range(rounds):
        for index, case in enumerate(_CASES):
            started = time.perf_counter()
            first_token(url, model, tokens, 2 * number + index % 2)
            seconds[case].append(time.perf_counter() - started)
            print(f"{case}: {1000 * seconds[case][-1]:.1f} ms", file=sys.stderr, flush=True)
    print(f"| first token of {tokens:,} | ms | ratio |\n|---|---|---|")
    for case, values in seconds.items():
        print(
            f"| {case} | {1000 * median(values):.1f} | {median(values) / median(seconds['computed']):.3f} |"
        )
    loaded = prefill_metric(url, "pdserve_host_cache_loaded_tokens_total")
    print(f"\n{loaded / (2 * rounds * tokens):.1%} of the repeated tokens came from the tier.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.host_tier", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a Llama's folder")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--host-memory", default="10Gi", help="it must hold two prompts")
    parser.add_argument("--disaggregated", action="store_true")
    parser.add_argument("--set", action="append", default=[], metavar="PATH=VALUE")
    options = parser.parse_args()
    roles = ("prefill", "decode") if options.disaggregated else ("decode",)
    pools = [f"{role}.kvCacheTokens={options.tokens + 64}" for role in roles]
    overrides = (*pools, f"kvCache.hostMemory={options.host_memory}", *options.set)
    with tempfile.TemporaryDirectory() as scratch:
        up = Up(
            Setting("tier", overrides, options.disaggregated), options.checkpoint.absolute(), Path(scratch)
        )
        with running(up) as server:
            _measure(server.url, options.tokens, options.rounds)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
