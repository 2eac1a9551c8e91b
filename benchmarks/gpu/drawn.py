"""Draws a checkpoint's tensors on a device as a model asks for them, and keeps none."""

import functools
import math
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pdserve_api.quantisation import Scheme
from pdserve_kernels.formats import MXFP4_BLOCK, PackedMatrix, elements
from pdserve_kernels.formats.elements import BITS, LARGEST, Element
from pdserve_kernels.formats.matrices import SCALE_DTYPES
from pdserve_tools.tiny.random_checkpoint import published_tensors
from pdserve_worker.checkpoint.empty import EmptyCheckpoint
from pdserve_worker.checkpoint.quantisation import Use
from pdserve_worker.checkpoint.reader import Part, Typical

_EMBEDDINGS = ("embed.weight", "embed_tokens.weight")
_WORDS = 2**18
_JITTER_RMS = 1.18  # of 2 ** uniform(-1, 1): 1.16, or about 1.21 once rounded to a power of two
_TYPICAL_NVFP4_SCALE = 64.0

# Takes a matrix's or tensor's name, its number of values, and what a publisher would store for it.
Sink = Callable[[str, int, dict[str, Tensor]], None]


class DrawnCheckpoint(EmptyCheckpoint):
    """Draws random weights.

    Each product keeps its input's variance. A tensor depends on seed, name and kind of device.
    """

    def __init__(
        self, config: dict[str, Any], device: torch.device, sink: Sink, *, origin: str = "", seed: int = 0
    ) -> None:
        super().__init__(config, origin)
        self._device = device
        self._sink = sink
        self._seed = seed
        self._generator = torch.Generator(device)

    def weight(self, name: str, *shape: int, typical: Typical | None = None, part: Part = ()) -> Tensor:
        assert all(span is None or len(span) == size for span, size in zip(part, shape, strict=False))
        typical = typical or Typical()
        tensor = torch.empty(shape, device=self._device, dtype=self._dtype(typical))
        tensor.normal_(typical.mean, self._spread(name, shape, typical), generator=self._seeded(name))
        self._sink(name, tensor.numel(), {name: tensor})
        return tensor

    def integers(self, name: str, *shape: int, below: int) -> Tensor:
        # No value repeats within a row, as in a table of each token's experts.
        keys = torch.rand(*shape[:-1], below, device=self._device, generator=self._seeded(name))
        table = keys.topk(shape[-1]).indices.contiguous()
        self._sink(name, 0, {name: table})
        return table

    def _quantised(self, module: str, shape: tuple[int, int], use: Use, scheme: Scheme) -> PackedMatrix:
        packed = self._draw_codes(module, shape, use, scheme)
        self._sink(module, math.prod(shape), published_tensors(module, packed, scheme))
        return packed.to(torch.device("cpu")) if use == "table" else packed

    def _mxfp4_parts(self, module: str, shape: tuple[int, int, int], own: range) -> tuple[Tensor, Tensor]:
        size = shape[0] * shape[1], shape[2] * MXFP4_BLOCK[1]
        packed = self._draw_codes(module, size, "expert", Scheme("fp8", "e2m1", MXFP4_BLOCK, "e8m0"))
        assert packed.scales is not None
        values, scales = packed.values.view(*shape, -1), packed.scales.view(shape)
        self._sink(module, math.prod(size), {f"{module}_blocks": values, f"{module}_scales": scales})
        return values, scales

    def _draw_codes(self, module: str, shape: tuple[int, int], use: Use, scheme: Scheme) -> PackedMatrix:
        """Draws the codes themselves, eight bytes at a time, which is far quicker than quantising."""
        generator, device = self._seeded(module), self._device
        words, rms = _normal_codes(scheme.element, device)
        size = math.prod(shape) * BITS[scheme.element] // 8
        picks = torch.randint(_WORDS, (-(-size // 8),), device=device, dtype=torch.int32, generator=generator)
        values = words.index_select(0, picks).view(torch.uint8)[:size].view(shape[0], -1)

        scale, factor = (1.0 if use == "table" else shape[1] ** -0.5) / rms / _JITTER_RMS, None
        if scheme.scale == "e4m3":
            scale, factor = (
                _TYPICAL_NVFP4_SCALE,
                torch.full(shape[:1], scale / _TYPICAL_NVFP4_SCALE, device=device),
            )
        # Blocks with one scale would hide a reader that mixes them up.
        blocks = [-(-length // side) for length, side in zip(shape, scheme.block, strict=True)]
        powers = torch.empty(blocks, device=device)
        powers.uniform_(math.log2(scale) - 1, math.log2(scale) + 1, generator=generator)
        scales = powers.round_().add_(127) if scheme.scale == "e8m0" else powers.exp2_()
        scales = scales.to(SCALE_DTYPES[scheme.scale])
        return PackedMatrix(
            values, scales, scheme.element, scheme.block, factor, fp8_inputs=scheme.fp8_inputs
        )

    def _spread(self, name: str, shape: tuple[int, ...], typical: Typical) -> float:
        if typical.spread:
            return typical.spread
        if name.endswith(_EMBEDDINGS) and not self.config.get("tie_word_embeddings"):
            return 1.0  # tokens stay distinct through the layers, and so spread over the experts
        if len(shape) > 1:
            return 1 / math.sqrt(shape[-1])
        return 0.1 if typical.mean else 0.02  # a larger bias would send most tokens to the same experts

    def _seeded(self, name: str) -> torch.Generator:
        return self._generator.manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))


@functools.cache
def _normal_codes(element: Element, device: torch.device) -> tuple[Tensor, float]:
    """Returns int64 words of codes for normal values, and those values' root mean square."""
    values = torch.randn(_WORDS * 64 // BITS[element], generator=torch.Generator().manual_seed(0))
    codes = elements.encode(values * (LARGEST[element] / 3), element)
    rms = elements.decode(codes, element).square().mean().sqrt().item()
    return codes.view(torch.int64).to(device), rms
