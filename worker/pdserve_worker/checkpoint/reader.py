"""Reads a folder of safetensors, one tensor at a time."""

import functools
import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer
from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_api.hub import read_json
from pdserve_api.quantisation import quantisation_section
from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.formats.elements import BITS, Element
from pdserve_kernels.formats.matrices import Scale
from pdserve_worker.checkpoint.quantisation import FACTOR_NAME, NVFP4, Packing, Quantisation, Use
from pdserve_worker.checkpoint.shared_tables import shared_table
from pdserve_worker.checkpoint.stored_tensors import StoredTensor, stored_tensors
from pdserve_worker.checkpoint.tokenizer import load_tokenizer

Config = TypeVar("Config")

_WHOLLY_HASHED_BYTES = 16 * 2**30
_SAMPLED_ROWS = 4
_SCALES = ("scale", "weight_scale_inv")  # DeepSeek's name, and transformers'
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_ELEMENTS: dict[str, Element] = {"F8_E4M3": "e4m3", "I8": "e2m1", "U8": "e2m1"}
_TORCH_DTYPES = _FLOATS | {"I32": torch.int32} | dict.fromkeys((*_ELEMENTS, "F8_E8M0"), torch.uint8)
_SCALE_DTYPES = _TORCH_DTYPES | {"F8_E4M3": torch.float8_e4m3fn}
_BLOCK_SCALES = ("F8_E8M0", "U8", "F32")  # conversions hold either kind, whatever their config says
_ALLOWED_SCALES: dict[Scale, Collection[str]] = {
    "e8m0": _BLOCK_SCALES,
    "float32": _BLOCK_SCALES,
    "e4m3": ("F8_E4M3",),
    "bfloat16": _FLOATS,
}


class Typical(NamedTuple):
    """The distribution from which a random checkpoint draws a weight."""

    mean: float = 0.0
    spread: float | None = None  # by default, what keeps a product's variance at one
    is_float32: bool = False


# The rows, and then the columns, that one rank reads of a tensor. None or nothing stands for all.
Part = tuple[range | None, ...]


