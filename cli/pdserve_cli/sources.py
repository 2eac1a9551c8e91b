"""Finds the model and the draft that a manifest names."""

import os
from pathlib import Path
from typing import Any

from pdserve_api.errors import UserError
from pdserve_api.hub import read_config
from pdserve_api.spec import Spec


def locate(uri: str, manifest_folder: Path) -> str:
    """An absolute path, or a hub id."""
    # Unlike pathlib's, these functions take any text, however long and whichever user it names.
    path = manifest_folder / os.path.expanduser(uri)  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return str(path.resolve())
    if uri.startswith(("/", ".", "~")) or uri.count("/") > 1 or os.path.exists(uri):  # noqa: PTH110
        hint = "" if uri.startswith(("/", "~")) else "; a relative folder is relative to the manifest"
        raise UserError(f"there is no folder {path}{hint}")
    return uri


def read_model_config(spec: Spec, location: str) -> dict[str, Any]:
    """Fetches nothing else."""
    if spec.model.revision and Path(location).is_absolute():
        raise UserError(
            f"{location} is a folder, and only a hub id has revisions; remove spec.model.revision"
        )
    config = read_config(location, spec.model.revision)
    if (found := config.get("model_type")) != spec.model.architecture:
        raise UserError(
            f"spec.model.architecture is {spec.model.architecture!r}, but the config.json of "
            f"{spec.model.uri} has model_type {found!r}"
        )
    return config
