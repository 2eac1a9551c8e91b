"""Decides when workers move to this release's wire version, and which versions still need routers.

A router links only to workers of its own wire version, so each version in use has its own routers. A
version leaves in two steps: first its routers drain, and then its last workers. In the other order, the
routers would take requests that no worker of theirs could answer. Nothing here does I/O.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from pdserve_api.launch import LAUNCH_VARIABLE
from pdserve_api.spec import Spec
from pdserve_api.spec_to_launch import served_name
from pdserve_operator.names import (
    REVISION_LABEL,
    ROLE_LABEL,
    WIRE,
    WIRE_LABEL,
    Object,
    container,
    image_of,
    label,
    pod_template,
)
from pdserve_operator.observed_state import ObservedState
from pdserve_operator.problem import Problem
from pdserve_operator.revisions import pinned_image, revision_hash
from pdserve_operator.rollout import Counts, Plan, Workload, serving


def choose_wire(spec: Spec, wanted: Counts, running: Sequence[Object], routers: Sequence[Object]) -> str:
    """Returns the wire version of the workers that the spec asks for.

    It is this release's, unless the spec pins an image that runs at another, or the move would be an outage
    that nobody asked for. `running` and `routers` hold workloads.
    """
    revisions = {label(each, REVISION_LABEL) for each in running}
    if revision_hash(spec, WIRE) in revisions:
        return WIRE
    pins = {(role, pinned_image(spec, role)) for role in spec.pools}
    is_pinned = any(image for _, image in pins)
    interrupts = 0 < min(wanted.values()) <= spec.rollout.max_unavailable
    for wire in dict.fromkeys(label(each, WIRE_LABEL) for each in running):
        if not wire and served_name(spec) not in _served_names(routers, wire):
            continue  # these workers have no name, and their routers would give the old one to new weights
        own = [each for each in running if label(each, WIRE_LABEL) == wire]
        if pins <= {(label(each, ROLE_LABEL), image_of(each)) for each in own}:
            return wire
        if (is_pinned or interrupts) and revision_hash(spec, wire) in revisions:
            return wire
    return WIRE


def refuse_renaming(spec: Spec, routers: Sequence[Object], observed: ObservedState) -> None:
    """Refuses a name that the serving routers of an earlier wire version could never answer to.

    A client cannot choose its router, so each name would get a 404 on some of its connections.
    """
    name = served_name(spec)
    for other in set(observed.linked_wires.values()) - {WIRE}:
        if (old := _served_names(routers, other)) and name not in old:
            raise Problem(
                "RenameDuringUpgrade",
                f"routers of an earlier release serve {old[0]!r}, and cannot serve {name!r}; "
                f"set model.servedName to {old[0]!r}, and rename once Progressing says Complete",
            )


def hand_over(before: Sequence[Workload], plan: Plan, observed: ObservedState) -> tuple[Plan, set[str]]:
    """Returns the plan to apply now, and the wire versions that need routers."""
    needed = {each.wire for each in plan.workloads if each.current or each.replicas}
    leaving = {each.wire for each in before if each.replicas} - needed
    if leaving & observed.router_wires:
        counts = {each.template: each.replicas for each in before}
        waiting = [
            each.scaled(min(each.replicas, counts[each.template]))
            if each.wire in needed
            else replace(each, replicas=counts[each.template])
            for each in plan.workloads
        ]
        has_successor = any(label(pod, WIRE_LABEL) in needed for pod in observed.ready("router"))
        if any(serving(plan.workloads).values()) and not has_successor:
            needed |= leaving  # the new routers are about to be ready
        plan = replace(plan, workloads=waiting)
    # A pinned image may be newer than its label says. Only this release's routers can find out.
    return plan, needed | ({WIRE} if observed.has_strays else set())


def _served_names(routers: Sequence[Object], wire: str) -> list[str]:
    return [
        json.loads(variable["value"])["served_name"]
        for each in routers
        if label(each, WIRE_LABEL) == wire
        for variable in container(pod_template(each), "router")["env"]
        if variable["name"] == LAUNCH_VARIABLE
    ]
