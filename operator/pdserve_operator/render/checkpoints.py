"""Renders what gives a pod its checkpoint: the cache's claim, or credentials and a request for disk."""

from pathlib import PurePosixPath
from urllib.parse import urlsplit

from pdserve_api.launch import PIN_VARIABLE
from pdserve_api.locations import CHECKPOINTS_VARIABLE, KERNELS_VARIABLE, may_be_on_hub, parse_url
from pdserve_api.rules.sources import locations
from pdserve_api.spec import RoleName, Spec
from pdserve_operator import names
from pdserve_operator.download_job import CHECKPOINTS_FOLDER, KERNELS_FOLDER
from pdserve_operator.names import Object
from pdserve_operator.render.context import Context
from pdserve_operator.revisions import digest

MODEL_VOLUME = "pdserve-model"
CACHE_VOLUME = "pdserve-cache"
CACHE_MOUNT = "/var/cache/pdserve"
TMP_VOLUME = "pdserve-tmp"
DISK = "ephemeral-storage"

_MODELS = "/models"
_HTTPS_PORT = 443
_SPARE_DISK_GIB = 1  # for logs and compiled kernels
_CACHE_VARIABLES = {"HF_HOME", "HF_HUB_CACHE", "HOME", "XDG_CACHE_HOME"}
_S3_KEYS = {"AWS_ACCESS_KEY_ID": False, "AWS_SECRET_ACCESS_KEY": False, "AWS_SESSION_TOKEN": True}


def claim_name(context: Context) -> str | None:
    """Each model has a claim of its own, so that one fits, and an old one's space is given back."""
    model = context.spec.model
    if model.cache is None:
        return None
    identity = digest([model.uri, model.revision, model.cache.storage_class_name])[:8]
    return model.cache.claim_name or context.owner.child(f"cache-{identity}")


def cache_claim(context: Context) -> Object:
    cache = context.spec.model.cache
    assert cache is not None
    storage_class = {"storageClassName": cache.storage_class_name} if cache.storage_class_name else {}
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": context.owner.metadata("") | {"name": claim_name(context)},
        "spec": {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": cache.size}}}
        | storage_class,
    }


def cache_volume(context: Context) -> Object:
    return {"name": CACHE_VOLUME, "persistentVolumeClaim": {"claimName": claim_name(context)}}


def cache_reader(context: Context) -> Object:
    """The part of a worker's pod that reads checkpoints from the cache, and shares kernels through it."""
    folders = {CHECKPOINTS_VARIABLE: CHECKPOINTS_FOLDER, KERNELS_VARIABLE: KERNELS_FOLDER}
    mounts: list[Object] = [
        {"name": CACHE_VOLUME, "mountPath": f"{CACHE_MOUNT}/{each}", "subPath": each}
        for each in folders.values()
    ]
    mounts[0]["readOnly"] = True
    variables = [{"name": name, "value": f"{CACHE_MOUNT}/{each}"} for name, each in folders.items()]
    return _part({"env": variables, "volumeMounts": mounts}, cache_volume(context))


def downloader(context: Context) -> Object:
    """The part of a pod that lets it into the hub and the bucket."""
    variables: list[Object] = []
    if token := context.credentials.hub_token:
        variables.append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": token}})
    if s3 := context.spec.model.s3:
        for name, value in (("AWS_ENDPOINT_URL_S3", s3.endpoint), ("AWS_DEFAULT_REGION", s3.region)):
            if value:  # the kubelet would expand `$(NAME)`
                variables.append({"name": name, "value": value.replace("$", "$$")})
        for key, optional in _S3_KEYS.items() if s3.secret_name else ():
            reference = {"name": s3.secret_name, "key": key, "optional": optional}
            variables.append({"name": key, "valueFrom": {"secretKeyRef": reference}})
    return _part({"env": variables})


def pin_reader(context: Context) -> Object:
    pin = {"name": context.owner.child(names.PINS_SUFFIX), "key": context.revision, "optional": True}
    return _part({"env": [{"name": PIN_VARIABLE, "valueFrom": {"configMapKeyRef": pin}}]})


def volume_reader(spec: Spec) -> Object:
    """The part of a pod that mounts `model.volume`."""
    if spec.model.volume is None:
        return {}
    uri = PurePosixPath(spec.model.uri)
    folder = str(uri) if uri.is_absolute() and not uri.is_relative_to(_MODELS) else _MODELS
    container = {
        "volumeMounts": [{"name": MODEL_VOLUME, "mountPath": folder, "readOnly": True}],
        # Relative folders are then found on the volume. Python must not import from there.
        "workingDir": folder,
        "env": [{"name": "PYTHONSAFEPATH", "value": "1"}],
    }
    return _part(container, spec.model.volume | {"name": MODEL_VOLUME})


def download_ports(spec: Spec) -> list[int]:
    endpoint = urlsplit((spec.model.s3 and spec.model.s3.endpoint) or "https://")
    return sorted({_HTTPS_PORT, endpoint.port or (80 if endpoint.scheme == "http" else _HTTPS_PORT)})


def needs_disk(spec: Spec, role: RoleName) -> bool:
    """Whether the role's pods download to their nodes' disks, and the manifest does not say how much."""
    workers = spec.workers(role)
    template = workers.pod_template or {}
    own = names.container(template, "worker")
    is_moved = (
        any(each["name"] in _CACHE_VARIABLES for each in own.get("env", []))
        or any(str(each.get("mountPath")).startswith("/tmp") for each in _sections(own.get("volumeMounts")))
        or any(each.get("name") == TMP_VOLUME for each in _sections(template.get("spec", {}).get("volumes")))
    )
    # A name without an owner, or any name beside a volume, is more likely a folder's.
    downloads = any(
        parse_url(place) or ("/" in place and may_be_on_hub(place) and spec.model.volume is None)
        for place in locations(spec).values()
    )
    is_given = DISK in workers.resources.requests | workers.resources.limits
    return downloads and not (spec.model.cache or is_moved or is_given)


def disk_request(context: Context, role: RoleName) -> Object:
    if context.download_bytes is None or not needs_disk(context.spec, role):
        return {}
    return {DISK: f"{-(-context.download_bytes // 2**30) + _SPARE_DISK_GIB}Gi"}


def _sections(items: object) -> list[Object]:
    return [each for each in items if isinstance(each, dict)] if isinstance(items, list) else []


def _part(container: Object, *volumes: Object) -> Object:
    return {"spec": {"containers": [container | {"name": "worker"}], "volumes": list(volumes)}}
