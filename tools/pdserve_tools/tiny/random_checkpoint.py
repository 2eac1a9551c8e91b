"""A checkpoint that has only a config, and makes up each tensor that a model asks for.

So a model's constructor is the only list of its tensors.
"""

import itertools
import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_kernels.formats import PackedMatrix, quantise
from pdserve_kernels.formats.elements import BITS
from pdserve_kernels.formats.matrices import SCALE_DTYPES
from pdserve_worker.checkpoint.quantisation import FACTOR_NAME, NVFP4, Packing, Use
from pdserve_worker.checkpoint.reader import Checkpoint, Part, Typical

_MOST_TENSORS = 10_000
_MOST_VALUES = 2**37


class EmptyCheckpoint(Checkpoint):
    """Gives tensors on the meta device. `origin` says in messages where the config came from."""

    def __init__(self, config: dict[str, Any], origin: str = "") -> None:
        self.folder = Path(origin)
        self.config = config
        self._files = {}
        self._requests = 0
        self.tensor_fingerprint = ""

    def tokenizer(self) -> Tokenizer | None:
        return None

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._empty(shape, torch.int64)

    def weight(self, name: str, *shape: int, typical: Typical | None = None, part: Part = ()) -> Tensor:
        return self._empty(_shape_of(part, shape), self._dtype(typical or Typical()))

    def integers(self, name: str, *shape: int, below: int) -> Tensor:
        return self._empty(shape, torch.int64)

    def packed(self, module: str, outputs: int, inputs: int, use: Use, part: Part = ()) -> PackedMatrix:
        outputs, inputs = _shape_of(part, (outputs, inputs))
        try:
            packing = self.quantisation.published(module, use)
        except ValueError as error:
            raise UserError(f"{self.folder / 'config.json'} {error}") from None
        if packing is None:
            typical = Typical(spread=1.0 if use == "table" else None)
            return PackedMatrix(self.weight(f"{module}.weight", outputs, inputs, typical=typical))
        self._check_part(f"{module}.{packing.values_name}", part, packing.block)
        return self._quantised(module, (outputs, inputs), use, packing)

    def _quantised(self, module: str, shape: tuple[int, int], use: Use, packing: Packing) -> PackedMatrix:
        values = self._empty((shape[0], shape[1] * BITS[packing.element] // 8), torch.uint8)
        blocks = [-(-size // side) for size, side in zip(shape, packing.block, strict=True)]
        scales = self._empty(blocks, SCALE_DTYPES[packing.scale])
        factor = self._empty((), torch.float32) if packing == NVFP4 else None
        return PackedMatrix(values, scales, packing.element, packing.block, factor)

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


class RandomCheckpoint(EmptyCheckpoint):
    """Keeps what it made up in `tensors`, as a publisher would store it. Each depends on seed and name."""

    def __init__(self, config: dict[str, Any], tokenizer: Tokenizer | None, seed: int) -> None:
        super().__init__(config)
        self.tensors: dict[str, Tensor] = {}
        self._tokenizer = tokenizer
        self._seed = seed

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def weight(self, name: str, *shape: int, typical: Typical | None = None, part: Part = ()) -> Tensor:
        assert _shape_of(part, shape) == shape, "a random checkpoint is made by one rank"
        typical = typical or Typical()
        self.tensors[name] = self._draw(name, shape, typical).to(self._dtype(typical))
        return self.tensors[name]

    def integers(self, name: str, *shape: int, below: int) -> Tensor:
        # No value repeats within a row, as in a table of each token's experts.
        order = torch.rand(*shape[:-1], below, generator=self._generator(name)).argsort()
        self.tensors[name] = order[..., : shape[-1]].contiguous()
        return self.tensors[name]

    def _quantised(self, module: str, shape: tuple[int, int], use: Use, packing: Packing) -> PackedMatrix:
        weight = self._draw(f"{module}.weight", shape, Typical(spread=1.0 if use == "table" else None))
        packed = quantise(weight, packing.element, packing.block, scale=packing.scale)
        assert packed.scales is not None
        scales = packed.scales
        if packing.scale in ("e8m0", "float32"):
            # Random blocks would nearly all get one scale, which would hide a reader that mixes them up.
            shifts = torch.randint(-1, 2, scales.shape, generator=self._generator(f"{module}.scale"))
            scales = (scales + shifts).to(torch.uint8) if packing.scale == "e8m0" else scales * 2.0**shifts
        packed = replace(packed, scales=scales)
        self.tensors |= published_tensors(module, packed, packing)
        return packed

    def _draw(self, name: str, shape: tuple[int, ...], typical: Typical) -> Tensor:
        spread = typical.spread or (shape[-1] ** -0.5 if len(shape) > 1 else 0.2)
        return typical.mean + spread * torch.randn(shape, generator=self._generator(name))

    def _generator(self, name: str) -> torch.Generator:
        return torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))


def published_tensors(module: str, packed: PackedMatrix, packing: Packing) -> dict[str, Tensor]:
    """Names and types a quantised matrix's parts as a publisher stores them."""
    assert packed.scales is not None
    is_deepseeks = packing.scales_name == "scale"
    stored = {
        packing.values_name: packed.values.view(packing.values_dtype),
        packing.scales_name: packed.scales.view(torch.float8_e8m0fnu) if is_deepseeks else packed.scales,
    }
    # Published checkpoints have `input_scale` and `weight_shape`, though nothing here reads them.
    if packed.factor is not None:
        stored |= {FACTOR_NAME: packed.factor, "input_scale": torch.tensor(1.0)}
    if packing.element == "int4":
        stored["weight_shape"] = torch.tensor([packed.outputs, packed.inputs], dtype=torch.int32)
    return {f"{module}.{name}": tensor for name, tensor in stored.items()}


def _shape_of(part: Part, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size if span is None else len(span) for size, span in itertools.zip_longest(shape, part))
