"""Runs the ops as C commands. Each op lists the fields of its struct in csrc/commands.h, in order."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from pdserve_kernels.cpu import commands
from pdserve_kernels.cpu.attention import PagedAttention
from pdserve_kernels.cpu.commands import Field, Opcode
from pdserve_kernels.cpu.int8 import GROUP_BYTES, GROUP_INPUTS, pack_int8
from pdserve_kernels.cpu.library import Library
from pdserve_kernels.cpu.memory import WeightMemory
from pdserve_kernels.cpu.runner import Runner
from pdserve_kernels.errors import KernelError
from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.interface import Batch, KVCache, Matrix, Norm, Result, SamplingRows
from pdserve_kernels.reference import sampling

_WEIGHT_FORMATS = (torch.float32, torch.bfloat16, torch.int8)  # by `WeightFormat`


def _missing() -> NoReturn:
    raise KernelError("the native kernels have no sparse ops: unset PDSERVE_KERNELS")


class NativeOps:
    """The ops that dense models need. On a CPU, the other families use the reference."""

    name = "native"
    pads_batches = False

    def __init__(self, library: Library, dtype: torch.dtype) -> None:
        self.device = torch.device("cpu")
        self.activation_dtype = torch.float32
        self._library = library
        self._weight_dtype = dtype
        self._weights = WeightMemory()
        self._runner = Runner(library)
        self.paged_attention = PagedAttention(self._runner)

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
    def moe(self) -> NoReturn:
        _missing()

    @property
    def recurrent(self) -> NoReturn:
        _missing()

    @property
    def residual(self) -> NoReturn:
        _missing()

    def set_threads(self, count: int) -> None:
        self._library.set_threads(count)

    def capture(self, function: Callable[[], Result]) -> Callable[[], Result]:
        return self._runner.capture(function)

    def pack(self, weight: Tensor | PackedMatrix, *, groups: int = 1) -> Matrix:
        if isinstance(weight, PackedMatrix):
            _missing()
        assert groups == 1
        return self._pack([weight])

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        return self._pack([gate, up])

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        count = ids.shape[0]
        out = self._runner.empty(count, table.inputs)
        self._runner.run(
            Opcode.EMBED,
            *(out, table.inputs),
            commands.vector(ids, count, torch.int32),
            count,
            *self._matrix(table, parts=1),
        )
        return out

    def linear(
        self, x: Tensor, weight: Matrix, *, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return self._linear(x, weight, bias, residual, is_gated=False)

    def gated_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return self._linear(x, weight, None, None, is_gated=True)

    def logits(self, x: Tensor, weight: Matrix, *, residual: Tensor | None = None) -> Tensor:
        return self._linear(x, weight, None, residual, is_gated=False)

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

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        _missing()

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
    ) -> Tensor:
        cache_fields = commands.cache(cache)
        _, kv_heads, _, head_dim = cache.keys.shape
        count, heads = qkv.shape[0], max(0, qkv.shape[1] // head_dim - 2 * kv_heads)
        out = self._runner.empty(count, heads * head_dim)
        self._runner.run(
            Opcode.ROPE_AND_CACHE,
            *(out, heads * head_dim),
            *commands.rows(qkv, count, (heads + 2 * kv_heads) * head_dim),
            *commands.rows(rotary, rotary.shape[0], head_dim),
            commands.vector(batch.positions, count, torch.int32),
            commands.vector(batch.cache_locations, count, torch.int32),
            *(count, heads, rotary.shape[0]),
            *cache_fields,
            *commands.norm(query_norm, head_dim),
            *commands.norm(key_norm, head_dim),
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

    def accept(self, proposed: Tensor, sampled: Tensor) -> Tensor:
        self._runner.refuse_capture("accept")
        return sampling.accept(proposed, sampled)

    def _pack(self, parts: list[Tensor]) -> Matrix:
        outputs, inputs = parts[0].shape
        data = self._weights.zeros(self._packed_length(outputs, inputs, len(parts)), self._weight_dtype)
        matrix = Matrix(data, outputs, inputs)
        if self._weight_dtype == torch.int8:
            pack_int8(data, parts, self._library.panel_width)
            return matrix
        for index, part in enumerate(parts):
            is_bf16 = part.dtype == torch.bfloat16
            source = part.detach().to("cpu", torch.bfloat16 if is_bf16 else torch.float32)
            source = source if source.stride(1) == 1 else source.contiguous()
            self._runner.run(
                Opcode.PACK,
                *self._matrix(matrix, parts=len(parts)),
                *commands.rows(source, outputs, inputs, source.dtype),
                *(is_bf16, index, len(parts)),
            )
        return matrix

    def _packed_length(self, outputs: int, inputs: int, parts: int) -> int:
        padded_outputs = outputs + -outputs % (self._library.panel_width // parts)
        if self._weight_dtype == torch.int8:
            return parts * padded_outputs * -(-inputs // GROUP_INPUTS) * GROUP_BYTES
        padded_inputs = inputs + inputs % 2 if self._weight_dtype == torch.bfloat16 else inputs
        return parts * padded_outputs * padded_inputs

    def _matrix(self, matrix: Matrix, *, parts: int) -> tuple[Field, ...]:
        length = self._packed_length(matrix.outputs, matrix.inputs, parts)
        data = commands.vector(matrix.data, length, self._weight_dtype)
        return data, _WEIGHT_FORMATS.index(self._weight_dtype), matrix.outputs, matrix.inputs

    def _linear(
        self, x: Tensor, weight: Matrix, bias: Tensor | None, residual: Tensor | None, *, is_gated: bool
    ) -> Tensor:
        count = x.shape[0]
        out = self._runner.empty(count, weight.outputs)
        self._runner.run(
            Opcode.LINEAR,
            *(out, weight.outputs),
            *commands.rows(x, count, weight.inputs),
            *commands.rows(residual, count, weight.outputs),
            commands.vector(bias, weight.outputs, torch.float32),
            *(count, is_gated),
            *self._matrix(weight, parts=2 if is_gated else 1),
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
