"""Renders the Job that fills `model.cache`, or that measures what a pod without one will download."""

import functools
from collections.abc import Sequence

from pdserve_api.adapter_source import AdapterSource
from pdserve_api.launch import Listener
from pdserve_api.quantities import parse_quantity
from pdserve_api.spec import GPU_RESOURCE, GROUP, Spec
from pdserve_operator import names
from pdserve_operator.download_job import PROGRESS_PATH, DownloadLaunch
from pdserve_operator.names import COMPONENT_LABEL, DOWNLOAD, HTTP_PORT, MONITORED_LABEL, ROLE_LABEL, Object
from pdserve_operator.render import checkpoints, pods
from pdserve_operator.render.context import Context
from pdserve_operator.render.merge import merge
from pdserve_operator.revisions import digest

POD_ANNOTATION = f"{GROUP}/pod-digest"

# What the Job takes from decode's podTemplate: all that may decide how it reaches a hub, bucket or volume.
_POD_FIELDS = (
    *("automountServiceAccountToken", "dnsConfig", "dnsPolicy", "hostAliases", "imagePullSecrets"),
    *("securityContext", "serviceAccountName", "tolerations", "volumes"),
)
_CONTAINER_FIELDS = ("name", "env", "envFrom", "securityContext", "volumeMounts")
_REQUESTS = {"cpu": "250m", "memory": "512Mi"}
_IMAGE_GROUP = 65532
_MEASURE_SECONDS = 120
_ENDLESS = 2**31 - 1


def job_name(context: Context, claim_uid: str | None) -> str:
    """It changes with what is fetched and where to, so a claim that was made anew is filled anew."""
    spec = context.spec
    inputs = [spec.model.uri, spec.model.revision, spec.speculation("decode").draft, spec.model.volume]
    return context.owner.child(f"{'fill' if claim_uid else 'size'}-{digest([inputs, claim_uid])[:8]}")


def adapter_job_name(context: Context, claim_uid: str, adapters: Sequence[AdapterSource]) -> str:
    inputs = [[each.name, each.uri] for each in adapters]
    return context.owner.child(f"lora-{digest([inputs, claim_uid])[:8]}")


def download_job(context: Context, name: str, adapters: Sequence[AdapterSource] = ()) -> Object:
    """A fill starts again until it succeeds. A measurement may fail, since workers can do without it."""
    pod, fills = _pod(context, adapters), context.spec.model.cache is not None
    retries = {"backoffLimit": _ENDLESS} if fills else {"backoffLimit": 0}
    deadline = {} if fills else {"activeDeadlineSeconds": _MEASURE_SECONDS}
    own = {"name": name, "labels": {ROLE_LABEL: DOWNLOAD}, "annotations": {POD_ANNOTATION: digest(pod)}}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": merge(context.owner.metadata(""), own),
        "spec": retries | deadline | {"template": pod},
    }


def _pod(context: Context, adapters: Sequence[AdapterSource]) -> Object:
    spec = context.spec
    launch = DownloadLaunch(
        listener=Listener(port=HTTP_PORT),
        error_file=pods.TERMINATION_LOG,
        model=spec.model.uri,
        revision=spec.model.revision,
        draft=spec.speculation("decode").draft,
        volume=checkpoints.CACHE_MOUNT if spec.model.cache else None,
        adapters=tuple(adapters),
    )
    container = {
        "name": "worker",
        "image": context.settings.router_image,
        "args": ["python", "-m", "pdserve_operator.download_job"],
        "resources": _resources(spec),
    }
    own = {
        "metadata": {"labels": {ROLE_LABEL: DOWNLOAD, COMPONENT_LABEL: DOWNLOAD, MONITORED_LABEL: None}},
        "spec": {"containers": [container], "restartPolicy": "Never", "terminationGracePeriodSeconds": 5},
    }
    parts = [
        *(pods.base_pod(context, "decode", launch), pods.HOME, own),
        *(checkpoints.downloader(context), checkpoints.pin_reader(context), checkpoints.volume_reader(spec)),
        *(_cache_writer(context) if spec.model.cache else {}, _from_decode(spec)),
    ]
    pod = functools.reduce(merge, parts)
    return pod | {"spec": pod["spec"] | {"containers": [names.container(pod, "worker") | {"name": DOWNLOAD}]}}


def _cache_writer(context: Context) -> Object:
    container = {
        "name": "worker",
        "volumeMounts": [{"name": checkpoints.CACHE_VOLUME, "mountPath": checkpoints.CACHE_MOUNT}],
        # Until it is ready, the status goes on showing why its last run failed.
        "readinessProbe": pods.probe(PROGRESS_PATH, "http", period=2, seconds=10),
    }
    pod = {
        "containers": [container],
        "restartPolicy": "OnFailure",
        "securityContext": {"fsGroup": _IMAGE_GROUP, "fsGroupChangePolicy": "OnRootMismatch"},
        "tolerations": [{"key": GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}],
        "volumes": [checkpoints.cache_volume(context)],
    }
    return {"spec": pod}


def _from_decode(spec: Spec) -> Object:
    """A fill also runs on decode's nodes, so that a volume in one zone is made where workers can mount it."""
    template = spec.decode.pod_template or {}
    fields = _POD_FIELDS + (("nodeSelector",) if spec.model.cache else ())
    pod = {key: value for key, value in template.get("spec", {}).items() if key in fields}
    container = {k: v for k, v in names.container(template, "worker").items() if k in _CONTAINER_FIELDS}
    return {
        "metadata": template.get("metadata", {}),
        "spec": pod | {"containers": [container] * bool(container)},
    }


def _resources(spec: Spec) -> Object:
    """A namespace's quota may demand limits, and decode's are known to suit it."""
    limits = {key: str(each) for key, each in spec.decode.resources.limits.items() if key in _REQUESTS}
    requests = {
        key: min(amount, limits.get(key, amount), key=lambda each: parse_quantity(each) or 0)
        for key, amount in _REQUESTS.items()
    }
    return {"requests": requests} | ({"limits": limits} if limits else {})
