"""Measures a profile, and compares what the planner then predicts with real runs of the same requests.

On a GPU, all deployments start together and share the card. On a CPU, each worker gets one core.
A shared machine is often slowed for seconds, so profiles and runs take turns, and the best of each count.
"""

import argparse
import asyncio
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import msgspec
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
from pdserve_tools.plan.probes import Time
from pdserve_tools.plan.profile import FILE_START, TOPOLOGIES, Profile, read_profile
from pdserve_tools.plan.traffic import Job, Lengths, Targets, Traffic, draw_jobs, summarise
from pdserve_worker.runner.shapes import MOST_EXACT_ROWS

TOLERANCE = 0.15

# Each with its scale, and what picks the best round's.
_FIGURES: list[tuple[str, int, Callable[[Iterable[float]], float]]] = [
    ("tokens/s", 1, max),
    ("first token, ms", 1000, min),
    ("between tokens, ms", 1000, min),
]
_CPU_ROUNDS = 4
_WARM_STREAMS = 32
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
    add("--rounds", type=int, help=f"of a profile and all runs; {_CPU_ROUNDS} on a CPU and 1 on a GPU")
    add("--seconds", type=float, default=4, help="about how long each run takes; with 0 there is none")
    add("--json", type=Path, metavar="FILE", help="write each round's profile and real requests here")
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


def _keep_awake(stack: ExitStack, core: int) -> None:
    """A core that has idled computes up to 1.3 times as slowly for a while, which no profile could foresee.

    So this spins on it, and gives way to any other work.
    """
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", spin], process_group=0))
    stack.callback(spinner.kill)
    os.sched_setscheduler(spinner.pid, os.SCHED_IDLE, os.sched_param(0))
    os.sched_setaffinity(spinner.pid, [core])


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
    for core in cores[:2] if not on_gpu else ():
        _keep_awake(stack, core)
    return {name: each.url for name, each in zip(topologies, started, strict=True)}


def _jobs(setup: Setup, scenario: Scenario, seconds: float) -> list[Job]:
    prefill, decode, _ = estimate(setup, scenario.traffic, Targets(1, scenario.itl))
    rate = scenario.load * (decode if scenario.is_colocated else min(prefill, decode))
    count = max(3, min(_MOST_REQUESTS, round(seconds * rate / max(1, scenario.load))))
    return list(itertools.islice(draw_jobs(scenario.traffic, rate), count))


async def _warm_up(urls: Iterable[str]) -> None:
    """A CPU worker records a small step the first time that it has so many rows. A plan is for later ones."""

    async def warm_up(url: str) -> None:
        async with Client.open(url) as client:
            for tokens in range(1, MOST_EXACT_ROWS + 1):
                await client.complete(tokens, 1)
            # A decode worker sees no prompt. These end one by one, after all have begun.
            await asyncio.gather(*(client.complete(1, 8 + count) for count in range(_WARM_STREAMS)))

    await asyncio.gather(*map(warm_up, urls))


async def _replay(url: str, jobs: list[Job]) -> list[Job]:
    async with Client.open(url) as client:
        await client.replay(real := [replace(job) for job in jobs])
    return real


def fastest_of(profiles: Sequence[Profile]) -> Profile:
    """Takes each measurement from the round in which it was fastest."""

    def fastest(lists: Iterable[list[Time]]) -> list[Time]:
        return [min(times, key=lambda each: each.seconds) for times in zip(*lists, strict=True)]

    return msgspec.structs.replace(
        profiles[0],
        round_trip=min(each.round_trip for each in profiles),
        prompts={name: fastest(each.prompts[name] for each in profiles) for name in profiles[0].prompts},
        decode=fastest(each.decode for each in profiles),
        long_decode=fastest([each.long_decode] for each in profiles)[0],
        mixed=fastest(each.mixed for each in profiles),
    )


