"""Computes a deployment's status. Equal inputs give an equal status, so a steady state writes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from pdserve_api.spec import ROLES
from pdserve_operator.names import PARTS, TEMPLATE_LABEL, Object, condition, label
from pdserve_operator.observed_state import ObservedState
from pdserve_operator.problem import Problem
from pdserve_operator.render.context import Context
from pdserve_operator.rollout import Counts, Plan

_MAX_PROBLEMS_SHOWN = 3
_MAX_MESSAGE_CHARACTERS = 4096


@dataclass(frozen=True)
class Progress:
    """Describes how far a rollout is, after a reconcile that met no error."""

    context: Context
    wanted: Counts
    plan: Plan
    router: Object  # its Deployment
    workers: list[Object]  # pods that have not been told to stop; these lag behind the plan

    def updated(self, role: str) -> int:
        return sum(each.available for each in self.plan.workloads if each.current and each.role == role)

    @property
    def has_old_workers(self) -> bool:
        current = [each.template for each in self.plan.workloads if each.current]
        return any(each.replicas for each in self.plan.workloads if not each.current) or any(
            label(pod, TEMPLATE_LABEL) not in current for pod in self.workers
        )

    @property
    def updated_routers(self) -> int:
        """Ready ones. Old routers go only as new ones get ready, so they are taken to be ready."""
        status = self.router.get("status", {})
        if status.get("observedGeneration") != self.router["metadata"]["generation"]:
            return 0
        old = status.get("replicas", 0) - status.get("updatedReplicas", 0)
        return max(0, int(status.get("readyReplicas", 0) - old))

    @property
    def has_old_routers(self) -> bool:
        status = self.router.get("status", {})
        return bool(status.get("replicas", 0) > status.get("updatedReplicas", 0))

    @property
    def is_complete(self) -> bool:
        return (
            not (self.has_old_workers or self.has_old_routers)
            and len(self.workers) == sum(self.wanted.values())
            and all(self.updated(role) == self.wanted[role] for role in ROLES)
            and self.updated_routers >= self.context.spec.router.replicas
        )


class _ConditionState(NamedTuple):
    holds: bool
    reason: str
    message: str


def next_status(
    resource: Object,
    observed: ObservedState,
    progress: Progress | None,
    problems: Sequence[Problem],
    now: datetime,
) -> Object:
    """`progress` is None if the first of `problems` stopped the reconcile."""
    generation, status = resource["metadata"]["generation"], dict(resource.get("status", {}))
    # `kubectl wait` passes over a condition of an older generation, and so waits for the whole rollout.
    rolled_out = condition(resource, "Ready").get("observedGeneration", 0)
    if progress and progress.is_complete:
        rolled_out = generation
    states = {
        "Ready": _ready(observed, progress, is_rolled_out=rolled_out == generation),
        "Progressing": _progressing(observed, progress, problems, has_rolled_out=rolled_out > 0),
        "Degraded": _degraded(problems),
    }
    status["observedGeneration"] = generation
    status["conditions"] = [
        _condition(condition(resource, kind), kind, state, rolled_out if kind == "Ready" else generation, now)
        for kind, state in states.items()
    ]
    for part in PARTS:
        status[part] = status.get(part, {}) | {"readyReplicas": len(observed.ready(part))}
    if progress:
        context = progress.context
        status["endpoint"] = f"http://{context.owner.host('router')}:{context.spec.router.service.port}/v1"
        status["revision"] = context.revision
        status["apiKeySecretRef"] = context.credentials.api_key
        status["router"] |= {
            "replicas": context.spec.router.replicas,
            "updatedReplicas": progress.updated_routers,
        }
        for role in ROLES:
            status[role] |= {"replicas": progress.wanted[role], "updatedReplicas": progress.updated(role)}
    return status


def _ready(observed: ObservedState, progress: Progress | None, *, is_rolled_out: bool) -> _ConditionState:
    if observed.can_serve and is_rolled_out:
        return _ConditionState(True, "Serving", "a compatible pair of workers can answer")
    if observed.can_serve:
        return _ConditionState(
            True, "ServingDuringRollout", "a pair can answer, but this generation has not rolled out"
        )
    for role in ROLES:
        if progress and not progress.wanted[role]:
            return _ConditionState(False, "ScaledToZero", f"the {role} pool has no replicas")
    if missing := [role for role in ROLES if not observed.ready(role)]:
        return _ConditionState(False, "NoWorkers", f"no {' and no '.join(missing)} worker is ready")
    if any(problem.reason == "HandshakeRefused" for problem in observed.problems):
        return _ConditionState(False, "NoCompatiblePair", "the ready workers cannot work together")
    return _ConditionState(False, "NoRouter", "no ready router is linked to a pair of workers")


def _progressing(
    observed: ObservedState, progress: Progress | None, problems: Sequence[Problem], *, has_rolled_out: bool
) -> _ConditionState:
    if progress is None or progress.plan.blocked:
        return _ConditionState(
            False, problems[0].reason, "nothing changes until the cause in Degraded is mended"
        )
    if progress.is_complete:
        if observed.draining:
            return _ConditionState(
                True, "Draining", f"worker pods that are finishing their requests: {len(observed.draining)}"
            )
        return _ConditionState(False, "Complete", "every pod is up to date and ready")
    counts = [f"{role} {progress.updated(role)}/{progress.wanted[role]}" for role in ROLES]
    counts.append(f"router {progress.updated_routers}/{progress.context.spec.router.replicas}")
    message = f"up to date and ready: {', '.join(counts)}"
    if progress.has_old_workers or progress.has_old_routers or (observed.draining and not observed.can_serve):
        return _ConditionState(True, "RollingOut", message)
    return _ConditionState(True, "WaitingForPods" if has_rolled_out else "Starting", message)


def _degraded(problems: Sequence[Problem]) -> _ConditionState:
    if not problems:
        return _ConditionState(False, "AsExpected", "nothing is wrong")
    lines = [problem.message for problem in problems[:_MAX_PROBLEMS_SHOWN]]
    if hidden := len(problems) - len(lines):
        lines.append(f"and {hidden} more")
    return _ConditionState(True, problems[0].reason, "\n".join(lines)[:_MAX_MESSAGE_CHARACTERS])


def _condition(previous: Object, kind: str, state: _ConditionState, generation: int, now: datetime) -> Object:
    status = str(state.holds)
    since = previous["lastTransitionTime"] if previous.get("status") == status else timestamp(now)
    return {
        "type": kind,
        "status": status,
        "reason": state.reason,
        "message": state.message,
        "observedGeneration": generation,
        "lastTransitionTime": since,
    }


def timestamp(now: datetime) -> str:
    return now.strftime("%Y-%m-%dT%H:%M:%SZ")
