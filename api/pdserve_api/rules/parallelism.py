"""Rules for how a worker is split into ranks, and the GPUs that these need."""

from pdserve_api.rules.rule import RuleTable, difference
from pdserve_api.spec import GPU_RESOURCE, RoleName, Spec, Workers

RULES = RuleTable()


def gpu_requests(workers: Workers) -> set[str]:
    """Per pod, as written in limits and requests. Kubernetes takes a number or a string."""
    sections = (workers.resources.limits, workers.resources.requests)
    return {str(section.get(GPU_RESOURCE, 0)).removesuffix(".0") for section in sections} - {"0"}


@RULES.spec_rule(
    "decode-pp",
    "spec.decode.parallelism.pp",
    when="Decode `pp` is above 1.",
    reason="decode cannot be pipelined",
    fix="set pp: 1, and split decode with tp",
)
def _decode_pp(spec: Spec) -> str | None:
    return f"it is {spec.decode.parallelism.pp}" if spec.decode.parallelism.pp > 1 else None


@RULES.spec_rule(
    "tp-divides",
    "spec.decode.parallelism.tp",
    when="Neither role's `tp` divides the other's.",
    reason="one role's TP must divide the other's, so that KV heads map between them",
    fix="make one tp a multiple of the other",
)
def _tp_divides(spec: Spec) -> str | None:
    prefill, decode = spec.workers("prefill").parallelism.tp, spec.decode.parallelism.tp
    return difference(prefill, decode) if prefill % decode and decode % prefill else None


@RULES.role_rule(
    "gpu-count",
    "spec.<role>.resources",
    when="`nvidia.com/gpu` is requested, and that count times `nodes` is not the role's number of ranks.",
    reason="each rank needs one GPU of its own",
    fix=f"make {GPU_RESOURCE} times nodes equal tp * pp * dp * cp",
)
def _gpu_count(spec: Spec, role: RoleName) -> str | None:
    workers = spec.workers(role)
    per_node, left_over = divmod(workers.parallelism.ranks, workers.nodes)
    if wrong := [gpus for gpus in sorted(gpu_requests(workers)) if left_over or gpus != str(per_node)]:
        return f"GPUs per node: {wrong[0]!r}, nodes: {workers.nodes}, ranks: {workers.parallelism.ranks}"
    return None


@RULES.role_rule(
    "gpu-device",
    "spec.<role>.resources",
    when="GPUs are requested with `device: cpu`.",
    reason="the GPUs that are requested would stay unused",
    fix=f"remove {GPU_RESOURCE}, or change spec.device",
)
def _gpu_device(spec: Spec, role: RoleName) -> str | None:
    return "device is cpu" if spec.device == "cpu" and gpu_requests(spec.workers(role)) else None
