"""Feeds the decision with what pods and routers show, and keeps its memory between reconciles."""

import math
import statistics
import time
from collections.abc import Mapping
from datetime import UTC, datetime

from pdserve_api.spec import ROLES, Autoscaling, RoleName, Spec
from pdserve_api.worker_load import WorkerLoad
from pdserve_operator.autoscaling.decision import Decision, Memory, Pool, decide
from pdserve_operator.names import ROLE_LABEL, Object, label
from pdserve_operator.observed_state import ObservedState, pod_ip
from pdserve_operator.problem import Problem

_START_SECONDS = 120.0  # until a start has been seen
_MAX_START_SECONDS = 1800.0  # a pod may also have waited for a node
_SILENCE_SECONDS = 60

_SILENT = (
    "no router reports the workers' load, so the pools keep their sizes; check that the operator can reach "
    "the routers' port 8001, and that the workers' image is of the operator's release"
)


class Autoscaler:
    """Sizes one deployment's pools."""

    def __init__(self) -> None:
        self._memory = Memory[RoleName]()
        self._heard_at = time.monotonic()

    @property
    def problems(self) -> list[Problem]:
        is_silent = time.monotonic() - self._heard_at > _SILENCE_SECONDS
        return [Problem("LoadUnknown", _SILENT)] if is_silent else []

    def decide(
        self, spec: Spec, targets: Autoscaling, counts: Mapping[RoleName, int], observed: ObservedState
    ) -> Decision[RoleName]:
        now, reports = time.monotonic(), [each for each in observed.reports if each.traffic is not None]
        if reports or not observed.ready("router"):
            self._heard_at = now
        loads = {address: load for report in reports for address, load in report.loads.items()}
        partners = {address: load for report in reports for address, load in report.partner_loads.items()}
        pools = {}
        for role, count in counts.items():
            roles = (role,) if spec.topology == "split" else ROLES  # with those of an earlier topology
            pods = [pod for pod in observed.pods + observed.draining if label(pod, ROLE_LABEL) in roles]
            own = [(pod, loads[pod_ip(pod)]) for pod in pods if pod_ip(pod) in loads]
            by_name = {pod["metadata"]["name"]: load for pod, load in own}
            by_name |= {
                f"{pod['metadata']['name']}/prefill": partners[pod_ip(pod)]
                for pod in pods
                if pod_ip(pod) in partners
            }
            is_paired = spec.topology == "paired"
            pools[role] = Pool(count, spec.replica_ranks(role), _start_seconds(own), by_name, is_paired)
        idle = [each.idle_seconds for each in reports if each.idle_seconds is not None]
        # It never sleeps before it has served, or without a router that could report the next request.
        stays_up = any(counts.values()) and not (reports and observed.can_serve)
        is_active = stays_up or any(each.held for each in reports)
        decision = decide(targets, pools, 0 if is_active else min(idle, default=math.inf), self._memory, now)
        self._memory = decision.memory
        return decision


def _start_seconds(workers: list[tuple[Object, WorkerLoad]]) -> float:
    """A worker's own clock begins once it has loaded."""
    times = [
        (datetime.now(UTC) - datetime.fromisoformat(pod["metadata"]["creationTimestamp"])).total_seconds()
        - load.seconds
        for pod, load in workers
        if not any(each.get("restartCount") for each in pod["status"].get("containerStatuses", []))
    ]
    return min(_MAX_START_SECONDS, max(0, statistics.median(times))) if times else _START_SECONDS
