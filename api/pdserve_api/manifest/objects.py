"""Picks the deployments out of what kubectl, kustomize and Helm write. Other objects are not judged."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from pdserve_api.errors import UserError
from pdserve_api.manifest.documents import parsing
from pdserve_api.spec import GROUP, KIND

MAX_FILE_BYTES = 64 * 2**20
MAX_PARSED_CHARACTERS = 4 * 2**20  # without the documents that are passed over

_DOCUMENT_START = re.compile(r"^(?=---(?:\s|$))", re.MULTILINE)
_TYPE_LINE = re.compile(r"""^(apiVersion|kind): *["']?([\w./-]*)""", re.MULTILINE)
_HELM_PULL = re.compile(r"\APulled: .*\nDigest: .*")  # Helm prints it before a chart from a registry


def parse_deployments(text: str, source: str) -> list[dict[str, Any]]:
    """Returns the deployments, and the objects that may be misspelt ones, without their `status`."""
    parts = _DOCUMENT_START.split(_HELM_PULL.sub("\n", text))
    text = "".join("\n" * part.count("\n") if _is_plainly_foreign(part) else part for part in parts)
    if len(text) - text.count("\n") > MAX_PARSED_CHARACTERS:
        limit = f"{MAX_PARSED_CHARACTERS // 2**20} MiB"
        raise UserError(f"{source} has more than {limit} of {KIND}s, lists and JSON, which is the limit")
    with parsing(text, source) as loader:
        found = [loader.value(node) for root in loader.documents() for node in _candidates(root)]
    if not all(isinstance(each, dict | None) for each in found):
        raise UserError(f"{source} is not a manifest: expected fields such as apiVersion, kind and spec")
    return [each for each in found if each and not _is_foreign(each.get("apiVersion"), each.get("kind"))]


def _is_foreign(version: object, kind: object) -> bool:
    """A typo in `kind` or in `apiVersion` must be reported, not taken for someone else's object."""
    if not (isinstance(kind, str) and isinstance(version, str) and kind and version):
        return False
    return kind == "PDPool" or (kind.lower() != KIND.lower() and version.partition("/")[0] != GROUP)


def _is_plainly_foreign(document: str) -> bool:
    """Spares parsing the megabytes of CRDs that a chart may hold."""
    fields = dict(lines := _TYPE_LINE.findall(document))
    is_single = len(lines) == len(fields) == 2 and not fields["kind"].endswith("List")
    return is_single and _is_foreign(fields["apiVersion"], fields["kind"])


def _candidates(root: yaml.Node) -> Iterator[yaml.Node]:
    waiting, seen = [root], set()
    while waiting:
        if (node := waiting.pop()) in seen:  # aliases could repeat a list without end
            continue
        seen.add(node)
        kind, items = _field(node, "kind"), _field(node, "items")
        if isinstance(kind, str) and kind.endswith("List") and items is not None:
            waiting += reversed(items) if isinstance(items, list) else []
        elif not _is_foreign(_field(node, "apiVersion"), kind):
            yield _without_bulk(node)


def _field(node: yaml.Node, name: str) -> Any:
    """Returns the text or the nodes of a field that is there exactly once."""
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    values = [value.value for key, value in pairs if key.value == name]
    return values[0] if len(values) == 1 else None


def _without_bulk(node: yaml.Node) -> yaml.Node:
    """Drops what a cluster adds in quantity, so that it does not count towards the limits."""
    if isinstance(node, yaml.MappingNode):
        node.value = [(key, value) for key, value in node.value if key.value != "status"]
        for key, value in node.value:
            if key.value == "metadata" and isinstance(value, yaml.MappingNode):
                value.value = [pair for pair in value.value if pair[0].value != "managedFields"]
    return node
