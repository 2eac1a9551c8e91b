"""Puts the reference ops together. Each computes in float64 and rounds once.

Torch's order of summation depends on the batch. In float64 that changes only bits which the
rounding then drops, unless a value falls within about 1e-16 of a rounding boundary.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pdserve_kernels.formats import PackedMatrix, concatenate
from pdserve_kernels.formats.elements import encode
from pdserve_kernels.interface import Activation, Batch, KVCache, Matrix, Norm, Result, SamplingRows
from pdserve_kernels.interface.ops import at_once
from pdserve_kernels.reference import adapters, moe, recurrent, residual, sampling
from pdserve_kernels.reference.attention import caches, indexer, latent, paged, sparse
from pdserve_kernels.reference.common import activate

_WEIGHTS_AT_ONCE = 1 << 19  # widened to float64 together


class ReferenceOps:
    name = "reference"
    pads_batches = False

    def __init__(
        self, device: torch.device, dtype: torch.dtype, activation_dtype: torch.dtype | None = None
    ) -> None:
        """Activations default to `dtype`, but on a CPU to float32."""
        self.device = device
        self.activation_dtype = activation_dtype or (torch.float32 if device.type == "cpu" else dtype)
        self._weight_dtype = dtype
        self.paged_attention = paged.PagedAttention(self.activation_dtype)
        self.latent_attention = latent.LatentAttention(self.activation_dtype)
        self.sparse_attention = sparse.SparseAttention(self.activation_dtype)
        self.caches = caches.Caches(self.activation_dtype)
        self.indexer = indexer.Indexer()
        self.moe = moe.Moe(self.activation_dtype)
        self.adapters = adapters.Adapters(_affine, self.activation_dtype)
        self.recurrent = recurrent.Recurrent(self.activation_dtype)
        self.residual = residual.Residual(self.activation_dtype)

    def set_threads(self, count: int) -> None:
        """Torch's own setting governs these ops."""

    beside = staticmethod(at_once)

    def capture(self, function: Callable[[], Result]) -> Callable[[], Result]:
        return function

    def pack(self, weight: Tensor | PackedMatrix, *, groups: int = 1) -> Matrix:
        if isinstance(weight, PackedMatrix):
            return Matrix(weight.to(self.device), weight.outputs, weight.inputs, groups=groups)
        assert groups == 1
        outputs, inputs = weight.shape
        return Matrix(weight.detach().to(self.device, self._weight_dtype, copy=True), outputs, inputs)

    def pack_gated(self, gate: Tensor | PackedMatrix, up: Tensor | PackedMatrix) -> Matrix:
        both = concatenate(
            [each if isinstance(each, PackedMatrix) else PackedMatrix(each) for each in (gate, up)]
        )
        return Matrix(self.pack(both if both.element else both.values).data, both.outputs // 2, both.inputs)

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        rows: Tensor = table.data.index_select(0, ids)
        return rows.to(self.activation_dtype)

    def linear(
        self, x: Tensor, weight: Matrix, *, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return _affine(x, weight, bias, residual).to(self.activation_dtype)

    def gated_linear(self, x: Tensor, weight: Matrix, activation: Activation = "silu") -> Tensor:
        gate, up = _affine(x, weight).chunk(2, dim=1)
        return activate(gate, up, activation).to(self.activation_dtype)

    def logits(self, x: Tensor, weight: Matrix, *, residual: Tensor | None = None) -> Tensor:
        result, cap = _affine(x, weight, residual), weight.soft_cap
        return (cap * (result / cap).tanh() if cap else result).float()

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return _normalise(x.double(), norm).to(self.activation_dtype)

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor) -> Tensor:
        centred = x.double() - x.double().mean(-1, keepdim=True)
        return (_normalise(centred, norm) + bias).to(self.activation_dtype)

    def sigmoid_gate(self, x: Tensor, gates: Tensor, *, residual: Tensor | None = None) -> Tensor:
        return (x.double() * gates.double().sigmoid() + (0 if residual is None else residual)).to(
            self.activation_dtype
        )

    def add(self, x: Tensor, y: Tensor | None, scale: float = 1.0) -> Tensor:
        return ((x.double() if y is None else x.double() + y) * scale).to(self.activation_dtype)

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
        value_norm: Norm | None = None,
    ) -> Tensor:
        _, kv_heads, page_tokens, head_dim = cache.keys.shape
        heads = torch.unflatten(qkv.double(), 1, (-1, head_dim))
        queries, keys, values = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        angles = rotary.index_select(0, batch.positions).double()[:, None]
        pages, offsets = batch.cache_locations // page_tokens, batch.cache_locations % page_tokens
        cache.keys[pages, :, offsets] = _stored(_rotate(_normalise(keys, key_norm), angles), cache.keys.dtype)
        cache.values[pages, :, offsets] = _stored(_normalise(values, value_norm), cache.values.dtype)
        return _rotate(_normalise(queries, query_norm), angles).flatten(1).to(self.activation_dtype)

    def rope_and_stage(
        self, qkv: Tensor, rotary: Tensor, ring: KVCache, batch: Batch, **norms: Norm | None
    ) -> tuple[Tensor, KVCache]:
        _, kv_heads, _, head_dim = ring.keys.shape
        staged = KVCache(*ring.keys.new_empty(2, len(qkv), kv_heads, 1, head_dim))
        by_row = replace(batch, cache_locations=torch.arange(len(qkv), device=qkv.device))
        return self.rope_and_cache(qkv, rotary, staged, by_row, **norms), staged

    def write_kv_ring(self, staged: KVCache, ring: KVCache, batch: Batch) -> None:
        for own, pool in ((staged.keys, ring.keys), (staged.values, ring.values)):
            self.caches.write_ring(own[:, :, 0], pool.transpose(1, 2), batch)

    def sample(self, logits: Tensor, rows: SamplingRows, *, token_ids: Tensor | None = None) -> Tensor:
        return sampling.sample(logits, rows, token_ids)

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
        return sampling.logprobs(logits, tokens, top)


def _affine(x: Tensor, weight: Matrix, *addends: Tensor | None) -> Tensor:
    result = _product(x.double(), weight)
    for addend in addends:
        if addend is not None:
            result += addend
    return result


def _product(x: Tensor, weight: Matrix) -> Tensor:
    if isinstance(weight.data, PackedMatrix):
        parts = torch.unflatten(x, 1, (weight.groups, -1)).transpose(0, 1)
        by_group = parts @ weight.data.dequantise().double().view(weight.groups, -1, weight.inputs).mT
        return by_group.transpose(0, 1).flatten(1)
    blocks = torch.split(weight.data, max(1, _WEIGHTS_AT_ONCE // weight.inputs))
    return torch.cat([x @ block.double().T for block in blocks], dim=1)


def _stored(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (encode(x, "e4m3").view(dtype) if dtype.itemsize == 1 else x).to(dtype)


def _normalise(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2, dim=-1)
    low, high, rest = heads.tensor_split([cos.shape[-1], angles.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
