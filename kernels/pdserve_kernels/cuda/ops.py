"""The ops on a GPU. Dense products and plain copies are torch's; all else is a Triton kernel."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pdserve_kernels.cuda.graphs import Graphs
from pdserve_kernels.cuda.triton import rowwise, sampling
from pdserve_kernels.cuda.triton.attention.paged import attention
from pdserve_kernels.cuda.triton.attention.rope_and_cache import rope_and_cache
from pdserve_kernels.interface.ops import Batch, KVCache, Matrix, Norm, Result, SamplingRows


class TritonOps:
    name = "triton"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, activation_dtype: torch.dtype | None = None
    ) -> None:
        """Activations default to `dtype`, but on a CPU to float32, as with the other kernels."""
        self.device = device
        self.activation_dtype = activation_dtype or (torch.float32 if device.type == "cpu" else dtype)
        self._weight_dtype = dtype
        self._graphs = Graphs(device) if device.type == "cuda" else None

    def set_threads(self, count: int) -> None:
        """These ops have no threads of their own."""

    def capture(self, function: Callable[[], Result]) -> Callable[[], Result]:
        return function if self._graphs is None else self._graphs.capture(function)

    def pack(self, weight: Tensor) -> Matrix:
        outputs, inputs = weight.shape
        return Matrix(self._stacked(weight), outputs, inputs)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        outputs, inputs = gate.shape
        return Matrix(self._stacked(gate, up), outputs, inputs)

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        return table.data.index_select(0, ids).to(self.activation_dtype)

    def linear(
        self, x: Tensor, weight: Matrix, *, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        addend = residual
        if bias is not None:
            addend = (bias if residual is None else bias + residual).to(x.dtype)
        factor = weight.data.to(x.dtype).T  # only a CPU has activations wider than its weights
        return torch.mm(x, factor) if addend is None else torch.addmm(addend, x, factor)

    def gated_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return rowwise.silu_gate(self.linear(x, weight))

    def logits(self, x: Tensor, weight: Matrix, *, residual: Tensor | None = None) -> Tensor:
        if x.dtype == torch.float32 or self.device.type == "cpu":  # where torch has no `out_dtype`
            return self.linear(x.float(), weight, residual=residual)
        product = torch.mm(x, weight.data.T, out_dtype=torch.float32)
        return product if residual is None else product.add_(residual)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.rms_norm(x, norm, self.activation_dtype)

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
        return rope_and_cache(qkv, rotary, cache, batch, query_norm, key_norm, self.activation_dtype)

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
        return attention(queries, cache, batch, scale, window, causal, anchored)

    def sample(self, logits: Tensor, rows: SamplingRows, *, token_ids: Tensor | None = None) -> Tensor:
        return sampling.sample(logits, rows, token_ids)

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
        return sampling.logprobs(logits, tokens, top)

    def accept(self, proposed: Tensor, sampled: Tensor) -> Tensor:
        return sampling.accept(proposed, sampled)

    def _stacked(self, *weights: Tensor) -> Tensor:
        """Copies each weight straight to its place, so that the device never holds it twice."""
        heights = [len(weight) for weight in weights]
        data = torch.empty(sum(heights), weights[0].shape[1], dtype=self._weight_dtype, device=self.device)
        for place, weight in zip(torch.split(data, heights), weights, strict=True):
            place.copy_(weight.detach())
        return data
