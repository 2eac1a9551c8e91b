"""Rules that refuse what this version cannot run. Building a feature deletes its rule."""

from pdserve_api.families import FAMILIES
from pdserve_api.rules.rule import RuleTable
from pdserve_api.spec import Spec

RULES = RuleTable()

ARCHITECTURES = tuple(FAMILIES)


@RULES.spec_rule(
    "unsupported-architecture",
    "spec.model.architecture",
    when="`model.architecture` names no supported family.",
    reason="this model family is not implemented",
    fix=f"serve a model whose model_type is one of {', '.join(ARCHITECTURES)}",
)
def _architecture(spec: Spec) -> str | None:
    return None if spec.model.architecture in ARCHITECTURES else f"it is {spec.model.architecture!r}"
