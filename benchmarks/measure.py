"""One server's turn in one round."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.client import Client, get
from benchmarks.footprint import WorkerMemory, idle_cpu_percent
from benchmarks.servers import PdServe, Server, running
from benchmarks.workloads import ACCEPTANCE, SPEED, Figures


@dataclass(frozen=True)
class Settings:
    prompts: list[str]
    workloads: list[str]
    max_tokens: int
    idle_seconds: float


def measure(server: Server, settings: Settings) -> dict[str, Any]:
    with running(server) as process:
        client = Client(process.url, settings.max_tokens)
        client.chat("Say hello.", max_tokens=16)
        workers, memories = [], []
        if isinstance(server, PdServe):
            workers = json.loads(get(f"{process.url}/workers"))
            memories = WorkerMemory.of_each(workers, server, process.log.read_text(errors="replace"))
        workloads = {}
        for name in settings.workloads:
            before = _worker_counters(workers)
            figures = (SPEED | ACCEPTANCE)[name](client, settings.prompts)
            workloads[name] = figures | _acceptance(_worker_counters(workers) - before)
        idle = idle_cpu_percent(process.pid, settings.idle_seconds)
        return {
            "workloads": workloads,
            "process": {"start_s": process.start_seconds, "idle_cpu_percent": idle},
            "memory": {memory.name: memory.figures() for memory in memories},
        }


def _worker_counters(workers: list[dict[str, Any]]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for worker in workers:
        for family in text_string_to_metric_families(get(f"{worker['url']}/metrics")):
            if family.type == "counter":
                totals[family.name] += int(sum(sample.value for sample in family.samples))
    return totals


def _acceptance(counted: Counter[str]) -> Figures:
    if not (steps := counted["pdserve_spec_steps"]):
        return {}
    return {
        "spec_steps": steps,
        "acceptance_length": 1 + counted["pdserve_spec_accepted_tokens"] / steps,
        "retractions": counted["pdserve_retractions"],
    }
