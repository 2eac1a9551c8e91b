"""Finds the safetensors files that transformers would load, and notices when one changes."""

from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from pdserve_api.errors import UserError
from pdserve_api.hub import read_json
from pdserve_worker.checkpoint.stored_tensors import StoredTensor, changed_error, file_version, stored_tensors

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class WeightFiles:
    """Lists a checkpoint's tensors. Other files in its folder do not count."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self._versions: dict[Path, tuple[int, ...]] = {}
        paths, indexed = _choose(folder, config.get("transformers_weights"))
        copies: list[tuple[str, StoredTensor]] = []
        for path in paths:
            try:
                self._versions[path] = file_version(path)
                safe_open(path, "pt", backend="pread")  # checks the header
                found = stored_tensors(path)
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is missing or damaged: {error}") from None
            copies += [(name, self.tensors[name]) for name in found if name in self.tensors]
            self.tensors |= found
        # transformers takes the last copy, and other loaders the one that the index names.
        for name, earlier in copies:
            if indexed.get(name) == earlier.path and not earlier.equals(last := self.tensors[name]):
                raise UserError(f"tensor {name} is in both {earlier.path} and {last.path}, and they differ")

    def check_unchanged(self) -> None:
        for path, version in self._versions.items():
            if not path.exists() or file_version(path) != version:
                raise changed_error(path)


def _choose(folder: Path, named: object) -> tuple[list[Path], dict[str, Path]]:
    """Returns the files, and the index if one counts."""
    single, index = folder / _SINGLE, folder / _INDEX
    if named is not None:
        if not isinstance(named, str) or "/" in named or not named.endswith((".safetensors", ".index.json")):
            raise UserError(
                f"transformers_weights in {folder / 'config.json'} must name safetensors beside it"
            )
        single = index = folder / named
        if named.endswith(".safetensors"):
            return [single], {}
    if not index.exists():
        if not single.exists():
            raise UserError(f"{folder} has neither {single.name} nor {index.name}")
        return [single], {}
    try:
        weight_map = msgspec.convert(read_json(index).get("weight_map"), dict[str, str])
    except msgspec.ValidationError as error:
        raise UserError(f"{index} has no valid weight_map: {error}") from None
    paths = {name: folder / name for name in sorted(set(weight_map.values()))}
    if named is None and single.exists() and _SINGLE not in paths:  # the index is left from another save
        return [single], {}
    return list(paths.values()), {tensor: paths[name] for tensor, name in weight_map.items()}
