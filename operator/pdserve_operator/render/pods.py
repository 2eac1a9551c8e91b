"""Renders the pod templates of workers and routers."""

import functools
import math

import msgspec

from pdserve_api.fleet_report import LIVE_PATH, READY_PATH
from pdserve_api.launch import (
    API_KEY_FILE_VARIABLE,
    LAUNCH_VARIABLE,
    POD_IP_VARIABLE,
    REVISION_VARIABLE,
    SECRET_FILE_VARIABLE,
    TRAFFIC_VARIABLE,
    ClusterRouting,
    Listener,
    PairLaunch,
    ProcessLaunch,
    WorkerLaunch,
)
from pdserve_api.rules.pods import EXIT_SECONDS
from pdserve_api.spec import GPU_RESOURCE, ROLES, RoleName, Spec
from pdserve_api.spec_to_launch import router_launch, served_name, worker_launch
from pdserve_api.wire import Role
from pdserve_operator import names
from pdserve_operator.names import (
    CONTROL_PORT,
    HTTP_PORT,
    MONITORED_LABEL,
    PARTNER_PORT,
    RANKS_PORT,
    Object,
    Part,
)
from pdserve_operator.render import checkpoints
from pdserve_operator.render.context import Context
from pdserve_operator.render.merge import merge
from pdserve_operator.render.resources import container_resources, worker_resources

TERMINATION_LOG = "/dev/termination-log"
# The part of a pod that holds the hub's and the compilers' caches, whatever user id the cluster assigns.
HOME: Object = {
    "spec": {
        "containers": [
            {
                "name": "worker",
                "env": [{"name": "HOME", "value": "/tmp"}, {"name": "USER", "value": "pdserve"}],
                "volumeMounts": [{"name": checkpoints.TMP_VOLUME, "mountPath": "/tmp"}],
            }
        ],
        "volumes": [{"name": checkpoints.TMP_VOLUME, "emptyDir": {}}],
    }
}

_SECRETS = "/etc/pdserve"
_LISTENER = Listener(port=HTTP_PORT)
_PAIR: Object = {
    "args": ["python", "-m", "pdserve_cli.up.pair"],
    "ports": [
        {"name": name, "containerPort": port, "protocol": "TCP"}
        for name, port in (("control", CONTROL_PORT), ("prefill", PARTNER_PORT))
    ],
}
_ROUTER_CPU = "100m"
# Without any requests, a pod is the first to be evicted.
_WORKER_BYTES = 2**30
_WORKER_REQUESTS = {"cpu": "250m", "memory": f"{_WORKER_BYTES >> 30}Gi"}
_MAX_LOAD_SECONDS = 4 * 3600
_MAX_ROUTER_START_SECONDS = 300
_GRACE_SECONDS = 86_400 + EXIT_SECONDS  # a reply of a million tokens, at 12 a second
_KUBERNETES_GRACE_SECONDS = 30


def worker_pod(context: Context, role: RoleName, image: str) -> Object:
    spec = context.spec
    resources, port = worker_resources(spec, role), "control" if spec.topology == "paired" else "http"
    has_gpus = resources.get("limits", {}).get(GPU_RESOURCE, "0") != "0"
    container: Object = {
        "image": image,
        "env": [{"name": REVISION_VARIABLE, "value": context.revision}],
        "resources": resources,
        "startupProbe": probe("/health", port, period=1, seconds=_MAX_LOAD_SECONDS) | _hung(spec),
        "readinessProbe": probe("/health", port, period=2, seconds=10),
        # `/health` fails in a drain.
        "livenessProbe": probe("/metrics", port, period=10, seconds=120) | _hung(spec),
        "volumeMounts": [{"name": "pdserve-shm", "mountPath": "/dev/shm"}],
    }
    pod: Object = {"volumes": [{"name": "pdserve-shm", "emptyDir": {"medium": "Memory"}}]}
    if spec.topology == "paired":
        container |= _PAIR
    if has_gpus:
        pod["tolerations"] = [{"key": GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}]
    if spec.transfer.protocol == "rdma":
        # Registering memory pins it. Kubernetes sets no ambient capabilities, so only root keeps this one.
        root = {"runAsUser": 0, "runAsNonRoot": False}
        container["securityContext"] = root | {"capabilities": {"add": ["IPC_LOCK"]}}
    own = {"spec": pod | {"containers": [container | {"name": "worker"}]}}
    files = checkpoints.cache_reader(context) if spec.model.cache else checkpoints.downloader(context)
    parts = [HOME, files, checkpoints.pin_reader(context), own, checkpoints.volume_reader(spec)]
    merged = functools.reduce(merge, parts, base_pod(context, role, _launch(context, role, has_gpus)))
    requests = _WORKER_REQUESTS | checkpoints.disk_request(context, role)
    if tier_bytes := spec.tier_bytes(role):
        requests["memory"] = f"{math.ceil((_WORKER_BYTES + tier_bytes) / 2**20)}Mi"
    return _with_default_requests(_with_template(merged, spec.workers(role).pod_template), "worker", requests)


