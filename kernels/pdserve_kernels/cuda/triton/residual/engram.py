"""Engram: hashes n-grams, reads their rows from host memory, and gates them into the streams."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.formats import load_weights, weight_layout
from pdserve_kernels.cuda.triton.host_memory import HostMemory
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.tiles import span, whole_rows
from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.interface import Batch, NgramHash


@triton.jit(
    do_not_specialize=[
        *("token_ids", "positions", "row_sequences", "row_starts", "request_slots"),
        *("lines", "padding", "vocabulary", "ring_rows"),
    ]
)
def ngram_embed_kernel(
    token_ids,
    ring,
    token_map,
    multipliers,
    moduli,
    offsets,
    values,
    scales,
    result,
    positions,
    row_sequences,
    row_starts,
    request_slots,
    slot_stride,
    ring_rows,
    lines,  # the columns of all rows
    columns,
    vocabulary,
    padding,
    width,
    stored,
    longest: tl.constexpr,
    layout: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
):
    line = span(0, tile_rows)
    is_line, row, column = line < lines, line // columns, line % columns
    position, sequence = tl.load(positions + row, is_line, 0), tl.load(row_sequences + row, is_line, 0)
    history = ring + tl.load(request_slots + sequence).to(tl.int64) * slot_stride
    earlier_rows, size = row - tl.load(row_starts + sequence), column // (columns // (longest - 1)) + 2
    hashed = tl.zeros([tile_rows], tl.int64)
    for back in tl.static_range(longest):
        record = tl.where(
            earlier_rows >= back, token_ids + row - back, history + (position - back) % ring_rows
        )
        exists = is_line & (position >= back)
        token = tl.minimum(tl.maximum(tl.load(record, exists, 0), 0), vocabulary - 1)
        term = tl.load(token_map + token, exists, padding).to(tl.int64) * tl.load(multipliers + back)
        hashed ^= tl.where(size > back, term, 0)
    table_row = hashed % tl.load(moduli + column) + tl.load(offsets + column)
    found = load_weights(
        (values, scales), 0, table_row, is_line, 0, 0, stored, layout, result.dtype.element_ty
    )
    place = tl.arange(0, tile_width)[None, :]
    tl.store(result + line[:, None] * width + place, found, is_line[:, None] & (place < width))


@triton.jit(do_not_specialize=["lines"])
def ngram_update_kernel(
    streams,
    keys_and_value,
    weight,
    result,
    stride,
    key_stride,
    lines,  # the streams of all rows
    count,
    hidden,
    eps,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
):
    line, column = span(0, tile_rows)[:, None], tl.arange(0, tile_width)[None, :]
    row, place, inside = line // count, line % count * hidden + column, (line < lines) & (column < hidden)
    stream = tl.load(streams + row * stride + place, inside, 0.0).to(tl.float32)
    key = tl.load(keys_and_value + row * key_stride + place, inside, 0.0).to(tl.float32)
    match = tl.sum(stream * key * tl.load(weight + place, inside, 0.0), 1) * tl.rsqrt(hidden * 1.0)
    match *= tl.rsqrt(tl.sum(stream * stream, 1) / hidden + eps) * tl.rsqrt(
        tl.sum(key * key, 1) / hidden + eps
    )
    root = tl.sqrt(tl.maximum(tl.abs(match), 1e-6))
    gate = tl.sigmoid(tl.where(match < 0, -root, root))[:, None]
    value = tl.load(keys_and_value + row * key_stride + count * hidden + column, inside, 0.0).to(tl.float32)
    tl.store(result + line * hidden + column, stream + gate * value, inside)


class Engram:
    activation_dtype: torch.dtype
    host_memory: HostMemory

    def map_table(self, table: PackedMatrix) -> None:
        self._mapped(table)

    def ngram_embed(
        self, token_ids: Tensor, ring: Tensor, batch: Batch, hashing: NgramHash, table: PackedMatrix
    ) -> Tensor:
        rows, columns, width = len(token_ids), len(hashing.moduli), table.inputs
        result = token_ids.new_empty(rows, columns * width, dtype=self.activation_dtype)
        grid, tiles = whole_rows(rows * columns, width)
        launch(
            ngram_embed_kernel,
            grid,
            *(token_ids.contiguous(), ring, hashing.token_map, hashing.multipliers),
            *(hashing.moduli, hashing.offsets, *self._mapped(table), result),
            *(batch.positions, batch.row_sequences, batch.row_starts, batch.request_slots),
            *(
                ring.stride(0),
                ring.shape[1],
                rows * columns,
                columns,
                len(hashing.token_map),
                hashing.padding,
            ),
            *(
                width,
                table.values.shape[1],
                len(hashing.multipliers),
                weight_layout(table, tiles["tile_width"]),
            ),
            **tiles,
        )
        return result

    def ngram_update(self, streams: Tensor, keys_and_value: Tensor, weight: Tensor, *, eps: float) -> Tensor:
        result, (count, hidden) = streams.new_empty(streams.shape), weight.shape
        grid, tiles = whole_rows(len(streams) * count, hidden)
        launch(
            ngram_update_kernel,
            grid,
            *(streams, keys_and_value, weight, result, streams.stride(0), keys_and_value.stride(0)),
            *(len(streams) * count, count, hidden, float(eps)),
            **tiles,
        )
        return result

    def _mapped(self, table: PackedMatrix) -> list[object]:
        return [None if part is None else self.host_memory.map(part) for part in (table.values, table.scales)]
