"""A checkpoint that has only a config, and makes up each tensor that a model asks for.

So a model's constructor is the only list of its tensors.
"""

import zlib
from dataclasses import replace
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from pdserve_api.quantisation import Scheme
from pdserve_kernels.formats import PackedMatrix, quantise
from pdserve_worker.checkpoint.empty import EmptyCheckpoint, part_shape
from pdserve_worker.checkpoint.quantisation import Use, packing_of
from pdserve_worker.checkpoint.reader import Part, Typical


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
        assert part_shape(part, shape) == shape, "a random checkpoint is made by one rank"
        typical = typical or Typical()
        self.tensors[name] = self._draw(name, shape, typical).to(self._dtype(typical))
        return self.tensors[name]

    def integers(self, name: str, *shape: int, below: int) -> Tensor:
        # No value repeats within a row, as in a table of each token's experts.
        order = torch.rand(*shape[:-1], below, generator=self._generator(name)).argsort()
        self.tensors[name] = order[..., : shape[-1]].contiguous()
        return self.tensors[name]

    def _quantised(self, module: str, shape: tuple[int, int], use: Use, scheme: Scheme) -> PackedMatrix:
        weight = self._draw(f"{module}.weight", shape, Typical(spread=1.0 if use == "table" else None))
        packed = quantise(weight, scheme.element, scheme.block, scale=scheme.scale)
        assert packed.scales is not None
        scales = packed.scales
        if scheme.scale in ("e8m0", "float32"):
            # Random blocks would nearly all get one scale, which would hide a reader that mixes them up.
            shifts = torch.randint(-1, 2, scales.shape, generator=self._generator(f"{module}.scale"))
            scales = (scales + shifts).to(torch.uint8) if scheme.scale == "e8m0" else scales * 2.0**shifts
        packed = replace(packed, scales=scales, fp8_inputs=scheme.fp8_inputs)
        self.tensors |= published_tensors(module, packed, scheme)
        return packed

    def _mxfp4_parts(self, module: str, shape: tuple[int, int, int], own: range) -> tuple[Tensor, Tensor]:
        generator, exponent = self._generator(module), 123 - shape[2].bit_length() // 2
        values = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(exponent - 1, exponent + 2, shape, generator=generator, dtype=torch.uint8)
        self.tensors |= {f"{module}_blocks": values, f"{module}_scales": scales}
        return values, scales

    def _draw(self, name: str, shape: tuple[int, ...], typical: Typical) -> Tensor:
        spread = typical.spread or (shape[-1] ** -0.5 if len(shape) > 1 else 0.2)
        return typical.mean + spread * torch.randn(shape, generator=self._generator(name))

    def _generator(self, name: str) -> torch.Generator:
        return torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))


def published_tensors(module: str, packed: PackedMatrix, scheme: Scheme) -> dict[str, Tensor]:
    """Names and types a symmetric matrix's parts as a publisher stores them, outputs first."""
    packing = packing_of(scheme)
    assert packed.scales is not None and not (packing.transposed or scheme.zero_points or scheme.act_order)
    is_deepseeks = packing.scales[0] == "scale"
    stored = {
        packing.values: packed.values.view(packing.values_dtype),
        packing.scales[0]: packed.scales.view(torch.float8_e8m0fnu) if is_deepseeks else packed.scales,
    }
    # Published checkpoints have `input_scale` and `weight_shape`, though nothing here reads them.
    if packed.factor is not None:
        assert scheme.writer == "modelopt" and packing.factor
        stored |= {packing.factor: packed.factor[0].clone(), "input_scale": torch.tensor(1.0)}
    if scheme.in_words:
        stored["weight_shape"] = torch.tensor([packed.outputs, packed.inputs], dtype=torch.int32)
    return {f"{module}.{name}": tensor for name, tensor in stored.items()}
