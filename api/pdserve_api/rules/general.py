"""Rules for the name, the model, the cache, transfers and rollouts."""

import re
from collections.abc import Iterator

from pdserve_api.families import families_with, traits_of
from pdserve_api.layout import CPU_PAGE_SIZE
from pdserve_api.rules.parallelism import gpu_requests
from pdserve_api.rules.rule import Rule, RuleTable
from pdserve_api.spec import ROLES, PDDeployment, RoleName, Spec

# Kubernetes allows 63 characters, and the names of a deployment's parts add a role and a revision.
MAX_NAME_LENGTH = 40
# A LeaderWorkerSet makes StatefulSets, whose names also take a worker's number, and may have only 52.
_MAX_SPANNING_NAME_LENGTH = 30


def _name(deployment: PDDeployment) -> Iterator[tuple[None, str]]:
    name = deployment.metadata.name
    if len(name) > MAX_NAME_LENGTH or not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name):
        yield None, f"it is {name!r}"


def _spanning_name(deployment: PDDeployment) -> Iterator[tuple[None, str]]:
    spans = any(deployment.spec.workers(role).nodes > 1 for role in ROLES)
    if spans and (length := len(deployment.metadata.name)) > _MAX_SPANNING_NAME_LENGTH:
        yield None, f"it has {length} characters"


RULES = RuleTable()
RULES.append(
    Rule(
        "name",
        "metadata.name",
        when="`metadata.name` is not a DNS label of at most 40 characters that starts with a letter.",
        reason="the name must be usable in a Service's name",
        fix=f"use up to {MAX_NAME_LENGTH} lower-case letters, digits and inner hyphens, a letter first",
        breaches=_name,
    )
)
RULES.append(
    Rule(
        "nodes-name",
        "metadata.name",
        when="`nodes` is above 1, and the name has more than 30 characters.",
        reason="the pods of workers that span nodes need room for longer names",
        fix=f"use up to {_MAX_SPANNING_NAME_LENGTH} characters",
        breaches=_spanning_name,
    )
)


@RULES.spec_rule(
    "int8-family",
    "spec.model.quantization",
    when="`model.quantization` is `int8` for a family that does not support it.",
    reason=f"int8 weights exist only for {families_with('int8')}",
    fix="remove quantization",
)
def _int8_family(spec: Spec) -> str | None:
    family = spec.model.architecture
    return (
        f"the model is {family}" if spec.model.quantization == "int8" and not traits_of(family).int8 else None
    )


@RULES.spec_rule(
    "int8-device",
    "spec.model.quantization",
    when="`model.quantization` is `int8`, with `device: cuda` or a request for GPUs.",
    reason="int8 weights run only on a CPU",
    fix="use fp8, or ask for no GPU",
)
def _int8_device(spec: Spec) -> str | None:
    on_gpus = spec.device == "cuda" or any(gpu_requests(spec.workers(role)) for role in ROLES)
    return "the manifest asks for GPUs" if spec.model.quantization == "int8" and on_gpus else None


@RULES.spec_rule(
    "fp8-cache-family",
    "spec.kvCache.dtype",
    when="`kvCache.dtype` is set for a family with latent or compressed attention.",
    reason="only grouped-query attention has an FP8 cache",
    fix="remove kvCache.dtype",
)
def _fp8_cache_family(spec: Spec) -> str | None:
    family = spec.model.architecture
    return f"the model is {family}" if spec.kv_cache.dtype and not traits_of(family).fp8_cache else None


@RULES.role_rule(
    "cache-size",
    "spec.<role>.kvCacheTokens",
    when="`kvCacheTokens` is less than one page.",
    reason="a cache must hold at least one page",
    fix="raise kvCacheTokens, or lower kvCache.pageSize",
)
def _cache_size(spec: Spec, role: RoleName) -> str | None:
    tokens = spec.workers(role).kv_cache_tokens
    page_size = spec.kv_cache.page_size or CPU_PAGE_SIZE  # a GPU rounds its cache up to one of its own pages
    if tokens is not None and tokens < page_size:
        return f"it is {tokens}, and pageSize is {page_size}"
    return None


@RULES.spec_rule(
    "transfer-devices",
    "spec.transfer.devices",
    when="`transfer.devices` is set for TCP.",
    reason="devices are chosen only for RDMA",
    fix="remove devices, or set protocol: rdma",
)
def _transfer_devices(spec: Spec) -> str | None:
    return "protocol is tcp" if spec.transfer.devices and spec.transfer.protocol == "tcp" else None


@RULES.spec_rule(
    "rollout-progress",
    "spec.rollout",
    when="`maxSurge` and `maxUnavailable` are both 0.",
    reason="a rollout must be able to add a worker or take one away",
    fix="set maxSurge or maxUnavailable to 1 or more",
)
def _rollout_progress(spec: Spec) -> str | None:
    return "both limits are 0" if spec.rollout.max_surge == spec.rollout.max_unavailable == 0 else None
