"""Plans a rollout that stops part of the way, or that goes back to the stable revision."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pdserve_api.spec import RoleName, Rollout
from pdserve_operator.rollout import Counts, Plan, Workload, plan_rollout, serving


def canary_counts(wanted: Counts, percent: int) -> Counts:
    return {role: min(count, max(1, math.ceil(count * percent / 100))) for role, count in wanted.items()}


def stable_templates(workloads: Sequence[Workload], stable: str) -> set[str]:
    """Picks the stable revision's workload for each role. It has several if it was being changed."""
    own = sorted(
        (each for each in reversed(workloads) if each.revision == stable),
        key=lambda each: (each.available, each.replicas),
    )
    return set({each.role: each.template for each in own}.values())


def plan_canary(
    workloads: Sequence[Workload], wanted: Counts, limits: Rollout, stable: str, percent: int | None
) -> Plan:
    """Gives the new revision workers for `percent` of the requests, or with None takes all of them away.

    Each side is a rollout of its own, to a size that leaves the two together within the limits.
    """
    revision, leading = (
        next(each.revision for each in workloads if each.current),
        stable_templates(workloads, stable),
    )
    new = [each for each in workloads if each.revision == revision]
    old = [replace(each, current=each.template in leading) for each in workloads if each.revision != revision]
    # Each side needs a worker of each role.
    has_room = limits.max_surge > 0 or 1 not in wanted.values()
    if percent is None or not has_room:
        new = [each.scaled(0) for each in new]
        new_goal, old_goal = dict.fromkeys(wanted, 0), dict(wanted)
    else:
        new_goal, old_goal = dict(canary_counts(wanted, percent)), dict(canary_counts(wanted, 100 - percent))
        for role, count in wanted.items():
            if new_goal[role] + old_goal[role] > count + limits.max_surge:
                (new_goal if new_goal[role] > old_goal[role] else old_goal)[role] -= 1

    def plan(side: list[Workload], other: list[Workload], goal: Counts) -> Plan:
        sizes = {}
        for role, count in wanted.items():
            present, uncovered = _replicas(side, role), count - limits.max_unavailable - serving(other)[role]
            room = max(present, count + limits.max_surge - _replicas(other, role))
            sizes[role] = min(room, max(goal[role], min(present, uncovered)))
        return plan_rollout(side, sizes, limits)

    sides = [plan(new, old, new_goal), plan(old, new, old_goal)]
    counts = {each.template: each.replicas for side in sides for each in side.workloads}
    blocked = any(side.blocked for side in sides) or not (has_room or percent is None)
    return Plan([each.scaled(counts[each.template]) for each in workloads], blocked)


def _replicas(workloads: Sequence[Workload], role: RoleName) -> int:
    return sum(each.replicas for each in workloads if each.role == role)
