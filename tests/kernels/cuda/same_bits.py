"""Checks that a row's bits do not depend on its batch, for the interpreter and for a GPU."""

import dataclasses

import torch

from pdserve_kernels.cuda.triton.attention import work
from pdserve_tools.selftest.cases import paged
from pdserve_tools.selftest.cases.case import Draw


def assert_attention_keeps_its_bits(ops, heads, length, monkeypatch, *, chunk=40, window=None):
    """The last rows of a chunk come again as a shorter chunk, a verified block and a single token."""
    draw = Draw(ops.device, ops.activation_dtype, ops.activation_dtype)
    pages = paged.Pages(draw, heads, [(chunk, length)])
    pages.fill(window)
    queries, attention = draw.activations(chunk, heads.queries * heads.dim), ops.paged_attention

    def attend(first, stop):
        batch = dataclasses.replace(
            pages.batch,
            positions=pages.batch.positions[first:stop],
            row_starts=draw.ints([0, stop - first]),
            lengths=draw.ints([length - chunk + stop]),
            most_rows=stop - first,
        )
        plan = attention.plan(batch)
        result = attention.run(queries[first:stop], pages.cache, plan, scale=0.2, window=window)
        return result, sum(int(each.merges[0, 0]) for each in plan._work.values())

    expected, parts = attend(0, chunk)
    assert parts == 0 and expected.isfinite().all()
    assert torch.equal(attend(3, chunk - 2)[0], expected[3:-2])
    for jobs in (1024, 1):
        monkeypatch.setattr(work, "_ENOUGH_JOBS", jobs)
        for first, stop in [(chunk - 1, chunk), (0, 1), (chunk - 9, chunk - 6)]:
            result, parts = attend(first, stop)
            assert parts == (stop - first if jobs > 1 else 0)
            assert torch.equal(result, expected[first:stop])
