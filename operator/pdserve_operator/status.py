"""Computes a deployment's status. Equal inputs give an equal status, so a steady state writes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from pdserve_api.pin import Pin
from pdserve_api.spec import pool_roles
from pdserve_operator.adapters import AdapterStatus
from pdserve_operator.downloads import Download
from pdserve_operator.names import (
    PARTS,
    TEMPLATE_LABEL,
    WIRE,
    WIRE_LABEL,
    Object,
    Part,
    condition,
    image_of,
    label,
)
from pdserve_operator.observed_state import ObservedState
from pdserve_operator.problem import Problem
from pdserve_operator.render.context import Context
from pdserve_operator.revisions import pinned_image
from pdserve_operator.rollout import Counts, Plan
from pdserve_operator.routers import updated_routers
from pdserve_operator.traffic import NO_ROUTING, Routing

_MAX_PROBLEMS_SHOWN = 3
_MAX_MESSAGE_CHARACTERS = 4096


@dataclass(frozen=True)
class Progress:
    """Describes how far a rollout is, after a reconcile that met no error."""

    context: Context
    wanted: Counts
    plan: Plan
    routers: list[Object]  # their Deployments
    workers: list[Object]  # pods that have not been told to stop; these lag behind the plan
    pin: Pin | None = None  # of the revision that the spec asks for, once it has served
    download: Download = field(default_factory=Download)
    routing: Routing = NO_ROUTING
    adapters: AdapterStatus = field(default_factory=AdapterStatus)

    @property
    def parts(self) -> list[Part]:
        return [*self.wanted, "router"]

    def updated(self, role: str) -> int:
        return sum(each.available for each in self.plan.workloads if each.current and each.role == role)

    @property
    def has_old_workers(self) -> bool:
        current = [each.template for each in self.plan.workloads if each.current]
        return any(each.replicas for each in self.plan.workloads if not each.current) or any(
            label(pod, TEMPLATE_LABEL) not in current for pod in self.workers
        )

    @property
    def router(self) -> Object:
        """The Deployment of the routers that serve the workers that the spec asks for."""
        wires = {each.wire for each in self.plan.workloads if each.current}
        return next((each for each in self.routers if label(each, WIRE_LABEL) in wires), self.routers[0])

    @property
    def has_old_routers(self) -> bool:
        status = self.router.get("status", {})
        return len(self.routers) > 1 or status.get("replicas", 0) > status.get("updatedReplicas", 0)

    @property
    def has_all_adapters(self) -> bool:
        """Without workers, nothing is waited for."""
        return not (
            all(self.wanted.values()) and self.adapters.named("Loading") + self.adapters.named("Refused")
        )

    @property
    def is_complete(self) -> bool:
        """Whether the spec has rolled out. With a pool at zero, no router can get ready."""
        is_idle = not all(self.wanted.values())
        return (
            not (self.has_old_workers or self.has_old_routers or self.routing.keeps_stable)
            and len(self.workers) == sum(self.wanted.values())
            and all(self.updated(role) == count for role, count in self.wanted.items())
            and (is_idle or updated_routers(self.router) >= self.context.router_replicas)
        )

    def images(self, part: Part) -> list[str]:
        """Those that the part's pods are to run now, starting with the one that the spec asks for."""
        if part == "router":
            return list(dict.fromkeys(map(image_of, [self.router, *self.routers])))
        own = [each for each in self.plan.workloads if each.role == part and (each.current or each.replicas)]
        return list(dict.fromkeys(each.image for each in sorted(own, key=lambda each: not each.current)))

    def is_outdated(self, part: Part) -> bool:
        """Whether the part stays on an image that the chart no longer names, though the spec pins none."""
        if part == "router":
            return label(self.router, WIRE_LABEL) != WIRE
        default = self.context.settings.worker_image
        return not pinned_image(self.context.spec, part) and self.images(part)[0] != default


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
    if progress and progress.is_complete and progress.has_all_adapters:
        rolled_out = generation
    pools = pool_roles(resource.get("spec", {}).get("topology", "split"))
    wanted = (
        progress.wanted if progress else {role: status.get(role, {}).get("replicas", 1) for role in pools}
    )
    is_asleep = progress is not None and progress.routing.traffic.asleep
    states = {
        "Ready": _ready(observed, wanted, is_rolled_out=rolled_out == generation, is_asleep=is_asleep),
        "Progressing": _progressing(observed, progress, problems, has_rolled_out=rolled_out > 0),
        "Degraded": _degraded(problems),
    }
    status["observedGeneration"] = generation
    status["conditions"] = [
        _condition(condition(resource, kind), kind, state, rolled_out if kind == "Ready" else generation, now)
        for kind, state in states.items()
    ]
    for part in PARTS:
        if part != "prefill" or part in wanted or observed.of(part):
            status[part] = status.get(part, {}) | {"readyReplicas": len(observed.ready(part))}
        elif part in status:
            status[part] = None  # a merge patch removes it
    if progress:
        context = progress.context
        status["endpoint"] = f"http://{context.owner.host('router')}:{context.spec.router.service.port}/v1"
        status["revision"] = context.revision
        status["weights"] = _weights(progress.pin)
        if progress.download.cache or "cache" in status:
            status["cache"] = progress.download.cache
        if progress.adapters.entries or "adapters" in status:
            status["adapters"] = progress.adapters.entries or None
        status["apiKeySecretRef"] = context.credentials.api_key
        for part in progress.parts:
            replicas = context.router_replicas if part == "router" else progress.wanted[part]
            updated = updated_routers(progress.router) if part == "router" else progress.updated(part)
            status[part] |= {
                "replicas": replicas,
                "updatedReplicas": 0 if progress.is_outdated(part) else updated,
                "images": progress.images(part),
            }
    return status


