"""Rules for autoscaling."""

from pdserve_api.rules.rule import RuleTable
from pdserve_api.spec import RoleName, Spec

RULES = RuleTable()


@RULES.role_rule(
    "autoscaling-replicas",
    "spec.<role>.replicas",
    when="A role has `replicas` beside `autoscaling`.",
    reason="autoscaling chooses the number of workers",
    fix="remove replicas, or remove autoscaling; autoscaling.minReplicas sets a least number",
)
def _fixed_replicas(spec: Spec, role: RoleName) -> str | None:
    replicas = spec.workers(role).replicas
    return f"it is {replicas}" if spec.autoscaling and replicas else None


@RULES.spec_rule(
    "autoscaling-gpus",
    "spec.autoscaling.maxGPUs",
    when="`maxGPUs` is too few for `minReplicas` workers of each role, or for one.",
    reason="the smallest fleet must fit",
    fix="raise maxGPUs, or lower minReplicas",
)
def _smallest_fleet(spec: Spec) -> str | None:
    if spec.autoscaling is None:
        return None
    needed = max(1, spec.autoscaling.min_replicas) * sum(map(spec.replica_ranks, spec.pools))
    limit = spec.autoscaling.max_gpus
    return f"it is {limit}, and that fleet takes {needed}" if needed > limit else None
