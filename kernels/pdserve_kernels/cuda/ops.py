"""Puts the GPU's ops together, and chooses each weight's kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from pdserve_kernels.cuda.graphs import Graphs
from pdserve_kernels.cuda.triton import rowwise, sampling
from pdserve_kernels.cuda.triton.adapters import Adapters
from pdserve_kernels.cuda.triton.attention.caches import Caches
from pdserve_kernels.cuda.triton.attention.indexer import Indexer
from pdserve_kernels.cuda.triton.attention.kv_ring import write_kv_ring
from pdserve_kernels.cuda.triton.attention.latent import LatentAttention
from pdserve_kernels.cuda.triton.attention.paged import PagedAttention
from pdserve_kernels.cuda.triton.attention.rope_and_cache import rope_and_cache
from pdserve_kernels.cuda.triton.attention.sparse import SparseAttention
from pdserve_kernels.cuda.triton.dense import DenseLinear, agreeing_tilings
from pdserve_kernels.cuda.triton.dense_tilings import Tiling
from pdserve_kernels.cuda.triton.linear import TritonLinear
from pdserve_kernels.cuda.triton.moe.experts import Moe
from pdserve_kernels.cuda.triton.recurrent import Recurrent
from pdserve_kernels.cuda.triton.residual import Residual
from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.interface import Activation, Batch, KVCache, Matrix, Norm, Result, SamplingRows


class LinearKernel(Protocol):
    """A weight together with the kernel that multiplies by it. It is a `Matrix`'s data."""

    @property
    def nbytes(self) -> int: ...

    def linear(self, x: Tensor, addend: Tensor | None, *, late: bool = False) -> Tensor:
        """`x @ weight.T + addend`. The addend has the dtype of `x`, and may be one row for all.

        `late` says that the kernel before this one starts it only once `x` is complete. So it may wait for
        that kernel as late as before it reads the addend.
        """

    def logits(self, x: Tensor, addend: Tensor | None) -> Tensor:
        """Like `linear`, but the result and the addend are float32."""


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
        self._weight_dtype = dtype
        self._graphs = Graphs(device) if device.type == "cuda" else None
        self.paged_attention = PagedAttention()
        self.latent_attention = LatentAttention()
        self.sparse_attention = SparseAttention()
        self.caches = Caches(self.activation_dtype)
        self.indexer = Indexer()
        self.moe = Moe()
        self.adapters = Adapters()
        self.recurrent = Recurrent(self.activation_dtype)
        self.residual = Residual(device, self.activation_dtype)

    def set_threads(self, count: int) -> None:
        """These ops have no threads of their own."""

    def capture(self, function: Callable[[], Result]) -> Callable[[], Result]:
        return function if self._graphs is None else self._graphs.capture(function)

    def pack(self, weight: Tensor | PackedMatrix, *, groups: int = 1) -> Matrix:
        if isinstance(weight, PackedMatrix):
            kernel = TritonLinear(weight.to(self.device), groups)
            return Matrix(kernel, weight.outputs, weight.inputs, groups=groups)
        assert groups == 1
        outputs, inputs = weight.shape
        return Matrix(self._dense(weight), outputs, inputs)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        outputs, inputs = gate.shape
        return Matrix(self._dense(gate, up), outputs, inputs)

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        kernel: DenseLinear = table.data
        return kernel.weight.index_select(0, ids).to(self.activation_dtype)

    def linear(
        self, x: Tensor, weight: Matrix, *, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        addend = residual
        if bias is not None:
            addend = (bias if residual is None else bias + residual).to(x.dtype)
        kernel: LinearKernel = weight.data
        return kernel.linear(x, addend)

    def gated_linear(self, x: Tensor, weight: Matrix, activation: Activation = "silu") -> Tensor:
        kernel: DenseLinear = weight.data
        return kernel.gated(x, activation)

    def logits(self, x: Tensor, weight: Matrix, *, residual: Tensor | None = None) -> Tensor:
        kernel: LinearKernel = weight.data
        result, cap = kernel.logits(x, residual), weight.soft_cap
        return result.div_(cap).tanh_().mul_(cap) if cap else result

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.rms_norm(x, norm, self.activation_dtype)

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor) -> Tensor:
        return rowwise.layer_norm(x, norm, bias, self.activation_dtype)

    def sigmoid_gate(self, x: Tensor, gates: Tensor, *, silu: bool = False) -> Tensor:
        return rowwise.sigmoid_gate(x, gates, self.activation_dtype, silu=silu)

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

    def accept(self, proposed: Tensor, sampled: Tensor) -> Tensor:
        return sampling.accept(proposed, sampled)

    def _dense(self, *weights: Tensor) -> DenseLinear:
        """Interleaves the weights' rows. Each goes straight to its place, so none is held twice."""
        outputs, inputs = weights[0].shape
        data = torch.empty(outputs, len(weights), inputs, dtype=self._weight_dtype, device=self.device)
        for place, weight in zip(data.unbind(1), weights, strict=True):
            place.copy_(weight.detach())
        return DenseLinear(data.flatten(0, 1), self._tilings)

    @functools.cached_property
    def _tilings(self) -> tuple[Tiling, ...]:
        return agreeing_tilings(self.device, self.activation_dtype)
