"""Holds a worker to its deployment's pin: it fetches the pinned commits, and refuses other files."""

import os
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from pdserve_api.errors import UserError
from pdserve_api.hub import at_commit, commit_of
from pdserve_api.launch import PIN_VARIABLE, POD_IP_VARIABLE, WorkerLaunch
from pdserve_api.pin import FIRST_RELEASE_WIRE, Pin
from pdserve_api.wire import WIRE_VERSION
from pdserve_worker.checkpoint.reader import Checkpoint

Part = Literal["weights", "tokenizer", "draft_weights"]

_NAMES: dict[Part, str] = {
    "weights": "the model's weights or config",
    "tokenizer": "the model's tokenizer, chat template or generation config",
    "draft_weights": "the draft's weights or config",
}


def read_pin() -> Pin | None:
    """Returns None if the deployment has not served yet."""
    if not (text := os.environ.get(PIN_VARIABLE)):
        return None
    try:
        return msgspec.json.decode(text, type=Pin)
    except msgspec.DecodeError as error:
        raise UserError(f"{PIN_VARIABLE} is not a valid pin: {error}") from None


def at_pinned_commits(launch: WorkerLaunch, pin: Pin | None) -> WorkerLaunch:
    if pin and pin.commit:
        launch = replace(launch, model=at_commit(launch.model, pin.commit), revision=None)
    if pin and pin.draft_commit and (speculation := launch.speculation) and speculation.draft:
        draft = at_commit(speculation.draft, pin.draft_commit)
        launch = replace(launch, speculation=replace(speculation, draft=draft))
    return launch


def check_pinned(pin: Pin | None, part: Part, fingerprint: str | None, location: str) -> None:
    if pin is None or pin.wire != WIRE_VERSION or (pinned := getattr(pin, part)) in (fingerprint, "", None):
        return
    fix = (
        "give the new ones a folder of another name, and put that in the spec"
        if POD_IP_VARIABLE in os.environ
        else "start `pdserve up` again to serve the new ones"
    )
    raise UserError(
        f"{_NAMES[part]} in {location} changed after this deployment began to serve "
        f"(fingerprint {fingerprint}, was {pinned}); restore the files, or {fix}"
    )


def check_first_release_pin(pin: Pin | None, part: Part, location: str, folder: Path) -> None:
    """Holds a worker to the files that release 0.1.0 served, by that release's fingerprint."""
    if pin is None or pin.wire != FIRST_RELEASE_WIRE or not (pinned := getattr(pin, part)):
        return
    if Checkpoint(folder).first_release_fingerprint() != pinned:
        fix = (
            "name the commit to serve in model.revision, or for a draft as hf://owner/name@COMMIT"
            if commit_of(location, folder)
            else "restore the files, or give the new ones a folder of another name, and put that in the spec"
        )
        raise UserError(f"{_NAMES[part]} in {location} changed after this deployment began to serve; {fix}")
