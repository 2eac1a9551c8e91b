"""Holds one rank's share of the loaded LoRA adapters, in one buffer whose address graphs can record."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_api.peft import WEIGHTS_FILE, Adapter, Module, Stored, other_base_error
from pdserve_kernels.interface import Ops
from pdserve_kernels.interface.adapters import ADAPTER_SLOTS, ALIGNMENT, Field, LowRank
from pdserve_worker.models.layers.adaptable import Projection
from pdserve_worker.models.layers.stack import Transformer
from pdserve_worker.runner.shapes import round_up

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_MOVED_AT_ONCE = 1 << 23  # values


class Staged(NamedTuple):
    """An adapter on the host, laid out as in the buffer."""

    values: Tensor
    entries: Tensor  # [parts of all matrices, len(Field)], with offsets from the start of `values`


class AdapterBank:
    """`check` and `stage` may run on any thread. The others run on the engine's, between steps."""

    def __init__(self, model: object, ops: Ops, memory_mib: int) -> None:
        """It takes the memory only with the first adapter."""
        self._layers = model.adaptable if isinstance(model, Transformer) else {}
        self._layer_count = model.layer_count if isinstance(model, Transformer) else 0
        self._parts = [
            (layer, part) for layer, own in self._layers.items() for matrix in own for part in matrix.parts
        ]
        self._device, self._dtype = ops.device, ops.activation_dtype
        self._capacity = (memory_mib << 20) // self._dtype.itemsize
        self._spans: dict[int, range] = {}  # by slot, in the buffer's order
        self._values = self._index = torch.empty(0)

    def check(self, adapter: Adapter) -> None:
        """Refuses an adapter that does not suit the model."""
        own = {(layer, part.name): part for layer, part in self._parts}
        for module in adapter.modules:
            if module.layer >= self._layer_count:
                raise other_base_error(f"it has {module}, and the model has {self._layer_count} layers")
            if module.layer not in self._layers:  # another pipeline stage has it
                continue
            if (part := own.get((module.layer, module.name))) is None:
                raise UserError(f"it adapts {module}, which this model lacks or cannot adapt")
            if (module.outputs, module.inputs) != (part.outputs, part.inputs):
                sizes = (
                    f"{module.outputs} x {module.inputs}, and the model's is {part.outputs} x {part.inputs}"
                )
                raise other_base_error(f"its {module} is {sizes}")

    def stage(self, adapter: Adapter) -> Staged:
        self.check(adapter)
        self._require_room(size := self._size(adapter))
        values = torch.zeros(size, dtype=self._dtype)
        entries, offset = torch.zeros(len(self._parts), len(Field), dtype=torch.int64), 0
        with (path := adapter.folder / WEIGHTS_FILE).open("rb") as file:
            for number, module, part in self._shares(adapter):
                down = _read(file, path, module.down)[:, part.columns.start : part.columns.stop]
                up = _read(file, path, module.up)[torch.tensor(part.rows)].T * module.scale
                entries[number, Field.RANK] = module.rank
                for field, matrix in ((Field.DOWN, down), (Field.UP, up)):
                    entries[number, field] = offset
                    if not values[offset:][: matrix.numel()].copy_(matrix.flatten()).isfinite().all():
                        raise UserError(f"its {module} has values that are not finite")
                    offset += round_up(matrix.numel(), ALIGNMENT)
        return Staged(values, entries)

    def place(self, slot: int, staged: Staged) -> None:
        self._require_room(size := len(staged.values))
        if not len(self._values):
            self._allocate()
        if self._end + size > self._capacity:
            self._close_gaps()
        span = self._spans[slot] = range(self._end, self._end + size)
        self._values[span.start : span.stop] = staged.values
        self._index[:, slot] = staged.entries
        self._index[:, slot, Field.DOWN :] += span.start

    def drop(self, slot: int) -> None:
        if self._spans.pop(slot, None) is not None:
            self._index[:, slot] = 0

    @property
    def _end(self) -> int:
        return max((span.stop for span in self._spans.values()), default=0)

    def _shares(self, adapter: Adapter) -> Iterator[tuple[int, Module, Projection]]:
        modules = {(module.layer, module.name): module for module in adapter.modules}
        for number, (layer, part) in enumerate(self._parts):
            if module := modules.get((layer, part.name)):
                yield number, module, part

    def _size(self, adapter: Adapter) -> int:
        return sum(
            round_up(module.rank * len(each), ALIGNMENT)
            for _, module, part in self._shares(adapter)
            for each in (part.rows, part.columns)
        )

    def _require_room(self, size: int) -> None:
        if size > (free := self._capacity - sum(map(len, list(self._spans.values())))):
            needed, left, total = (
                each * self._dtype.itemsize / 2**20 for each in (size, free, self._capacity)
            )
            raise UserError(
                f"it needs {needed:,.1f} MiB on each rank, and {left:,.1f} of {total:,.0f} MiB are free; "
                "raise model.adapterMemory, or remove another adapter"
            )

    def _allocate(self) -> None:
        try:
            index = torch.zeros(len(self._parts), ADAPTER_SLOTS, len(Field), dtype=torch.int64)
            self._index = index.to(self._device)
            self._values = torch.empty(self._capacity, dtype=self._dtype, device=self._device)
        except RuntimeError:  # a CPU's allocator raises no narrower class
            raise UserError(
                "there is no room for model.adapterMemory beside the cache; lower it, or kvCacheTokens"
            ) from None
        matrices = [matrix for own in self._layers.values() for matrix in own]
        indices = self._index.split_with_sizes([len(matrix.parts) for matrix in matrices])
        for matrix, index in zip(matrices, indices, strict=True):
            matrix.low_rank = LowRank(self._values, index, tuple(len(part.rows) for part in matrix.parts))

    def _close_gaps(self) -> None:
        end = 0
        for slot, span in list(self._spans.items()):
            if gap := span.start - end:
                for start in span[::_MOVED_AT_ONCE]:
                    piece = self._values[start : min(start + _MOVED_AT_ONCE, span.stop)].clone()
                    self._values[start - gap :][: len(piece)] = piece
                self._index[:, slot, Field.DOWN :] -= gap
            self._spans[slot] = range(end, end := end + len(span))


def _read(file: BinaryIO, path: Path, stored: Stored) -> Tensor:
    """It maps nothing, since a file that is rewritten meanwhile would then kill the worker."""
    dtype = _DTYPES[stored.dtype]
    file.seek(stored.start)
    if len(data := bytearray(file.read(size := math.prod(stored.shape) * dtype.itemsize))) < size:
        raise UserError(f"{path} is cut short")
    return torch.frombuffer(data, dtype=dtype).view(stored.shape).float()
