"""Runs the ops as C commands. Each op lists the fields of its struct in csrc/commands.h, in order."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from pdserve_kernels.cpu import commands
from pdserve_kernels.cpu.adapters import Adapters
from pdserve_kernels.cpu.attention import PagedAttention
from pdserve_kernels.cpu.commands import Opcode
from pdserve_kernels.cpu.library import Library
from pdserve_kernels.cpu.moe import Moe
from pdserve_kernels.cpu.packing import Packer
from pdserve_kernels.cpu.requests import NativeRequestOps
from pdserve_kernels.cpu.runner import Runner
from pdserve_kernels.errors import KernelError
from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.interface import Activation, Batch, KVCache, Matrix, Norm, Result, SamplingRows
from pdserve_kernels.interface.ops import at_once


def _missing() -> NoReturn:
    raise KernelError("the native kernels have no sparse ops: unset PDSERVE_KERNELS")


class NativeOps:
    """The ops of models with grouped-query attention. On a CPU, others use the reference."""

    name = "native"
    pads_batches = False

    def __init__(self, library: Library, dtype: torch.dtype) -> None:
        self.device = torch.device("cpu")
        self.activation_dtype = torch.float32
        self._library = library
        self._runner = Runner(library)
        self.paged_attention = PagedAttention(self._runner)
        self._packer = Packer(library, self._runner, dtype)
        self.moe = Moe(self._runner, self._packer)
        self.adapters = Adapters(self._runner, self._linear)

    @property
    def latent_attention(self) -> NoReturn:
        _missing()

    @property
    def sparse_attention(self) -> NoReturn:
        _missing()

    @property
    def caches(self) -> NoReturn:
        _missing()

    @property
    def indexer(self) -> NoReturn:
        _missing()

    @property
    def recurrent(self) -> NoReturn:
        _missing()

    @property
    def residual(self) -> NoReturn:
        _missing()

    def request_ops(self) -> NativeRequestOps:
        return NativeRequestOps(self._runner)

    def set_threads(self, count: int) -> None:
        self._library.set_threads(count)

    beside = staticmethod(at_once)

    def capture(self, function: Callable[[], Result]) -> Callable[[], Result]:
        return self._runner.capture(function)

    def pack(self, weight: Tensor | PackedMatrix, *, groups: int = 1) -> Matrix:
        if groups != 1:
            _missing()
        return self._packer.pack([weight])

    def pack_gated(self, gate: Tensor | PackedMatrix, up: Tensor | PackedMatrix) -> Matrix:
        return self._packer.pack([gate, up])

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        assert isinstance(table.data, Tensor)
        count = ids.shape[0]
        out = self._runner.empty(count, table.inputs)
        self._runner.run(
            Opcode.EMBED,
            *(out, table.inputs),
            commands.vector(ids, count, torch.int32),
            count,
            *self._packer.fields(table, parts=1),
        )
        return out

    def linear(
        self, x: Tensor, weight: Matrix, *, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return self._linear(x, weight, bias, residual)

    def gated_linear(self, x: Tensor, weight: Matrix, activation: Activation = "silu") -> Tensor:
        return self._linear(x, weight, None, None, activation)

    def logits(self, x: Tensor, weight: Matrix, *, residual: Tensor | None = None) -> Tensor:
        return self._linear(x, weight, None, residual, soft_cap=weight.soft_cap)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        count, width = x.shape
        out = self._runner.empty(count, width)
        self._runner.run(
            Opcode.RMS_NORM,
            *(out, width),
            *commands.rows(x, count, width),
            *(count, width),
            *commands.norm(norm, width),
        )
        return out

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor) -> Tensor:
        _missing()

    def sigmoid_gate(self, x: Tensor, gates: Tensor, *, residual: Tensor | None = None) -> Tensor:
        _missing()

    def add(self, x: Tensor, y: Tensor | None, scale: float = 1.0) -> Tensor:
        count, width = x.shape
        out = self._runner.empty(count, width)
        terms = (*commands.rows(x, count, width), *commands.rows(y, count, width))
        self._runner.run(Opcode.ADD, out, width, *terms, count, width, float(scale))
        return out

    def take_rows(self, x: Tensor, index: Tensor) -> Tensor:
        out = self._runner.empty(index.shape[0], x.shape[1])
        self._copy_rows(out, x, index)
        return out

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        count, widths = parts[0].shape[0], [part.shape[1] for part in parts]
        if any(part.shape[0] != count for part in parts):
            raise ValueError(f"expected {count} rows in every part, not {[len(part) for part in parts]}")
        out = self._runner.empty(count, sum(widths))
        for columns, part in zip(out.split_with_sizes(widths, dim=1), parts, strict=True):
            self._copy_rows(columns, part, None)
        return out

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
        return self._rope(
            qkv, rotary, cache, batch.positions, batch.cache_locations, query_norm, key_norm, value_norm
        )

    def rope_and_stage(
        self, qkv: Tensor, rotary: Tensor, ring: KVCache, batch: Batch, **norms: Norm | None
    ) -> tuple[Tensor, KVCache]:
        _, kv_heads, _, head_dim = ring.keys.shape
        count = len(qkv)
        both = self._runner.empty(2, max(count, 1), kv_heads, 1, head_dim, dtype=ring.keys.dtype)
        queries = self._rope(qkv, rotary, KVCache(both[0], both[1]), batch.positions, None, **norms)
        return queries, KVCache(both[0, :count], both[1, :count])

    def write_kv_ring(self, staged: KVCache, ring: KVCache, batch: Batch) -> None:
        count, sequences = len(batch.positions), len(batch.lengths)
        self._runner.run(
            Opcode.WRITE_RING,
            *commands.staged(staged, ring, count),
            *(commands.vector(each, count, torch.int32) for each in (batch.positions, batch.row_sequences)),
            *(commands.vector(each, sequences, torch.int32) for each in (batch.lengths, batch.request_slots)),
            *(count, sequences, *commands.cache(ring)),
        )

    def _rope(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: KVCache,
        positions: Tensor,
        cache_locations: Tensor | None,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        value_norm: Norm | None = None,
    ) -> Tensor:
        cache_fields = commands.cache(cache)
        _, kv_heads, _, head_dim = cache.keys.shape
        count, heads = qkv.shape[0], max(0, qkv.shape[1] // head_dim - 2 * kv_heads)
        rotated = min(rotary.shape[1] // 2 * 2, head_dim)
        out = self._runner.empty(count, heads * head_dim)
        self._runner.run(
            Opcode.ROPE_AND_CACHE,
            *(out, heads * head_dim),
            *commands.rows(qkv, count, (heads + 2 * kv_heads) * head_dim),
            *commands.rows(rotary, rotary.shape[0], rotated),
            commands.vector(positions, count, torch.int32),
            commands.vector(cache_locations, count, torch.int32),
            *(count, heads, rotary.shape[0], rotated),
            *cache_fields,
            *commands.norm(query_norm, head_dim),
            *commands.norm(key_norm, head_dim),
            *commands.norm(value_norm, head_dim),
        )
        return out

    def sample(self, logits: Tensor, rows: SamplingRows, *, token_ids: Tensor | None = None) -> Tensor:
        count, columns = logits.shape
        if not columns:
            raise ValueError("cannot sample from no columns")
        out = self._runner.empty(count, dtype=torch.int32)
        self._runner.run(
            Opcode.SAMPLE,
            out,
            *commands.rows(logits, count, columns),
            *(count, columns),
            commands.vector(rows.temperature, count, torch.float32),
            commands.vector(rows.top_k, count, torch.int32),
            commands.vector(rows.top_p, count, torch.float32),
            commands.vector(rows.min_p, count, torch.float32),
            commands.vector(rows.seed, count, torch.int64),
            commands.vector(rows.position, count, torch.int32),
            commands.vector(token_ids, columns, torch.int32),
        )
        return out

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
        count, columns = logits.shape
        top = min(top, columns)
        empty = self._runner.empty
        out = empty(count), empty(count, top, dtype=torch.int32), empty(count, top)
        self._runner.run(
            Opcode.LOGPROBS,
            *out,
            *commands.rows(logits, count, columns),
            commands.vector(tokens, count, torch.int32),
            *(count, columns, top),
        )
        return out

    def _linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        residual: Tensor | None,
        activation: Activation | None = None,
        soft_cap: float = 0.0,
    ) -> Tensor:
        count = x.shape[0]
        out = self._runner.empty(count, weight.outputs)
        self._runner.run(
            Opcode.LINEAR,
            *(out, weight.outputs),
            *commands.rows(x, count, weight.inputs),
            *commands.rows(residual, count, weight.outputs * (2 if activation else 1)),
            commands.vector(bias, weight.outputs, torch.float32),
            *(count, commands.ACTIVATIONS.index(activation), float(soft_cap)),
            *self._packer.fields(weight, parts=2 if activation else 1),
        )
        return out

    def _copy_rows(self, out: Tensor, x: Tensor, index: Tensor | None) -> None:
        count, width = out.shape
        self._runner.run(
            Opcode.COPY_ROWS,
            *(out, out.stride(0)),
            *commands.rows(x, x.shape[0], width),
            commands.vector(index, count, torch.int32),
            *(count, x.shape[0], width),
        )
