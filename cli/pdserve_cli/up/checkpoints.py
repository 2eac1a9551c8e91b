"""Fetches the model and its draft once, so that every worker, restarted or not, loads the same files."""

import multiprocessing
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pdserve_api.chat_template import read_given_template
from pdserve_api.errors import UserError
from pdserve_api.hub import fetch_checkpoint, needs_download, read_config
from pdserve_api.spec import ROLES, Spec
from pdserve_api.wire import Role
from pdserve_cli.sources import check_roles, locate, read_model_config
from pdserve_cli.up.log import log


@dataclass(frozen=True)
class Checkpoints:
    """The absolute folders of the model and its draft, and the manifest's chat template."""

    model: str
    draft: str | None
    chat_template: str | None


def fetch_checkpoints(
    spec: Spec,
    manifest_folder: Path,
    roles: Sequence[Role] = ROLES,
    on_config: Callable[[dict[str, Any]], None] = lambda config: None,
) -> Checkpoints:
    """`on_config` gets the model's config before its weights are downloaded."""
    template = spec.model.chat_template and read_given_template(spec.model.chat_template, manifest_folder)
    if not Path(model := locate(spec.model.uri, manifest_folder)).is_absolute():
        log("up", f"fetching {model}, unless it is cached")
    config, draft_uri = read_model_config(spec, model), spec.speculation("decode").draft
    draft = locate(draft_uri, manifest_folder) if draft_uri else None
    # Workers check the configs too, but only after a download that may take hours.
    if needs_download(model, spec.model.revision) or (draft and needs_download(draft)):
        _in_a_child(partial(check_roles, spec, set(roles), config, read_config(draft) if draft else None))
    on_config(config)
    draft_folder = str(fetch_checkpoint(draft)) if draft else None
    return Checkpoints(str(fetch_checkpoint(model, spec.model.revision)), draft_folder, template)


def _in_a_child(check: Callable[[], None]) -> None:
    """Runs a check that imports torch, whose memory the supervisor would otherwise hold for good."""
    context = multiprocessing.get_context("fork")
    answer, sender = context.Pipe(duplex=False)

    def run() -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # no second traceback
        try:
            check()
        except UserError as error:
            sender.send_bytes(str(error).encode(errors="replace"))

    (child := context.Process(target=run)).start()
    sender.close()
    try:
        raise UserError(answer.recv_bytes().decode())
    except EOFError:
        pass
    finally:
        answer.close()
        child.join()
    if child.exitcode:
        raise UserError(f"the check of the model's config ended with code {child.exitcode}")
