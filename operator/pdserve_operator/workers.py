"""Carries out one step of a rollout on the workers' Deployments and LeaderWorkerSets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from msgspec import structs

from pdserve_api.spec import ROLES, RoleName
from pdserve_operator.adapters import next_lists
from pdserve_operator.canary import stable_templates
from pdserve_operator.kube.children import Children
from pdserve_operator.names import (
    GROUP_INDEX_LABEL,
    LWS_KIND,
    REVISION_LABEL,
    ROLE_LABEL,
    TEMPLATE_LABEL,
    WIRE,
    WIRE_LABEL,
    Object,
    image_of,
    label,
    topology_of,
)
from pdserve_operator.observed_state import ObservedState, is_ready
from pdserve_operator.pod_problems import IMAGE_PULL_FAILED, pod_problem
from pdserve_operator.problem import Problem
from pdserve_operator.render.context import Context
from pdserve_operator.render.merge import merge
from pdserve_operator.render.workloads import current_workload, recorded_workload
from pdserve_operator.revisions import pinned_image
from pdserve_operator.rollout import Counts, Plan, Workload
from pdserve_operator.traffic import NO_ROUTING, Routing, next_routing, plan_workers
from pdserve_operator.upgrades import choose_wire, hand_over, refuse_renaming


@dataclass(frozen=True)
class Step:
    """The next step of a rollout."""

    context: Context  # with the wire version that was chosen
    plan: Plan
    wires: set[str]  # that need routers
    live: dict[str, Object]  # workloads, by template
    current: dict[str, Object]  # the same, as rendered for the spec
    routing: Routing = NO_ROUTING


def next_step(
    context: Context,
    wanted: Counts,
    running: Sequence[Object],
    routers: Sequence[Object],
    observed: ObservedState,
    routing: Routing = NO_ROUTING,
) -> Step:
    """`running` holds the workers' workloads, newest first, and `routers` the routers' Deployments."""
    refuse_renaming(context.spec, routers, observed)
    context = replace(context, wire=choose_wire(context.spec, wanted, running, routers))
    reusable = running
    if _cannot_pull(observed, context.revision):  # it has no worker to spare, and gets the present defaults
        is_pinned = any(pinned_image(context.spec, role) for role in context.spec.pools)
        context, reusable = context if is_pinned else replace(context, wire=WIRE), []
    live = {label(each, TEMPLATE_LABEL): each for each in running}
    rendered = (current_workload(context, role, reusable) for role in context.spec.pools)
    current = {label(each, TEMPLATE_LABEL): each for each in rendered}
    routed = observed.router_wires | {label(each, WIRE_LABEL) for each in routers}
    before = [
        _summary(live.get(key) or current[key], key in current, observed, routed) for key in live | current
    ]
    recorded = routing.traffic.adapters
    routing = next_routing(routing, context.spec, wanted, before, observed)
    plan, wires = hand_over(before, plan_workers(routing, context.spec, wanted, before, observed), observed)
    revisions = [
        context.revision,
        routing.traffic.stable or context.revision,
        *(each.revision for each in before),
    ]
    adapters = next_lists(recorded, context.spec, revisions, observed.reports)
    routing = structs.replace(routing, traffic=structs.replace(routing.traffic, adapters=adapters))
    return Step(context, plan, wires, live, current, routing)


class WorkerRollout:
    """Applies the rollout plan to one deployment's workloads."""

    def __init__(self, children: Children) -> None:
        self._children = children
        # LeaderWorkerSets are listed and not watched, because their CRD may come at any time, or never.
        self._may_have_sets = True

    async def apply(self, step: Step, observed: ObservedState) -> None:
        kept = {label(pod, TEMPLATE_LABEL) for pod in observed.pods + observed.draining}
        if step.routing.keeps_stable:  # even while the deployment sleeps
            kept |= stable_templates(step.plan.workloads, step.routing.traffic.stable)
        # New ones first: if the API server refuses them, no old worker has been retired for nothing.
        for planned in sorted(step.plan.workloads, key=lambda each: not each.current):
            count, old = {"spec": {"replicas": planned.replicas}}, step.live.get(planned.template, {})
            if not (planned.current or planned.replicas or planned.template in kept):
                await self._children.delete(old)
            elif desired := step.current.get(planned.template) or recorded_workload(step.context, old):
                await self._children.apply(merge(desired, count))
            elif old["spec"]["replicas"] != planned.replicas:
                await self._children.patch(old, count)

    async def running(self, context: Context) -> list[Object]:
        """Newest first."""
        spanning = [role for role in ROLES if context.spec.workers(role).nodes > 1]
        if (spanning or self._may_have_sets) and not await self._children.relist(LWS_KIND) and spanning:
            raise Problem(
                "LeaderWorkerSetMissing",
                f"spec.{spanning[0]}.nodes is above 1, but the cluster has no {LWS_KIND} API; "
                "install it from https://github.com/kubernetes-sigs/lws",
            )
        sets = self._children.owned(LWS_KIND)
        self._may_have_sets = bool(spanning or sets)
        deployments = [
            each for each in self._children.owned("Deployment") if label(each, ROLE_LABEL) in ROLES
        ]
        return sorted(
            deployments + sets, key=lambda each: each["metadata"]["creationTimestamp"], reverse=True
        )


def _summary(workload: Object, is_current: bool, observed: ObservedState, routed: set[str]) -> Workload:
    template, replicas = label(workload, TEMPLATE_LABEL), workload["spec"]["replicas"]
    available = [pod for pod in observed.available if label(pod, TEMPLATE_LABEL) == template]
    indexes = (label(pod, GROUP_INDEX_LABEL) for pod in available)
    wire = label(workload, WIRE_LABEL)
    return Workload(
        template=template,
        role=cast(RoleName, label(workload, ROLE_LABEL)),
        revision=label(workload, REVISION_LABEL),
        current=is_current,
        replicas=replicas,
        available=len(available),
        ordinals=tuple(map(int, filter(str.isdecimal, indexes))) if workload["kind"] == LWS_KIND else None,
        wire=observed.linked_wires.get(template, wire if wire in routed else WIRE),
        image=image_of(workload),
        topology=topology_of(workload),
    ).scaled(replicas)


def _cannot_pull(observed: ObservedState, revision: str) -> bool:
    pods = [pod for pod in observed.pods if label(pod, REVISION_LABEL) == revision]
    problems = filter(None, map(pod_problem, pods))
    return any(problem.reason == IMAGE_PULL_FAILED for problem in problems) and not any(map(is_ready, pods))
