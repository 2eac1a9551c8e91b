"""Loads a manifest file into a `PDDeployment` that passes every rule."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pdserve_api.errors import UserError
from pdserve_api.files import decode_text, read_bytes
from pdserve_api.manifest.field_errors import field_violations
from pdserve_api.manifest.objects import MAX_FILE_BYTES, parse_deployments
from pdserve_api.manifest.overrides import apply_overrides
from pdserve_api.rules import Violation, broken_rules
from pdserve_api.spec import KIND, PDDeployment

STANDARD_INPUT = Path("-")

_MAX_VIOLATIONS_SHOWN = 50
# What a cluster adds to an object's metadata.
_SERVER_METADATA = frozenset(
    {
        "creationTimestamp",
        "deletionGracePeriodSeconds",
        "deletionTimestamp",
        "finalizers",
        "generateName",
        "generation",
        "managedFields",
        "ownerReferences",
        "resourceVersion",
        "selfLink",
        "uid",
    }
)


class ManifestError(UserError):
    """Reports the rules that a manifest breaks."""

    def __init__(self, source: str, violations: Sequence[Violation]) -> None:
        lines = [str(violation) for violation in violations[:_MAX_VIOLATIONS_SHOWN]]
        if hidden := len(violations) - len(lines):
            lines.append(f"and {hidden} more")
        super().__init__("\n  ".join([f"{source} is refused:", *lines]))
        self.violations = list(violations)


def load_manifest(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> PDDeployment:
    """Admits the file's one deployment, after overrides such as `decode.replicas=2`."""
    documents, source = deployment_documents(Path(path)), source_name(Path(path))
    if len(documents) > 1:
        raise UserError(f"{source} holds {len(documents)} {KIND}s; keep one in a file of its own")
    return admit(documents[0], overrides, source=source)


def admit(document: dict[str, Any], overrides: Sequence[str] = (), *, source: str = KIND) -> PDDeployment:
    """Raises `ManifestError` with every bad field or, if there is none, every broken rule."""
    try:
        deployment = PDDeployment.model_validate(apply_overrides(_without_server_fields(document), overrides))
    except ValidationError as error:
        raise ManifestError(source, field_violations(error)) from None
    if violations := broken_rules(deployment):
        raise ManifestError(source, violations)
    return deployment


def deployment_documents(path: Path) -> list[dict[str, Any]]:
    """Returns the file's deployments, at least one. Other Kubernetes objects are ignored."""
    source = source_name(path)
    text = decode_text(_read(path, MAX_FILE_BYTES + 1), source, MAX_FILE_BYTES)
    if not (documents := parse_deployments(text, source)):
        raise UserError(f"{source} holds no {KIND}; `pdserve init MODEL` prints one")
    return documents


def source_name(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def _read(path: Path, max_bytes: int) -> bytes:
    if path == STANDARD_INPUT:
        return sys.stdin.buffer.read(max_bytes)
    try:
        return read_bytes(path, max_bytes)
    except UserError as error:  # other servers take a model's name here
        raise UserError(f"{error}; name a manifest file, which `pdserve init MODEL` prints") from None


def _without_server_fields(document: dict[str, Any]) -> dict[str, Any]:
    document = {key: value for key, value in document.items() if key != "status"}
    if isinstance(metadata := document.get("metadata"), dict):
        document["metadata"] = {key: value for key, value in metadata.items() if key not in _SERVER_METADATA}
    return document
