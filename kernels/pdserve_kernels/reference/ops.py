"""Each op computes in float64 and rounds once.

Torch's order of summation depends on the batch. In float64 that changes only bits which the
rounding then drops, unless a value falls within about 1e-16 of a rounding boundary.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pdserve_kernels.interface.ops import Batch, KVCache, Matrix, Norm, Result, SamplingRows
from pdserve_kernels.reference import sampling
from pdserve_kernels.reference.attention import paged

_WEIGHTS_AT_ONCE = 1 << 19  # widened to float64 together


class ReferenceOps:
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.activation_dtype = torch.float32 if device.type == "cpu" else dtype
        self._weight_dtype = dtype

    def set_threads(self, count: int) -> None:
        """Torch's own setting governs these ops."""

    def capture(self, function: Callable[[], Result]) -> Callable[[], Result]:
        return function

    def pack(self, weight: Tensor) -> Matrix:
        outputs, inputs = weight.shape
        return Matrix(weight.detach().to(self.device, self._weight_dtype, copy=True), outputs, inputs)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        outputs, inputs = gate.shape
        return Matrix(self.pack(torch.cat([gate, up])).data, outputs, inputs)

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        return table.data.index_select(0, ids).to(self.activation_dtype)

    def linear(
        self, x: Tensor, weight: Matrix, *, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return _affine(x, weight, bias, residual).to(self.activation_dtype)

    def gated_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        gate, up = _affine(x, weight).chunk(2, dim=1)
        return (torch.nn.functional.silu(gate) * up).to(self.activation_dtype)

    def logits(self, x: Tensor, weight: Matrix, *, residual: Tensor | None = None) -> Tensor:
        return _affine(x, weight, residual).float()

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return _normalise(x.double(), norm).to(self.activation_dtype)

    def take_rows(self, x: Tensor, index: Tensor) -> Tensor:
        return x.index_select(0, index)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def rope_and_cache(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: KVCache,
        batch: Batch,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Tensor:
        _, kv_heads, page_tokens, head_dim = cache.keys.shape
        heads = torch.unflatten(qkv.double(), 1, (-1, head_dim))
        queries, keys, values = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        angles = rotary.index_select(0, batch.positions).double()[:, None]
        pages, offsets = batch.cache_locations // page_tokens, batch.cache_locations % page_tokens
        cache.keys[pages, :, offsets] = _rotate(_normalise(keys, key_norm), angles).to(cache.keys.dtype)
        cache.values[pages, :, offsets] = values.to(cache.values.dtype)
        return _rotate(_normalise(queries, query_norm), angles).flatten(1).to(self.activation_dtype)

    def attention(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: Batch,
        *,
        scale: float,
        window: int | None = None,
        causal: bool = True,
        anchored: bool = False,
    ) -> Tensor:
        scaled = queries.double() * scale
        mixed = paged.attend(scaled, cache, batch, window=window, causal=causal, anchored=anchored)
        return mixed.to(self.activation_dtype)

    def sample(self, logits: Tensor, rows: SamplingRows, *, token_ids: Tensor | None = None) -> Tensor:
        return sampling.sample(logits, rows, token_ids)

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
        return sampling.logprobs(logits, tokens, top)

    def accept(self, proposed: Tensor, sampled: Tensor) -> Tensor:
        return sampling.accept(proposed, sampled)


def _affine(x: Tensor, weight: Matrix, *addends: Tensor | None) -> Tensor:
    wide = x.double()
    blocks = torch.split(weight.data, max(1, _WEIGHTS_AT_ONCE // weight.inputs))
    result = torch.cat([wide @ block.double().T for block in blocks], dim=1)
    for addend in addends:
        if addend is not None:
            result += addend
    return result


def _normalise(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    (low, high), (cos, sin) = heads.chunk(2, dim=-1), angles.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
