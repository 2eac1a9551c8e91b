"""Fetches the model and its draft once, so that every worker, restarted or not, loads the same files."""

from dataclasses import dataclass
from pathlib import Path

from pdserve_api.hub import fetch_checkpoint
from pdserve_api.spec import Spec
from pdserve_cli.sources import locate, read_model_config
from pdserve_cli.up.log import log


@dataclass(frozen=True)
class Checkpoints:
    """The absolute folders of the model and its draft."""

    model: str
    draft: str | None


def fetch_checkpoints(spec: Spec, manifest_folder: Path) -> Checkpoints:
    if not Path(model := locate(spec.model.uri, manifest_folder)).is_absolute():
        log("up", f"fetching {model}, unless it is cached")
    # Workers check the config too, but only after a download that may take hours.
    read_model_config(spec, model)
    draft = spec.speculation("decode").draft
    draft_folder = str(fetch_checkpoint(locate(draft, manifest_folder))) if draft else None
    return Checkpoints(str(fetch_checkpoint(model, spec.model.revision)), draft_folder)
