"""One deployment's part of a chaos run."""

import asyncio
import contextlib
import re
import time

import aiohttp
import psutil

from tests.chaos.faults import Faults, own_process
from tests.chaos.load import Load, make_requests
from tests.chaos.resources import Resources, growth, quarters
from tests.chaos.targets import ROLES
from tests.support.deployment import Deployment

_PROGRESS_SECONDS = 30
_PATIENCE_SECONDS = 600  # a GPU's first start compiles its kernels


class Run:
    """Goes through `serving`, `warm_up`, `disturb` and `report`, and is idle between them."""

    def __init__(self, target, arguments, log):
        self.name, self.spec = target.name, target.spec
        options = {"env": {"PDSERVE_POISON_PAGES": "1"}, "patience": _PATIENCE_SECONDS, "wait": False}
        self.deployment = Deployment(target.manifest, *target.overrides, **options)
        self._arguments = arguments
        self._log = lambda line: log(f"{target.name}: {line}")
        self._faults = Faults(self.deployment, self._log)

    @contextlib.asynccontextmanager
    async def serving(self):
        """The deployment must have been entered."""
        await asyncio.to_thread(self.deployment.connect)
        options = {"connector": aiohttp.TCPConnector(limit=0, force_close=True), "read_bufsize": 2**20}
        async with aiohttp.ClientSession(
            self.deployment.url, timeout=aiohttp.ClientTimeout(), **options
        ) as session:
            requests = make_requests(self._arguments.requests, self._arguments.seed)
            self._load = Load(session, requests, self._arguments.streams, self._log)
            yield

    async def warm_up(self):
        """Puts the load on it without faults, so that what is allocated at first use is there."""
        self._log(f"running {self._arguments.requests} requests undisturbed")
        await self._load.record_undisturbed()
        stop = asyncio.Event()
        asyncio.get_running_loop().call_later(self._arguments.seconds / 20, stop.set)
        await self._load.run(f"{self._arguments.seed} warm-up", stop)
        await asyncio.to_thread(self.deployment.wait_idle)

    async def disturb(self):
        seconds, seed, load = self._arguments.seconds, self._arguments.seed, self._load
        self._log(f"faults for {seconds:g} s, with seed {seed}")
        stop, resources = asyncio.Event(), Resources(self._survivors())
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(load.run(seed, stop))
            tasks.create_task(resources.watch(stop))
            for role in ROLES:
                tasks.create_task(self._faults.run(role, seed, stop))
            end = time.monotonic() + seconds
            while (left := end - time.monotonic()) > 0:
                await asyncio.sleep(min(left, _PROGRESS_SECONDS))
                counts = ", ".join(f"{count:,} {what}" for what, count in load.counts.items())
                self._log(f"{counts}; {len(load.wrong)} wrong")
            stop.set()
        self._samples = resources.samples
        self._log("running each request once more")
        await load.check_all()
        await asyncio.to_thread(self.deployment.wait_idle)

    def report(self):
        happened = self._happened()
        counts = dict(sorted((self._load.counts + self._faults.counts).items())) | happened
        needed = [f"{role}: {kind} while it computed" for role in ROLES for kind in ("kill", "long freeze")]
        unseen = [name for name in (*needed, "streams cancelled", *happened) if not counts.get(name)]
        problems = self._load.wrong + growth(self._samples) + self._log_problems()
        problems += [f"the run proves too little, with no {name}" for name in unseen]
        sizes = {f"{name}, {what}": quarters(values) for (name, what), values in self._samples.items()}
        return {"counts": counts, "quarters": sizes, "problems": problems}

    def _survivors(self):
        up = psutil.Process(self.deployment.process.pid)
        (router,) = (child for child in up.children() if "pdserve_router" in child.cmdline())
        return {"up": up, "router": router} | {
            f"{role}-{place}": own_process(self.deployment, worker["pid"])
            for role in ROLES
            for place, worker in enumerate(self.deployment.workers(role)[:-1])
        }

    def _happened(self):
        router, prefill, decode = map(self.deployment.metrics, ("router", *ROLES))
        happened = {
            f"failovers: {cause}": router.get(f'pdserve_router_failovers_total{{cause="{cause}"}}', 0)
            for cause in ("prefill_lost", "decode_lost")
        }
        happened["retractions, on the decode workers left"] = decode["pdserve_retractions_total"]
        if self.spec.kv_cache.host_memory:
            loaded = prefill["pdserve_host_cache_loaded_tokens_total"]
            happened["tokens from the host tier, on those left"] = loaded
        if self.spec.speculation("decode").method:
            happened["drafted tokens kept, on those left"] = decode["pdserve_spec_accepted_tokens_total"]
        return happened

    def _log_problems(self):
        output = self.deployment.output
        restarts = len(re.findall(r"^up +\| .*; restarting it", output, re.MULTILINE))
        kills = sum(self._faults.counts[f"{role}: kill"] for role in ROLES)
        problems = [f"{restarts} restarts, for {kills} kills"] if restarts != kills else []
        return problems + ([f"{count} tracebacks in the log"] if (count := output.count("Traceback")) else [])
