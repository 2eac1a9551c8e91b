"""Runs the routers' Deployments: one for each wire version that has workers."""

from collections.abc import Set

from pdserve_operator.kube.children import Children
from pdserve_operator.names import ROLE_LABEL, TEMPLATE_LABEL, WIRE, WIRE_LABEL, Object, label
from pdserve_operator.observed_state import ObservedState
from pdserve_operator.render import workloads
from pdserve_operator.render.context import Context
from pdserve_operator.render.merge import merge


def running_routers(children: Children) -> list[Object]:
    return [each for each in children.owned("Deployment") if label(each, ROLE_LABEL) == "router"]


async def roll_routers(
    children: Children, context: Context, wires: Set[str], observed: ObservedState, *, is_idle: bool
) -> list[Object]:
    """Returns the Deployments that remain. `is_idle`: a pool is at zero, so no router can get ready."""
    name, live = context.owner.child("router"), running_routers(children)
    kept = [
        await children.apply(workloads.held_router_deployment(context, each), based_on=each)
        for each in live
        if label(each, WIRE_LABEL) in wires - {WIRE}
    ]
    interim = workloads.interim_router_deployment(context)
    if name in map(_name, kept):
        needs_interim = WIRE in wires
    else:
        is_converting = any(
            label(pod, WIRE_LABEL) != WIRE and not label(pod, TEMPLATE_LABEL) for pod in observed.of("router")
        )
        desired = workloads.router_deployment(context, at_once=is_converting or is_idle)
        if kept and WIRE not in wires:
            desired = merge(desired, {"spec": {"replicas": 0}})
        kept.append(main := await children.apply(desired))
        is_waiting = not is_idle and updated_routers(main) < main["spec"]["replicas"]
        needs_interim = is_waiting and _name(interim) in map(_name, live)
    if needs_interim:
        kept.append(await children.apply(interim))
    for each in live:
        if _name(each) not in map(_name, kept):
            await children.delete(each)
    return kept


def updated_routers(deployment: Object) -> int:
    """Counts the ready ones. Old routers go only as new ones get ready, so they are taken to be ready."""
    status = deployment.get("status", {})
    if status.get("observedGeneration") != deployment["metadata"]["generation"]:
        return 0
    old = status.get("replicas", 0) - status.get("updatedReplicas", 0)
    return max(0, int(status.get("readyReplicas", 0) - old))


def _name(deployment: Object) -> str:
    return str(deployment["metadata"]["name"])
