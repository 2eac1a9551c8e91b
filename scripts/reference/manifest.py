"""Lists the manifest's fields, from their pydantic models."""

import json
from collections.abc import Iterator
from typing import Any

from pdserve_api.spec import PDDeployment
from scripts.reference.markdown import document, table

Schema = dict[str, Any]

_INTRODUCTION = """
# Manifest fields

A `PDDeployment` describes one served model. `pdserve check`, `pdserve up` and `kubectl apply` all check it
against these fields and the [rules](rules.md). On a cluster, `kubectl explain pdd.spec` shows the same text.

```yaml
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata: {name: demo}
spec:
  model:
    uri: HuggingFaceTB/SmolLM2-135M-Instruct
    architecture: llama
  speculative: {method: ngram, verify: adaptive}
  prefill: {maxBatchTokens: 256}
  decode: {replicas: 2, kvCacheTokens: 32768}
```

The paths below start inside `spec`, and `<role>` stands for `prefill` or `decode`. A null field counts as
left out. A text field holds one line of up to 253 characters, or 4,096 for a hub id, folder or image.
"""
_CLUSTER_ONLY = "Cluster only: "
_HEADINGS = ("field", "values", "default", "meaning")
_TYPES = {"string": "text", "boolean": "`true`, `false`", "object": "map"}


def page() -> str:
    schema = PDDeployment.model_json_schema()
    rows = list(_rows(schema["$defs"]["Spec"], schema["$defs"], "", cluster_only=False))
    return document(
        _INTRODUCTION,
        "## Everywhere",
        table(_HEADINGS, (row for cluster_only, row in rows if not cluster_only)),
        "## On a cluster",
        "`pdserve up` checks these fields too, but does not act on them.",
        table(_HEADINGS, (row for cluster_only, row in rows if cluster_only)),
    )


def _rows(
    section: Schema, definitions: Schema, prefix: str, *, cluster_only: bool
) -> Iterator[tuple[bool, list[str]]]:
    for name, declared in section["properties"].items():
        if name == "decode":  # it has prefill's fields
            continue
        field, path = _resolved(declared, definitions), prefix + ("<role>" if name == "prefill" else name)
        meaning = field["description"].removeprefix(_CLUSTER_ONLY)
        on_cluster = cluster_only or meaning != field["description"]
        if "properties" in field and field["title"] != "SecretRef" and path != "<role>.speculative":
            yield from _rows(field, definitions, f"{path}.", cluster_only=on_cluster)
            continue
        default = "required" if name in section.get("required", ()) else _default(field.get("default"))
        meaning = meaning[0].upper() + meaning[1:] if on_cluster else meaning
        yield on_cluster, [f"`{path}`", _values(field, definitions), default, meaning]


def _resolved(field: Schema, definitions: Schema) -> Schema:
    """Returns the field's schema with its reference followed, and without its null alternative."""
    field = next((each for each in field.get("anyOf", []) if each.get("type") != "null"), {}) | field
    referred: Schema = definitions[field["$ref"].rpartition("/")[2]] if "$ref" in field else {}
    return referred | field


def _values(field: Schema, definitions: Schema) -> str:
    if "enum" in field or "const" in field:
        return ", ".join(f"`{value}`" for value in field.get("enum") or [field["const"]])
    if "properties" in field:
        return f"`{{{', '.join(field['properties'])}}}`"
    if field["type"] in ("integer", "number"):
        return f"{field['minimum']:,} to {field['maximum']:,}"
    if field["type"] == "array":
        item = _values(_resolved(field["items"], definitions), definitions)
        return f"list of {item}, up to {field['maxItems']}"
    return _TYPES[field["type"]]


def _default(value: object) -> str:
    if value in (None, [], {}):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"
