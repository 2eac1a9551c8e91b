"""Lists the rules that a manifest must pass."""

from pdserve_api import RULES
from pdserve_operator.admission import CLUSTER_RULES
from scripts.reference.markdown import document, table

_INTRODUCTION = """
# Manifest rules

Each refusal names a rule, a field, a reason and a fix. The [fields](manifest.md) are checked first, under the
ids `unknown-field`, `missing-field` and `invalid-value`; on a cluster the API server does that, in its own
words. Once the fields pass, every broken rule is listed. [Parallelism by family](parallelism.md) shows which
combinations are allowed.
"""


def page() -> str:
    rows = ([f"`{rule.id}`", rule.when, rule.reason] for rule in RULES)
    return document(
        _INTRODUCTION,
        table(("rule", "refused when", "reason given"), rows),
        "## On a cluster",
        "The operator's webhook checks these after all the others have passed.",
        table(("rule", "refused when"), ([f"`{rule}`", when] for rule, when in CLUSTER_RULES.items())),
    )
