"""Carries out one step of a rollout on the workers' Deployments and LeaderWorkerSets."""

from typing import cast

from pdserve_api.spec import ROLES, RoleName
from pdserve_operator.kube.children import Children
from pdserve_operator.names import (
    GROUP_INDEX_LABEL,
    REVISION_LABEL,
    ROLE_LABEL,
    SET_KIND,
    TEMPLATE_LABEL,
    Object,
    label,
)
from pdserve_operator.observed_state import Survey, is_ready
from pdserve_operator.pod_problems import IMAGE_PULL_FAILED, pod_fault
from pdserve_operator.problem import Fault
from pdserve_operator.render.context import Context
from pdserve_operator.render.merge import merge
from pdserve_operator.render.workloads import current_workload, kept_workload
from pdserve_operator.rollout import Counts, Group, Plan, plan_rollout


class Workers:
    def __init__(self, children: Children) -> None:
        self._children = children
        # LeaderWorkerSets are listed and not watched, because their CRD may come at any time, or never.
        self._may_have_sets = True

    async def roll(self, context: Context, wanted: Counts, survey: Survey) -> Plan:
        running = await self._running(context)
        live = {label(each, TEMPLATE_LABEL): each for each in running}
        # A revision that cannot pull its image has no worker to spare, and gets the present defaults.
        precedents = [] if _cannot_pull(survey, context.revision) else running
        rendered = (current_workload(context, role, precedents) for role in ROLES)
        current = {label(each, TEMPLATE_LABEL): each for each in rendered}
        groups = [_group(live.get(key) or current[key], key in current, survey) for key in live | current]
        plan = plan_rollout(groups, wanted, context.spec.rollout)
        has_pods = {label(pod, TEMPLATE_LABEL) for pod in survey.pods + survey.draining}
        # New ones first: if the API server refuses them, no old worker has been retired for nothing.
        for group in sorted(plan.groups, key=lambda each: not each.current):
            count, old = {"spec": {"replicas": group.replicas}}, live.get(group.template, {})
            if not (group.current or group.replicas or group.template in has_pods):
                await self._children.delete(old)
            elif desired := current.get(group.template) or kept_workload(context, old):
                await self._children.apply(merge(desired, count))
            elif old["spec"]["replicas"] != group.replicas:
                await self._children.patch(old, count)
        return plan

    async def _running(self, context: Context) -> list[Object]:
        """Newest first."""
        spanning = [role for role in ROLES if context.spec.workers(role).nodes > 1]
        if (spanning or self._may_have_sets) and not await self._children.relist(SET_KIND) and spanning:
            raise Fault(
                "LeaderWorkerSetMissing",
                f"spec.{spanning[0]}.nodes is above 1, but the cluster has no {SET_KIND} API; "
                "install it from https://github.com/kubernetes-sigs/lws",
            )
        sets = self._children.owned(SET_KIND)
        self._may_have_sets = bool(spanning or sets)
        deployments = [
            each for each in self._children.owned("Deployment") if label(each, ROLE_LABEL) in ROLES
        ]
        return sorted(
            deployments + sets, key=lambda each: each["metadata"]["creationTimestamp"], reverse=True
        )


def _group(workload: Object, is_current: bool, survey: Survey) -> Group:
    template, replicas = label(workload, TEMPLATE_LABEL), workload["spec"]["replicas"]
    loaded = [pod for pod in survey.loaded if label(pod, TEMPLATE_LABEL) == template]
    indexes = (label(pod, GROUP_INDEX_LABEL) for pod in loaded)
    return Group(
        template=template,
        role=cast(RoleName, label(workload, ROLE_LABEL)),
        revision=label(workload, REVISION_LABEL),
        current=is_current,
        replicas=replicas,
        loaded=len(loaded),
        ordinals=tuple(map(int, filter(str.isdecimal, indexes))) if workload["kind"] == SET_KIND else None,
    ).scaled(replicas)


def _cannot_pull(survey: Survey, revision: str) -> bool:
    pods = [pod for pod in survey.pods if label(pod, REVISION_LABEL) == revision]
    faults = filter(None, map(pod_fault, pods))
    return any(fault.reason == IMAGE_PULL_FAILED for fault in faults) and not any(map(is_ready, pods))
