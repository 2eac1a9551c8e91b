"""Renders Deployments, LeaderWorkerSets and PDPools.

Each worker template has a workload of its own, in which only the replica count changes.
"""

import json
from collections.abc import Sequence

from pdserve_api.spec import API_VERSION, GROUP, RoleName
from pdserve_operator.names import (
    FOLLOWER,
    LWS_API_VERSION,
    LWS_KIND,
    MONITORED_LABEL,
    REVISION_LABEL,
    ROLE_LABEL,
    TEMPLATE_LABEL,
    TOPOLOGY_LABEL,
    WIRE,
    WIRE_LABEL,
    Object,
    label,
    topology_label,
)
from pdserve_operator.render.context import Context
from pdserve_operator.render.merge import merge
from pdserve_operator.render.pods import api_key_file, router_pod, worker_pod
from pdserve_operator.revisions import template_hash

# A workload remembers how its pods were first rendered. Drift is repaired from that, and not from a
# fresh rendering, which a newer operator might do otherwise and so restart the workers.
_TEMPLATE_ANNOTATION = f"{GROUP}/pod-template"
_IMAGE_ANNOTATION = f"{GROUP}/image"

_LEADER_ONLY = dict.fromkeys(("ports", "startupProbe", "readinessProbe", "livenessProbe"))


def router_deployment(context: Context, *, at_once: bool = False) -> Object:
    """With `at_once`, old pods go without waiting for new ones to be ready."""
    wire = {"labels": {WIRE_LABEL: WIRE}}
    count = {} if context.leaves_router_count else {"replicas": context.router_replicas}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": merge(context.owner.metadata("router", "router"), wire),
        "spec": {
            **count,
            "selector": {"matchLabels": context.owner.selector("router")},
            "strategy": _rolling(max_surge="25%", max_unavailable="100%" if at_once else 0),
            "revisionHistoryLimit": 1,
            "template": merge(router_pod(context), {"metadata": wire}),
        },
    }


def interim_router_deployment(context: Context) -> Object:
    """Runs this release's routers while those of another wire version hold the usual name."""
    own = {TEMPLATE_LABEL: f"wire{WIRE}"}
    differences = {
        "metadata": {"name": context.owner.child(f"router-wire{WIRE}")},
        "spec": {
            "replicas": context.router_replicas,
            "selector": {"matchLabels": own},
            "template": {"metadata": {"labels": own}},
        },
    }
    return merge(router_deployment(context), differences)


def held_router_deployment(context: Context, live: Object) -> Object:
    """Keeps routers of another wire version as they are, but for their number and their API keys."""
    fresh = router_deployment(context)
    # Release 0.1.0 set no `optional`, and adding it would restart its routers.
    [own] = api_key_file(context, optional=bool(label(live, WIRE_LABEL)))["spec"]["volumes"]
    keys = {"spec": {"volumes": [own]}}
    pods = {"selector": live["spec"]["selector"], "template": merge(live["spec"]["template"], keys)}
    identity = {"name": live["metadata"]["name"], "labels": {WIRE_LABEL: label(live, WIRE_LABEL) or None}}
    return merge(fresh | {"spec": fresh["spec"] | pods}, {"metadata": identity})


def current_workload(context: Context, role: RoleName, running: Sequence[Object]) -> Object:
    """For the workers that the spec asks for, with no replicas yet. `running` holds workers' workloads."""
    revision = context.revision
    template = template_hash(context.spec, role, revision)
    siblings = [each for each in running if label(each, REVISION_LABEL) == revision]
    for sibling in siblings:
        if label(sibling, TEMPLATE_LABEL) == template and (recorded := recorded_workload(context, sibling)):
            return recorded
    # A revision keeps the default image that it began with, so that both roles run the same code.
    inherited = next(filter(None, (_annotation(each, _IMAGE_ANNOTATION) for each in siblings)), None)
    image = context.spec.image or inherited or context.settings.worker_image
    pod = _labelled_pod(context, role, image)
    if (nodes := context.spec.workers(role).nodes) == 1:
        return _deployment(context, pod, image)
    return _leader_worker_set(context, _node_group(pod, nodes), image)


