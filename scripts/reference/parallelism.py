"""Asks the rules which settings go together. Run as a module, it rewrites the table in the manual."""

import functools
import itertools
import re
from pathlib import Path

from pdserve_api import ManifestError, PDDeployment, admit
from pdserve_api.families import FAMILIES, traits_of

MANUAL = Path(__file__).parents[2] / "docs" / "parallelism.md"

Choice = tuple[str, object]  # a field, and its value

FAMILY, METHOD, VERIFY = "model.architecture", "speculative.method", "speculative.verify"
SIZES = [
    f"{role}.parallelism.{axis}" for role in ("prefill", "decode") for axis in ("tp", "ep", "pp", "dp", "cp")
]
# The first value of each is the default.
FACTORS: dict[str, tuple[object, ...]] = {
    FAMILY: tuple(FAMILIES),
    METHOD: (None, "ngram", "dspark", "mtp"),
    VERIFY: (None, "adaptive"),
    "transfer.backend": ("mooncake", "nixl"),
    **dict.fromkeys(SIZES, (1, 2)),
}
_DEFAULTS = {field: values[0] for field, values in FACTORS.items()}
_BASE = {
    "apiVersion": "pdserve.dev/v1alpha1",
    "kind": "PDDeployment",
    "metadata": {"name": "any"},
    "spec": {"model": {"uri": "any/model"}},
}


@functools.cache
def admitted(*choices: Choice) -> PDDeployment | None:
    settings = dict(choices)
    if settings[METHOD] == "dspark" and not traits_of(str(settings[FAMILY])).dspark:
        settings["speculative.draft"] = "any/draft"
    try:
        return admit(_BASE, [f"{field}={value}" for field, value in settings.items() if value is not None])
    except ManifestError:
        return None


def completed(*choices: Choice) -> dict[str, object] | None:
    """A value for every factor, these among them, that is admitted. Only a few factors enable another."""
    for family, method, tp in itertools.product(FACTORS[FAMILY], FACTORS[METHOD], (1, 2)):
        enablers = {FAMILY: family, METHOD: method, SIZES[0]: tp, SIZES[5]: tp}
        if admitted(*(settings := _DEFAULTS | enablers | dict(choices)).items()):
            return settings
    return None


def table() -> str:
    columns: dict[str, Choice] = {
        "TP": ("decode.parallelism.tp", 2),
        "EP": ("decode.parallelism.ep", 2),
        "DP": ("decode.parallelism.dp", 2),
        "PP prefill": ("prefill.parallelism.pp", 2),
        "CP prefill": ("prefill.parallelism.cp", 2),
        "NIXL": ("transfer.backend", "nixl"),
        "adaptive": (VERIFY, "adaptive"),
    }
    lines = [f"| family | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
    for family in FAMILIES:
        cells = [
            ", ".join(
                str(method or "plain")
                for method in FACTORS[METHOD]
                if completed((FAMILY, family), (METHOD, method), column)
            )
            for column in columns.values()
        ]
        lines.append(f"| `{family}` | {' | '.join(cell or 'no' for cell in cells)} |")
    return "\n".join(lines) + "\n"


def manual_with_table() -> str:
    return re.sub(r"^\| family \|.*\n(\|.*\n)*", lambda _: table(), MANUAL.read_text(), flags=re.MULTILINE)


if __name__ == "__main__":
    MANUAL.write_text(manual_with_table())
