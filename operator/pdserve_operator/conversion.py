"""Plans a rollout from one topology to another. Nothing here does I/O.

The two have different pools, so the limits apply to all workers together. A paired pod counts as two, and
so does each unit of `maxSurge` and `maxUnavailable`, as it does over the two pools of a split fleet.
"""

import math
from collections.abc import Callable, Sequence

from pdserve_api.spec import Rollout, Topology
from pdserve_operator.canary import canary_counts, stable_templates
from pdserve_operator.names import MAX_REPLICAS
from pdserve_operator.rollout import Counts, Plan, Workload, with_partners, without_one

_UNIT = 2


def converted_counts(counts: Counts, old: Topology, new: Topology) -> Counts:
    """Gives the pools of `new` as many workers as `old` had. `counts` may have prefill's from earlier."""
    workers = sum(counts.values()) if old == "split" else counts["decode"] * _size(old)
    if new != "split":
        return {"decode": min(MAX_REPLICAS, math.ceil(workers / _size(new)))}
    prefill = counts["prefill"] if 0 < counts.get("prefill", 0) < workers else math.ceil(workers / 2)
    return {
        "prefill": min(MAX_REPLICAS, prefill),
        "decode": min(MAX_REPLICAS, max(min(1, workers), workers - prefill)),
    }


def plan_conversion(
    workloads: Sequence[Workload],
    wanted: Counts,
    limits: Rollout,
    stable: str = "",
    percent: int | None = 100,
) -> Plan:
    """With `stable`, that revision keeps workers for all but `percent` of the requests; for all if None."""
    size = next(_size(each.topology) for each in workloads if each.current)
    total, goals = size * sum(wanted.values()), dict.fromkeys((each.template for each in workloads), 0)
    new = dict.fromkeys(wanted, 0) if percent is None else canary_counts(wanted, percent)
    goals |= {each.template: new[each.role] for each in workloads if each.current}
    if stable and total:
        leading = stable_templates(workloads, stable)
        rest = max(1, total - size * sum(new.values()))
        goals |= _share_out([each for each in workloads if each.template in leading], rest)
    least = min(wanted.values())
    floor = max(total - _UNIT * limits.max_unavailable, least > limits.max_unavailable) if least else 0
    start = [each.scaled(0) if each.current and percent is None else each for each in workloads]
    planned = _grow(_retire(start, goals, floor), goals, total + _UNIT * limits.max_surge)
    is_loading = any(goals[each.template] and each.available < each.replicas for each in planned)
    return Plan(
        planned, blocked=not is_loading and any(each.replicas != goals[each.template] for each in planned)
    )


def _size(topology: Topology) -> int:
    return 2 if topology == "paired" else 1


def _share_out(stable: list[Workload], workers: int) -> dict[str, int]:
    """The spec no longer says how a split revision's roles compare, so they keep their present ratio."""
    if len(stable) < 2:
        return {each.template: math.ceil(workers / _size(each.topology)) for each in stable}
    first, second = (max(1, each.replicas) for each in stable)
    count = max(1, min(workers - 1, round(workers * first / (first + second))))
    return {stable[0].template: count, stable[1].template: max(1, workers - count)}


def _retire(workloads: list[Workload], goals: dict[str, int], floor: int) -> list[Workload]:
    def expected(workload: Workload) -> int:
        """An old worker that is restarting will be back. A new one has to prove itself."""
        return workload.available if workload.current else workload.replicas

    def serving(state: list[Workload], count: Callable[[Workload], int]) -> int:
        return sum(count(each) * _size(each.topology) for each in with_partners(state, count))

    def is_safe(after: list[Workload]) -> bool:
        counts = (lambda each: each.available, expected)
        return all(serving(after, count) >= min(floor, serving(workloads, count)) for count in counts)

    while True:
        surplus = [each for each in workloads if each.replicas > goals[each.template]]
        # Idle ones first, and then the largest.
        surplus.sort(key=lambda each: (each.available == each.replicas, goals[each.template] - each.replicas))
        if (after := next(filter(is_safe, (without_one(workloads, each) for each in surplus)), None)) is None:
            return workloads
        workloads = after


def _grow(workloads: list[Workload], goals: dict[str, int], ceiling: int) -> list[Workload]:
    """Adds to whichever workload is furthest from its goal."""
    room = ceiling - sum(each.replicas * _size(each.topology) for each in workloads)
    while short := [each for each in workloads if each.replicas < goals[each.template]]:
        chosen = min(short, key=lambda each: each.replicas / goals[each.template])
        if (room := room - _size(chosen.topology)) < 0:
            break
        workloads = [each.scaled(each.replicas + 1) if each is chosen else each for each in workloads]
    return workloads
