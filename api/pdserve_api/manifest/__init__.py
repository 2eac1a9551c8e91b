"""Loads a manifest file into a `PDDeployment` that passes every rule."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pdserve_api.errors import UserError
from pdserve_api.manifest.documents import read_documents
from pdserve_api.manifest.field_errors import field_violations
from pdserve_api.manifest.overrides import apply_overrides
from pdserve_api.rules import Violation, broken_rules
from pdserve_api.spec import API_VERSION, KIND, PDDeployment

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
    documents = deployment_documents(Path(path))
    if len(documents) > 1:
        raise UserError(f"{path} holds {len(documents)} {KIND}s; keep one in a file of its own")
    return admit(documents[0], overrides, source=str(path))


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
    documents = [document for document in _objects(path, read_documents(path)) if _is_meant_for_us(document)]
    if not documents:
        raise UserError(f"{path} holds no {KIND}; `pdserve init MODEL` prints one")
    return documents


def _objects(path: Path, documents: list[Any]) -> Iterator[dict[str, Any]]:
    for document in documents:
        if document is None:
            continue
        if not isinstance(document, dict):
            raise UserError(f"{path} is not a manifest: expected fields such as apiVersion, kind and spec")
        if document.get("kind") in ("List", f"{KIND}List") and isinstance(document.get("items"), list):
            yield from _objects(path, document["items"])
        else:
            yield document


def _is_meant_for_us(document: dict[str, Any]) -> bool:
    """A typo in `kind` or in `apiVersion` must be reported, not taken for someone else's object."""
    kind, version = document.get("kind"), document.get("apiVersion")
    if not (isinstance(kind, str) and isinstance(version, str)):
        return True
    return kind.lower() == KIND.lower() or version.partition("/")[0] == API_VERSION.partition("/")[0]


def _without_server_fields(document: dict[str, Any]) -> dict[str, Any]:
    document = {key: value for key, value in document.items() if key != "status"}
    if isinstance(metadata := document.get("metadata"), dict):
        document["metadata"] = {key: value for key, value in metadata.items() if key not in _SERVER_METADATA}
    return document
