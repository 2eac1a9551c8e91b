"""Turns chosen entries and the window into addresses, so that attention looks nothing up."""

import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.tiles import BRIEF_WARPS, patches, span
from pdserve_kernels.interface import Batch, RowCache, Selection


@triton.jit(
    do_not_specialize=[
        *("query_pos", "query_sequences", "row_starts", "lengths", "request_slots", "page_table"),
        *("topk_stride", "table_stride", "queries", "columns", "most_entries", "ratio", "window", "causal"),
        *("ring_base", "ring_rows", "entry_base", "page_rows"),
    ]
)
def combine_indices_kernel(
    topk_indices,
    addresses,
    topk_lengths,
    selection_lengths,
    query_pos,
    query_sequences,
    row_starts,
    lengths,
    request_slots,
    page_table,
    topk_stride,
    table_stride,
    queries,
    columns,
    most_entries,
    ratio,
    window,
    causal,
    ring_base,
    ring_rows,
    entry_base,
    page_rows,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    let_next_start(chained)
    query, column = span(0, tile_rows)[:, None], span(1, tile_width).to(tl.int32)[None, :]
    is_query = query < queries
    t, sequence = tl.load(query_pos + query, is_query, 0), tl.load(query_sequences + query, is_query, 0)
    first_row, length = tl.load(row_starts + sequence), tl.load(lengths + sequence)
    first_position = length - (tl.load(row_starts + sequence + 1) - first_row)
    start = tl.maximum(tl.where(causal != 0, t + 1, first_position) - window, 0)
    entries = tl.minimum((t + 1) // ratio, most_entries)
    count = entries + tl.where(causal != 0, t + 1, length) - start
    tl.store(topk_lengths + query, entries, is_query & (tl.program_id(1) == 0))
    tl.store(selection_lengths + query, count, is_query & (tl.program_id(1) == 0))

    in_span = is_query & (column < entries)
    if topk_indices is None:
        entry = tl.where(in_span, column, -1)
    else:
        entry = tl.load(topk_indices + query * topk_stride + column, in_span, -1)
    page = tl.load(page_table + sequence.to(tl.int64) * table_stride + entry // page_rows, entry >= 0, 0)
    stored = tl.where(entry >= 0, entry_base + page * page_rows + entry % page_rows, -1)

    position = start + column - entries
    in_ring = ring_base + tl.load(request_slots + sequence) * ring_rows + position % ring_rows
    recent = tl.where(position >= first_position, first_row + position - first_position, in_ring)
    address = tl.where(in_span | (column >= count), stored, recent)
    tl.store(addresses + query * columns + column, address, is_query & (column < columns))


class Selector:
    """The part of `Ops.sparse_attention` that plans."""

    def plan(
        self,
        batch: Batch,
        topk_indices: Tensor | None,
        query_pos: Tensor,
        query_sequences: Tensor,
        *,
        ring: RowCache,
        window: int,
        compressed: RowCache | None = None,
        ratio: int = 1,
        causal: bool = True,
    ) -> Selection:
        queries, ring_base, (slots, ring_rows, _) = len(query_pos), len(batch.positions), ring.rows.shape
        page_rows, most_entries = 1, 0
        if compressed is not None:
            page_rows = compressed.rows.shape[1]
            most_entries = (
                batch.page_table.shape[1] * page_rows if topk_indices is None else topk_indices.shape[1]
            )
        columns = most_entries + window + (0 if causal else batch.most_rows)
        addresses = query_pos.new_empty(queries, columns)
        topk_lengths, lengths = query_pos.new_empty(queries), query_pos.new_empty(queries)
        grid, tiles = patches(queries, columns)
        launch(
            combine_indices_kernel,
            grid,
            *(topk_indices, addresses, topk_lengths, lengths, query_pos, query_sequences),
            *(batch.row_starts, batch.lengths, batch.request_slots, batch.page_table),
            *(0 if topk_indices is None else topk_indices.stride(0), batch.page_table.stride(0)),
            *(queries, columns, most_entries, ratio, window, int(causal)),
            *(ring_base, ring_rows, ring_base + slots * ring_rows, page_rows),
            **tiles,
            num_warps=BRIEF_WARPS,
        )
        return Selection(addresses, topk_lengths, lengths)