@dataclass
class _Run:
    """One scenario's requests, and their real times in each round."""

    topology: Topology
    scenario: Scenario
    jobs: list[Job]
    rounds: list[list[Job]]

    def compare(self, setup: Setup) -> float:
        """Prints a row for each figure, and returns the largest error."""
        predicted, worst = [replace(job) for job in self.jobs], 0.0
        Fleet(setup, Counts(self.topology != "colocated", 1), self.scenario.traffic).serve(predicted)
        figures = zip(*map(summarise, self.rounds), strict=True)
        for (name, scale, best), each, ours in zip(_FIGURES, figures, summarise(predicted), strict=True):
            if real := best(each):  # a reply of one token has no time between tokens
                worst = max(worst, abs(error := ours / real - 1))
                print(
                    f"| {self.topology}, {self.scenario.name} | {len(self.jobs)} | {name} "
                    f"| {real * scale:,.1f} | {min(each) * scale:,.1f} to {max(each) * scale:,.1f} "
                    f"| {ours * scale:,.1f} | {error:+.0%} |"
                )
        return worst


def _setup(manifest: Path, profile: Profile, topology: Topology, *, on_gpu: bool) -> Setup:
    plan = plan_deployment(manifest, _overrides(topology, on_gpu=on_gpu), None, profiled_gpu(profile))
    return setup_of(plan, choose_profile(plan, profile), topology)


def _runs(setup: Setup, seconds: float, *, on_gpu: bool) -> list[_Run]:
    return [
        _Run(setup.topology, scenario, _jobs(setup, scenario, seconds), [])
        for scenario in (GPU_SCENARIOS if on_gpu else CPU_SCENARIOS)
        if seconds and scenario.is_colocated == (setup.topology == "colocated")
    ]


def _measure(
    manifest: Path, urls: dict[Topology, str], options: argparse.Namespace, *, on_gpu: bool
) -> Profile:
    card, gib = "cpu", None
    if on_gpu:
        device = torch.cuda.get_device_properties(0)
        card = device.name
        gib = None if named_gpu(card) else device.total_memory / 2**30
    overrides = _overrides("colocated", on_gpu=on_gpu)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "profile.json")
        return write_profile(manifest, overrides, urls, card, gib, path, one_round=options.rounds > 1)


def _check(manifest: Path, urls: dict[Topology, str], options: argparse.Namespace, *, on_gpu: bool) -> float:
    """Returns the largest error. Nothing that a run measures enters the profile."""
    profiles, runs = [read_profile(options.profile)] if options.reuse else [], list[_Run]()
    if not on_gpu:
        uvloop.run(_warm_up(urls.values()))
    for index in range(options.rounds):
        began = time.monotonic()
        if not options.reuse:
            profiles.append(_measure(manifest, urls, options, on_gpu=on_gpu))
            options.profile.write_bytes(fastest_of(profiles).encode())
        for topology in () if index else urls:
            runs += _runs(
                _setup(manifest, profiles[0], topology, on_gpu=on_gpu), options.seconds, on_gpu=on_gpu
            )
        for run in runs:
            run.rounds.append(uvloop.run(_replay(urls[run.topology], run.jobs)))
            if options.json:
                options.json.write_bytes(msgspec.json.encode({"runs": runs, "profiles": profiles}))
        print(f"round {index + 1} of {options.rounds} took {time.monotonic() - began:.0f} s", flush=True)
    print("\n| run | requests | figure | real | in the rounds | predicted | error |\n" + "|---" * 7 + "|")
    setups = {topology: _setup(manifest, fastest_of(profiles), topology, on_gpu=on_gpu) for topology in urls}
    return max([run.compare(setups[run.topology]) for run in runs], default=0)


def main() -> int:
    options, on_gpu, began = _parser().parse_args(), torch.cuda.is_available(), time.monotonic()
    topologies = [each for each in TOPOLOGIES if each in options.topologies]
    if options.rounds is None:
        options.rounds = 1 if on_gpu else _CPU_ROUNDS
    if options.rounds < 1 or not options.seconds >= 0:
        raise UserError("--rounds must be at least 1, and --seconds at least 0")
    if not options.reuse and "colocated" not in topologies:
        raise UserError("a profile's steps are measured on a colocated worker; add it to --topologies")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    outputs = {options.json: b'{"runs":', None if options.reuse else options.profile: FILE_START}
    make_room({path: start for path, start in outputs.items() if path})
    with ExitStack() as stack:
        manifest = write_manifest(options.model, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        urls = _start(stack, manifest, topologies, on_gpu=on_gpu)
        print(f"started after {time.monotonic() - began:.0f} s", flush=True)
        worst = _check(manifest, urls, options, on_gpu=on_gpu)
        seconds = time.monotonic() - began
        print(f"the worst error is {worst:.0%}, and {TOLERANCE:.0%} is allowed; {seconds:.0f} s", flush=True)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
