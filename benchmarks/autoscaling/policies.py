"""The three ways to size a fleet that the benchmark compares."""

import math
from collections import deque
from dataclasses import dataclass

from benchmarks.autoscaling.fleet import CACHE_TOKENS, ITL_SECONDS, TTFT_SECONDS, Fleet
from pdserve_api.spec import ROLES, Autoscaling, RoleName
from pdserve_operator.autoscaling.decision import Memory, Pool, decide, sample_seconds

MAX_GPUS = 32


@dataclass
class Fixed:
    """Never changes the fleet."""

    period: int = 60

    def __call__(self, fleet: Fleet, now: int) -> dict[RoleName, int]:
        return fleet.replicas


class Operator:
    """Calls the operator's own decision, with the workers' reports."""

    def __init__(self) -> None:
        self._targets = Autoscaling.model_validate(
            {"ttftSeconds": TTFT_SECONDS, "itlSeconds": ITL_SECONDS, "maxGPUs": MAX_GPUS}
        )
        self._memory = Memory[RoleName]()
        self.period = round(sample_seconds(self._targets))

    def __call__(self, fleet: Fleet, now: int) -> dict[RoleName, int]:
        pools = {}
        for role, workers in fleet.workers.items():
            loads = {each.name: each.load(now) for each in workers if each.ready_at <= now}
            pools[role] = Pool(fleet.replicas[role], 1, fleet.start_seconds, loads)
        replicas, _, self._memory = decide(self._targets, pools, 0, self._memory, now)
        return replicas


class Keda:
    """Follows `examples/autoscaling/keda.yaml` and a HorizontalPodAutoscaler's default behaviour.

    Every 15 s it scrapes, and divides the last minute's mean by the threshold. It ignores a change of under
    a tenth, at most doubles or adds four, and shrinks only to the highest wish of the last five minutes.
    """

    period = 15

    def __init__(
        self, thresholds: dict[RoleName, float], least: dict[RoleName, int], most: dict[RoleName, int]
    ) -> None:
        self._thresholds, self._least, self._most = thresholds, least, most
        self._samples = {role: deque[float](maxlen=60 // self.period) for role in ROLES}
        self._wishes = {role: deque[int](maxlen=300 // self.period) for role in ROLES}

    def __call__(self, fleet: Fleet, now: int) -> dict[RoleName, int]:
        self._samples["prefill"].append(
            sum(max(0, len(each.computing) - 1) for each in fleet.workers["prefill"])
        )
        self._samples["decode"].append(
            sum(each.held_tokens for each in fleet.workers["decode"]) / CACHE_TOKENS
        )
        counts = {}
        for role, count in fleet.replicas.items():
            workers = sum(self._samples[role]) / len(self._samples[role]) / self._thresholds[role]
            self._wishes[role].append(
                wish := count if abs(workers / count - 1) <= 0.1 else math.ceil(workers)
            )
            wish = (
                min(wish, max(2 * count, count + 4)) if wish > count else min(count, max(self._wishes[role]))
            )
            counts[role] = max(self._least[role], min(self._most[role], wish))
        return counts
