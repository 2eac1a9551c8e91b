"""Checks that a row's bits do not depend on its batch, for the interpreter and for a GPU."""

import dataclasses
from functools import partial

import torch

from pdserve_kernels.cuda.triton.attention import work
from pdserve_kernels.formats.rows import BFLOAT16
from pdserve_kernels.interface import Experts, Rotation, RowCache
from pdserve_kernels.interface.recurrent import DeltaRule, DeltaState, OutputGate, record_width
from pdserve_kernels.reference import ReferenceOps
from pdserve_tools.selftest.cases import paged
from pdserve_tools.selftest.cases.case import Draw, error
from pdserve_tools.selftest.cases.dense import random_norm
from pdserve_tools.selftest.cases.inputs import Layout, Packing, State, encoded, packed
from pdserve_tools.selftest.cases.sparse_attention import Reach, Scene, random_rotation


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
    for first, stop in [(3, chunk - 2), (5, 13), (5, 16)]:
        assert torch.equal(attend(first, stop)[0], expected[first:stop])
    for jobs in (1024, 1):
        monkeypatch.setattr(work, "_ENOUGH_JOBS", jobs)
        for first, stop in [(chunk - 1, chunk), (0, 1), (chunk - 9, chunk - 6)]:
            result, parts = attend(first, stop)
            assert parts == (stop - first if jobs > 1 else 0)
            assert torch.equal(result, expected[first:stop])


