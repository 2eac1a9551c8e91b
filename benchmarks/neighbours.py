"""`python -m benchmarks.neighbours`: what one client's worst requests cost a quiet client, and the router.

Each load runs against a tiny Llama, while the quiet client keeps one stream open and sends short requests.
The figures are ratios to what is allowed: 1 s, 3 steps of a full batch or 100 ms, and the memory of the pod.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import mmap
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks.hostile import CONTEXT, KEY, LOADS, OTHER_KEY, TEXT, send_load
from benchmarks.servers import PdServe, running
from pdserve_api.launch import ROUTER_MEMORY_MIB

_FIRST_TOKEN_SECONDS = 1.0
_PAUSE_SECONDS = 0.1
_PAUSE_STEPS = 3
_MEMORY_CAP = 2  # times the pod's; a load that takes the router past it is stopped
_POLL_SECONDS = 0.02
_LOAD_NICENESS = 10  # a real client would have cores of its own


class Quiet:
    """Times one stream's pauses, and the first tokens of short requests."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.arrivals: list[float] = []
        self.first_token = 0.0
        self.failures = 0
        self._session = session

    @property
    def pauses(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]

    async def stream(self) -> None:
        body = {"prompt": "Once", "max_tokens": 50_000, "ignore_eos": True, "stream": True, "logprobs": 0}
        async with self._session.post(TEXT, json=body) as response:
            async for _ in response.content.iter_any():
                self.arrivals.append(time.perf_counter())
        self.failures += 1  # it should outlast the load

    async def ask(self) -> None:
        while True:
            started = time.perf_counter()
            try:
                async with self._session.post(TEXT, json={"prompt": "Hello", "max_tokens": 1}) as response:
                    self.failures += response.status != 200
            except aiohttp.ClientError:
                self.failures += 1
            finally:
                self.first_token = max(self.first_token, time.perf_counter() - started)
            await asyncio.sleep(0.1)


def _resident(router: psutil.Process) -> int:
    """The router's peak since the last reset, and what its grammar compilers hold now."""
    total = 1024 * int(Path(f"/proc/{router.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    for child in _descendants(router.pid):
        with contextlib.suppress(OSError):
            total += mmap.PAGESIZE * int(Path(f"/proc/{child}/statm").read_text().split()[1])
    return total


def _descendants(pid: int) -> Iterator[int]:
    """psutil would read every process of the machine, and so delay the quiet client."""
    with contextlib.suppress(OSError):  # it has ended
        for thread in Path(f"/proc/{pid}/task").iterdir():
            for child in map(int, (thread / "children").read_text().split()):
                yield child
                yield from _descendants(child)


async def _beside(
    name: str, url: str, router: psutil.Process, seconds: float, pool: ProcessPoolExecutor
) -> tuple[Quiet, int, Counter[str]]:
    Path(f"/proc/{router.pid}/clear_refs").write_text("5")  # noqa: ASYNC240 - resets the peak
    async with aiohttp.ClientSession(url, headers={"Authorization": f"Bearer {KEY}"}) as session:
        quiet, peak = Quiet(session), 0
        tasks = [asyncio.create_task(quiet.stream()), asyncio.create_task(quiet.ask())]
        load = asyncio.get_running_loop().run_in_executor(pool, send_load, name, url, seconds)
        while not load.done():
            if (peak := max(peak, _resident(router))) > _MEMORY_CAP * ROUTER_MEMORY_MIB << 20:
                router.kill()
                raise SystemExit(f"{name}: the router took {peak >> 20} MiB, and was stopped")
            await asyncio.wait([load], timeout=_POLL_SECONDS)
        quiet.arrivals.append(time.perf_counter())
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    return quiet, peak, load.result()


async def _measure(names: list[str], url: str, router: psutil.Process, seconds: float) -> bool:
    """The load comes from another process, so that building it does not delay the quiet client."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.nice, (_LOAD_NICENESS,)) as pool:
        full, _, _ = await _beside("full batch", url, router, seconds, pool)
        # Weighted by time, since steps are far quicker before the batch has filled.
        step = sum(pause * pause for pause in full.pauses) / sum(full.pauses)
        allowed, is_within = max(_PAUSE_SECONDS, _PAUSE_STEPS * step), True
        print(f"a full batch's step takes {1000 * step:.0f} ms, so a pause may take {1000 * allowed:.0f} ms")
        print("| load | first token | longest pause | router's peak | the load's answers |")
        for name in names:
            quiet, peak, answers = await _beside(name, url, router, seconds, pool)
            ratios = (
                quiet.first_token / _FIRST_TOKEN_SECONDS,
                max(quiet.pauses, default=seconds) / allowed,
                peak / (ROUTER_MEMORY_MIB << 20),
            )
            is_within &= max(ratios) <= 1 and not quiet.failures
            told = ", ".join(f"{count} {answer}" for answer, count in sorted(answers.items()))
            told += f"; the quiet client failed {quiet.failures} times" if quiet.failures else ""
            print(f"| {name} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} | {told} |", flush=True)
            await asyncio.sleep(0.5)
    return is_within


def _write_model(folder: Path) -> Path:
    command = [sys.executable, "-m", "pdserve_cli", "init", "--tiny", "llama", str(folder)]
    subprocess.run(command, check=True, capture_output=True)
    for config in folder.rglob("config.json"):
        config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": CONTEXT}))
    return folder / "manifest.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS), metavar="NAME")
    parser.add_argument("--seconds", type=float, default=5, help="that each load lasts")
    parser.add_argument("--variant", default="shipped", help="as for `make bench`")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder:
        served = PdServe(_write_model(Path(folder)), arguments.variant, [])
        (keys := Path(folder, "keys")).write_text(f"{KEY}\n{OTHER_KEY}")
        with running(served, keys) as server:
            children = psutil.Process(server.pid).children(recursive=True)
            router = next(child for child in children if "pdserve_router" in child.cmdline())
            is_within = uvloop.run(_measure(arguments.loads, server.url, router, arguments.seconds))
    sys.exit(0 if is_within else 1)


if __name__ == "__main__":
    main()