def _launch(context: Context, role: RoleName, has_gpus: bool) -> ProcessLaunch:
    spec, replace = context.spec, msgspec.structs.replace

    def in_pod(launch: WorkerLaunch) -> WorkerLaunch:
        if context.wire:  # an image of release 0.1.0 would refuse it
            launch = replace(launch, served_name=served_name(spec))
        if (nodes := spec.workers(role).nodes) > 1:
            launch = replace(launch, ranks=replace(launch.ranks, nodes=nodes, port=RANKS_PORT))
        return replace(launch, device="cuda") if has_gpus else launch  # never a silent fall back to the CPU

    if spec.topology != "paired":
        own: Role = "colocated" if spec.topology == "colocated" else role
        return in_pod(worker_launch(spec, own, _LISTENER, error_file=TERMINATION_LOG))
    partner = Listener(port=PARTNER_PORT)
    prefill = worker_launch(spec, "prefill", partner, neighbours=([], ["decode"]), partner_port=HTTP_PORT)
    decode = worker_launch(spec, "decode", _LISTENER, neighbours=(["prefill"], []), partner_port=PARTNER_PORT)
    return PairLaunch(
        listener=Listener(port=CONTROL_PORT),
        error_file=TERMINATION_LOG,
        prefill=in_pod(prefill),
        decode=in_pod(decode),
    )


def router_pod(context: Context) -> Object:
    cluster = ClusterRouting(
        services={role: context.owner.host(role) for role in ROLES},
        worker_port=HTTP_PORT,
        control_port=CONTROL_PORT,
    )
    launch = router_launch(context.spec, _LISTENER, [], cluster=cluster, error_file=TERMINATION_LOG)
    traffic = {"name": context.owner.child(names.TRAFFIC_SUFFIX), "key": names.TRAFFIC_KEY, "optional": True}
    container = {
        "name": "router",
        "image": context.settings.router_image,
        "env": [{"name": TRAFFIC_VARIABLE, "valueFrom": {"configMapKeyRef": traffic}}],
        "ports": [{"name": "control", "containerPort": CONTROL_PORT, "protocol": "TCP"}],
        "resources": container_resources(context.spec.router.resources, {}),
        "startupProbe": probe(LIVE_PATH, "control", period=1, seconds=_MAX_ROUTER_START_SECONDS)
        | _hung(context.spec),
        "readinessProbe": probe(READY_PATH, "control", period=1, seconds=5),
        "livenessProbe": probe(LIVE_PATH, "control", period=10, seconds=60) | _hung(context.spec),
    }
    own = merge(api_key_file(context, optional=True), {"spec": {"containers": [container]}})
    merged = _with_template(merge(base_pod(context, "router", launch), own), context.spec.router.pod_template)
    return _with_default_requests(merged, "router", {"cpu": _ROUTER_CPU, "memory": f"{launch.memory_mib}Mi"})


def api_key_file(context: Context, *, optional: bool) -> Object:
    """The part of a router's pod that gives it the API keys.

    When a Secret or its entry is deleted, the kubelet removes the file only if it is `optional`.
    A router without the file accepts no key, and does not start.
    """
    part = _secret_file("router", API_KEY_FILE_VARIABLE, "api-key", context.credentials.api_key)
    if optional:
        part["spec"]["volumes"][0]["secret"]["optional"] = True
    return part


