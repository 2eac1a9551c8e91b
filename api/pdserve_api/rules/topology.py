"""Rules for the topologies in which prefill has no pods of its own."""

import re

from pdserve_api.rules.parallelism import gpu_requests
from pdserve_api.rules.rule import RuleTable
from pdserve_api.spec import GPU_RESOURCE, ROLES, RoleName, Spec, Workers

RULES = RuleTable()

_SHARED_RESOURCES = ("cpu", "memory", "ephemeral-storage")
_EXPANDABLE = re.compile(r"expandable_segments\s*:\s*True")


@RULES.spec_rule(
    "colocated-prefill",
    "spec.prefill",
    when="With `topology: colocated`, `prefill` has a field other than `maxBatchTokens`.",
    reason="a colocated worker has decode's settings, and only the chunk size of prefill's",
    fix="remove these fields, or move them to decode",
)
def _colocated_prefill(spec: Spec) -> str | None:
    given = spec.prefill.model_dump(exclude_defaults=True, exclude={"max_batch_tokens"})
    return f"it has {', '.join(given)}" if spec.topology == "colocated" and given else None


@RULES.spec_rule(
    "colocated-batch",
    "spec.decode.maxBatchTokens",
    when="With `topology: colocated`, `decode` has `maxBatchTokens`.",
    reason="a colocated worker has one limit for its steps, which is prefill's",
    fix="move it to prefill",
)
def _colocated_batch(spec: Spec) -> str | None:
    tokens = spec.decode.max_batch_tokens
    return f"it is {tokens}" if spec.topology == "colocated" and tokens else None


@RULES.spec_rule(
    "paired-pod",
    "spec.prefill",
    when="With `topology: paired`, `prefill` has `replicas` or a `podTemplate` that is not decode's.",
    reason="both workers run in decode's pods",
    fix="set it on decode only",
)
def _paired_pod(spec: Spec) -> str | None:
    if spec.topology != "paired":
        return None
    if spec.prefill.replicas:
        return "it has replicas"
    return None if spec.prefill.pod_template in (None, spec.decode.pod_template) else "it has a podTemplate"


@RULES.role_rule(
    "paired-nodes",
    "spec.<role>.nodes",
    when="With `topology: paired`, `nodes` is above 1.",
    reason="a pair shares one machine's GPUs",
    fix="remove nodes, or use topology: split",
)
def _paired_nodes(spec: Spec, role: RoleName) -> str | None:
    nodes = spec.workers(role).nodes
    return f"it is {nodes}" if spec.topology == "paired" and nodes > 1 else None


@RULES.role_rule(
    "paired-limits",
    "spec.<role>.resources",
    when="With `topology: paired`, only one role asks for GPUs, or limits its CPU, memory or disk.",
    reason="a paired pod gets the sum of both roles' resources",
    fix="set it for both roles, or for neither",
)
def _paired_limits(spec: Spec, role: RoleName) -> str | None:
    def limited(workers: Workers) -> set[str]:
        has_gpus = spec.device == "cuda" or gpu_requests(workers)
        names = {name for name in _SHARED_RESOURCES if name in workers.resources.limits}
        return names | {GPU_RESOURCE} if has_gpus else names

    missing = {name for each in ROLES for name in limited(spec.workers(each))} - limited(spec.workers(role))
    return f"it lacks {', '.join(sorted(missing))}" if spec.topology == "paired" and missing else None


@RULES.spec_rule(
    "paired-allocator",
    "spec.decode.podTemplate",
    when="With `topology: paired`, the pod template turns on torch's `expandable_segments`.",
    reason="decode cannot map memory that prefill allocated in that way",
    fix="remove that setting, or use topology: split",
)
def _paired_allocator(spec: Spec) -> str | None:
    is_set = spec.topology == "paired" and _EXPANDABLE.search(str(spec.decode.pod_template))
    return "it has expandable_segments:True" if is_set else None
