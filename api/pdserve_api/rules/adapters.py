"""Rules for LoRA adapters."""

import json
from collections import Counter
from collections.abc import Iterator

from pdserve_api.families import families_with, traits_of
from pdserve_api.locations import LocationError, parse_url, plain_name
from pdserve_api.quantities import parse_quantity
from pdserve_api.rules.rule import Breach, Rule, RuleTable
from pdserve_api.spec import PDDeployment, Spec

RULES = RuleTable()

_LEAST_MEMORY, _MOST_MEMORY = 2**20, 2**40
_MOST_LIST_BYTES = 16 << 10


@RULES.spec_rule(
    "adapter-family",
    "spec.model.adapters",
    when="A family with latent or compressed attention has `adapters`.",
    reason=f"adapters are served only for {families_with('adapters')}",
    fix="merge the adapter into the model, and serve that",
)
def _family(spec: Spec) -> str | None:
    family = spec.model.architecture
    return f"the model is {family}" if spec.model.adapters and not traits_of(family).adapters else None


@RULES.spec_rule(
    "adapter-name",
    "spec.model.adapters",
    when="An adapter has the name of another, of the model or of an alias.",
    reason="a client chooses an adapter by its name",
    fix="rename it",
)
def _names(spec: Spec) -> str | None:
    model = spec.model
    try:
        own = model.served_name or plain_name(model.uri)
    except LocationError:  # another rule refuses it
        own = model.uri
    counts = Counter([*{own, *model.aliases}, *(adapter.name for adapter in model.adapters)])
    return ", ".join(f"{name!r} is taken" for name, count in counts.items() if count > 1)


def _addresses(deployment: PDDeployment) -> Iterator[Breach]:
    for index, adapter in enumerate(deployment.spec.model.adapters):
        try:
            parse_url(adapter.uri)
        except LocationError as error:
            yield Breach(f"spec.model.adapters[{index}].uri", error.problem, error.fix)


RULES.append(
    Rule(
        "adapter-address",
        "spec.model.adapters",
        when="An adapter's `uri` is a URL that names no repository on the Hugging Face hub or folder in an "
        "S3 bucket.",
        reason="an adapter is one revision of a hub repository, or a folder in a bucket or on a disk",
        fix="give a hub id or s3://bucket/prefix, or put the adapter on model.volume and give its folder",
        breaches=_addresses,
    )
)


@RULES.spec_rule(
    "adapter-list",
    "spec.model.adapters",
    when="The names and addresses of all adapters take more than 16 KiB.",
    reason="a router gets the list in a variable of its environment",
    fix="shorten them, or serve fewer",
)
def _list_size(spec: Spec) -> str | None:
    size = len(json.dumps([[each.name, each.uri, each.base_model] for each in spec.model.adapters]))
    return f"they take {size:,} bytes" if size > _MOST_LIST_BYTES else None


@RULES.spec_rule(
    "adapter-memory",
    "spec.model.adapterMemory",
    when="`model.adapterMemory` is no quantity from 1Mi to 1Ti.",
    reason="it is the memory that each rank keeps for adapters",
    fix="give a size such as 4Gi",
)
def _memory(spec: Spec) -> str | None:
    if (given := spec.model.adapter_memory) is None:
        return None
    return None if _LEAST_MEMORY <= (parse_quantity(given) or 0) <= _MOST_MEMORY else f"it is {given!r}"
