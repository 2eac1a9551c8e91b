"""A tower's ops in C. Attention takes each tile as a sequence with one page."""

import torch
from torch import Tensor

from pdserve_kernels.interface import Batch, KVCache, Matrix, Ops
from pdserve_kernels.interface.vision import Resizer


class NativeVisionOps:
    """Implements `VisionOps`."""

    dtype = torch.float32
    block_rows = 256
    block_scores = 2**20
    head_multiple = 16
    resizer: Resizer | None = None

    def __init__(self, ops: Ops) -> None:
        self.device = ops.device
        self._ops = ops

    def pack(self, weight: Tensor) -> Matrix:
        return self._ops.pack(weight)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        return self._ops.linear(x.contiguous(), weight, bias=bias, residual=residual)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        tiles, heads, rows, width = queries.shape
        numbers, unread = torch.arange(tiles + 1, dtype=torch.int32), torch.empty(0)
        batch = Batch(
            positions=unread,
            cache_locations=unread,
            row_sequences=unread,
            row_starts=numbers * rows,
            lengths=numbers.new_full([tiles], keys.shape[2]),
            request_slots=numbers[:-1],
            page_table=numbers[:-1, None],
            most_rows=rows,
        )
        attention, flat = self._ops.paged_attention, queries.transpose(1, 2).reshape(tiles * rows, -1)
        mixed = attention.run(flat, KVCache(keys, values), attention.plan(batch), scale=scale, causal=False)
        return mixed.view(tiles, rows, heads, width).transpose(1, 2)