def _with_default_requests(pod: Object, name: str, defaults: Object) -> Object:
    """A limit gets no default beside it, which might exceed it. Kubernetes then requests the limit."""
    if not isinstance(resources := names.container(pod, name).get("resources", {}), dict):
        return pod  # the API server names the mistake
    given = [section for section in resources.values() if isinstance(section, dict)]
    requests = {key: amount for key, amount in defaults.items() if not any(key in each for each in given)}
    own = {"name": name, "resources": {"requests": requests}}
    return merge(pod, {"spec": {"containers": [own]}}) if requests else pod


def _with_template(pod: Object, template: Object | None) -> Object:
    merged = merge(pod, template or {})
    if merged["spec"].get("hostNetwork"):  # the node's own resolver knows no Service
        merged["spec"] = {"dnsPolicy": "ClusterFirstWithHostNet"} | merged["spec"]
    return merged


def base_pod(context: Context, part: Part, launch: ProcessLaunch) -> Object:
    spec, program = context.spec, "router" if part == "router" else "worker"
    grace = spec.rollout.drain_seconds + EXIT_SECONDS
    if context.wire or part == "router":  # an image of release 0.1.0 would refuse it
        launch = msgspec.structs.replace(launch, overtime_seconds=max(0, _grace_seconds(spec, part) - grace))
        grace = _GRACE_SECONDS
    # The kubelet would expand `$(NAME)` in a user's text, even to a secret.
    record = msgspec.json.encode(launch.without_defaults()).decode().replace("$", r"\u0024")
    container = {
        "name": program,
        "args": ["python", "-m", f"pdserve_{program}"],
        "env": [
            {"name": LAUNCH_VARIABLE, "value": record},
            {"name": POD_IP_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        ],
        "ports": [{"name": "http", "containerPort": HTTP_PORT, "protocol": "TCP"}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    pod: Object = {
        "containers": [container],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": grace,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    secrets = [each.name for each in spec.image_pull_secrets] + context.settings.image_pull_secrets.split(",")
    if pull_secrets := [{"name": name} for name in dict.fromkeys(map(str.strip, secrets)) if name]:
        pod["imagePullSecrets"] = pull_secrets
    monitored = {MONITORED_LABEL: "true"} if spec.monitoring.enabled else {}
    secret = _secret_file(program, SECRET_FILE_VARIABLE, "internal", context.credentials.internal)
    return merge({"metadata": {"labels": context.owner.labels(part) | monitored}, "spec": pod}, secret)


def _grace_seconds(spec: Spec, part: Part) -> float:
    pod = (getattr(spec, part).pod_template or {}).get("spec", {})
    given = pod.get("terminationGracePeriodSeconds", _GRACE_SECONDS)
    return given if isinstance(given, int | float) else _KUBERNETES_GRACE_SECONDS


def _secret_file(container: str, variable: str, name: str, reference: Object) -> Object:
    """Part of a pod. The kubelet updates a mounted folder, but never a variable or a `subPath`."""
    volume, folder = f"pdserve-{name}", f"{_SECRETS}/{name}"
    source = {"secretName": reference["name"], "items": [{"key": reference["key"], "path": "values"}]}
    reader = {
        "name": container,
        "env": [{"name": variable, "value": f"{folder}/values"}],
        "volumeMounts": [{"name": volume, "mountPath": folder, "readOnly": True}],
    }
    return {"spec": {"volumes": [{"name": volume, "secret": source}], "containers": [reader]}}


def _hung(spec: Spec) -> Object:
    """Part of a probe. A container that fails it does not get the pod's long grace period."""
    return {"terminationGracePeriodSeconds": spec.rollout.drain_seconds + EXIT_SECONDS}


def probe(path: str, port: str, *, period: int, seconds: int) -> Object:
    """It fails for good after `seconds`."""
    return {
        "httpGet": {"path": path, "port": port},
        "periodSeconds": period,
        "timeoutSeconds": max(period, 3),
        "failureThreshold": seconds // period,
    }
