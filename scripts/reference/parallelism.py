"""Tabulates the kinds of parallelism that the rules admit, for each family and method."""

import functools
import itertools

from pdserve_api import ManifestError, PDDeployment, admit
from pdserve_api.families import FAMILIES, traits_of
from scripts.reference.markdown import document, table

_INTRODUCTION = """
# Parallelism by family

Each cell says with which speculative methods the [rules](rules.md) admit that setting. `plain` means without
speculation. "Any" covers that and every method, except MTP for a family without such a layer. TP, EP and DP
are shown for decode. The last two columns are `transfer.backend: nixl` and
`speculative.verify: adaptive`.
"""

Choice = tuple[str, object]  # a field, and its value

FAMILY, METHOD, VERIFY = "model.architecture", "speculative.method", "speculative.verify"
SIZES = [
    f"{role}.parallelism.{axis}" for role in ("prefill", "decode") for axis in ("tp", "ep", "pp", "dp", "cp")
]
# The first value of each is the default.
FACTORS: dict[str, tuple[object, ...]] = {
    FAMILY: tuple(FAMILIES),
    METHOD: (None, "ngram", "dspark", "mtp", "eagle3", "dflash"),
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
    lacks_dspark = settings[METHOD] == "dspark" and not traits_of(str(settings[FAMILY])).dspark
    if lacks_dspark or settings[METHOD] in ("eagle3", "dflash"):
        settings["speculative.draft"] = "any/draft"
    try:
        return admit(_BASE, [f"{field}={value}" for field, value in settings.items() if value is not None])
    except ManifestError:
        return None


def completed(*choices: Choice) -> dict[str, object] | None:
    """A value for every factor, these among them, that is admitted. Only a few factors enable another."""
    for family, method, tp in itertools.product(FACTORS[FAMILY], (None, "ngram", "dspark", "mtp"), (1, 2)):
        enablers = {FAMILY: family, METHOD: method, SIZES[0]: tp, SIZES[5]: tp}
        if admitted(*(settings := _DEFAULTS | enablers | dict(choices)).items()):
            return settings
    return None


def page() -> str:
    columns: dict[str, Choice] = {
        "TP": ("decode.parallelism.tp", 2),
        "EP": ("decode.parallelism.ep", 2),
        "DP": ("decode.parallelism.dp", 2),
        "PP prefill": ("prefill.parallelism.pp", 2),
        "CP prefill": ("prefill.parallelism.cp", 2),
        "NIXL": ("transfer.backend", "nixl"),
        "adaptive": (VERIFY, "adaptive"),
    }
    alike: dict[tuple[str, ...], list[str]] = {}
    for family in FAMILIES:
        cells = tuple(_cell(family, column) for column in columns.values())
        alike.setdefault(cells, []).append(f"`{family}`")
    rows = ([", ".join(families), *cells] for cells, families in alike.items())
    return document(_INTRODUCTION, table(("families", *columns), rows))


def _cell(family: str, setting: Choice) -> str:
    own = [method for method in FACTORS[METHOD] if completed((FAMILY, family), (METHOD, method))]
    allowed = [method for method in own if completed((FAMILY, family), (METHOD, method), setting)]
    refused = [method for method in own if method not in allowed]
    if len(refused) < len(allowed):
        return f"any but {_names(refused)}" if refused else "any"
    return _names(allowed) or "no"


def _names(methods: list[object]) -> str:
    return ", ".join(f"`{method or 'plain'}`" for method in methods)
