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
from pdserve_api.families import architecture_of
from pdserve_api.hub import read_json
from pdserve_api.quantisation import Quantisation, Scheme, read_quantisation
from pdserve_kernels.formats import MXFP4_BLOCK, PackedMatrix
from pdserve_kernels.formats.elements import BITS
from pdserve_worker.checkpoint.fingerprint import Digests, first_release_fingerprint
from pdserve_worker.checkpoint.quantisation import VALUES_NAMES, Use
from pdserve_worker.checkpoint.quantised_matrices import QuantisedMatrix
from pdserve_worker.checkpoint.shared_tables import shared_table
from pdserve_worker.checkpoint.stored_tensors import StoredTensor
from pdserve_worker.checkpoint.tokenizer import load_tokenizer
from pdserve_worker.checkpoint.upload import Uploader
from pdserve_worker.checkpoint.weight_files import WeightFiles
from pdserve_worker.distributed.group import ALONE, Group
from pdserve_worker.system.cores import usable_cores

Config = TypeVar("Config")

_MAX_THREADS = 8
_NARROWEST_BLOCK = 16  # that a rank's share of the inputs may cut a block down to
_PARAMETERS = tuple(f".{end}" for end in (*VALUES_NAMES, "bias"))
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_CODES = ("F8_E4M3", "I8", "U8")
_INTEGERS = {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16}
_TORCH_DTYPES = _FLOATS | _INTEGERS | {"BOOL": torch.bool} | dict.fromkeys((*_CODES, "F8_E8M0"), torch.uint8)


class Typical(NamedTuple):
    """The distribution from which a random checkpoint draws a weight."""

    mean: float = 0.0
    spread: float | None = None  # by default, what keeps a product's variance at one
    is_float32: bool = False


# The rows, and then the columns, that one rank reads of a tensor. None or nothing stands for all.
Part = tuple[range | None, ...]


def slices(part: Part) -> tuple[slice, ...]:
    return tuple(slice(None) if span is None else slice(span.start, span.stop) for span in part)


