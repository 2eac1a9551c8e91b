"""A checkpoint that has only a config, so that a model can be built without its weights."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_api.quantisation import Scheme
from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.formats.elements import BITS
from pdserve_kernels.formats.matrices import SCALE_DTYPES
from pdserve_worker.checkpoint.quantisation import Use, packing_of, published
from pdserve_worker.checkpoint.reader import Checkpoint, Part, Typical, spans

_MOST_TENSORS = 10_000
_MOST_VALUES = 2**37


class EmptyCheckpoint(Checkpoint):
    """Gives tensors on the meta device. `origin` says in messages where the config came from."""

    def __init__(self, config: dict[str, Any], origin: str = "") -> None:
        self.folder = Path(origin)
        self.config = config
        self._stored = {}
        self._requests = 0
        self.tensor_fingerprint = ""

    def tokenizer(self) -> Tokenizer | None:
        return None

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._empty(shape, torch.int64)

    def weight(self, name: str, *shape: int, typical: Typical | None = None, part: Part = ()) -> Tensor:
        return self._empty(part_shape(part, shape), self._dtype(typical or Typical()))

    def integers(self, name: str, *shape: int, below: int) -> Tensor:
        return self._empty(shape, torch.int64)

    def packed(self, module: str, outputs: int, inputs: int, use: Use, part: Part = ()) -> PackedMatrix:
        rows, columns = spans(part, outputs, inputs)
        if (scheme := published(self.quantisation, module, use)) is None:
            typical = Typical(spread=1.0 if use == "table" else None)
            return PackedMatrix(self.weight(f"{module}.weight", len(rows), len(columns), typical=typical))
        self._check_share(f"{module}.{packing_of(scheme).values}", scheme, columns)
        block = scheme.block[0] or 1, scheme.block[1] or inputs
        return self._quantised(module, (outputs, inputs), use, scheme._replace(block=block)).part(
            rows, columns
        )

    def _quantised(self, module: str, shape: tuple[int, int], use: Use, scheme: Scheme) -> PackedMatrix:
        values = self._empty((shape[0], shape[1] * BITS[scheme.element] // 8), torch.uint8)
        blocks = [-(-size // side) for size, side in zip(shape, scheme.block, strict=True)]
        scales = self._empty(blocks, SCALE_DTYPES[scheme.scale])
        return PackedMatrix(
            values,
            scales,
            scheme.element,
            scheme.block,
            values.new_empty(shape[0], dtype=torch.float32) if scheme.scale == "e4m3" else None,
            values.new_empty(blocks) if scheme.zero_points else None,
            values.new_empty(shape[1], dtype=torch.int32) if scheme.act_order else None,
            scheme.fp8_inputs,
        )

    def _mxfp4_parts(self, module: str, shape: tuple[int, int, int], own: range) -> tuple[Tensor, Tensor]:
        shape = (len(own), *shape[1:])
        return self._empty((*shape, 16), torch.uint8), self._empty(shape, torch.uint8)

    def _empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self._requests += 1
        if self._requests > _MOST_TENSORS or math.prod(shape) > _MOST_VALUES:
            raise UserError(
                f"{self.folder / 'config.json'} is not supported: it implies over {_MOST_TENSORS:,} tensors "
                f"beside experts, or one of over {_MOST_VALUES:,} values"
            )
        return torch.empty(shape, dtype=dtype, device="meta")

    def _dtype(self, typical: Typical) -> torch.dtype:
        stated = self.config.get("dtype") or self.config.get("torch_dtype")
        return torch.float32 if typical.is_float32 or stated == "float32" else torch.bfloat16


def part_shape(part: Part, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size if span is None else len(span) for size, span in itertools.zip_longest(shape, part))
