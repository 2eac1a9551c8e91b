"""Measures a profile, and compares what the planner then predicts with real runs of the same requests.

On a GPU, all deployments start together and share the card. On a CPU, each worker gets one core.
"""

import argparse
import itertools
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import uvloop

from benchmarks.servers import Running, running
from pdserve_api import UserError
from pdserve_api.hub import read_config
from pdserve_api.spec import Topology
from pdserve_cli.endpoint import Endpoint
from pdserve_cli.outputs import make_room
from pdserve_cli.plan.hardware import named_gpu, profiled_gpu
from pdserve_cli.plan.measure import topology_command, write_profile
from pdserve_cli.plan.setups import choose_profile, setup_of
from pdserve_cli.plan.sizes import plan_deployment
from pdserve_tools.plan.bounds import estimate
from pdserve_tools.plan.client import Client
from pdserve_tools.plan.fleet import Counts, Fleet, Setup
from pdserve_tools.plan.probes import time_prompt
from pdserve_tools.plan.profile import TOPOLOGIES, PromptTime, read_profile
from pdserve_tools.plan.traffic import Job, Lengths, Summary, Targets, Traffic, draw_jobs, summarise
from pdserve_worker.runner.shapes import MOST_EXACT_ROWS

TOLERANCE = 0.15

_FIGURES = ("tokens/s", "first token, ms", "between tokens, ms")
_MOST_REQUESTS = 240  # a router queues 256
# So that three deployments of an 8B model fit on one card of 140 GiB.
_COLOCATED_GPU_TOKENS, _OTHER_GPU_TOKENS = 180_000, 24_000


class Scenario(NamedTuple):
    name: str
    is_colocated: bool
    traffic: Traffic
    load: float  # as a share of the estimated capacity
    itl: float  # the target that this capacity is estimated for


