"""Guards the output folder, so that training never costs the user a checkpoint or an earlier draft."""

import itertools
import logging
import os
from pathlib import Path

from pdserve_api.errors import UserError
from pdserve_api.files import read_bytes
from pdserve_api.hub import read_json
from pdserve_tools.training.files import write_bytes
from pdserve_worker.checkpoint.reader import Checkpoint

_CONFIG, _WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"

_log = logging.getLogger(__name__)


def check_output(folder: Path, target: Checkpoint | None = None) -> None:
    """Refuses a folder with any checkpoint but a trained draft, or with a draft for another target."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is not a folder")
    if not (taken := [name for name in (_CONFIG, _WEIGHTS, _INDEX) if os.path.lexists(folder / name)]):
        return
    found = read_json(folder / _CONFIG).get("target_fingerprint") if _CONFIG in taken else None
    if not found or _INDEX in taken:
        raise UserError(
            f"{folder} holds a checkpoint that train-draft did not write; choose another --output"
        )
    if target is not None and not target.has_fingerprint(found):
        raise UserError(f"{folder} holds a draft for another model; choose another --output")


class Output:
    """Writes one command's drafts, each in place of its last. Any other draft is first copied aside."""

    def __init__(self, folder: Path, target: Checkpoint) -> None:
        self._folder = folder
        self._target = target
        self._last_weights = b""

    def write(self, config: bytes, weights: bytes) -> None:
        check_output(self._folder, self._target)
        if (self._folder / _WEIGHTS).exists():
            old = {name: read_bytes(self._folder / name) for name in (_CONFIG, _WEIGHTS)}
            if old[_WEIGHTS] != self._last_weights and old != {_CONFIG: config, _WEIGHTS: weights}:
                self._keep(old)
        write_bytes(self._folder / _CONFIG, config)  # first, because weights without it are nobody's
        write_bytes(self._folder / _WEIGHTS, weights)
        self._last_weights = weights

    def _keep(self, files: dict[str, bytes]) -> None:
        folders = (self._folder / f"earlier-{number}" for number in itertools.count(1))
        folder = next(each for each in folders if not os.path.lexists(each))
        for name, content in files.items():
            write_bytes(folder / name, content)
        _log.info("kept the earlier draft as %s", folder)
