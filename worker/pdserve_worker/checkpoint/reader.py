"""Reads a folder of safetensors, one tensor at a time."""

import functools
import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
import torch
import xxhash
from tokenizers import Tokenizer
from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_api.hub import read_json
from pdserve_api.quantisation import quantisation_section
from pdserve_kernels.formats import MXFP4_BLOCK, PackedMatrix
from pdserve_kernels.formats.elements import BITS, Element
from pdserve_kernels.formats.matrices import Scale
from pdserve_worker.checkpoint.fingerprint import Digests, first_release_fingerprint
from pdserve_worker.checkpoint.quantisation import FACTOR_NAME, NVFP4, Packing, Quantisation, Use
from pdserve_worker.checkpoint.shared_tables import shared_table
from pdserve_worker.checkpoint.stored_tensors import StoredTensor
from pdserve_worker.checkpoint.tokenizer import load_tokenizer
from pdserve_worker.checkpoint.upload import Uploader
from pdserve_worker.checkpoint.weight_files import WeightFiles
from pdserve_worker.distributed.group import ALONE, Group
from pdserve_worker.system.cores import usable_cores

Config = TypeVar("Config")

_MAX_THREADS = 8
_SCALES = ("scale", "weight_scale_inv")  # DeepSeek's name, and transformers'
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_ELEMENTS: dict[str, Element] = {"F8_E4M3": "e4m3", "I8": "e2m1", "U8": "e2m1"}
_INTEGERS = {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16}
_TORCH_DTYPES = (
    _FLOATS | _INTEGERS | {"BOOL": torch.bool} | dict.fromkeys((*_ELEMENTS, "F8_E8M0"), torch.uint8)
)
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
    """Reads a folder's config and tensors, and checks each against what the model expects.

    With a `gpu`, weights and their scales are read straight to it, and checked there.
    """

    def __init__(self, folder: Path, ranks_per_node: int = 1, gpu: torch.device | None = None) -> None:
        self.folder = folder
        self.config = read_json(folder / "config.json")
        self._files = WeightFiles(folder, self.config)
        self._stored = self._files.tensors
        threads = max(1, min(_MAX_THREADS, usable_cores() // ranks_per_node)) if gpu else 1
        self._digests = Digests(self._stored, ranks_per_node, threads)
        self._uploader = Uploader(gpu, threads) if gpu else None
        self._used: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def shape_of(self, name: str) -> list[int] | None:
        """Returns None if the tensor is absent, as every invented one is."""
        return self._stored[name].shape if name in self else None

    def are_equal(self, first: str, second: str) -> bool:
        return self._header(first).equals(self._header(second))

    def refuse_unused(self, prefix: str) -> None:
        """Refuses a parameter under `prefix` that has not been read, but no expert or bias of zeros."""
        for name in self._stored:
            if name.startswith(prefix) and name.endswith((".weight", ".bias")) and ".experts." not in name:
                self._refuse_if_unused(name)

    def refuse_unused_biases(self) -> None:
        """Refuses a bias beside a weight that has been read. A router's bias only sways its choice."""
        for name in self._stored:
            module, _, kind = name.rpartition(".")
            is_used = f"{module}.weight" in self._used or f"{module}.weight_packed" in self._used
            if kind == "bias" and is_used and not module.endswith(".gate"):
                self._refuse_if_unused(name)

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
        self._check_dtype(name, _TORCH_DTYPES)
        self._check_shape(name, shape)
        return self._read(name).cpu()

    def weight(self, name: str, *shape: int, typical: Typical | None = None, part: Part = ()) -> Tensor:
        """Unquantised and finite, in float32 or bfloat16."""
        self._check_dtype(name, _FLOATS)
        self._check_shape(name, shape)
        tensor = self._read(name, slices(part))
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise self._fault(name, "is damaged: it holds NaN or infinity")
        return tensor.float() if tensor.dtype == torch.float16 else tensor

    def integers(self, name: str, *shape: int, below: int) -> Tensor:
        self._check_dtype(name, _INTEGERS)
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
        factor = self._scalar(f"{module}.{FACTOR_NAME}").to(values.device) if packing == NVFP4 else None
        return PackedMatrix(values, scales, element, block, factor)

    def mxfp4_stack(self, module: str, count: int, outputs: int, inputs: int, own: range) -> PackedMatrix:
        """Some of the experts that gpt-oss stores together, as `MODULE_blocks` and `MODULE_scales`."""
        blocks, left_over = divmod(inputs, MXFP4_BLOCK[1])
        if left_over:
            raise self._fault(
                f"{module}_blocks", f"cannot hold {inputs} inputs in blocks of {MXFP4_BLOCK[1]}"
            )
        values, scales = self._mxfp4_parts(module, (count, outputs, blocks), own)
        return PackedMatrix(values.flatten(2), scales, "e2m1", MXFP4_BLOCK)

    def _mxfp4_parts(self, module: str, shape: tuple[int, int, int], own: range) -> tuple[Tensor, Tensor]:
        names = f"{module}_blocks", f"{module}_scales"
        for name, expected in zip(names, ((*shape, 16), shape), strict=True):
            self._check_dtype(name, ("U8",))
            self._check_shape(name, expected)
        values, scales = (self._read(name, slices((own,))) for name in names)
        if scales.max() == 0xFF:
            raise self._fault(names[1], "is damaged: it holds NaN")
        return values, scales

    @functools.cached_property
    def quantisation(self) -> Quantisation:
        return self.parse_config(Quantisation, quantisation_section(self.config) or {"quant_method": None})

    def fingerprint(self) -> str:
        """Identifies config and tensors together."""
        return self._with_config(self.tensor_fingerprint)

    def is_identified_by(self, recorded: object) -> bool:
        """Returns whether `fingerprint` gives this value, in this release or an earlier one."""
        return recorded == self.fingerprint() or recorded == self.first_release_fingerprint()

    def first_release_fingerprint(self) -> str:
        return self._with_config(first_release_fingerprint(self._stored))

    def _with_config(self, tensor_fingerprint: str) -> str:
        described = json.dumps([self.config, tensor_fingerprint], sort_keys=True)
        return xxhash.xxh3_128_hexdigest(described.encode())

    @functools.cached_property
    def tensor_fingerprint(self) -> str:
        """Identifies every byte of the tensors. It costs least once they have been read."""
        return self.hash_tensors(ALONE)

    def hash_tensors(self, world: Group) -> str:
        """Takes `tensor_fingerprint` together with the other ranks of `world`, which must all call it."""
        self.tensor_fingerprint = self._digests.finish(world)
        self.check_unchanged()
        return self.tensor_fingerprint

    def has_fingerprint(self, recorded: str) -> bool:
        """Returns whether this release, or an earlier one, gives the tensors this fingerprint."""
        return recorded == self.tensor_fingerprint or recorded == first_release_fingerprint(self._stored)

    def check_unchanged(self) -> None:
        """Refuses files that have changed since they were opened. What has been read is a copy."""
        self._files.check_unchanged()

    def _refuse_if_unused(self, name: str) -> None:
        if name in self._used:
            return
        if not name.endswith(".bias") or self.weight(name, *self._stored[name].shape).any():
            raise self._fault(name, "has no place in the model that config.json describes")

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
        stored = self._stored[name]
        dtype, spans = (
            _TORCH_DTYPES[stored.dtype],
            [range(n)[s] for n, s in zip(stored.shape, where, strict=False)],
        )
        cuts = [(span, size) for span, size in zip(spans, stored.shape, strict=False) if len(span) < size]
        if not cuts and self._uploader:
            self._digests.hash_meanwhile(name)
            return self._uploader.read(stored).view(dtype).view(stored.shape)
        if not cuts:
            return self._digests.read(name).view(dtype).view(stored.shape)
        span, size = cuts[0]
        share = max(len(span), 1)
        self._digests.note_part(name, span.start // share, -(-size // share))
        if self._uploader and len(cuts) == 1 and 0 < len(spans[0]) < stored.shape[0]:
            rows = stored.rows(spans[0])
            return self._uploader.read(rows).view(dtype).view(rows.shape)
        part = stored.map(dtype)[where].clone(memory_format=torch.contiguous_format)
        return part.to(self._uploader.device) if self._uploader else part

    def _share(self, name: str, where: tuple[slice, ...] = ()) -> Tensor:
        stored = self._stored[name]
        return shared_table(stored, _TORCH_DTYPES[stored.dtype], self._digests.chunks(name))[where]

    def _header(self, name: str) -> StoredTensor:
        if name not in self._stored:
            raise UserError(f"{self.folder} has no tensor {name}")
        return self._stored[name]

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if (found := self._header(name).shape) != list(shape):
            raise self._fault(name, f"has shape {found}, but config.json implies {list(shape)}")
        self._used.add(name)

    def _check_part(self, name: str, part: Part, block: tuple[int, int]) -> None:
        for span, side in zip(part, block, strict=False):
            if span is not None and span.start % side:
                raise self._fault(
                    name,
                    f"is quantised in blocks of {side}, which shares of {len(span)} would cut; "
                    "lower tp, or for experts raise ep",
                )

    def _check_dtype(self, name: str, allowed: Collection[str]) -> str:
        found = self._header(name).dtype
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
