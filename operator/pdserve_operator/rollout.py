"""Plans how many workers each workload should have next.

The plan depends only on what exists now, so a revert, a further edit or a restart of the operator needs
no special case.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from pdserve_api.spec import ROLES, RoleName, Rollout, Topology

Counts = Mapping[RoleName, int]


@dataclass(frozen=True)
class Workload:
    """Counts the workers of one template: one Deployment or LeaderWorkerSet."""

    template: str
    role: RoleName
    revision: str
    current: bool  # the spec asks for this template; each pool has one such workload
    replicas: int
    available: int  # ready, linked to the routers and not refused by a partner; at most `replicas`
    # Of the available ones, in a LeaderWorkerSet. It drops its last worker, and a Deployment an unready one.
    ordinals: tuple[int, ...] | None = None
    wire: str = ""  # of the routers that serve it
    image: str = ""
    topology: Topology = "split"

    def scaled(self, replicas: int) -> "Workload":
        left = replicas if self.ordinals is None else sum(each < replicas for each in self.ordinals)
        return replace(self, replicas=replicas, available=min(self.available, left))


@dataclass(frozen=True)
class Plan:
    """The replica counts to apply next."""

    workloads: list[Workload]
    blocked: bool  # old workers remain, and no wait will let them go within the limits


def plan_rollout(workloads: Sequence[Workload], wanted: Counts, limits: Rollout) -> Plan:
    """`workloads` are newest first. Those that are not current are retired in that order."""
    planner = _Planner(wanted, limits)
    start = [
        each.scaled(min(each.replicas, wanted[each.role])) if each.current else each for each in workloads
    ]
    # Each further way gives something up, and is tried only if the one before leaves nothing to wait for.
    for retire in (planner.retire_in_ratio, planner.retire, planner.retire_with_outage):
        planned = planner.grow(retire(start))
        is_loading = any(each.current and each.available < each.replicas for each in planned)
        if is_loading or not any(_old(planned, role) for role in wanted):
            return Plan(planned, blocked=False)
    return Plan(planner.grow(planner.retire(start)), blocked=True)


def serving(
    workloads: Sequence[Workload], count: Callable[[Workload], int] = lambda each: each.available
) -> Counts:
    """Counts each role's replicas, but only those that can serve."""
    usable = with_partners(workloads, count)
    return {role: sum(count(each) for each in usable if each.role == role) for role in ROLES}


def with_partners(workloads: Sequence[Workload], count: Callable[[Workload], int]) -> list[Workload]:
    """Leaves out those of a split revision that has no worker of the other role."""
    present = {(each.revision, each.role) for each in workloads if count(each)}
    return [
        each
        for each in workloads
        if each.topology != "split" or (each.revision, _other(each.role)) in present
    ]


class _Planner:
    """Scales new workloads up and old ones down, within `maxSurge` and `maxUnavailable`."""

    def __init__(self, wanted: Counts, limits: Rollout) -> None:
        self._wanted = wanted
        self._surge = limits.max_surge
        self._floor = {role: max(0, count - limits.max_unavailable) for role, count in wanted.items()}

    def grow(self, workloads: list[Workload]) -> list[Workload]:
        def size(workload: Workload) -> int:
            wanted = self._wanted[workload.role]
            # After several edits, older revisions may hold the whole surge, and each needs its last worker.
            room = max(wanted + self._surge - _old(workloads, workload.role), min(1, self._surge))
            return max(workload.replicas, min(wanted, room))

        return [each.scaled(size(each)) if each.current else each for each in workloads]

    def retire_in_ratio(self, workloads: list[Workload]) -> list[Workload]:
        return self.retire(workloads, self._keeps_ratio)

    def retire(
        self, workloads: list[Workload], may_go: Callable[[list[Workload], Workload], bool] = lambda *_: True
    ) -> list[Workload]:
        while True:
            old = [each for each in workloads if not each.current and each.replicas]
            for workload in sorted(old, key=lambda each: each.available == each.replicas):  # idle ones first
                after = without_one(workloads, workload)
                if may_go(workloads, workload) and self._is_safe(workloads, after):
                    workloads = after
                    break
            else:
                return workloads

    def retire_with_outage(self, workloads: list[Workload]) -> list[Workload]:
        """The limits let a role lose all of its workers, though the other role then waits idle."""
        workloads = self.retire(workloads)
        for workload in workloads:
            if not workload.current and workload.replicas and not self._floor[workload.role]:
                return self.retire(without_one(workloads, workload))
        return workloads

    def _is_safe(self, before: list[Workload], after: list[Workload]) -> bool:
        def expected(workload: Workload) -> int:
            """An old worker that is restarting will be back. A new one has to prove itself."""
            return (
                workload.available if workload.current and _old(before, workload.role) else workload.replicas
            )

        changes = [(serving(before), serving(after)), (serving(before, expected), serving(after, expected))]
        return all(
            new[role] >= min(self._floor[role], old[role]) for old, new in changes for role in self._floor
        )

    def _keeps_ratio(self, workloads: list[Workload], workload: Workload) -> bool:
        """The role that is ahead waits, or the old revision would be left with too few of it."""
        role, other = workload.role, _other(workload.role)
        if workload.available < workload.replicas or _old(workloads, other) <= 1:
            return True
        return _old(workloads, role) * self._wanted[other] >= _old(workloads, other) * self._wanted[role]


def without_one(workloads: list[Workload], workload: Workload) -> list[Workload]:
    """An old revision that loses its last worker of one role is of no more use, and goes as a whole."""
    workloads = [each.scaled(each.replicas - 1) if each is workload else each for each in workloads]
    siblings = [each for each in workloads if each.revision == workload.revision]
    if any(each.current or (each.role == workload.role and each.replicas) for each in siblings):
        return workloads
    return [each.scaled(0) if each in siblings else each for each in workloads]


def _old(workloads: Sequence[Workload], role: RoleName) -> int:
    return sum(each.replicas for each in workloads if each.role == role and not each.current)


def _other(role: RoleName) -> RoleName:
    return "decode" if role == "prefill" else "prefill"
