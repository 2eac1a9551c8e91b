"""Fetches the model and its draft once, so that every worker, restarted or not, loads the same files."""

import os
from dataclasses import dataclass
from pathlib import Path

from pdserve_api._errors import UserError
from pdserve_api._hub import fetch_checkpoint, read_config
from pdserve_api._spec import Spec
from pdserve_cli._up.log import log


@dataclass(frozen=True)
class Checkpoints:
    """Absolute folders."""

    model: str
    draft: str | None


def fetch_checkpoints(spec: Spec, manifest_folder: Path) -> Checkpoints:
    model, revision = _locate(spec.model.uri, manifest_folder), spec.model.revision
    if revision and Path(model).is_absolute():
        raise UserError(f"{model} is a folder, and only a hub id has revisions; remove spec.model.revision")
    if not Path(model).is_absolute():
        log("up", f"fetching {model}, unless it is cached")
    # Workers check this too, but only after a download that may take hours.
    found = read_config(model, revision).get("model_type")
    if found != spec.model.architecture:
        raise UserError(
            f"spec.model.architecture is {spec.model.architecture!r}, but the config.json of "
            f"{spec.model.uri} has model_type {found!r}"
        )
    draft = spec.speculation("decode").draft
    draft_folder = str(fetch_checkpoint(_locate(draft, manifest_folder))) if draft else None
    return Checkpoints(str(fetch_checkpoint(model, revision)), draft_folder)


def _locate(uri: str, manifest_folder: Path) -> str:
    """An absolute path, or a hub id."""
    # Unlike pathlib's, these functions take any text, however long and whichever user it names.
    path = manifest_folder / os.path.expanduser(uri)  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return str(path.resolve())
    if uri.startswith(("/", ".", "~")) or uri.count("/") > 1 or os.path.exists(uri):  # noqa: PTH110
        hint = "" if uri.startswith(("/", "~")) else "; a relative folder is relative to the manifest"
        raise UserError(f"there is no folder {path}{hint}")
    return uri
