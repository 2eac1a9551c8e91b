"""How many workers each group should have next.

The plan depends only on what exists now, so a revert, a further edit or a restart of the operator needs
no special case.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from pdserve_api.spec import ROLES, RoleName, Rollout

Counts = Mapping[RoleName, int]


@dataclass(frozen=True)
class Group:
    """The workers of one template: one Deployment or LeaderWorkerSet."""

    template: str
    role: RoleName
    revision: str
    current: bool  # the spec asks for this template; each role has one such group
    replicas: int
    loaded: int  # ready, linked to the routers and not refused by a partner; at most `replicas`
    # Of the loaded ones, in a LeaderWorkerSet. It drops its last worker, and a Deployment an unready one.
    ordinals: tuple[int, ...] | None = None

    def scaled(self, replicas: int) -> "Group":
        left = replicas if self.ordinals is None else sum(each < replicas for each in self.ordinals)
        return replace(self, replicas=replicas, loaded=min(self.loaded, left))


@dataclass(frozen=True)
class Plan:
    groups: list[Group]
    blocked: bool  # old workers remain, and no wait will let them go within the limits


def plan_rollout(groups: Sequence[Group], wanted: Counts, limits: Rollout) -> Plan:
    """`groups` are newest first. Those that are not current are retired in that order."""
    planner = _Planner(wanted, limits)
    start = [each.scaled(min(each.replicas, wanted[each.role])) if each.current else each for each in groups]
    # Each further way gives something up, and is tried only if the one before leaves nothing to wait for.
    for retire in (planner.retire_in_ratio, planner.retire, planner.retire_with_outage):
        planned = planner.grow(retire(start))
        is_loading = any(each.current and each.loaded < each.replicas for each in planned)
        if is_loading or not any(_old(planned, role) for role in ROLES):
            return Plan(planned, blocked=False)
    return Plan(planner.grow(planner.retire(start)), blocked=True)


def serving(groups: Sequence[Group], count: Callable[[Group], int] = lambda each: each.loaded) -> Counts:
    """A worker counts only if its revision has a worker of the other role."""
    present = {(each.revision, each.role) for each in groups if count(each)}
    paired = [each for each in groups if (each.revision, _other(each.role)) in present]
    return {role: sum(count(each) for each in paired if each.role == role) for role in ROLES}


class _Planner:
    def __init__(self, wanted: Counts, limits: Rollout) -> None:
        self._wanted = wanted
        self._surge = limits.max_surge
        self._floor = {role: max(0, wanted[role] - limits.max_unavailable) for role in ROLES}

    def grow(self, groups: list[Group]) -> list[Group]:
        def size(group: Group) -> int:
            wanted = self._wanted[group.role]
            # After several edits, older revisions may hold the whole surge, and each needs its last worker.
            room = max(wanted + self._surge - _old(groups, group.role), min(1, self._surge))
            return max(group.replicas, min(wanted, room))

        return [each.scaled(size(each)) if each.current else each for each in groups]

    def retire_in_ratio(self, groups: list[Group]) -> list[Group]:
        return self.retire(groups, self._keeps_ratio)

    def retire(
        self, groups: list[Group], may_go: Callable[[list[Group], Group], bool] = lambda *_: True
    ) -> list[Group]:
        while True:
            old = [each for each in groups if not each.current and each.replicas]
            for group in sorted(old, key=lambda each: each.loaded == each.replicas):  # idle ones first
                after = _without_one(groups, group)
                if may_go(groups, group) and self._is_safe(groups, after):
                    groups = after
                    break
            else:
                return groups

    def retire_with_outage(self, groups: list[Group]) -> list[Group]:
        """The limits let a role lose all of its workers, though the other role then waits idle."""
        groups = self.retire(groups)
        for group in groups:
            if not group.current and group.replicas and not self._floor[group.role]:
                return self.retire(_without_one(groups, group))
        return groups

    def _is_safe(self, before: list[Group], after: list[Group]) -> bool:
        def expected(group: Group) -> int:
            """An old worker that is restarting will be back. A new one has to prove itself."""
            return group.loaded if group.current and _old(before, group.role) else group.replicas

        changes = [(serving(before), serving(after)), (serving(before, expected), serving(after, expected))]
        return all(new[role] >= min(self._floor[role], old[role]) for old, new in changes for role in ROLES)

    def _keeps_ratio(self, groups: list[Group], group: Group) -> bool:
        """The role that is ahead waits, or the old revision would be left with too few of it."""
        role, other = group.role, _other(group.role)
        if group.loaded < group.replicas or _old(groups, other) <= 1:
            return True
        return _old(groups, role) * self._wanted[other] >= _old(groups, other) * self._wanted[role]


def _without_one(groups: list[Group], group: Group) -> list[Group]:
    """An old revision that loses its last worker of one role is of no more use, and goes as a whole."""
    groups = [each.scaled(each.replicas - 1) if each is group else each for each in groups]
    kin = [each for each in groups if each.revision == group.revision]
    if any(each.current or (each.role == group.role and each.replicas) for each in kin):
        return groups
    return [each.scaled(0) if each in kin else each for each in groups]


def _old(groups: Sequence[Group], role: RoleName) -> int:
    return sum(each.replicas for each in groups if each.role == role and not each.current)


def _other(role: RoleName) -> RoleName:
    return "decode" if role == "prefill" else "prefill"
