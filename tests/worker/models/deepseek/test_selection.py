"""Choosing entries and combining them with the window, against plain loops over tensors."""

import itertools

import pytest
import torch

from pdserve_kernels.formats.rows import FLOAT32
from pdserve_kernels.interface import Batch, Blocks, RowCache
from pdserve_kernels.reference import ReferenceOps, common

OPS = ReferenceOps(torch.device("cpu"), torch.float32)
SPANS = [(0, 3), (41, 60), (0, 0), (22, 23)]  # a start, an extend longer than the ring, padding, a decode
SLOTS, RING_ROWS, WINDOW, RATIO, PAGE_ROWS, PAGES = [2, 0, 4, 3], 11, 8, 4, 2, 40


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.fixture
def batch():
    torch.manual_seed(0)
    positions = ints([t for span in SPANS for t in range(*span)])
    return Batch(
        positions=positions,
        cache_locations=positions,
        row_sequences=ints([index for index, span in enumerate(SPANS) for _ in range(*span)]),
        row_starts=ints([0, *itertools.accumulate(stop - start for start, stop in SPANS)]),
        lengths=ints([stop for _, stop in SPANS]),
        request_slots=ints(SLOTS),
        page_table=torch.randperm(PAGES).int().view(len(SPANS), -1),
        most_rows=19,
    )


def cache(values):
    return RowCache(FLOAT32.encode(values), FLOAT32, values.shape[-1])


def labelled_rows(batch):
    """A flat space in which each row holds (sequence, kind, number): kind 0 is a position, 1 an entry."""
    own = torch.stack([batch.row_sequences, torch.zeros_like(batch.positions), batch.positions], dim=1)
    ring, pages = torch.full((5, RING_ROWS, 3), -9), torch.full((PAGES, PAGE_ROWS, 3), -9)
    for sequence, (start, stop) in enumerate(SPANS):
        for t in range(start):
            ring[SLOTS[sequence], t % RING_ROWS] = torch.tensor([sequence, 0, t])
        for j in range(stop // RATIO):
            pages[batch.page_table[sequence, j // PAGE_ROWS], j % PAGE_ROWS] = torch.tensor([sequence, 1, j])
    return torch.cat([own, ring.flatten(0, 1), pages.flatten(0, 1)]), cache(ring), cache(pages)


@pytest.mark.parametrize(
    "queries", [slice(None), slice(5, 12), [4, 9, 14, 1]], ids=["trailing", "offset", "strided"]
)
@pytest.mark.parametrize("kind", ["top-k", "holes", "every entry", "window only", "block"])
def test_combine_topk_swa_indices(batch, kind, queries):
    space, ring, pages = labelled_rows(batch)
    query_pos, sequences = batch.positions[queries], batch.row_sequences[queries]
    topk = torch.full((len(query_pos), 6), 10**6, dtype=torch.int32)  # junk past the span
    for row, t in enumerate(query_pos):
        chosen = torch.randperm((t + 1) // RATIO)[:6]
        topk[row, : len(chosen)] = chosen
    if kind == "holes":
        topk[:, [0, 3]] = -1
    has_topk, has_entries = kind in ("top-k", "holes"), kind not in ("window only", "block")
    found = OPS.sparse_attention.plan(
        batch,
        topk if has_topk else None,
        query_pos,
        sequences,
        ring=ring,
        window=WINDOW,
        compressed=pages if has_entries else None,
        ratio=RATIO,
        causal=kind != "block",
    )
    for row, (t, sequence) in enumerate(zip(query_pos.tolist(), sequences.tolist(), strict=True)):
        visible, (start, stop) = (t + 1) // RATIO * has_entries, SPANS[sequence]
        entries = topk[row, :visible].tolist() if has_topk else range(visible)
        window = range(start - WINDOW, stop) if kind == "block" else range(t - WINDOW + 1, t + 1)
        expected = [None if j == -1 else [sequence, 1, j] for j in entries]
        expected += [[sequence, 0, s] for s in window if s >= 0]
        rows = [None if address == -1 else space[address].tolist() for address in found.addresses[row]]
        assert rows == expected + [None] * (len(rows) - len(expected))
        assert (found.topk_lengths[row], found.lengths[row]) == (len(entries), len(expected))


@pytest.mark.parametrize("values_at_once", [1 << 20, 16], ids=["whole", "tiled"])
def test_the_indexer_breaks_ties_low_and_keeps_to_its_candidates(batch, monkeypatch, values_at_once):
    monkeypatch.setattr(common, "VALUES_AT_ONCE", values_at_once)
    rows, blocks = len(batch.positions), Blocks(size=2, count=3)
    keys, queries, weights = (
        torch.randint(-1, 2, shape).float() for shape in ((PAGES, PAGE_ROWS, 4), (2, rows, 2, 4), (rows, 2))
    )

    def choose(which, **options):
        encoded = FLOAT32.encode(queries[which]).flatten(1)
        return OPS.indexer.index_topk(encoded, weights, cache(keys), batch, ratio=RATIO, topk=4, **options)

    def best(scores, count):
        ranked = sorted(sorted(scores, key=lambda index: (-scores[index], index))[:count])
        return ranked + [-1] * (count - len(ranked))

    first, candidates = choose(0, nominate=blocks)
    second, _ = choose(1, within=candidates)
    for row, (t, sequence) in enumerate(zip(batch.positions, batch.row_sequences, strict=True)):
        visible = keys[batch.page_table[sequence]].flatten(0, 1)[: (t + 1) // RATIO]
        own, later = (dict(enumerate((weights[row] @ (q[row] @ visible.T).relu()).tolist())) for q in queries)
        ratings = {j // 2: max(own[j], own.get(j + 1, torch.inf)) for j in range(0, len(own), 2)}
        ratings |= {max(ratings): torch.inf} if ratings else {}
        kept = best(ratings, blocks.count)
        assert (first[row].tolist(), candidates.blocks[row].tolist()) == (best(own, 4), kept)
        assert second[row].tolist() == best({j: score for j, score in later.items() if j // 2 in kept}, 4)
