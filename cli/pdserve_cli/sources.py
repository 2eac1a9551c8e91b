"""Finds the model and the draft that a manifest names."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pdserve_api.adapter_source import AdapterSource
from pdserve_api.adapters import naming
from pdserve_api.chat_template import is_inline, read_given_template
from pdserve_api.errors import UserError
from pdserve_api.families import architecture_of
from pdserve_api.hub import read_config
from pdserve_api.launch import Listener
from pdserve_api.locations import FOLDER_STARTS, ID_FIX, may_be_on_hub, parse_url
from pdserve_api.peft import Adapter, check_base_name, check_base_sizes, read_adapter
from pdserve_api.quantisation import read_quantisation
from pdserve_api.rules.sources import locations
from pdserve_api.spec import ROLES, Spec
from pdserve_api.spec_to_launch import adapter_sources, worker_launch
from pdserve_api.wire import Role


def locate(uri: str, manifest_folder: Path) -> str:
    """Returns an absolute path, or a hub id or URL."""
    if parse_url(uri):
        return uri
    # Unlike pathlib's, these functions take any text, however long and whichever user it names.
    path = manifest_folder / os.path.expanduser(uri)  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return str(path.resolve())
    if uri.startswith(FOLDER_STARTS) or os.path.exists(uri):  # noqa: PTH110
        hint = "" if uri.startswith(("/", "~")) else "; a relative folder is relative to the manifest"
        raise UserError(f"there is no folder {path}{hint}")
    if not may_be_on_hub(uri):
        raise UserError(f"there is no folder {path}, and {uri} is no hub id; {ID_FIX}")
    return uri


def check_offline(spec: Spec, manifest_folder: Path) -> None:
    """Refuses a malformed hub id or chat template, and a local model or adapter that cannot be served.

    Folders that may be on a cluster's volume or in an image are left to the workers.
    """
    has_mounts = spec.model.volume is not None or any(spec.workers(role).pod_template for role in ROLES)
    if (given := spec.model.chat_template) and (
        is_inline(given) or not (has_mounts or given.startswith("/"))
    ):
        read_given_template(given, manifest_folder)
    if has_mounts:
        return
    for uri in locations(spec).values():
        if not uri.startswith(FOLDER_STARTS):
            locate(uri, manifest_folder)
    folder, config = manifest_folder / spec.model.uri, {}
    if not spec.model.uri.startswith("/") and os.path.isfile(folder / "config.json"):  # noqa: PTH113
        config = read_model_config(spec, str(folder.resolve()))
    for source in adapter_sources(spec):
        with naming(source.name):
            is_here = not source.uri.startswith(FOLDER_STARTS) or os.path.isdir(manifest_folder / source.uri)  # noqa: PTH112
            if is_here and (place := Path(locate(source.uri, manifest_folder))).is_absolute():
                check_adapter(source, place, "" if config else spec.model.uri, config)


def check_adapter(source: AdapterSource, folder: Path, model: str, config: dict[str, Any]) -> Adapter:
    """Refuses what can be told without loading anything. `model` is where the base model comes from."""
    adapter = read_adapter(folder)
    check_base_name(adapter, model, source.base_model)
    check_base_sizes(adapter, config)
    return adapter


def read_model_config(spec: Spec, location: str) -> dict[str, Any]:
    """Fetches nothing else."""
    if spec.model.revision and Path(location).is_absolute():
        raise UserError(
            f"{location} is a folder, and only a hub id has revisions; remove spec.model.revision"
        )
    config = read_config(location, spec.model.revision)
    if (found := architecture_of(config)) != spec.model.architecture:
        raise UserError(
            f"spec.model.architecture is {spec.model.architecture!r}, but the config.json of "
            f"{spec.model.uri} has model_type {found!r}"
        )
    read_quantisation(config, spec.model.uri)
    return config


def check_roles(
    spec: Spec, roles: Iterable[Role], config: dict[str, Any], draft_config: dict[str, Any] | None
) -> None:
    """Refuses what these roles' workers could not load, whatever the weights. It needs the worker extra."""
    from pdserve_worker.engine.preflight import build_stages

    for role in roles:
        build_stages(worker_launch(spec, role, Listener(host="", port=0)), config, draft_config)
