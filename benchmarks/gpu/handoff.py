"""Times prefill and decode on one GPU, with each way of handing over, beside a colocated worker."""

import argparse
import itertools
import json
import random
import signal
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.gpu import load
from benchmarks.gpu.process import Process
from benchmarks.gpu.rows import ServedRow, served_rows
from benchmarks.gpu.serving import Setting, Up
from benchmarks.handoff import bytes_sent, first_token, prefill_metric
from benchmarks.servers import Running, running
from pdserve_api import UserError
from pdserve_cli.endpoint import Endpoint

_WAYS = ("pull", "mooncake", "nixl")
_ROWS = ("prefill-1k", "prefill-8k", "decode-32")
# Prefill's cache holds all the prompts that arrive in turn, and decode's does not. So each travels whole,
# and prefill computes only its last page.
_LONG_TOKENS, _LONG_PROMPTS, _DECODE_PROMPTS, _PREFILL_PROMPTS = 8192, 7, 6, 8
_BESIDE = ServedRow(32, 128, 1152)
_WINDOW_SECONDS = 0.75
_TINY_DIVISOR = 8
_TRANSFER_SECONDS = "pdserve_kv_transfer_time_seconds_sum"


class _Server(Up):
    def __init__(self, way: str, checkpoint: Path, scratch: Path, long_tokens: int) -> None:
        overrides = [
            f"prefill.kvCacheTokens={_PREFILL_PROMPTS * long_tokens}",
            f"decode.kvCacheTokens={_DECODE_PROMPTS * long_tokens}",
            *([f"transfer.backend={way}"] if way in _WAYS[1:] else []),
        ]
        (scratch / way).mkdir()
        super().__init__(Setting(way, tuple(overrides), way != "colocated"), checkpoint, scratch / way)

    def command(self, port: int) -> list[str]:
        return [
            "env",
            f"PDSERVE_HANDOFF={'pull' if self.name == 'pull' else 'backend'}",
            *super().command(port),
        ]


