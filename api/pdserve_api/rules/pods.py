"""Rules for what a manifest adds to its pods. The API server judges the merged result."""

import json
from collections.abc import Iterator
from typing import Any

from pdserve_api.launch import RESERVED_VARIABLES
from pdserve_api.rules.rule import Rule, RuleTable
from pdserve_api.spec import GROUP, ROLES, PDDeployment

EXIT_SECONDS = 15  # grace period after the drain, for a router's last requests or a worker's handoffs

_MAX_TEMPLATE_BYTES = 64 * 1024
_KUBERNETES_GRACE_SECONDS = 30


def _problems(template: dict[str, Any], container_name: str) -> Iterator[str]:
    if len(json.dumps(template, default=str, skipkeys=True)) > _MAX_TEMPLATE_BYTES:
        yield f"it is larger than {_MAX_TEMPLATE_BYTES} bytes"
    yield from (f"it has the field {key!r}" for key in template if key not in ("metadata", "spec"))
    metadata, spec = template.get("metadata", {}), template.get("spec", {})
    if not (isinstance(metadata, dict) and isinstance(spec, dict)):
        yield "metadata or spec is not a section"
        return
    for section in ("labels", "annotations"):
        if not isinstance(entries := metadata.get(section, {}), dict):
            yield f"{section} is not a section"
        else:
            yield from (f"it sets {key!r}" for key in entries if _is_reserved(str(key)))
    if not _are_named(containers := spec.get("containers", [])):
        yield "containers is not a list of sections with names"
        return
    for container in containers:
        if container["name"] != container_name:
            if not container.get("image"):
                yield f"container {container['name']!r} is not {container_name!r}, and has no image"
        elif not _are_named(variables := container.get("env", [])):
            yield "env is not a list of sections with names"
        else:
            yield from (f"it sets {each['name']}" for each in variables if each["name"] in RESERVED_VARIABLES)


def _is_reserved(key: str) -> bool:
    return key.startswith(f"{GROUP}/") or key == "app.kubernetes.io/managed-by"


def _are_named(items: object) -> bool:
    return isinstance(items, list) and all(
        isinstance(item, dict) and isinstance(item.get("name"), str) for item in items
    )


def _pod_templates(deployment: PDDeployment) -> Iterator[tuple[str, str]]:
    for part in (*ROLES, "router"):
        template = getattr(deployment.spec, part).pod_template or {}
        if problem := next(_problems(template, "router" if part == "router" else "worker"), None):
            yield part, problem


def _pod_specs(deployment: PDDeployment) -> Iterator[tuple[str, dict[str, Any]]]:
    for part in (*ROLES, "router"):
        if isinstance(pod := (getattr(deployment.spec, part).pod_template or {}).get("spec"), dict):
            yield part, pod


def _short_grace_periods(deployment: PDDeployment) -> Iterator[tuple[str, str]]:
    needed = deployment.spec.rollout.drain_seconds + EXIT_SECONDS
    for part, pod in _pod_specs(deployment):
        given = pod.get("terminationGracePeriodSeconds", needed)
        seconds = _KUBERNETES_GRACE_SECONDS if given is None else given
        if isinstance(seconds, int | float) and seconds < needed:
            yield part, f"it is {seconds} s, and the drain needs {needed} s"


def _host_networks_behind_policies(deployment: PDDeployment) -> Iterator[tuple[str, str]]:
    for part, pod in _pod_specs(deployment):
        if pod.get("hostNetwork") is True and deployment.spec.network_policy.enabled:
            yield part, "networkPolicy.enabled is true"


RULES = RuleTable()
RULES.append(
    Rule(
        "pod-template",
        "spec.<role>.podTemplate",
        when="A `podTemplate` is over 64 KiB or not shaped like one, adds a container without an image, or "
        "sets a `pdserve.dev/` key or one of the operator's variables.",
        reason="it cannot be merged into the pod",
        fix=f"give metadata and spec, call the container worker or router, and leave {GROUP}/ keys "
        "and pdserve's own variables alone",
        breaches=_pod_templates,
    )
)
RULES.append(
    Rule(
        "grace-period",
        "spec.<role>.podTemplate.spec.terminationGracePeriodSeconds",
        when="A `podTemplate` sets `terminationGracePeriodSeconds` below `rollout.drainSeconds` + 15.",
        reason="the pod would be killed while it still has requests",
        fix="leave it out, and set rollout.drainSeconds",
        breaches=_short_grace_periods,
    )
)
RULES.append(
    Rule(
        "host-network",
        "spec.<role>.podTemplate.spec.hostNetwork",
        when="A `podTemplate` sets `hostNetwork`, and `networkPolicy.enabled` is true.",
        reason="NetworkPolicies can neither protect nor let in a pod on its node's network",
        fix="leave it out, or set networkPolicy.enabled to false and close the nodes' ports by other means",
        breaches=_host_networks_behind_policies,
    )
)
