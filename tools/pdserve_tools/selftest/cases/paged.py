"""Cases for the ops that write and read the paged cache."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_kernels.interface import Batch, KVCache, Ops
from pdserve_tools.selftest.cases.case import Call, Case, Draw
from pdserve_tools.selftest.cases.dense import random_norm, strided

JUNK_PAGE = 2**30

Spans = Sequence[tuple[int, int]]  # for each sequence: its rows, and its length with them


class Heads(NamedTuple):
    queries: int
    keys: int
    dim: int
    page_tokens: int = 16
    fp8: bool = False  # of the cache

    def __str__(self) -> str:
        return f"{self.queries}/{self.keys} heads of {self.dim}" + " in FP8" * self.fp8


class Pages:
    """A batch on shuffled pages of a pool that is full of NaN."""

    def __init__(self, draw: Draw, heads: Heads, spans: Spans, table_tokens: int = 0) -> None:
        self._size = size = heads.page_tokens
        counts = [-(-length // size) for _, length in spans]
        owned = torch.randperm(sum(counts), generator=draw.generator).split_with_sizes(counts)
        table = torch.full((len(spans), max([table_tokens // size, *counts]) + 1), JUNK_PAGE)
        for row, pages in zip(table, owned, strict=True):
            row[: len(pages)] = pages
        shape = (sum(counts) + 1, 3, heads.keys, size, heads.dim)
        dtype = torch.float8_e4m3fn if heads.fp8 else draw.dtype
        self.memory = torch.full(shape, torch.nan, dtype=dtype, device=draw.device)
        self.cache = KVCache(self.memory[:, 0], self.memory[:, 2])
        self._table, self._spans, self._draw = table, spans, draw

        sequences, positions = _places([range(length - rows, length) for rows, length in spans])
        self.batch = Batch(
            positions=draw.ints(positions),
            cache_locations=draw.ints(table[sequences, positions // size] * size + positions % size),
            row_sequences=draw.ints(sequences),
            row_starts=draw.ints([0, *itertools.accumulate(rows for rows, _ in spans)]),
            lengths=draw.ints([length for _, length in spans]),
            request_slots=draw.ints(range(len(spans))),
            page_table=draw.ints(table),
            most_rows=max((rows for rows, _ in spans), default=0),
        )

    def fill(self, window: int | None) -> int:
        """Writes only what some row can see, and returns its size in bytes."""
        seen = [range(max(0, end - rows - (window or end) + 1), end) for rows, end in self._spans]
        sequences, positions = _places(seen)
        pages = self._draw.ints(self._table[sequences, positions // self._size])
        offsets = self._draw.ints(positions % self._size)
        _, kv_heads, _, head_dim = self.cache.keys.shape
        for pool in (self.cache.keys, self.cache.values):
            pool[pages, :, offsets] = self._draw.normal(len(pages), kv_heads, head_dim, dtype=pool.dtype)
        return 2 * len(pages) * kv_heads * head_dim * self.memory.itemsize


def _places(ranges: list[range]) -> tuple[Tensor, Tensor]:
    """The sequence and position of each element."""
    counts = torch.tensor([len(positions) for positions in ranges], dtype=torch.int64)
    positions = torch.tensor(list(itertools.chain(*ranges)), dtype=torch.int64)
    return torch.arange(len(ranges)).repeat_interleave(counts), positions


def rope_and_cache(label: str, heads: Heads, spans: Spans, *, norms: bool = False) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        pages = Pages(draw, heads, spans)
        qkv = strided(draw, len(pages.batch.cache_locations), (heads.queries + 2 * heads.keys) * heads.dim)
        angles = draw.normal(max([1, *(length for _, length in spans)]), heads.dim // 2, scale=3)
        rotary = torch.cat([angles.cos(), angles.sin()], dim=1)
        query_norm, key_norm = (random_norm(draw, heads.dim) if norms else None for _ in range(2))

        def run() -> tuple[Tensor, Tensor]:
            queries = ops.rope_and_cache(
                qkv, rotary, pages.cache, pages.batch, query_norm=query_norm, key_norm=key_norm
            )
            return queries, pages.memory

        return Call(run, 2 * qkv.nbytes)

    return Case("rope_and_cache", f"{label}, {heads}", prepare)


def cache_in_fp8(heads: Heads, spans: Spans) -> Case:
    """Keys turn by right angles, so that no value lies within a rounding error of a tie. Some saturate."""

    def prepare(ops: Ops, draw: Draw) -> Call:
        pages = Pages(draw, heads._replace(fp8=True), spans)
        qkv = strided(draw, len(pages.batch.cache_locations), (heads.queries + 2 * heads.keys) * heads.dim)
        qkv *= draw.normal(*qkv.shape, scale=5).round().exp2()
        turns = draw.below(2, max(length for _, length in spans), heads.dim // 2).float()
        rotary = torch.cat([turns, 1 - turns], dim=1)

        def run() -> Tensor:
            ops.rope_and_cache(qkv, rotary, pages.cache, pages.batch)
            return pages.memory.view(torch.uint8)

        return Call(run, 2 * qkv.nbytes)

    return Case("rope_and_cache", f"{heads} in FP8", prepare)


def attention(
    label: str,
    heads: Heads,
    spans: Spans,
    *,
    window: int | None = None,
    causal: bool = True,
    anchored: bool = False,
    table_tokens: int = 0,
) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        pages = Pages(draw, heads, spans, table_tokens)
        cached_bytes = pages.fill(window)
        queries = strided(draw, len(pages.batch.cache_locations), heads.queries * heads.dim)
        scale = 2 * heads.dim**-0.5  # sharp enough that one wrong key shows

        def run() -> Tensor:
            return ops.paged_attention.run(
                queries,
                pages.cache,
                ops.paged_attention.plan(pages.batch),
                scale=scale,
                window=window,
                causal=causal,
                anchored=anchored,
            )

        return Call(run, cached_bytes + 2 * queries.nbytes)

    return Case("attention", f"{label}, {heads}", prepare)


_RAGGED = [(1, 16), (0, 0), (37, 81), (1, 17), (6, 64), (0, 0), (16, 16), (1, 1)]
_BLOCKS = [(5, 5), (5, 33), (0, 0), (5, 130)]
EDGE_CASES = [
    rope_and_cache("no sequences", Heads(4, 2, 64), []),
    rope_and_cache("ragged", Heads(6, 2, 64), _RAGGED),
    rope_and_cache("norms", Heads(3, 1, 80, 5), _RAGGED, norms=True),
    rope_and_cache("keys only", Heads(0, 2, 256, 1), _BLOCKS, norms=True),
    cache_in_fp8(Heads(2, 2, 64), _RAGGED),
    attention("ragged", Heads(3, 1, 80, fp8=True), _RAGGED[:4]),
    attention("window", Heads(4, 1, 128, 64, fp8=True), [(20, 200), (1, 600)], window=130),
    attention("no sequences", Heads(4, 2, 64), []),
    attention("no rows", Heads(4, 2, 64), [(0, 0), (0, 0)]),
    attention("ragged", Heads(6, 2, 64), _RAGGED),
    attention("ragged", Heads(1, 1, 256, 7), _RAGGED),
    attention("window", Heads(4, 1, 96, 1), _RAGGED, window=9),
    attention("split decode", Heads(8, 2, 128), [(1, 700), (1, 256), (1, 257), (0, 0), (1, 1)]),
    attention("split verify", Heads(3, 1, 64, 128), [(6, 515), (6, 259), (6, 6)]),
    attention("split window", Heads(2, 1, 64), [(4, 900), (1, 3)], window=600),
    attention("ragged", Heads(6, 2, 64, 64), [*_RAGGED, (70, 600), (2, 1030)]),
    attention("window", Heads(4, 1, 128, 64), [(40, 700), (1, 1100), (3, 3)], window=130),
    attention("many heads", Heads(71, 1, 64, 64), [(1, 520), (2, 2)]),
    attention("growing segments", Heads(1, 1, 16, 64), [(1, 8200)]),
    attention("block", Heads(4, 2, 128, 64), _BLOCKS, causal=False, window=20, anchored=True),
    attention("wide table", Heads(2, 1, 128), [(1, 40), (0, 0)], table_tokens=16384),
    attention("block", Heads(4, 2, 64), _BLOCKS, causal=False),
    attention("block with a window", Heads(4, 1, 64), _BLOCKS, causal=False, window=3),
    attention("anchored block", Heads(4, 1, 128), _BLOCKS, causal=False, window=20, anchored=True),
]
_8B, _WIDE = Heads(32, 8, 128, 64), Heads(16, 8, 256, 64)
MODEL_CASES = [
    rope_and_cache("2,048 rows", _8B, [(2048, 2048)], norms=True),
    rope_and_cache("2,048 rows", Heads(32, 8, 64), [(2048, 2048)]),
    attention("decode 1 x 16,384", _8B, [(1, 16384)]),
    attention("decode 32 x 2,048", _8B, [(1, 2048)] * 32),
    attention("verify 8 x 2,048", _8B, [(6, 2048)] * 8),
    attention("draft 8 x 2,048", _8B, [(5, 2048)] * 8, causal=False, window=1024, anchored=True),
    attention("prefill 1,024 of 2,048", _8B, [(1024, 2048), (1, 1000), (6, 500)]),
    cache_in_fp8(_8B, [(2048, 2048)]),
    attention("decode 8 x 2,048", _8B._replace(fp8=True), [(1, 2048)] * 8),
    attention("prefill 1,024 of 2,048", _8B._replace(fp8=True), [(1024, 2048), (1, 1000), (6, 500)]),
    attention("decode 8 x 2,048", Heads(9, 3, 64), [(1, 2048)] * 8),
    attention("prefill 1,024", Heads(9, 3, 64, 64), [(1024, 1024)]),
    attention("decode 8 x 2,048", _WIDE, [(1, 2048)] * 8),
    attention("prefill 1,024", _WIDE, [(1024, 1024)], window=512),
]
