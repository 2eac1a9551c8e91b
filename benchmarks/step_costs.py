"""`python -m benchmarks.step_costs`: what a decode step costs, and how that grows with context and streams.

A decode worker's real service, scheduler and engine run in this process. Prompts are not computed: the cache
holds random values, so a draft's proposals are worthless, but each step does its usual work.
"""

import argparse
import asyncio
import gc
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
import uvloop

from benchmarks.servers import VARIANTS
from pdserve_api import load_manifest, wire
from pdserve_api.launch import Listener
from pdserve_api.spec_to_launch import worker_launch
from pdserve_cli.up.checkpoints import fetch_checkpoints
from pdserve_kernels.cpu import Library
from pdserve_kernels.cpu.memory import WeightMemory
from pdserve_worker.engine.load import load_worker
from pdserve_worker.engine.worker import Worker
from pdserve_worker.ranks.rank_group import RankGroup
from pdserve_worker.sequence import Sample, Sequence, Step
from pdserve_worker.serving.decode import DecodeService, RouterLink
from pdserve_worker.serving.fillers import FillListener
from pdserve_worker.serving.metrics import Metrics
from pdserve_worker.serving.step_loop import StepLoop

_SHAPES = [(1, 64), (1, 800), (1, 8000), (8, 200), (64, 200), (80, 200), (8, 800), (8, 8000)]
_POOL_TOKENS = 66_000
_STEPS, _ROUNDS = 12, 7


class Cost(NamedTuple):
    """The cost of one step."""

    seconds: float
    in_kernels: float
    tokens: float


class KernelClock:
    """Wraps the one function through which Python calls C."""

    def __init__(self) -> None:
        self.seconds, run = 0.0, Library.run

        def timed(library: Library, commands: bytes) -> None:
            started = time.perf_counter()
            run(library, commands)
            self.seconds += time.perf_counter() - started

        Library.run = timed  # type: ignore[method-assign, assignment]


class InstantFiller:
    def __init__(self, listener: FillListener) -> None:
        self._listener = listener

    def start(self, sequence: Sequence, prefill_url: str) -> None:
        self._listener.filled(sequence, Sample(sequence.tokens[0]), wire.FillReport())

    def begin_step(self, *, with_decodes: bool) -> list[Step]:
        return []

    def cancel(self, *_: object, **__: object) -> None:
        """No fill is ever pending, and no step has a chunk."""

    commit = cancel


class Router:
    """Notes the clocks at each step's outputs."""

    def __init__(self, kernels: KernelClock) -> None:
        self.marks: list[Cost] = []
        self.done = asyncio.Event()
        self._kernels = kernels

    def send(self, message: msgspec.Struct) -> None:
        assert isinstance(message, wire.Outputs), message
        msgspec.msgpack.encode(message)
        if message.items[0].fill is None:
            tokens = sum(len(item.tokens) for item in message.items)
            self.marks.append(Cost(time.perf_counter(), self._kernels.seconds, tokens))
        if len(self.marks) == _STEPS:
            self.done.set()


async def run_until(
    done: asyncio.Event, step_loop: StepLoop, service: DecodeService, router: RouterLink
) -> None:
    """Runs steps, and then cancels the router's requests."""
    task = asyncio.create_task(step_loop.run(service))
    await asyncio.wait([task, asyncio.create_task(done.wait())], return_when=asyncio.FIRST_COMPLETED)
    service.router_left(router)
    while service.scheduler.running and not task.done():  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    if not task.cancel():
        task.result()


async def _steps(
    worker: Worker, rank_group: RankGroup, kernels: KernelClock, streams: int, context: int
) -> Cost:
    step_loop, router = StepLoop(worker, rank_group), Router(kernels)
    service = DecodeService(worker, Metrics(worker.engine.verify_width - 1), step_loop.wake, InstantFiller)
    for number in range(streams):
        request = wire.Request(
            id=str(number),
            arrived=number,
            model=worker.info.compatibility.model,
            prompt=random.choices(range(worker.info.vocab_size), k=context),
            max_tokens=128,
            sampling=wire.Sampling(seed=number),  # greedy text would repeat itself, and be guessed
        )
        service.generate(router, wire.Generate.of(number, request, None))
    if service.scheduler.running != streams:
        raise RuntimeError(f"only {service.scheduler.running} of {streams} streams fit")
    await run_until(router.done, step_loop, service, router)
    (first, *later), count = router.marks[1:_STEPS], _STEPS - 2
    return Cost(
        (later[-1].seconds - first.seconds) / count,
        (later[-1].in_kernels - first.in_kernels) / count,
        sum(mark.tokens for mark in later) / count,
    )


def _streaming(size: int, threads: int) -> Callable[[], float]:
    """Times torch's sum over as many bytes as the weights have, on the same kind of pages."""
    values = WeightMemory().zeros(size // 4, torch.float32).fill_(1)

    def seconds() -> float:
        torch.set_num_threads(threads)
        times = []
        for _ in range(_STEPS):
            started = time.perf_counter()
            values.sum()
            times.append(time.perf_counter() - started)
        torch.set_num_threads(1)
        return statistics.mean(times[2:])

    return seconds


async def _measure(worker: Worker, weight_bytes: int) -> None:
    kernels, rank_group = KernelClock(), RankGroup(worker, None, ())
    stream = _streaming(weight_bytes, worker.cores.claim())
    costs: dict[tuple[int, int], list[Cost]] = {shape: [] for shape in _SHAPES}
    streamed = []
    for _ in range(_ROUNDS):
        streamed.append(stream())
        await asyncio.sleep(0.1)  # until torch's threads stop spinning
        for shape, rounds in costs.items():
            rounds.append(await _steps(worker, rank_group, kernels, *shape))
    print(f"reading {weight_bytes / 1e6:.0f} MB once: {1e3 * statistics.median(streamed):.2f} ms")
    print("streams  context  step, ms  to that read  outside the kernels, ms  share  tokens")
    for (streams, context), rounds in costs.items():
        seconds, _, tokens = map(statistics.median, zip(*rounds, strict=True))
        outside = statistics.median(each.seconds - each.in_kernels for each in rounds)
        ratio = statistics.median(each.seconds / read for each, read in zip(rounds, streamed, strict=True))
        print(
            f"{streams:7} {context:8} {1e3 * seconds:9.2f} {ratio:13.2f} {1e3 * outside:24.2f} "
            f"{outside / seconds:6.1%} {tokens:7.1f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manifest", type=Path, default=Path(__file__).parents[1] / "examples/smollm2.yaml")
    parser.add_argument("--variant", choices=["off", "shipped"], default="off")
    arguments = parser.parse_args()
    overrides = [*VARIANTS[arguments.variant], "device=cpu", "kvCache.prefixCache=false"]
    spec = load_manifest(arguments.manifest, [*overrides, f"decode.kvCacheTokens={_POOL_TOKENS}"]).spec
    folders = fetch_checkpoints(spec, arguments.manifest.absolute().parent)
    model, draft = folders.model, folders.draft
    launch = worker_launch(spec, "decode", Listener(host="", port=0), model_folder=model, draft_folder=draft)
    worker = load_worker(launch)
    for part in worker.pool.memory.view(getattr(torch, launch.dtype)).split(2**24):
        part.normal_()
    gc.collect()
    gc.freeze()
    random.seed(0)
    uvloop.run(_measure(worker, sum(file.stat().st_size for file in Path(model).glob("*.safetensors"))))


if __name__ == "__main__":
    main()