def slices(part: Part, steps: tuple[int, ...] = (1, 1)) -> tuple[slice, ...]:
    """Where a part lies in a tensor that has one entry for each step."""
    return tuple(
        slice(None) if span is None else slice(span.start // step, -(-span.stop // step))
        for span, step in zip(part, steps, strict=False)
    )


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_json(folder / "config.json")
        self._paths = _weight_files(folder)
        self._files: dict[str, Any] = {}  # by tensor name
        self._stored: dict[str, StoredTensor] = {}
        for path in self._paths:
            try:
                # Mapped pages would count as this process's memory, beside the packed copy.
                file: Any = safe_open(path, "pt", backend="pread")
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is missing or damaged: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)
            self._stored |= stored_tensors(path)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def shape_of(self, name: str) -> list[int] | None:
        """None if the tensor is absent, as all are in a random checkpoint."""
        return self._header(name).get_shape() if name in self else None

    @property
    def text_config(self) -> object:
        """The text model's section, which some configs nest, under the whole model's `model_type`."""
        section = self.config.get("text_config", self.config)
        return (
            section | {"model_type": self.config.get("model_type")} if isinstance(section, dict) else section
        )

    def parse_config(self, kind: type[Config], section: object = None) -> Config:
        try:
            parsed = msgspec.convert(self.config if section is None else section, kind)
            _require_finite(msgspec.to_builtins(parsed), "$")
        except (msgspec.ValidationError, ValueError) as error:
            raise UserError(f"{self.folder / 'config.json'} is not supported: {error}") from None
        return parsed

    def tokenizer(self) -> Tokenizer | None:
        """None only where a model is built to be measured, and will never run."""
        return load_tokenizer(self.folder).tokenizer

    def tensor(self, name: str, *shape: int) -> Tensor:
        self._check_shape(name, shape)
        return self._read(name)

    def weight(self, name: str, *shape: int, typical: Typical | None = None, part: Part = ()) -> Tensor:
        """Unquantised and finite, in float32 or bfloat16."""
        self._check_dtype(name, _FLOATS)
        self._check_shape(name, shape)
        tensor = self._read(name, slices(part))
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise self._fault(name, "is damaged: it holds NaN or infinity")
        return tensor.float() if tensor.dtype == torch.float16 else tensor

    def integers(self, name: str, *shape: int, below: int) -> Tensor:
        self._check_dtype(name, ("I64", "I32", "I16"))
        tensor = self.tensor(name, *shape)
        if tensor.min() < 0 or tensor.max() >= below:
            raise self._fault(name, f"is damaged: its values must be from 0 to {below - 1}")
        return tensor

    def packed(self, module: str, outputs: int, inputs: int, use: Use, part: Part = ()) -> PackedMatrix:
        """A module's weight and scales, in the format that their names and dtypes show.

        A table is in shared memory. Its values are not checked, since every rank would read them all.
        """
        if (packing := self._packing(module, use)) is None:
            name = f"{module}.weight"
            if use != "table":
                return PackedMatrix(self.weight(name, outputs, inputs, part=part))
            self._check_shape(name, (outputs, inputs))
            return PackedMatrix(self._share(name))
        element, block, read = packing.element, packing.block, self._share if use == "table" else self._read
        name, scale = f"{module}.{packing.values_name}", f"{module}.{packing.scales_name}"
        per_entry = packing.values_dtype.itemsize * 8 // BITS[element]
        self._check_shape(name, (outputs, -(-inputs // per_entry)))
        stored_scale = self._check_dtype(scale, _ALLOWED_SCALES[packing.scale])
        self._check_shape(scale, (-(-outputs // block[0]), -(-inputs // block[1])))
        self._check_part(name, part, block)
        values = read(name, slices(part, (1, per_entry))).view(torch.uint8)
        scales = read(scale, slices(part, block)).view(_SCALE_DTYPES[stored_scale])
        scales = scales.float() if stored_scale == "F16" else scales
        if use != "table":
            if element == "e4m3" and (values.max() == 0xFF or values.view(torch.int8).max() == 0x7F):
                raise self._fault(name, "is damaged: it holds NaN")
            if not (scales.float().isfinite().all() if scales.is_floating_point() else scales.max() < 0xFF):
                raise self._fault(scale, "is damaged: it holds NaN or infinity")
        factor = self._scalar(f"{module}.{FACTOR_NAME}") if packing == NVFP4 else None
        return PackedMatrix(values, scales, element, block, factor)

    @functools.cached_property
    def quantisation(self) -> Quantisation:
        return self.parse_config(Quantisation, quantisation_section(self.config) or {"quant_method": None})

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
        for name, stored in sorted(self._stored.items()):
            digest.update(f"{name} {stored.dtype} {stored.shape}".encode())
            is_sampled = not whole and stored.shape and stored.shape[0] > _SAMPLED_ROWS
            for chunk in stored.end_rows(_SAMPLED_ROWS) if is_sampled else stored.chunks():
                digest.update(chunk)
        return digest.hexdigest()

    def _packing(self, module: str, use: Use) -> Packing | None:
        if (name := f"{module}.weight_packed") in self:
            if (packing := self.quantisation.compressed) is None:
                raise self._fault(name, "is packed, but config.json does not describe compressed-tensors")
            self._check_dtype(name, ("I32",) if packing.element == "int4" else ("U8",))
            return packing
        name = f"{module}.weight"
        if (element := _ELEMENTS.get(self._check_dtype(name, (*_FLOATS, *_ELEMENTS)))) is None:
            return None
        # Older ModelOpt checkpoints say nothing in config.json.
        if self.quantisation.quant_method == "modelopt" or f"{module}.{FACTOR_NAME}" in self:
            self._check_dtype(name, ("U8",))
            if (smoothing := f"{module}.pre_quant_scale") in self:
                raise self._fault(smoothing, "scales the inputs, which is not supported; use plain NVFP4")
            return NVFP4
        if (packing := self.quantisation.in_blocks(element, use)) is None:
            raise self._fault(name, "is FP8, but config.json has no quantization_config.weight_block_size")
        found = (end for end in _SCALES if f"{module}.{end}" in self)
        return packing._replace(scales_name=next(found, packing.scales_name))

    def _scalar(self, name: str) -> Tensor:
        return self.weight(name, *([1] if self.shape_of(name) == [1] else [])).float().reshape(())

    def _read(self, name: str, where: tuple[slice, ...] = ()) -> Tensor:
        if all(each == slice(None) for each in where):
            tensor: Tensor = self._files[name].get_tensor(name)
            return tensor
        stored = self._stored[name]
        return stored.map(_TORCH_DTYPES[stored.dtype])[where].clone(memory_format=torch.contiguous_format)

    def _share(self, name: str, where: tuple[slice, ...] = ()) -> Tensor:
        stored = self._stored[name]
        return shared_table(stored, _TORCH_DTYPES[stored.dtype])[where]

    def _header(self, name: str) -> Any:
        if name not in self._files:
            raise UserError(f"{self.folder} has no tensor {name}")
        return self._files[name].get_slice(name)

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if (found := self._header(name).get_shape()) != list(shape):
            raise self._fault(name, f"has shape {found}, but config.json implies {list(shape)}")

    def _check_part(self, name: str, part: Part, block: tuple[int, int]) -> None:
        for span, side in zip(part, block, strict=False):
            if span is not None and span.start % side:
                raise self._fault(
                    name,
                    f"is quantised in blocks of {side}, which shares of {len(span)} would cut; "
                    "lower tp, or for experts raise ep",
                )

    def _check_dtype(self, name: str, allowed: Collection[str]) -> str:
        found: str = self._header(name).get_dtype()
        if found not in allowed:
            raise self._fault(name, f"is {found}, which is not supported there; use {', '.join(allowed)}")
        return found

    def _fault(self, name: str, fault: str) -> UserError:
        return UserError(f"tensor {name} in {self.folder} {fault}")


def _require_finite(value: object, path: str) -> None:
    if isinstance(value, dict):
        for key, inner in value.items():
            _require_finite(inner, f"{path}.{key}")
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"Expected a finite number, got {value} - at `{path}`")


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
