"""Applies `--set PATH=VALUE` to a manifest."""

import re
from collections.abc import Sequence
from typing import Any

from pdserve_api.errors import UserError
from pdserve_api.manifest.documents import MAX_DEPTH, parse_documents

_UNESCAPED_DOT = re.compile(r"(?<!\\)\.")


def apply_overrides(document: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Returns a changed copy. A path starts inside `spec`, a value is YAML, and null removes a field."""
    for override in overrides:
        source = f"--set {override!r}"
        path, _, text = override.partition("=")
        keys = [key.replace("\\.", ".") for key in _UNESCAPED_DOT.split(path.strip())]
        if not all(keys) or len(keys) > MAX_DEPTH or len(values := parse_documents(text, source)) != 1:
            raise UserError(f"{source}: write PATH=VALUE, such as decode.replicas=2; null removes a field")
        if keys[0] not in ("spec", "metadata"):
            keys.insert(0, "spec")
        document = _with_value(document, keys, values[0], source)
    return document


def _with_value(section: dict[str, Any], keys: list[str], value: object, source: str) -> dict[str, Any]:
    # Copied at each level, because YAML aliases may share one section between both roles.
    key, *inner_keys = keys
    if not inner_keys:
        return section | {key: value}
    inner = section.get(key)
    if not isinstance(inner, dict | None):
        raise UserError(f"{source}: {key} has no fields; set it as a whole")
    return section | {key: _with_value(inner or {}, inner_keys, value, source)}
