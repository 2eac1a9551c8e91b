"""Measures one server in one round."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from benchmarks.footprint import WorkerMemory, idle_cpu_percent
from benchmarks.servers import PdServe, Server, running
from benchmarks.workloads import ACCEPTANCE, SPEED
from pdserve_api import UserError
from pdserve_api.prompts import Prompt
from pdserve_cli.bench.client import Client, Outcome
from pdserve_cli.bench.counters import read_counters
from pdserve_cli.bench.workloads import Figures, acceptance
from pdserve_cli.endpoint import Endpoint, RequestError


@dataclass(frozen=True)
class Settings:
    prompts: list[Prompt]
    workloads: list[str]
    max_tokens: int
    idle_seconds: float


def measure(server: Server, settings: Settings) -> dict[str, Any]:
    with running(server) as process:
        endpoint = Endpoint(process.url)
        body = {"model": endpoint.first_model(), "max_tokens": settings.max_tokens, "temperature": 0}
        client = Client(endpoint, body, _require_counted_reply)
        client.chat("Say hello.", max_tokens=16)
        workers, memories = [], []
        if isinstance(server, PdServe):
            workers = json.loads(endpoint.get("/workers"))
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


def _require_counted_reply(outcome: Outcome) -> None:
    if isinstance(outcome, RequestError):
        raise outcome
    if outcome.tokens_are_chunks:
        raise UserError("a stream ended without its usage, so its tokens cannot be counted")


def _worker_counters(workers: list[dict[str, Any]]) -> Counter[str]:
    return sum((read_counters(Endpoint(worker["url"])) for worker in workers), Counter())


def _acceptance(counted: Counter[str]) -> Figures:
    figures = acceptance(counted["pdserve_spec_steps"], counted["pdserve_spec_accepted_tokens"])
    return figures and figures | {"retractions": counted["pdserve_retractions"]}
