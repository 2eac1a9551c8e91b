"""Fetches the model and its draft once, so that every worker, restarted or not, loads the same files."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from pdserve_api.hub import fetch_checkpoint, needs_download, read_config
from pdserve_api.spec import Spec
from pdserve_api.wire import Role
from pdserve_cli.sources import check_roles, locate, read_model_config
from pdserve_cli.up.log import log


@dataclass(frozen=True)
class Checkpoints:
    """The absolute folders of the model and its draft."""

    model: str
    draft: str | None


def fetch_checkpoints(spec: Spec, roles: Sequence[Role], manifest_folder: Path) -> Checkpoints:
    if not Path(model := locate(spec.model.uri, manifest_folder)).is_absolute():
        log("up", f"fetching {model}, unless it is cached")
    config, draft_uri = read_model_config(spec, model), spec.speculation("decode").draft
    draft = locate(draft_uri, manifest_folder) if draft_uri else None
    # Workers check the configs too, but only after a download that may take hours.
    if needs_download(model, spec.model.revision) or (draft and needs_download(draft)):
        draft_config = read_config(draft) if draft else None
        # A child does it, so that the supervisor never holds torch's memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            child.submit(check_roles, spec, set(roles), config, draft_config).result()
    draft_folder = str(fetch_checkpoint(draft)) if draft else None
    return Checkpoints(str(fetch_checkpoint(model, spec.model.revision)), draft_folder)
