"""Carries out one step of a rollout on the workers' Deployments and LeaderWorkerSets."""

from typing import cast

from pdserve_api.spec import ROLES, RoleName
from pdserve_operator.kube.children import Children
from pdserve_operator.names import (
    GROUP_INDEX_LABEL,
    LWS_KIND,
    REVISION_LABEL,
    ROLE_LABEL,
    TEMPLATE_LABEL,
    Object,
    label,
)
from pdserve_operator.observed_state import ObservedState, is_ready
from pdserve_operator.pod_problems import IMAGE_PULL_FAILED, pod_problem
from pdserve_operator.problem import Problem
from pdserve_operator.render.context import Context
from pdserve_operator.render.merge import merge
from pdserve_operator.render.workloads import current_workload, recorded_workload
from pdserve_operator.rollout import Counts, Plan, Workload, plan_rollout


class WorkerRollout:
    """Applies the rollout plan to one deployment's workloads."""

    def __init__(self, children: Children) -> None:
        self._children = children
        # LeaderWorkerSets are listed and not watched, because their CRD may come at any time, or never.
        self._may_have_sets = True

    async def roll(self, context: Context, wanted: Counts, observed: ObservedState) -> Plan:
        running = await self._running(context)
        live = {label(each, TEMPLATE_LABEL): each for each in running}
        # A revision that cannot pull its image has no worker to spare, and gets the present defaults.
        reusable = [] if _cannot_pull(observed, context.revision) else running
        rendered = (current_workload(context, role, reusable) for role in ROLES)
        current = {label(each, TEMPLATE_LABEL): each for each in rendered}
        workloads = [
            _summary(live.get(key) or current[key], key in current, observed) for key in live | current
        ]
        plan = plan_rollout(workloads, wanted, context.spec.rollout)
        has_pods = {label(pod, TEMPLATE_LABEL) for pod in observed.pods + observed.draining}
        # New ones first: if the API server refuses them, no old worker has been retired for nothing.
        for planned in sorted(plan.workloads, key=lambda each: not each.current):
            count, old = {"spec": {"replicas": planned.replicas}}, live.get(planned.template, {})
            if not (planned.current or planned.replicas or planned.template in has_pods):
                await self._children.delete(old)
            elif desired := current.get(planned.template) or recorded_workload(context, old):
                await self._children.apply(merge(desired, count))
            elif old["spec"]["replicas"] != planned.replicas:
                await self._children.patch(old, count)
        return plan

    async def _running(self, context: Context) -> list[Object]:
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


def _summary(workload: Object, is_current: bool, observed: ObservedState) -> Workload:
    template, replicas = label(workload, TEMPLATE_LABEL), workload["spec"]["replicas"]
    available = [pod for pod in observed.available if label(pod, TEMPLATE_LABEL) == template]
    indexes = (label(pod, GROUP_INDEX_LABEL) for pod in available)
    return Workload(
        template=template,
        role=cast(RoleName, label(workload, ROLE_LABEL)),
        revision=label(workload, REVISION_LABEL),
        current=is_current,
        replicas=replicas,
        available=len(available),
        ordinals=tuple(map(int, filter(str.isdecimal, indexes))) if workload["kind"] == LWS_KIND else None,
    ).scaled(replicas)


def _cannot_pull(observed: ObservedState, revision: str) -> bool:
    pods = [pod for pod in observed.pods if label(pod, REVISION_LABEL) == revision]
    problems = filter(None, map(pod_problem, pods))
    return any(problem.reason == IMAGE_PULL_FAILED for problem in problems) and not any(map(is_ready, pods))
