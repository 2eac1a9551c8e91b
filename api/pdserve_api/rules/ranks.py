"""Rules for which kinds of parallelism a family and a role have."""

from pdserve_api.families import families_with, traits_of
from pdserve_api.rules.rule import RuleTable
from pdserve_api.spec import RoleName, Spec

RULES = RuleTable()

_MAX_RANKS = 256


def _add_family_rule(axis: str, trait: str, reason: str, fix: str) -> None:
    @RULES.role_rule(
        f"{axis}-family",
        f"spec.<role>.parallelism.{axis}",
        when=f"`{axis}` is above 1 for a family that does not support it.",
        reason=f"{reason}: {families_with(trait)}",
        fix=f"set {axis}: 1, and {fix}",
    )
    def _applies(spec: Spec, role: RoleName) -> str | None:
        size, architecture = getattr(spec.workers(role).parallelism, axis), spec.model.architecture
        has_trait = getattr(traits_of(architecture), trait)
        return f"it is {size}, on {architecture}" if size > 1 and not has_trait else None


_add_family_rule("ep", "experts", "EP is for the families with experts", "split with tp")
_add_family_rule("dp", "experts", "DP attention is for the families with experts", "scale with replicas")
_add_family_rule("cp", "context_parallel", "CP is for the families with compressed attention", "use tp or pp")


@RULES.spec_rule(
    "decode-cp",
    "spec.decode.parallelism.cp",
    when="Decode `cp` is above 1.",
    reason="CP shares out the rows of a prompt, which decode does not compute",
    fix="set cp: 1, and split decode with tp or dp",
)
def _decode_cp(spec: Spec) -> str | None:
    return f"it is {size}" if (size := spec.decode.parallelism.cp) > 1 else None


@RULES.role_rule(
    "ep-divides",
    "spec.<role>.parallelism.ep",
    when="`ep` does not divide `tp * dp * cp`.",
    reason="EP adds no ranks: it shares the experts among those of a pipeline stage",
    fix="make ep divide tp * dp * cp",
)
def _ep_divides(spec: Spec, role: RoleName) -> str | None:
    split = spec.workers(role).parallelism
    return f"ep is {split.ep}, and a stage has {split.stage_ranks}" if split.stage_ranks % split.ep else None


@RULES.role_rule(
    "nodes-divide",
    "spec.<role>.nodes",
    when="`nodes` does not divide the number of ranks.",
    reason="each node runs equally many ranks",
    fix="make nodes divide tp * pp * dp * cp",
)
def _nodes_divide(spec: Spec, role: RoleName) -> str | None:
    nodes, ranks = spec.workers(role).nodes, spec.workers(role).parallelism.ranks
    return f"nodes: {nodes}, ranks: {ranks}" if ranks % nodes else None


@RULES.role_rule(
    "rank-count",
    "spec.<role>.parallelism",
    when="`tp * pp * dp * cp` is above the limit.",
    reason=f"a worker has at most {_MAX_RANKS} ranks",
    fix="lower tp * pp * dp * cp, and scale with replicas",
)
def _rank_count(spec: Spec, role: RoleName) -> str | None:
    return f"it has {ranks}" if (ranks := spec.workers(role).parallelism.ranks) > _MAX_RANKS else None