def _traffic(prompt: int, output: int) -> Traffic:
    return Traffic(Lengths(prompt // 2, prompt * 3 // 2), Lengths(max(1, output // 2), output * 3 // 2))


# Two workers on one GPU would slow each other's steps, so there a handoff's replies end at the first token.
GPU_SCENARIOS = [
    Scenario("steady", True, _traffic(1536, 128), 0.5, 0.03),
    Scenario("overload", True, _traffic(1536, 128), 3, 0.03),
    Scenario("long replies", True, _traffic(256, 256), 0.3, 0.02),
    Scenario("steady", False, _traffic(1536, 1), 0.4, 1),
    Scenario("overload", False, _traffic(1536, 1), 3, 1),
]
CPU_SCENARIOS = [
    Scenario("steady", True, _traffic(32, 32), 0.4, 0.1),
    Scenario("overload", True, _traffic(48, 16), 4, 0.1),
    Scenario("steady", False, _traffic(32, 32), 0.4, 0.1),
    Scenario("overload", False, _traffic(48, 16), 4, 0.1),
]


@dataclass(frozen=True)
class _Up:
    name: Topology
    manifest: Path
    overrides: list[str]
    core: int | None

    def command(self, port: int) -> list[str]:
        pinned = [] if self.core is None else ["taskset", "--cpu-list", str(self.core)]
        return [*pinned, *topology_command(self.manifest, self.overrides, self.name, port)]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("benchmarks.plan_check", description=__doc__)
    add = parser.add_argument
    add("model", help="a checkpoint's folder or hub id")
    add("profile", type=Path, help="the profile to write")
    add("--reuse", action="store_true", help="read the profile instead of measuring it")
    add("--topologies", nargs="+", choices=TOPOLOGIES, default=["colocated", "split"])
    add("--seconds", type=float, default=6, help="about how long each run takes; with 0 there is none")
    add("--json", type=Path, metavar="FILE", help="write each real request's times here")
    return parser


def write_manifest(model: str, folder: Path) -> Path:
    uri = str(Path(model).absolute()) if Path(model).is_dir() else model
    spec = {"model": {"uri": uri, "architecture": read_config(uri)["model_type"]}}
    header = {"apiVersion": "pdserve.dev/v1alpha1", "kind": "PDDeployment", "metadata": {"name": "check"}}
    (manifest := folder / "manifest.json").write_text(json.dumps(header | {"spec": spec}))
    return manifest


def _overrides(topology: Topology, *, on_gpu: bool) -> list[str]:
    tokens = _COLOCATED_GPU_TOKENS if topology == "colocated" else _OTHER_GPU_TOKENS
    caches = [f"{role}.kvCacheTokens={tokens}" for role in ("prefill", "decode")]
    return ["rollout.drainSeconds=0", *(caches if on_gpu else ["device=cpu"])]


def _start(
    stack: ExitStack, manifest: Path, topologies: list[Topology], *, on_gpu: bool
) -> dict[Topology, str]:
    """On a CPU, a worker that starts on one core computes with one thread. It then moves to its own.

    Routers and the client share decode's core. Left free, they would cost a profile nothing, since one core
    is then idle, and take their time from whichever worker they met in a run.
    """
    cores = sorted(os.sched_getaffinity(0))
    if not on_gpu and len(cores) < 2:
        raise UserError("the check needs two cores")
    servers = [
        _Up(name, manifest, _overrides(name, on_gpu=on_gpu), None if on_gpu else cores[index % 2])
        for index, name in enumerate(topologies)
    ]
    # The threads outlive the deployments, whose processes would end with the thread that started them.
    threads = stack.enter_context(ThreadPoolExecutor(len(servers)))
    started: list[Running] = list(threads.map(lambda each: stack.enter_context(running(each)), servers))
    for each in started if not on_gpu else ():
        own = {
            worker["pid"]: [cores[worker["role"] == "prefill"]]
            for worker in json.loads(Endpoint(each.url).get("/workers"))
        }
        for process in psutil.Process(each.pid).children(recursive=True):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, own.get(process.pid, cores[:1]))
        os.sched_setaffinity(0, cores[:1])
    return {name: each.url for name, each in zip(topologies, started, strict=True)}


def _jobs(setup: Setup, scenario: Scenario, seconds: float) -> list[Job]:
    prefill, decode, _ = estimate(setup, scenario.traffic, Targets(1, scenario.itl))
    rate = scenario.load * (decode if scenario.is_colocated else min(prefill, decode))
    count = max(3, min(_MOST_REQUESTS, round(seconds * rate / max(1, scenario.load))))
    return list(itertools.islice(draw_jobs(scenario.traffic, rate), count))


async def _warm_up(url: str) -> None:
    """A CPU worker records a small step the first time that it has so many rows. A plan is for later ones."""
    async with Client.open(url) as client:
        for tokens in range(1, MOST_EXACT_ROWS + 1):
            await client.complete(tokens, 1)


async def _replay(url: str, jobs: list[Job], control: PromptTime) -> float:
    """Returns how much longer than in the profile a lone prompt takes, just before and after.

    That is the machine's own change of speed, which no profile can foresee.
    """
    async with Client.open(url) as client:
        before = await time_prompt(client, control.tokens)
        await client.replay(jobs)
        return (before + await time_prompt(client, control.tokens)) / 2 / control.seconds - 1


def _compare(real: Summary, predicted: Summary) -> Iterator[tuple[str, float, float]]:
    for name, scale, ours, theirs in zip(_FIGURES, (1, 1000, 1000), real, predicted, strict=True):
        if ours:  # a reply of one token has no time between tokens
            yield name, ours * scale, theirs * scale


def main() -> int:
    options, on_gpu, began = _parser().parse_args(), torch.cuda.is_available(), time.monotonic()
    topologies = [each for each in TOPOLOGIES if each in options.topologies]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if options.json:
        make_room({options.json: b'{"runs": '})
    with ExitStack() as stack:
        manifest = write_manifest(options.model, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        urls = _start(stack, manifest, topologies, on_gpu=on_gpu)
        print(f"started after {time.monotonic() - began:.0f} s", flush=True)
        if not options.reuse:
            card, gib = "cpu", None
            if on_gpu:
                device = torch.cuda.get_device_properties(0)
                card = device.name
                gib = None if named_gpu(card) else device.total_memory / 2**30
            write_profile(manifest, _overrides("colocated", on_gpu=on_gpu), urls, card, gib, options.profile)
            print(f"wrote {options.profile} after {time.monotonic() - began:.0f} s", flush=True)
        worst = _check(manifest, urls, options, on_gpu=on_gpu) if options.seconds else 0
    print(f"the worst error is {worst:.0%}, and {TOLERANCE:.0%} is allowed; {time.monotonic() - began:.0f} s")
    return int(worst > TOLERANCE)


def _check(manifest: Path, urls: dict[Topology, str], options: argparse.Namespace, *, on_gpu: bool) -> float:
    """Prints each comparison as it comes, and returns the largest error."""
    profile, worst, runs = read_profile(options.profile), 0.0, []
    print("\n| run | requests | figure | real | predicted | error |\n|---|---|---|---|---|---|")
    for topology, url in urls.items():
        plan = plan_deployment(manifest, _overrides(topology, on_gpu=on_gpu), None, profiled_gpu(profile))
        setup, is_colocated = setup_of(plan, choose_profile(plan, profile), topology), topology == "colocated"
        if not on_gpu:
            uvloop.run(_warm_up(url))
        for scenario in GPU_SCENARIOS if on_gpu else CPU_SCENARIOS:
            if scenario.is_colocated != is_colocated:
                continue
            name, real = f"{topology}, {scenario.name}", _jobs(setup, scenario, options.seconds)
            predicted = [replace(job) for job in real]
            Fleet(setup, Counts(not is_colocated, 1), scenario.traffic).serve(predicted)
            control = min(profile.prompts[topology], key=lambda each: abs(each.tokens - real[0].prompt))
            drift = uvloop.run(_replay(url, real, control))
            for figure, ours, theirs in _compare(summarise(real), summarise(predicted)):
                worst = max(worst, abs(error := theirs / ours - 1))
                print(
                    f"| {name} | {len(real)} | {figure} | {ours:,.1f} | {theirs:,.1f} | {error:+.0%} |",
                    flush=True,
                )
            print(f"| {name} | | a lone prompt, to the profile's | {drift:+.0%} | | |", flush=True)
            runs.append({"name": name, "drift": drift, "requests": [asdict(job) for job in real]})
            if options.json:
                options.json.write_text(json.dumps({"runs": runs}))
    return worst


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
