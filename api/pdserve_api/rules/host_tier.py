"""Rules for the host tier."""

from pdserve_api.quantities import parse_quantity
from pdserve_api.rules.rule import RuleTable
from pdserve_api.spec import RoleName, Spec

RULES = RuleTable()

_LEAST_BYTES, _MOST_BYTES = 2**20, 2**50


@RULES.spec_rule(
    "host-memory",
    "spec.kvCache.hostMemory",
    when="`kvCache.hostMemory` is no quantity from 1Mi to 1Pi, or comes with `prefixCache: false`.",
    reason="the host tier is an amount of memory that extends the prefix cache",
    fix="write a size such as 64Gi and leave prefixCache on, or remove hostMemory",
)
def _size(spec: Spec) -> str | None:
    if (given := spec.kv_cache.host_memory) is None:
        return None
    if not _LEAST_BYTES <= (parse_quantity(given) or 0) <= _MOST_BYTES:
        return f"it is {given!r}"
    return None if spec.kv_cache.prefix_cache else "prefixCache is false"


@RULES.role_rule(
    "host-memory-room",
    "spec.<role>.resources",
    when="A pod with a host tier requests or is limited to no more memory than its part of the tier takes.",
    reason="the host tier is part of the pod's memory",
    fix="raise it by the tier's size, or lower kvCache.hostMemory",
)
def _room(spec: Spec, role: RoleName) -> str | None:
    if role not in spec.pools or not (tier_bytes := spec.tier_bytes(role)):
        return None
    resources = [spec.workers(each).resources for each in spec.replica_roles(role)]
    amounts = [(each.limits | each.requests).get("memory") for each in resources]
    if 0 < (total := sum(parse_quantity(amount) or 0 for amount in amounts)) <= tier_bytes:
        return f"it has {int(total) >> 20:,}Mi, and the tier takes {tier_bytes >> 20:,}Mi"
    return None
