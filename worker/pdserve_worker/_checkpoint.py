"""Reads a folder of safetensors, one tensor at a time."""

import functools
import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pdserve_api._errors import UserError
from pdserve_api._hub import read_json

Config = TypeVar("Config")

_WHOLLY_HASHED_BYTES = 16 * 2**30
_SAMPLED_ROWS = 4
_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_json(folder / "config.json")
        self._paths = _weight_files(folder)
        self._files: dict[str, Any] = {}  # by tensor name
        for path in self._paths:
            try:
                # Mapped pages would count as this process's memory, beside the packed copy.
                file: Any = safe_open(path, "pt", backend="pread")
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is missing or damaged: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def parse_config(self, kind: type[Config], section: object = None) -> Config:
        try:
            return msgspec.convert(self.config if section is None else section, kind)
        except msgspec.ValidationError as error:
            raise UserError(f"{self.folder / 'config.json'} is not supported: {error}") from None

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise UserError(f"{self.folder} has no tensor {name}")
        tensor: Tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape:
            raise UserError(
                f"tensor {name} in {self.folder} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        return tensor

    def weight(self, name: str, *shape: int) -> Tensor:
        tensor = self.tensor(name, *shape)
        if tensor.dtype not in _FLOAT_DTYPES:
            raise UserError(f"tensor {name} in {self.folder} is {tensor.dtype}, which is not supported")
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise UserError(f"tensor {name} in {self.folder} is damaged: it holds NaN or infinity")
        return tensor.float() if tensor.dtype == torch.float16 else tensor

    def fingerprint(self) -> str:
        """Identifies config and tensors together."""
        described = json.dumps([self.config, self.tensor_fingerprint], sort_keys=True)
        return xxhash.xxh3_128_hexdigest(described.encode())

    @functools.cached_property
    def tensor_fingerprint(self) -> str:
        """Identifies the tensors, wherever they lie and however they are sharded.

        Of a very large checkpoint it reads only each tensor's first and last rows.
        """
        digest = xxhash.xxh3_128()
        whole = sum(path.stat().st_size for path in self._paths) <= _WHOLLY_HASHED_BYTES
        for name, file in sorted(self._files.items()):
            stored = file.get_slice(name)
            shape = stored.get_shape()
            digest.update(f"{name} {stored.get_dtype()} {shape}".encode())
            if whole or not shape or shape[0] <= _SAMPLED_ROWS:
                parts = [file.get_tensor(name)]
            else:
                parts = [stored[:_SAMPLED_ROWS], stored[shape[0] - _SAMPLED_ROWS :]]
            for part in parts:
                digest.update(part.reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        try:
            weight_map = msgspec.convert(read_json(index).get("weight_map"), dict[str, str])
        except msgspec.ValidationError as error:
            raise UserError(f"{index} has no valid weight_map: {error}") from None
        return [folder / name for name in sorted(set(weight_map.values()))]
    if (single := folder / "model.safetensors").exists():
        return [single]
    raise UserError(f"{folder} has neither model.safetensors nor model.safetensors.index.json")
