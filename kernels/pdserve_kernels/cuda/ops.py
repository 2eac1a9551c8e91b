"""Puts the GPU's ops together."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pdserve_kernels.cuda.graphs import Graphs
from pdserve_kernels.cuda.triton import rowwise, sampling
from pdserve_kernels.cuda.triton.activations import Gating
from pdserve_kernels.cuda.triton.adapters import Adapters
from pdserve_kernels.cuda.triton.attention.caches import Caches
from pdserve_kernels.cuda.triton.attention.indexer import Indexer
from pdserve_kernels.cuda.triton.attention.kv_ring import write_kv_ring
from pdserve_kernels.cuda.triton.attention.latent import LatentAttention
from pdserve_kernels.cuda.triton.attention.paged import PagedAttention
from pdserve_kernels.cuda.triton.attention.rope_and_cache import rope_and_cache
from pdserve_kernels.cuda.triton.attention.sparse import SparseAttention
from pdserve_kernels.cuda.triton.moe.experts import Moe
from pdserve_kernels.cuda.triton.products.job import Job, Product
from pdserve_kernels.cuda.triton.products.packing import Packer
from pdserve_kernels.cuda.triton.products.tiled import TiledProduct
from pdserve_kernels.cuda.triton.recurrent.delta_rule import Recurrent
from pdserve_kernels.cuda.triton.residual import Residual
from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.interface import Activation, Batch, KVCache, Matrix, Norm, Result, SamplingRows
from pdserve_kernels.interface.ops import at_once


class TritonOps:
    """The ops on a GPU. Copies and simple sums are torch's; all else is a Triton kernel."""

    name = "triton"
    pads_batches = True

    def __init__(
        self, device: torch.device, dtype: torch.dtype, activation_dtype: torch.dtype | None = None
    ) -> None:
        """Activations default to `dtype`, but on a CPU to float32, as with the other kernels."""
        self.device = device
        self.activation_dtype = activation_dtype or (torch.float32 if device.type == "cpu" else dtype)
        self._packer = Packer(device, dtype, self.activation_dtype)
        self._graphs = Graphs(device) if device.type == "cuda" else None
        self.paged_attention = PagedAttention()
        self.latent_attention = LatentAttention()
        self.sparse_attention = SparseAttention()
        self.caches = Caches(self.activation_dtype)
        self.indexer = Indexer()
        self.moe = Moe(self._packer)
        self.adapters = Adapters()
        self.recurrent = Recurrent(self.activation_dtype)
        self.residual = Residual(device, self.activation_dtype)

    def set_threads(self, count: int) -> None:
        """These ops have no threads of their own."""

    def beside(self, function: Callable[..., Result], *arguments: Any) -> Callable[[], Result]:
        return (at_once if self._graphs is None else self._graphs.beside)(function, *arguments)

    def capture(self, function: Callable[[], Result]) -> Callable[[], Result]:
        return function if self._graphs is None else self._graphs.capture(function)

    def pack(self, weight: Tensor | PackedMatrix, *, groups: int = 1) -> Matrix:
        return Matrix(self._packer(weight, groups=groups), *_shape(weight), groups=groups)

    def pack_gated(self, gate: Tensor | PackedMatrix, up: Tensor | PackedMatrix) -> Matrix:
        return Matrix(self._packer(gate, up), *_shape(gate))

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        product: TiledProduct = table.data
        return product.weight[0].index_select(0, ids).to(self.activation_dtype)

    def linear(
        self, x: Tensor, weight: Matrix, *, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        product: Product = weight.data
        return product(Job(x, x.dtype, residual, biases=bias))

    def gated_linear(self, x: Tensor, weight: Matrix, activation: Activation = "silu") -> Tensor:
        product: Product = weight.data
        return product(Job(x, x.dtype, gating=Gating(activation)))

    def logits(self, x: Tensor, weight: Matrix, *, residual: Tensor | None = None) -> Tensor:
        product: Product = weight.data
        result, cap = product(Job(x, torch.float32, residual)), weight.soft_cap
        return result.div_(cap).tanh_().mul_(cap) if cap else result

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.rms_norm(x, norm, self.activation_dtype)

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor) -> Tensor:
        return rowwise.layer_norm(x, norm, bias, self.activation_dtype)

    def sigmoid_gate(self, x: Tensor, gates: Tensor, *, residual: Tensor | None = None) -> Tensor:
        return rowwise.sigmoid_gate(x, gates, residual, self.activation_dtype)

    def add(self, x: Tensor, y: Tensor | None, scale: float = 1.0) -> Tensor:
        if y is None:
            return x * scale
        return x + y if scale == 1 else (x + y).mul_(scale)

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
        places, norms = (batch.positions, batch.cache_locations), (query_norm, key_norm, value_norm)
        return rope_and_cache(qkv, rotary, cache, *places, self.activation_dtype, *norms)

    def rope_and_stage(
        self, qkv: Tensor, rotary: Tensor, ring: KVCache, batch: Batch, **norms: Norm | None
    ) -> tuple[Tensor, KVCache]:
        _, kv_heads, _, head_dim = ring.keys.shape
        staged = KVCache(*ring.keys.new_empty(2, len(qkv), kv_heads, 1, head_dim))
        queries = rope_and_cache(qkv, rotary, staged, batch.positions, None, self.activation_dtype, **norms)
        return queries, staged

    def write_kv_ring(self, staged: KVCache, ring: KVCache, batch: Batch) -> None:
        write_kv_ring(staged, ring, batch)

    def sample(self, logits: Tensor, rows: SamplingRows, *, token_ids: Tensor | None = None) -> Tensor:
        return sampling.sample(logits, rows, token_ids)

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
        return sampling.logprobs(logits, tokens, top)


def _shape(weight: Tensor | PackedMatrix) -> tuple[int, int]:
    return (
        (weight.outputs, weight.inputs)
        if isinstance(weight, PackedMatrix)
        else (len(weight), weight.shape[1])
    )
