"""A deployment's status. Equal circumstances give an equal status, so a steady state writes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from pdserve_api.spec import ROLES
from pdserve_operator.names import PARTS, TEMPLATE_LABEL, Object, condition, label
from pdserve_operator.observed_state import Survey
from pdserve_operator.problem import Fault
from pdserve_operator.render.context import Context
from pdserve_operator.rollout import Counts, Plan

_MOST_FAULTS_SHOWN = 3
_MOST_MESSAGE_CHARACTERS = 4096


@dataclass(frozen=True)
class Progress:
    """What a reconcile that got through has set in motion."""

    context: Context
    wanted: Counts
    plan: Plan
    router: Object  # its Deployment
    workers: list[Object]  # pods that have not been told to stop; these lag behind the plan

    def updated(self, role: str) -> int:
        return sum(each.loaded for each in self.plan.groups if each.current and each.role == role)

    @property
    def has_old_workers(self) -> bool:
        current = [each.template for each in self.plan.groups if each.current]
        return any(each.replicas for each in self.plan.groups if not each.current) or any(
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


class _Verdict(NamedTuple):
    holds: bool
    reason: str
    message: str


def next_status(
    resource: Object, survey: Survey, progress: Progress | None, faults: Sequence[Fault], now: datetime
) -> Object:
    """`progress` is None if the first of `faults` stopped the reconcile."""
    generation, status = resource["metadata"]["generation"], dict(resource.get("status", {}))
    # `kubectl wait` passes over a condition of an older generation, and so waits for the whole rollout.
    rolled_out = condition(resource, "Ready").get("observedGeneration", 0)
    if progress and progress.is_complete:
        rolled_out = generation
    verdicts = {
        "Ready": _ready(survey, progress, is_rolled_out=rolled_out == generation),
        "Progressing": _progressing(survey, progress, faults, has_rolled_out=rolled_out > 0),
        "Degraded": _degraded(faults),
    }
    status["observedGeneration"] = generation
    status["conditions"] = [
        _condition(
            condition(resource, kind), kind, verdict, rolled_out if kind == "Ready" else generation, now
        )
        for kind, verdict in verdicts.items()
    ]
    for part in PARTS:
        status[part] = status.get(part, {}) | {"readyReplicas": len(survey.ready(part))}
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


def _ready(survey: Survey, progress: Progress | None, *, is_rolled_out: bool) -> _Verdict:
    if survey.can_serve and is_rolled_out:
        return _Verdict(True, "Serving", "a compatible pair of workers can answer")
    if survey.can_serve:
        return _Verdict(
            True, "ServingDuringRollout", "a pair can answer, but this generation has not rolled out"
        )
    for role in ROLES:
        if progress and not progress.wanted[role]:
            return _Verdict(False, "ScaledToZero", f"the {role} pool has no replicas")
    if missing := [role for role in ROLES if not survey.ready(role)]:
        return _Verdict(False, "NoWorkers", f"no {' and no '.join(missing)} worker is ready")
    if any(fault.reason == "HandshakeRefused" for fault in survey.faults):
        return _Verdict(False, "NoCompatiblePair", "the ready workers cannot work together")
    return _Verdict(False, "NoRouter", "no ready router is linked to a pair of workers")


def _progressing(
    survey: Survey, progress: Progress | None, faults: Sequence[Fault], *, has_rolled_out: bool
) -> _Verdict:
    if progress is None or progress.plan.blocked:
        return _Verdict(False, faults[0].reason, "nothing changes until the cause in Degraded is mended")
    if progress.is_complete:
        if survey.draining:
            return _Verdict(
                True, "Draining", f"worker pods that are finishing their requests: {len(survey.draining)}"
            )
        return _Verdict(False, "Complete", "every pod is up to date and ready")
    counts = [f"{role} {progress.updated(role)}/{progress.wanted[role]}" for role in ROLES]
    counts.append(f"router {progress.updated_routers}/{progress.context.spec.router.replicas}")
    message = f"up to date and ready: {', '.join(counts)}"
    if progress.has_old_workers or progress.has_old_routers or (survey.draining and not survey.can_serve):
        return _Verdict(True, "RollingOut", message)
    return _Verdict(True, "WaitingForPods" if has_rolled_out else "Starting", message)


def _degraded(faults: Sequence[Fault]) -> _Verdict:
    if not faults:
        return _Verdict(False, "AsExpected", "nothing is wrong")
    lines = [fault.message for fault in faults[:_MOST_FAULTS_SHOWN]]
    if hidden := len(faults) - len(lines):
        lines.append(f"and {hidden} more")
    return _Verdict(True, faults[0].reason, "\n".join(lines)[:_MOST_MESSAGE_CHARACTERS])


def _condition(previous: Object, kind: str, verdict: _Verdict, generation: int, now: datetime) -> Object:
    status = str(verdict.holds)
    since = previous["lastTransitionTime"] if previous.get("status") == status else timestamp(now)
    return {
        "type": kind,
        "status": status,
        "reason": verdict.reason,
        "message": verdict.message,
        "observedGeneration": generation,
        "lastTransitionTime": since,
    }


def timestamp(now: datetime) -> str:
    return now.strftime("%Y-%m-%dT%H:%M:%SZ")