def recorded_workload(context: Context, live: Object) -> Object | None:
    """What a running workload should be. None if its record was removed or damaged."""
    render = _leader_worker_set if live["kind"] == LWS_KIND else _deployment
    try:
        recorded = render(
            context, json.loads(_annotation(live, _TEMPLATE_ANNOTATION)), _annotation(live, _IMAGE_ANNOTATION)
        )
    except (ValueError, LookupError, TypeError):
        return None
    return recorded if recorded["metadata"]["name"] == live["metadata"]["name"] else None


def dry_run_deployment(context: Context, role: RoleName) -> Object:
    """For a dry run. It is a Deployment even if the workers span nodes: a custom resource checks less."""
    image = context.spec.image or context.settings.worker_image
    return _deployment(context, _labelled_pod(context, role, image), image)


def pool(context: Context, role: RoleName, replicas: int) -> Object:
    return {
        "apiVersion": API_VERSION,
        "kind": "PDPool",
        "metadata": merge(
            context.owner.metadata(role, role), {"labels": topology_label(context.spec.topology)}
        ),
        "spec": {"replicas": replicas},
    }


def _labelled_pod(context: Context, role: RoleName, image: str) -> Object:
    revision = context.revision
    labels = {REVISION_LABEL: revision, TEMPLATE_LABEL: template_hash(context.spec, role, revision)}
    labels |= topology_label(context.spec.topology)
    wire = {WIRE_LABEL: context.wire or None}
    return merge(worker_pod(context, role, image), {"metadata": {"labels": labels | wire}})


def _node_group(leader: Object, nodes: int) -> Object:
    """Only the leader serves HTTP. With another role label, the rest are in no Service, pool or budget."""
    differences = {
        "metadata": {"labels": {ROLE_LABEL: FOLLOWER, MONITORED_LABEL: None}},
        "spec": {"containers": [{"name": "worker", **_LEADER_ONLY}]},
    }
    return {
        "size": nodes,
        "restartPolicy": "RecreateGroupOnPodRestart",
        "leaderTemplate": leader,
        "workerTemplate": merge(leader, differences),
    }


def _deployment(context: Context, pod: Object, image: str) -> Object:
    labels, rollout = pod["metadata"]["labels"], context.spec.rollout
    selector = context.owner.selector(labels[ROLE_LABEL]) | {TEMPLATE_LABEL: labels[TEMPLATE_LABEL]}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": _metadata(context, labels, pod, image),
        "spec": {
            "replicas": 0,
            "selector": {"matchLabels": selector},
            "strategy": _rolling(rollout.max_surge, rollout.max_unavailable),  # for `kubectl rollout restart`
            "revisionHistoryLimit": 1,
            "template": pod,
        },
    }


def _leader_worker_set(context: Context, group: Object, image: str) -> Object:
    return {
        "apiVersion": LWS_API_VERSION,
        "kind": LWS_KIND,
        "metadata": _metadata(context, group["leaderTemplate"]["metadata"]["labels"], group, image),
        # The leader gets ready only once the others have loaded, so they must not wait for that.
        "spec": {"replicas": 0, "startupPolicy": "LeaderCreated", "leaderWorkerTemplate": group},
    }


def _metadata(context: Context, pod_labels: Object, record: Object, image: str) -> Object:
    role, template = pod_labels[ROLE_LABEL], pod_labels[TEMPLATE_LABEL]
    own = {
        "labels": {
            REVISION_LABEL: pod_labels[REVISION_LABEL],
            TEMPLATE_LABEL: template,
            TOPOLOGY_LABEL: pod_labels.get(TOPOLOGY_LABEL),
            WIRE_LABEL: pod_labels.get(WIRE_LABEL),
        },
        "annotations": {
            _TEMPLATE_ANNOTATION: json.dumps(record, separators=(",", ":")),
            _IMAGE_ANNOTATION: image,
        },
    }
    return merge(context.owner.metadata(f"{role}-{template}", role), own)


def _rolling(max_surge: int | str, max_unavailable: int | str) -> Object:
    return {
        "type": "RollingUpdate",
        "rollingUpdate": {"maxSurge": max_surge, "maxUnavailable": max_unavailable},
    }


def _annotation(live: Object, key: str) -> str:
    return str(live["metadata"].get("annotations", {}).get(key, ""))
