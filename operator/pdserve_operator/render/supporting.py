"""Renders the objects that support the pods: Services, disruption budgets and NetworkPolicies."""

from urllib.parse import urlsplit

from pdserve_api.spec import ROLES, RoleName
from pdserve_operator.names import (
    COMPONENT_LABEL,
    CONTROL_PORT,
    DOWNLOAD,
    FOLLOWER,
    HTTP_PORT,
    NAME_LABEL,
    PARTNER_PORT,
    PARTS,
    ROLE_LABEL,
    Object,
    Part,
)
from pdserve_operator.render.checkpoints import download_ports, needs_disk
from pdserve_operator.render.context import Context

_DNS_PORTS = (53, 5353)  # a policy sees the port behind the Service, which on OpenShift is 5353


def supporting_objects(context: Context) -> list[Object]:
    """Policies come first, so that no worker is ever open."""
    policies = _policies(context) if context.spec.network_policy.enabled else []
    services = [*(_worker_service(context, role) for role in ROLES), router_service(context)]
    return [*policies, *services, *(_budget(context, part) for part in PARTS)]


def router_service(context: Context) -> Object:
    service = context.spec.router.service
    annotations = {"annotations": service.annotations} if service.annotations else {}
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": context.owner.metadata("router", "router") | annotations,
        "spec": {
            "type": service.type,
            "selector": context.owner.selector("router"),
            "ports": [_service_port(service.port)],
        },
    }


def _worker_service(context: Context, role: RoleName) -> Object:
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": context.owner.metadata(role, role),
        "spec": {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,  # DNS caches then catch up while a worker loads
            "selector": context.owner.selector(role),
            "ports": [_service_port(HTTP_PORT)],
        },
    }


def _service_port(port: int) -> Object:
    return {"name": "http", "port": port, "targetPort": "http", "protocol": "TCP"}


def _budget(context: Context, part: Part) -> Object:
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": context.owner.metadata(part, part),
        "spec": {
            "maxUnavailable": 1,
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
            "selector": {"matchLabels": context.owner.selector(part)},
        },
    }


def _policies(context: Context) -> list[Object]:
    owner, settings = context.owner, context.settings
    routers = {"matchLabels": owner.selector("router")}
    workers = {
        "matchLabels": owner.selector(),
        "matchExpressions": [{"key": ROLE_LABEL, "operator": "In", "values": [*ROLES, FOLLOWER]}],
    }
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": settings.pod_namespace}},
        "podSelector": {"matchLabels": {NAME_LABEL: "pdserve", COMPONENT_LABEL: "operator"}},
    }
    scrapers = settings.scraper_peers if context.spec.monitoring.enabled else []
    dns = {"ports": [{"port": port, "protocol": each} for port in _DNS_PORTS for each in ("UDP", "TCP")]}
    downloads = {"ports": _tcp(*download_ports(context.spec))}
    job = _policy(
        owner.metadata(DOWNLOAD),
        {"matchLabels": owner.selector() | {ROLE_LABEL: DOWNLOAD}},
        ingress=[{"from": [operator], "ports": _tcp(HTTP_PORT)}],
        egress=[dns, downloads],
    )
    has_job = context.spec.model.cache or any(needs_disk(context.spec, role) for role in context.spec.pools)
    return [
        *([job] if has_job else []),
        _policy(
            owner.metadata("workers"),
            workers,
            ingress=[
                {"from": [{"podSelector": workers}]},  # every port: transfers and ranks use random ones
                {"from": [{"podSelector": routers}, *scrapers], "ports": _tcp(HTTP_PORT, PARTNER_PORT)},
            ],
            egress=[{"to": [{"podSelector": workers}]}, dns, downloads],
        ),
        _policy(
            owner.metadata("router", "router"),
            routers,
            ingress=[{"ports": _tcp(HTTP_PORT)}, {"from": [operator], "ports": _tcp(CONTROL_PORT)}],
            egress=[
                {"to": [{"podSelector": workers}], "ports": _tcp(HTTP_PORT, PARTNER_PORT)},
                dns,
                *_to_collector(context),
                *_to_image_hosts(context),
            ],
        ),
    ]


def _to_image_hosts(context: Context) -> list[Object]:
    stated = [urlsplit(f"//{host.rpartition(']')[2]}").port for host in context.spec.router.image_hosts]
    ports = {each for port in stated for each in ([port] if port else [80, 443])}
    return [{"ports": _tcp(*sorted(ports))}] if ports else []


def _to_collector(context: Context) -> list[Object]:
    """A policy cannot name a host, so it opens the collector's port."""
    if (tracing := context.spec.router.tracing) is None:
        return []
    url = urlsplit(tracing.endpoint)
    return [{"ports": _tcp(url.port or (443 if url.scheme == "https" else 80))}]


def _policy(metadata: Object, pods: Object, *, ingress: list[Object], egress: list[Object]) -> Object:
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": metadata,
        "spec": {
            "podSelector": pods,
            "policyTypes": ["Ingress", "Egress"],
            "ingress": ingress,
            "egress": egress,
        },
    }


def _tcp(*ports: int) -> list[Object]:
    return [{"port": port, "protocol": "TCP"} for port in ports]