def spans(part: Part, outputs: int, inputs: int) -> tuple[range, range]:
    rows, columns, *_ = *part, None, None
    return range(outputs) if rows is None else rows, range(inputs) if columns is None else columns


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

    @property
    def size(self) -> int:
        """The bytes of all its tensors."""
        return sum(each.size for each in self._stored.values())

    def shape_of(self, name: str) -> list[int] | None:
        """Returns None if the tensor is absent, as every invented one is."""
        return self._stored[name].shape if name in self else None

    def dtype_of(self, name: str) -> str:
        return self._header(name).dtype

    def values_name(self, module: str) -> str | None:
        """The tensor with a module's weight, or with its codes."""
        return next((name for end in reversed(VALUES_NAMES) if (name := f"{module}.{end}") in self), None)

    def is_quantised(self, module: str) -> bool:
        name = self.values_name(module)
        return name is not None and (not name.endswith(".weight") or self.dtype_of(name) in _CODES)

    def are_equal(self, first: str, second: str) -> bool:
        return self._header(first).equals(self._header(second))

    def refuse_unused(self, prefix: str) -> None:
        """Refuses a parameter under `prefix` that has not been read, but no expert or bias of zeros."""
        for name in self._stored:
            if name.startswith(prefix) and name.endswith(_PARAMETERS) and ".experts." not in name:
                self._refuse_if_unused(name)

    def refuse_unused_biases(self) -> None:
        """Refuses a bias beside a weight that has been read. A router's bias only sways its choice."""
        for name in self._stored:
            module, _, kind = name.rpartition(".")
            is_used = kind == "bias" and self.values_name(module) in self._used
            if is_used and not module.endswith(".gate"):
                self._refuse_if_unused(name)

    @property
    def text_config(self) -> object:
        """The text model's section, which some configs nest, under the whole model's `model_type`."""
        section = self.config.get("text_config", self.config)
        return (
            section | {"model_type": architecture_of(self.config)} if isinstance(section, dict) else section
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
            raise self.fault(name, "is damaged: it holds NaN or infinity")
        return tensor.float() if tensor.dtype == torch.float16 else tensor

    def integers(self, name: str, *shape: int, below: int) -> Tensor:
        self._check_dtype(name, _INTEGERS)
        tensor = self.tensor(name, *shape)
        if tensor.min() < 0 or tensor.max() >= below:
            raise self.fault(name, f"is damaged: its values must be from 0 to {below - 1}")
        return tensor

    def packed(self, module: str, outputs: int, inputs: int, use: Use, part: Part = ()) -> PackedMatrix:
        """A module's weight and scales, in the format that their names and dtypes show.

        A table is in shared memory. Its values are not checked, since every rank would read them all.
        """
        if self.is_quantised(module):
            name, (rows, columns) = str(self.values_name(module)), spans(part, outputs, inputs)
            matrix = QuantisedMatrix(self, module, name, (outputs, inputs), use)
            self._check_share(name, matrix.scheme, columns)
            return matrix.read(rows, columns)
        name = f"{module}.weight"
        if use != "table":
            return PackedMatrix(self.weight(name, outputs, inputs, part=part))
        return PackedMatrix(self.raw(name, _FLOATS, (outputs, inputs), (), shared=True))

    def raw(
        self,
        name: str,
        dtypes: Collection[str],
        shape: tuple[int, ...],
        where: tuple[slice, ...],
        shared: bool,
    ) -> Tensor:
        """Part of a tensor, with unchecked values. Every dtype of one byte comes as uint8."""
        self._check_dtype(name, dtypes)
        self._check_shape(name, shape)
        return self._share(name, where) if shared else self._read(name, where)

    def mxfp4_stack(self, module: str, count: int, outputs: int, inputs: int, own: range) -> PackedMatrix:
        """Some of the experts that gpt-oss stores together, as `MODULE_blocks` and `MODULE_scales`."""
        blocks, left_over = divmod(inputs, MXFP4_BLOCK[1])
        if left_over:
            raise self.fault(f"{module}_blocks", f"cannot hold {inputs} inputs in blocks of {MXFP4_BLOCK[1]}")
        values, scales = self._mxfp4_parts(module, (count, outputs, blocks), own)
        return PackedMatrix(values.flatten(2), scales, "e2m1", MXFP4_BLOCK)

    def _mxfp4_parts(self, module: str, shape: tuple[int, int, int], own: range) -> tuple[Tensor, Tensor]:
        names = f"{module}_blocks", f"{module}_scales"
        for name, expected in zip(names, ((*shape, 16), shape), strict=True):
            self._check_dtype(name, ("U8",))
            self._check_shape(name, expected)
        values, scales = (self._read(name, slices((own,))) for name in names)
        if scales.max() == 0xFF:
            raise self.fault(names[1], "is damaged: it holds NaN")
        return values, scales

    @functools.cached_property
    def quantisation(self) -> Quantisation:
        return read_quantisation(self.config, self.folder)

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
            raise self.fault(name, "has no place in the model that config.json describes")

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
        part = torch.empty(*map(len, spans), *stored.shape[len(spans) :], dtype=dtype)
        stored.read_part(where, part)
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
            raise self.fault(name, f"has shape {found}, but config.json implies {list(shape)}")
        self._used.add(name)

    def _check_share(self, name: str, scheme: Scheme, columns: range) -> None:
        side = scheme.block[1]
        is_cut = side and columns.start % side and not scheme.act_order
        cuts_a_byte = len(columns) * BITS[scheme.element] % 8
        if cuts_a_byte or (is_cut and math.gcd(columns.start, len(columns), side) % _NARROWEST_BLOCK):
            raise self.fault(
                name,
                f"is quantised in blocks of {side or 'whole rows'}, which shares of {len(columns)} "
                "would cut; lower tp, or for experts raise ep",
            )

    def _check_dtype(self, name: str, allowed: Collection[str]) -> str:
        found = self._header(name).dtype
        if found not in allowed:
            raise self.fault(name, f"is {found}, which is not supported there; use {', '.join(allowed)}")
        return found

    def fault(self, name: str, fault: str) -> UserError:
        return UserError(f"tensor {name} in {self.folder} {fault}")


def _require_finite(value: object, path: str) -> None:
    if isinstance(value, dict):
        for key, inner in value.items():
            _require_finite(inner, f"{path}.{key}")
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"Expected a finite number, got {value} - at `{path}`")