class _Benchmark:
    def __init__(self, options: argparse.Namespace, stack: ExitStack) -> None:
        self._checkpoint = options.checkpoint.absolute()
        self._divisor = _TINY_DIVISOR if options.tiny else 1
        self._long_tokens = _LONG_TOKENS // self._divisor
        self._vocab_size = json.loads((self._checkpoint / "config.json").read_bytes())["vocab_size"]
        self._rows = served_rows(_ROWS, tiny=options.tiny)
        self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._clients = [Process(load.__name__) for _ in range(load.CLIENTS)]
        for client in self._clients:
            stack.callback(client.close)

    def start(self, stacks: dict[str, ExitStack]) -> dict[str, Running]:
        """Starts all the ways at once. Each ends with its stack."""

        def start(way: str) -> Running:
            server = _Server(way, self._checkpoint, self._scratch, self._long_tokens)
            return stacks[way].enter_context(running(server))

        with ThreadPoolExecutor(len(stacks)) as threads:
            return dict(zip(stacks, threads.map(start, stacks), strict=True))

    def compare(self, way: str, url: str, colocated: str) -> None:
        for name, row in self._rows.items():
            values = defaultdict[str, list[float]](list)
            for _ in range(1 + row.repeats if row.output == 1 else 1):
                for each in (url, colocated):
                    values[each].append(self._measure(each, row))
            ours, theirs = (median(values[each][-row.repeats :]) for each in (url, colocated))
            _report(way, f"{name}, {'ms' if row.output == 1 else 'tokens/s'}", ours, theirs)
        if way != "pull":
            self._step_beside_arrivals(way, url)

    def _measure(self, url: str, row: ServedRow) -> float:
        if row.output == 1:
            sent, first, *_ = load.send(url, row, self._vocab_size)[0]
            return (first.at - sent.at) * 1e3
        with self._streaming(url, row) as streams:
            pass
        seconds = max(stream[-1].at for stream in streams) - min(stream[0].at for stream in streams)
        return row.streams * row.output / seconds

    def _step_beside_arrivals(self, way: str, url: str) -> None:
        """Compares the mean step while KV arrives with that just before and after.

        A prompt's one write ends its request. The time before that is left out, since prefill then computes
        on the same card.
        """
        model, seeds = Endpoint(url).first_model(), [random.getrandbits(32) for _ in range(_LONG_PROMPTS)]
        for seed in seeds:
            first_token(url, model, self._long_tokens, seed)
        window, turns = _WINDOW_SECONDS / self._divisor, itertools.cycle(seeds)
        with self._streaming(url, replace(_BESIDE, streams=_BESIDE.streams // self._divisor)) as streams:
            time.sleep(_WINDOW_SECONDS)
            before, busy = bytes_sent(url), list[tuple[float, float]]()
            transferring, quiet = prefill_metric(url, _TRANSFER_SECONDS), [_slept(window)]
            while time.monotonic() < quiet[0][1] + 2 * window:
                first_token(url, model, self._long_tokens, next(turns))
                ended, so_far = time.monotonic(), prefill_metric(url, _TRANSFER_SECONDS)
                busy.append((ended - (so_far - transferring), ended))
                transferring = so_far
            quiet.append(_slept(window))
            sent = bytes_sent(url) - before
        if any(stream[1].at > quiet[0][0] or stream[-1].at < quiet[-1][1] for stream in streams):
            raise UserError("the streams did not all run throughout")
        arrivals = (
            f"{len(busy)} x {sent / len(busy) / 2**20:,.0f} MiB at {sent / _seconds(busy) / 1e9:.1f} GB/s"
        )
        steps = (_step_milliseconds(streams, spans) for spans in (busy, quiet))
        _report(way, f"a step while {arrivals} arrive, to a quiet one, ms", *steps)

    @contextmanager
    def _streaming(self, url: str, row: ServedRow) -> Iterator[list[load.Stream]]:
        """The list is filled when the block and the streams have ended."""
        share, streams = replace(row, streams=row.streams // len(self._clients)), list[load.Stream]()
        jobs = [client.submit(load.send, url, share, self._vocab_size) for client in self._clients]
        yield streams
        streams += (stream for job in jobs for stream in job.result())


def _slept(seconds: float) -> tuple[float, float]:
    start = time.monotonic()
    time.sleep(seconds)
    return start, time.monotonic()


def _seconds(spans: list[tuple[float, float]]) -> float:
    return sum(end - start for start, end in spans)


def _step_milliseconds(streams: list[load.Stream], spans: list[tuple[float, float]]) -> float:
    events = [event for stream in streams for event in stream]
    tokens = sum(event.tokens for event in events for start, end in spans if start < event.at <= end)
    return _seconds(spans) * 1e3 * len(streams) / tokens


def _report(way: str, row: str, ours: float, theirs: float) -> None:
    print(f"| {way} | {row} | {ours:,.2f} | {theirs:,.2f} | {ours / theirs:.3f} |", flush=True)


def _main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.handoff", description=__doc__)
    add = parser.add_argument
    add("checkpoint", type=Path, help="as `benchmarks.gpu --checkpoint FOLDER --write-only` writes it")
    add("--ways", nargs="+", choices=_WAYS, default=_WAYS)
    add(
        "--at-once",
        type=int,
        choices=(1, 2, 3),
        default=1,
        help="ways that start together; each takes 50 GiB",
    )
    add("--tiny", action="store_true", help="use small loads, for a checkpoint that was written with --tiny")
    options, failed = parser.parse_args(), False
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print("| way | row | split | colocated | ratio |\n|---|---|---|---|---|")
    with ExitStack() as whole:
        benchmark, servers = _Benchmark(options, whole), dict[str, Running]()
        for at in range(0, len(ways := list(dict.fromkeys(options.ways))), options.at_once):
            with ExitStack() as wave:
                stacks = dict.fromkeys(ways[at : at + options.at_once], wave)
                servers |= benchmark.start(stacks | ({} if servers else {"colocated": whole}))
                for way in stacks:
                    try:
                        benchmark.compare(way, servers[way].url, servers["colocated"].url)
                    except (UserError, RuntimeError, OSError) as error:
                        log = servers[way].log.read_text(errors="replace")[-2000:]
                        print(f"{way} failed: {error}\n{log}", file=sys.stderr)
                        failed = True
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(_main())
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
