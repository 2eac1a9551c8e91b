"""Mixed load on 2 prefill and 2 decode workers, while they are killed, frozen and thawed, and clients leave.

Every stream must equal its undisturbed run, and memory must stay flat. Exits with 1 if not.
"""

import argparse
import asyncio
import contextlib
import io
import json
import re
import signal
import sys
import time
from pathlib import Path

import aiohttp
import psutil

from pdserve_api import UserError, load_manifest
from pdserve_cli.outputs import make_room
from tests.chaos.faults import Faults, own_process
from tests.chaos.load import Load, make_requests
from tests.chaos.resources import Resources, growth, quarters
from tests.support.deployment import Deployment

_ROLES = ("prefill", "decode")
# Caches so small that pages are retracted, evicted and reused all the time.
_SETTINGS = ["prefill.kvCacheTokens=1024", "decode.kvCacheTokens=2048", "prefill.maxBatchTokens=64"]
_TIER = "kvCache.hostMemory=32Mi"  # full so soon that memory stays flat
_REPLICAS = [f"{role}.replicas=2" for role in _ROLES]
_PROGRESS_SECONDS = 30
_STARTED = time.monotonic()


def _parse_arguments():
    parser = argparse.ArgumentParser("make chaos ARGS=...", description=__doc__)
    add = parser.add_argument
    add("--seconds", type=float, default=900, help="of faults; it takes about 90 to deal each kind once")
    add("--seed", type=int, default=0, help="decides the requests and the order of faults")
    add("--manifest", type=Path, default=Path(__file__).parents[2] / "examples" / "smollm2.yaml")
    add("--set", action="append", default=[], metavar="PATH=VALUE")
    add("--streams", type=int, default=12, help="clients at once")
    add("--requests", type=int, default=32, help="different ones, each first run undisturbed")
    add("--output", type=Path, default=Path("build/chaos"), help="takes report.json and the servers' log")
    arguments = parser.parse_args()
    if not arguments.seconds >= 10 or min(arguments.streams, arguments.requests) < 1:
        parser.error("it takes at least 10 seconds, 1 stream and 1 request")
    return arguments


def _log(line):
    print(f"{time.monotonic() - _STARTED:6.1f} s  {line}", file=sys.stderr, flush=True)


def _survivors(deployment):
    up = psutil.Process(deployment.process.pid)
    (router,) = (child for child in up.children() if "pdserve_router" in child.cmdline())
    workers = {f"{role}-0": own_process(deployment, deployment.workers(role)[0]["pid"]) for role in _ROLES}
    return {"up": up, "router": router} | workers


async def _disturb(deployment, arguments, load, faults):
    stop, resources = asyncio.Event(), Resources(_survivors(deployment))
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(load.run(arguments.seed, stop))
        tasks.create_task(resources.watch(stop))
        for role in _ROLES:
            tasks.create_task(faults.run(role, arguments.seed, stop))
        end = time.monotonic() + arguments.seconds
        while (left := end - time.monotonic()) > 0:
            await asyncio.sleep(min(left, _PROGRESS_SECONDS))
            _log(f"{', '.join(f'{n:,} {what}' for what, n in load.counts.items())}; {len(load.wrong)} wrong")
        stop.set()
    return resources.samples


async def _run(deployment, arguments, spec):
    requests, faults = make_requests(arguments.requests, arguments.seed), Faults(deployment, _log)
    options = {"connector": aiohttp.TCPConnector(limit=0, force_close=True), "read_bufsize": 2**20}
    async with aiohttp.ClientSession(deployment.url, timeout=aiohttp.ClientTimeout(), **options) as session:
        load = Load(session, requests, arguments.streams, _log)
        _log(f"running {len(requests)} requests undisturbed")
        await load.record_undisturbed()
        _log(f"faults for {arguments.seconds:g} s, with seed {arguments.seed}")
        samples = await _disturb(deployment, arguments, load, faults)
        _log("running each request once more")
        await load.check_all()
    await asyncio.to_thread(deployment.wait_idle)

    router, decode = deployment.metrics("router"), deployment.metrics("decode")
    happened = {
        f"failovers: {cause}": router.get(f'pdserve_router_failovers_total{{cause="{cause}"}}', 0)
        for cause in ("prefill_lost", "decode_lost")
    }
    happened["retractions, on the decode workers left"] = decode["pdserve_retractions_total"]
    if spec.kv_cache.host_memory:
        loaded = deployment.metrics("prefill")["pdserve_host_cache_loaded_tokens_total"]
        happened["tokens from the host tier, on those left"] = loaded
    if spec.speculation("decode").method:
        happened["drafted tokens kept, on those left"] = decode["pdserve_spec_accepted_tokens_total"]
    counts = dict(sorted((load.counts + faults.counts).items())) | happened
    needed = [f"{role}: {kind} while it computed" for role in _ROLES for kind in ("kill", "long freeze")]
    unseen = [name for name in (*needed, "streams cancelled", *happened) if not counts.get(name)]
    problems = load.wrong + growth(samples) + _log_problems(deployment.output, faults.counts)
    problems += [f"the run proves too little, with no {name}" for name in unseen]
    sizes = {f"{name}, {what}": quarters(values) for (name, what), values in samples.items()}
    return {"counts": counts, "quarters": sizes, "problems": problems}


def _log_problems(output, counts):
    restarts = len(re.findall(r"^up +\| .*; restarting it", output, re.MULTILINE))
    kills = sum(counts[f"{role}: kill"] for role in _ROLES)
    problems = [f"{restarts} restarts, for {kills} kills"] if restarts != kills else []
    return problems + ([f"{count} tracebacks in the log"] if (count := output.count("Traceback")) else [])


def _main():
    arguments = _parse_arguments()
    overrides = [*_SETTINGS, _TIER, *arguments.set, *_REPLICAS]
    spec = load_manifest(arguments.manifest, overrides).spec
    if any(size > 1 for role in _ROLES for size in spec.workers(role).parallelism.model_dump().values()):
        raise UserError("a worker of several ranks exits when one is frozen; set every parallelism to 1")
    arguments.output.mkdir(parents=True, exist_ok=True)
    make_room({arguments.output / name: b"" for name in ("report.json", "servers.log")})
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no frozen worker is left behind
    deployment = Deployment(arguments.manifest, *overrides, env={"PDSERVE_POISON_PAGES": "1"})
    try:
        with contextlib.redirect_stdout(io.StringIO()), deployment:
            report = asyncio.run(_run(deployment, arguments, spec))
    finally:
        (arguments.output / "servers.log").write_text(deployment.output, encoding="utf-8")
        _log(f"the servers' log is {arguments.output / 'servers.log'}")
    record = json.dumps({"arguments": vars(arguments)} | report, indent=1, default=str)
    (arguments.output / "report.json").write_text(record)
    for name, count in report["counts"].items():
        print(f"{name:<45}{count:>9,.0f}")
    print("\nmedians of each quarter of the run")
    for name, values in report["quarters"].items():
        print(f"{name:<26}", *(f"{value:6.0f}" for value in values))
    print("", *report["problems"], "FAILED" if report["problems"] else "passed", sep="\n")
    return 1 if report["problems"] else 0


if __name__ == "__main__":
    try:
        sys.exit(_main())
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