def assert_sparse_attention_keeps_its_bits(ops, heads, width, formats, rows):
    """A chunk's rows come again in batches so small that programs share their keys."""
    draw = Draw(ops.device, ops.activation_dtype, ops.activation_dtype)
    scene = Scene(draw, Layout([(rows, 4 * rows)], 128), Reach(128, 2, 512), width, *formats)
    queries, sinks = draw.activations(rows, heads * width), draw.normal(heads, scale=3)
    rotation = random_rotation(draw, rows, width // 8)

    def attend(own, ops=ops):
        caches = (scene.own, scene.ring, scene.entries, scene.select(ops, own))
        options = {"scale": 2 * width**-0.5, "rotation": Rotation(rotation.rotary, rotation.positions[own])}
        return ops.sparse_attention.run(queries[own].clone(), *caches, sinks=sinks, **options)

    _assert_same_in_parts(attend, ops, rows)


def assert_latent_attention_keeps_its_bits(ops, heads, widths, topk, rows, length):
    draw = Draw(ops.device, ops.activation_dtype, ops.activation_dtype)
    state = State(draw, Layout([(rows, length)], 64))
    cache = RowCache(state.pages(encoded(draw, BFLOAT16, sum(widths)), 1), BFLOAT16, sum(widths))
    folded, tails = (draw.activations(rows, heads, width) for width in widths)
    chosen = draw.ints(
        torch.stack([torch.randperm(length, generator=draw.generator)[:topk] for _ in range(rows)])
    )

    def attend(own, ops=ops):
        positions = state.batch.positions[own]
        batch = dataclasses.replace(
            state.batch,
            positions=positions,
            row_sequences=state.batch.row_sequences[own],
            row_starts=draw.ints([0, len(positions)]),
            lengths=positions[-1:] + 1,
            page_table=state.batch.page_table[:, : int(positions[-1]) // 64 + 1],
        )
        choice = {"scale": 2 * sum(widths) ** -0.5, "chosen": chosen[own] if topk else None}
        return ops.latent_attention.run(
            folded[own], tails[own], cache, ops.latent_attention.plan(batch), **choice
        )

    _assert_same_in_parts(attend, ops, rows)


def assert_the_indexer_keeps_its_choice(ops, heads, width, row_format, topk, blocks, length):
    """Each head has a twin of nearly opposite weight, so the last bits of the sums decide."""
    draw, rows = Draw(ops.device, ops.activation_dtype, ops.activation_dtype), 7
    state, make = State(draw, Layout([(rows, length)], 64)), encoded(draw, row_format, width)
    keys = RowCache(state.pages(make, 1), row_format, width)
    queries = make(rows * heads).view(rows, heads, -1)
    queries[:, heads // 2 :] = queries[:, : heads // 2]
    weights = draw.normal(rows, heads // 2)
    weights = torch.cat([weights, -weights * (1 + 2**-22)], dim=1)

    def choose(own):
        own_rows = {name: getattr(state.batch, name)[own] for name in ("positions", "row_sequences")}
        batch = dataclasses.replace(state.batch, **own_rows, most_rows=own.stop - own.start)
        index = partial(
            ops.indexer.index_topk, queries[own].flatten(1), weights[own], keys, batch, ratio=1, topk=topk
        )
        chosen, candidates = index(nominate=blocks)
        return torch.cat([chosen, candidates.blocks, index(within=candidates)[0]], dim=1)

    whole = choose(slice(0, rows))
    for own in (slice(0, 1), slice(rows - 1, rows), slice(1, 6)):
        assert torch.equal(choose(own), whole[own]), own


def assert_the_delta_rule_keeps_its_bits(ops, heads, width, floor):
    """A prompt comes again as chunks, single tokens, and verified blocks whose last rows are taken back."""
    draw, length = Draw(ops.device, ops.activation_dtype, ops.activation_dtype), 70
    sizes = (3 * heads * width, heads * (width if floor else 1), heads, heads * width)
    inputs = [draw.activations(length, size) for size in sizes]
    bias = (draw.normal(heads, width if floor else 1) - 3).expand(-1, width).contiguous()
    rule = DeltaRule(draw.normal(3, 4, heads, width, scale=0.5), draw.normal(heads).exp(), bias, floor)
    norm = random_norm(draw, width)

    def run(steps, ops=ops):
        state = DeltaState(
            draw.normal(2, heads, width, width) * torch.nan,
            draw.ints([[-1] * heads] * 2),
            draw.activations(2, heads, 32, record_width(width, by_column=bool(floor))) * torch.nan,
            draw.activations(2, heads, 20, 3 * width) * torch.nan,
        )
        results, first = [], 0
        for kept, rejected in steps:
            rows = kept + rejected
            *own, gates = (torch.cat([each[first : first + kept], each[:rejected]]) for each in inputs)
            batch = State(draw, Layout([(rows, first + rows)])).batch
            batch.request_slots.fill_(1)
            gate = OutputGate(gates, norm)
            results.append(ops.recurrent.delta_attention(*own, rule, state, batch, gate)[:kept])
            first += kept
        return torch.cat(results)

    whole = run([(length, 0)])
    assert error(whole, run([(length, 0)], ReferenceOps(ops.device, ops.activation_dtype))) < 0.03
    steps = [(1, 0), (14, 3), (1, 0), (1, 0), (14, 0), (1, 16), (15, 17), (23, 0)]
    assert torch.equal(run(steps), whole)


def assert_a_norm_keeps_its_bits_after_experts(ops, hidden, rows=3):
    draw = Draw(ops.device, ops.activation_dtype, ops.activation_dtype)
    shapes = (64, hidden), (64, hidden), (hidden, 64)
    experts = ops.moe.pack(Experts(*(packed(draw, Packing(None), *shape, 4) for shape in shapes), limit=7))
    x, norm = draw.activations(rows, hidden), random_norm(draw, hidden)
    routing = ops.moe.route(draw.normal(rows, 4), draw.normal(4), top=2, scale=1)
    plain = ops.moe.experts(x, experts, routing, residual=x)
    fused, normalised = ops.moe.experts_and_norm(x, experts, routing, norm, residual=x)
    assert torch.equal(fused, plain) and torch.equal(normalised, ops.rms_norm(plain, norm))


def _assert_same_in_parts(attend, ops, rows):
    whole = attend(slice(None))
    assert error(whole, attend(slice(None), ReferenceOps(ops.device, ops.activation_dtype))) < 0.03
    for own in (slice(0, 1), slice(rows - 1, rows), slice(1, 7), slice(3, rows - 2)):
        assert torch.equal(attend(own), whole[own]), own
