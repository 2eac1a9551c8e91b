"""Kills, freezes and thaws the workers of one deployment, and no other process."""

import asyncio
import contextlib
import random
import time
from collections import Counter

import psutil

from pdserve_api.wire import SILENCE_SECONDS
from pdserve_cli.endpoint import Endpoint

KINDS = ("kill", "long freeze", "short freeze")
_PAUSE_SECONDS = (2, 8)
_FREEZE_SECONDS = {
    "long freeze": (SILENCE_SECONDS + 2, SILENCE_SECONDS + 8),  # it is given up, and then comes back
    "short freeze": (0.2, SILENCE_SECONDS + 1),  # up to the very moment when it is given up
}
_AIM_SECONDS = 60  # the other role's only worker may have to start first
_RECOVERY_SECONDS = 300


class Faults:
    """Injects faults into a deployment's workers.

    Each role has one fault at a time. Only its last worker is killed, so a leak can add up in the others.
    """

    def __init__(self, deployment, log):
        self.counts = Counter()
        self._deployment, self._log = deployment, log

    async def run(self, role, seed, stop):
        rng = random.Random(f"{seed} {role}")
        while True:
            for kind in rng.sample(KINDS, len(KINDS)):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), rng.uniform(*_PAUSE_SECONDS))
                if stop.is_set():
                    return
                last = len(workers := await self._when_ready(role)) - 1
                place = last if kind == "kill" else rng.randint(0, last)
                seconds = None if kind == "kill" else rng.uniform(*_FREEZE_SECONDS[kind])
                process = await asyncio.to_thread(own_process, self._deployment, workers[place]["pid"])
                busy = await asyncio.to_thread(_wait_until_busy, workers[place]["url"], stop)
                if not stop.is_set():
                    await self._strike(role, place, process, kind, seconds, busy)

    async def _strike(self, role, place, process, kind, seconds, busy):
        self.counts[f"{role}: {kind}"] += 1
        self.counts[f"{role}: {kind} while it computed"] += busy
        self._log(f"{kind} of {role}-{place}{f' for {seconds:.1f} s' if seconds else ''}")
        if seconds is None:
            process.kill()
            await self._when_ready(role, replaced=process.pid)
            return
        process.suspend()
        try:
            await asyncio.sleep(seconds)
        finally:
            process.resume()
        await asyncio.sleep(2)  # for the router to notice a link that has ended
        if (await self._when_ready(role))[place]["pid"] != process.pid:
            raise RuntimeError(f"{role}-{place} did not survive a freeze of {seconds:.1f} s")

    async def _when_ready(self, role, replaced=None):
        deadline = time.monotonic() + _RECOVERY_SECONDS
        while time.monotonic() < deadline:
            workers = await asyncio.to_thread(self._deployment.workers, role)
            if all(worker["state"] == "ready" and worker["pid"] != replaced for worker in workers):
                return workers
            await asyncio.sleep(0.5)
        raise RuntimeError(f"{role} did not recover within {_RECOVERY_SECONDS} s: {workers}")


def own_process(deployment, pid):
    """psutil also refuses to signal a process id that has been reused since."""
    for child in psutil.Process(deployment.process.pid).children():
        if child.pid == pid:
            return child
    raise RuntimeError(f"process {pid} is not a worker of this run")


def _wait_until_busy(url, stop):
    """A fault should find writes under way."""
    deadline = time.monotonic() + _AIM_SECONDS
    while time.monotonic() < deadline and not stop.is_set():
        lines = Endpoint(url).get("/metrics").splitlines()
        if any(float(line.split()[-1]) for line in lines if line.startswith("pdserve_requests_running")):
            return True
        time.sleep(0.05)
    return False