def _weights(pin: Pin | None) -> dict[str, str]:
    """Has every key, since a merge patch would leave an earlier revision's value under a missing one."""
    values = (pin.weights, pin.commit, pin.draft_weights, pin.draft_commit) if pin else (None,) * 4
    keys = ("fingerprint", "commit", "draftFingerprint", "draftCommit")
    return {key: value or "" for key, value in zip(keys, values, strict=True)}


def _ready(
    observed: ObservedState, wanted: Counts, *, is_rolled_out: bool, is_asleep: bool
) -> _ConditionState:
    if observed.can_serve and is_rolled_out:
        return _ConditionState(True, "Serving", "the current spec has rolled out, and is serving")
    if observed.can_serve:
        return _ConditionState(
            True, "ServingDuringRollout", "requests are served while the current spec rolls out"
        )
    if is_asleep and not any(wanted.values()):
        return _ConditionState(False, "ScaledToZero", "the deployment sleeps, and a request will wake it")
    for role in wanted:
        if not wanted[role]:
            return _ConditionState(False, "ScaledToZero", f"the {role} pool is scaled to zero")
    if missing := [role for role in wanted if not observed.ready(role)]:
        return _ConditionState(False, "NoWorkers", f"no {' and no '.join(missing)} worker is ready")
    if any(problem.reason == "HandshakeRefused" for problem in observed.problems):
        return _ConditionState(False, "NoCompatiblePair", "the ready workers cannot work together")
    return _ConditionState(False, "NoRouter", "no ready router is linked to a pair of workers")


def _progressing(
    observed: ObservedState, progress: Progress | None, problems: Sequence[Problem], *, has_rolled_out: bool
) -> _ConditionState:
    if progress is None or progress.plan.blocked or progress.routing.rejection:
        return _ConditionState(
            False, problems[0].reason, "nothing changes until the cause in Degraded is mended"
        )
    if progress.download.waiting:
        return _ConditionState(True, *progress.download.waiting)
    traffic = progress.routing.traffic
    has_each_role = all(progress.updated(role) or not count for role, count in progress.wanted.items())
    if traffic.percent is not None and has_each_role:
        shares = (
            f"{traffic.candidate} gets {traffic.percent}% of conversations, and {traffic.stable} the rest"
        )
        return _ConditionState(
            False, "CanaryHeld", f"revision {shares}; raise or remove rollout.canary to go on"
        )
    if progress.is_complete and not progress.has_all_adapters:
        if loading := progress.adapters.named("Loading"):
            return _ConditionState(True, "LoadingAdapters", f"workers have yet to load {', '.join(loading)}")
        return _ConditionState(False, "AdapterRefused", "all is served but the adapters in Degraded")
    if progress.is_complete:
        if observed.draining:
            return _ConditionState(
                True, "Draining", f"worker pods that are finishing their requests: {len(observed.draining)}"
            )
        if any(map(progress.is_outdated, progress.parts)):
            return _ConditionState(False, "UpgradePending", _pending_upgrade(progress))
        if not all(progress.wanted.values()):
            return _ConditionState(False, "Complete", "every pod is up to date; the routers wait for workers")
        return _ConditionState(False, "Complete", "every pod is up to date and ready")
    counts = [f"{role} {progress.updated(role)}/{count}" for role, count in progress.wanted.items()]
    counts.append(f"router {updated_routers(progress.router)}/{progress.context.router_replicas}")
    ready = ", ".join(counts)
    if progress.has_old_workers or progress.has_old_routers or (observed.draining and not observed.can_serve):
        return _ConditionState(True, "RollingOut", f"replacing old pods; new ones ready so far: {ready}")
    if has_rolled_out:
        return _ConditionState(True, "WaitingForPods", f"waiting for pods to start; ready so far: {ready}")
    return _ConditionState(True, "Starting", f"starting the first pods; ready so far: {ready}")


def _pending_upgrade(progress: Progress) -> str:
    spec, default = progress.context.spec, progress.context.settings.worker_image
    images = ", ".join(dict.fromkeys(progress.images(role)[0] for role in spec.pools))
    if not progress.is_outdated("router"):
        return f"the workers keep their revision's image {images}; set spec.image to {default} to move them"
    held = f"the workers ({images}) and routers ({image_of(progress.router)}) keep an earlier wire version"
    if any(pinned_image(spec, role) for role in spec.pools):
        return f"{held}, as the spec pins the workers' image; change it to {default}, or leave it out"
    return f"{held}, as a rollout would interrupt service; set spec.image to {default} to start one"


def _degraded(problems: Sequence[Problem]) -> _ConditionState:
    if not problems:
        return _ConditionState(False, "AsExpected", "no problem was found")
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
