"""The sparse Triton kernels against the reference, under the interpreter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve_kernels.cuda.triton.attention import indexer
from pdserve_kernels.errors import KernelError
from pdserve_kernels.formats.rows import BFLOAT16, FLOAT32, FP8, MXFP4, MXFP8, NVFP4, fp8_with_tail
from pdserve_kernels.interface import (
    Blocks,
    ExpertGroups,
    Experts,
    HyperConnectionWeights,
    Routing,
    RowCache,
)
from pdserve_tools.selftest.cases import large_families as cases
from pdserve_tools.selftest.cases import sparse_attention
from pdserve_tools.selftest.cases.case import Call, Case, Draw
from pdserve_tools.selftest.cases.inputs import State, encoded, packed, whole_numbers
from pdserve_tools.selftest.cases.large_families import Layout, Packing, Reach
from tests.kernels.ahead_of_time import HOPPER_KERNELS, LARGE_FAMILY_KERNELS, record
from tests.kernels.cases import LARGE_FAMILY_OPS
from tests.kernels.cuda.interpreted import assert_matches_reference, bounds_checked, interpreted_ops
from tests.kernels.cuda.same_bits import (
    assert_latent_attention_keeps_its_bits,
    assert_sparse_attention_keeps_its_bits,
    assert_the_delta_rule_keeps_its_bits,
)

DTYPES = [torch.float32, torch.bfloat16]
PACKINGS = [
    cases.FP8_128,
    cases.FP8_32,
    cases.FP4_ROWS,
    cases.UNQUANTISED,
    Packing("e2m1", (1, 32), "float32"),
    cases.NVFP4_ROWS,
    cases.INT4_ROWS,
    Packing("int4", (1, 64), "float32"),
]
seeded = settings(derandomize=True, database=None, deadline=None)
dtypes = st.sampled_from(DTYPES)
formats = st.sampled_from([MXFP8, NVFP4, MXFP4, FP8, fp8_with_tail(8), BFLOAT16, FLOAT32])
widths = st.integers(2, 20).map(lambda eighths: 8 * eighths)
ratios = st.sampled_from([1, 2, 3, 4, 12])


@st.composite
def layouts(draw, rows=(1, 1, 3, 0), longest=60):
    page_tokens = draw(st.sampled_from([12, 24]))
    near_a_boundary = st.builds(
        lambda pages, by: pages * page_tokens + by, st.integers(1, 2), st.integers(-1, 1)
    )
    length = near_a_boundary | st.integers(1, longest)
    span = st.builds(lambda count, end: (min(count, end), end if count else 0), st.sampled_from(rows), length)
    spans = draw(
        st.lists(span, min_size=1, max_size=3).filter(lambda spans: any(count for count, _ in spans))
    )
    return Layout(spans, page_tokens, draw(st.sampled_from([0, 2048])))


@pytest.mark.parametrize("activations", DTYPES, ids=str)
@pytest.mark.parametrize("case", cases.EDGE_CASES, ids=str)
def test_edge_cases(case, activations):
    assert_matches_reference(case, activations)


@pytest.mark.parametrize("floor", [-5.0, None])
def test_the_delta_rule_gives_a_token_the_same_bits_in_any_step(floor):
    assert_the_delta_rule_keeps_its_bits(interpreted_ops(torch.float32), 1, 16, floor)


def test_the_edge_cases_reach_every_op_kernel_and_tiling():
    assert (
        {case.op for case in cases.EDGE_CASES} == {case.op for case in cases.MODEL_CASES} == LARGE_FAMILY_OPS
    )
    launches = record(cases.EDGE_CASES, capability=100)
    assert {each.kernel.__name__ for each in launches} >= LARGE_FAMILY_KERNELS - HOPPER_KERNELS
    products = [each for each in launches if each.kernel.__name__ == "general_product_kernel"]
    assert {each.keywords["tile_lines"] for each in products} == {16, 64, 128}
    for name in ("index_scores", "latent_attention", "project_streams"):
        splits = {each.grid[-1] for each in launches if each.kernel.__name__ == f"{name}_kernel"}
        assert min(splits) == 1 < max(splits), name


@pytest.mark.parametrize("layout", [Layout([]), Layout([(0, 0), (0, 0)])], ids=["no sequences", "no rows"])
def test_an_empty_batch_gives_empty_results(layout):
    for case in (
        cases.rotate(0, 2, 64, 16, MXFP8),
        cases.rotate_tails(0, 2, 64, 16),
        cases.compress(layout, 32, 4),
        cases.index(layout, 4, 32, MXFP4, 1, 4, Blocks(2, 8)),
        cases.combine(layout, Reach(8, 2, 4), MXFP8),
        cases.attention(layout, Reach(8, 2), 4, 64, MXFP8),
        cases.latent_attention(layout, 4, 32, 16),
        cases.latent_attention(layout, 4, 32, 16, topk=4),
        cases.layer_norm(0, 32),
        cases.sigmoid_gate(0, 32),
        cases.mix_depths(0, 2, 16),
        cases.packed_linear(0, 64, 32, cases.FP8_32),
        cases.route(0, 8, 2),
        cases.route(0, 8, 2, by_token=True),
        cases.experts(0, 64, 32, cases.FP4_ROWS, count=2, top=2),
        cases.mix(0, 4, 16),
        cases.collapse(0, 4, 16),
        cases.expand(0, 4, 16),
        cases.ngram_embed(layout, 3, 2, 32, cases.FP8_ROWS),
        cases.ngram_update(0, 4, 16),
    ):
        with bounds_checked():
            results = case.call(interpreted_ops(torch.float32), torch.float32).run()
        assert {len(each) for each in (results if isinstance(results, tuple) else [results])} == {0}, case
    for case in (cases.write_ring(layout, MXFP8, 32, 8), cases.write_entries(layout, MXFP8, 32, 2)):
        assert_matches_reference(case, torch.float32)


@settings(seeded, max_examples=25)
@given(layouts(rows=(1, 6, 40, 0)), formats, widths, ratios, st.booleans(), st.booleans(), dtypes)
def test_generated_caches(layout, row_format, width, ratio, overlap, bias, activations):
    for case in (
        cases.rotate(len(layout.spans), 3, width, 8, row_format, ratio=ratio),
        cases.rotate_tails(len(layout.spans), 3, width, 8, inverse=overlap),
        cases.write_ring(layout, row_format, width, ratio),
        cases.write_entries(layout, row_format, width, ratio),
        cases.compress(layout, width, ratio, overlap=overlap, bias=bias),
        cases.ngram_embed(layout, min(1 + ratio, 4), 1, width, cases.FP8_ROWS),
    ):
        assert_matches_reference(case, activations)


@settings(seeded, max_examples=25)
@given(
    layouts(),
    st.builds(Reach, st.integers(1, 40), ratios, st.sampled_from([3, 0, 40]), st.booleans()),
    st.sampled_from([1, 4, 17]),
    widths,
    st.tuples(formats, formats),
    dtypes,
)
def test_generated_attention(layout, reach, heads, width, both_formats, activations):
    assert_matches_reference(cases.combine(layout, reach, MXFP8), activations)
    assert_matches_reference(cases.attention(layout, reach, heads, width, *both_formats), activations)


@settings(seeded, max_examples=25)
@given(
    layouts(rows=(1, 1, 4, 9, 0), longest=300),
    st.sampled_from([1, 8, 12, 17, 96]),
    widths,
    st.sampled_from([8, 64]),
    st.sampled_from([0, 0, 5, 260]),
    dtypes,
)
def test_generated_latent_attention(layout, heads, latent, tail, topk, activations):
    assert_matches_reference(cases.latent_attention(layout, heads, latent, tail, topk), activations)


@pytest.mark.parametrize("topk", [0, 1100], ids=["all", "more choices than are scanned at once"])
def test_latent_attention_at_its_real_width(topk):
    assert_matches_reference(
        cases.latent_attention(Layout([(1, 1200)], 64), 16, 512, 64, topk), torch.bfloat16
    )


@settings(seeded, max_examples=15)
@given(st.integers(1, 8), st.integers(2, 40), st.data())
def test_generated_groups_of_experts(count, size, data):
    kept = data.draw(st.integers(1, count))
    top = data.draw(st.integers(1, min(16, kept * size)))
    case = cases.route_by_sigmoid(9, count * size, top, ExpertGroups(count, kept))
    assert_matches_reference(case, torch.float32)


@settings(seeded, max_examples=25)
@given(
    layouts(longest=300),
    st.sampled_from([1, 32, 40]),
    formats,
    ratios,
    st.integers(1, 6),
    st.none() | st.builds(Blocks, st.sampled_from([8, 1, 3]), st.integers(1, 9)),
)
def test_generated_indexers(layout, heads, row_format, ratio, topk, blocks):
    assert_matches_reference(cases.index(layout, heads, 32, row_format, ratio, topk, blocks), torch.float32)


@settings(seeded, max_examples=16)
@given(
    st.sampled_from([1, 17, 70]),
    st.sampled_from([32, 96, 160]),
    st.sampled_from(PACKINGS),
    st.integers(1, 3),
    st.integers(1, 3),
    dtypes,
)
def test_generated_experts_and_streams(rows, hidden, packing, count, top, activations):
    for case in (
        cases.experts(rows, hidden, 32, packing, count, top),
        cases.packed_linear(rows, hidden, 20, packing, groups=count),
        cases.route(rows, hidden, top),
        cases.mix(min(rows, 9), count + 1, hidden, iterations=top),
        cases.collapse(rows, count, hidden),
        cases.expand(rows, count, hidden),
        cases.ngram_update(rows, count, hidden),
    ):
        assert_matches_reference(case, activations)


def test_attention_has_the_same_bits_in_every_batch():
    ops = interpreted_ops(torch.bfloat16)
    assert_sparse_attention_keeps_its_bits(ops, 2, 32, (MXFP8, NVFP4), 9)
    assert_latent_attention_keeps_its_bits(ops, 2, (16, 16), 0, 8, 2052)


def test_more_lines_than_are_sorted_at_once():
    assert_matches_reference(cases.experts(350, 32, 32, cases.FP4_ROWS, count=2, top=3), torch.bfloat16)


@pytest.mark.parametrize("scale", [1, 0], ids=["a shortlist", "too many ties for one"])
def test_a_long_context_is_chosen_from_in_parts(monkeypatch, scale):
    monkeypatch.setattr(indexer, "_MOST_SCORE_BYTES", 1)
    monkeypatch.setattr(
        sparse_attention, "whole_numbers", lambda draw, *shape, **_: whole_numbers(draw, *shape, scale=scale)
    )
    case = cases.index(Layout([(16, 20), (1, 300)]), 4, 32, MXFP4, ratio=1, topk=6, blocks=Blocks(2, 15))
    assert_matches_reference(case, torch.float32)


def test_padding_sequences_rank_poison_like_the_reference():
    """They share a scratch page, which may hold anything."""

    def prepare(ops, draw):
        state, make = State(draw, Layout([(2, 30), (2, 20), (2, 30)])), encoded(draw, MXFP4, 32, exact=True)
        keys = RowCache(state.pages(make, 1), MXFP4, 32)
        keys.rows[:, ::3] = 0xFF
        state.batch.page_table[1:] = len(keys.rows) - 1
        queries, weights = make(6 * 4).view(6, -1), whole_numbers(draw, 6, 4, scale=2)

        def run():
            chosen, found = ops.indexer.index_topk(
                queries, weights, keys, state.batch, ratio=1, topk=5, nominate=Blocks(2, 6)
            )
            return chosen, found.blocks

        return Call(run, 0)

    assert_matches_reference(Case("index_topk", "padding", prepare), torch.float32)


@pytest.mark.parametrize("value", [torch.nan, 0.5], ids=["nan", "ties"])
@pytest.mark.parametrize(
    "rule", [{}, {"scoring": "sigmoid", "groups": ExpertGroups(6, 2)}], ids=["all", "groups"]
)
def test_a_row_without_a_best_expert_takes_the_first_and_spares_its_neighbours(value, rule):
    ops, logits = interpreted_ops(torch.float32), torch.randn(3, 12)
    expected = ops.moe.route(logits, torch.zeros(12), top=3, scale=1, **rule)
    logits[1] = value
    with bounds_checked():
        routing = ops.moe.route(logits, torch.zeros(12), top=3, scale=1, **rule)
    assert routing.experts[1].tolist() == [0, 1, 2]
    assert torch.equal(routing.weights[::2], expected.weights[::2])


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_a_row_of_nan_reaches_no_other_row_of_its_tile():
    ops, draw = (
        interpreted_ops(torch.float32),
        Draw(torch.device("cpu"), *[torch.float32] * 2),
    )
    experts = ops.moe.pack(Experts(*(packed(draw, cases.FP4_ROWS, 32, 32, 2) for _ in range(3)), limit=7))
    routing = Routing(draw.ints([[0, 1]] * 3), torch.ones(3, 2))
    mixer, x = (
        HyperConnectionWeights(
            ops.residual.pack(draw.normal(8, 32)), draw.normal(8), torch.ones(3), 2, 1e-6, 1e-6, 2
        ),
        draw.normal(3, 32),
    )
    for run in (
        lambda rows: ops.moe.experts(rows, experts, routing),
        lambda rows: ops.residual.mix(ops.residual.project(rows, mixer)).carry,
    ):
        found = run(x.index_fill(0, torch.tensor(1), torch.nan))
        assert found[1].isnan().all()
        assert torch.equal(found[::2], run(x)[::2])


@pytest.mark.parametrize(
    "limits", [(1e-3, 1e-3), (4, 25), (1e4, 1e4)], ids=["saturated", "Kimi K3", "linear"]
)
def test_soft_limits_are_precise_at_any_size(limits):
    assert_matches_reference(cases.experts(5, 64, 32, cases.UNQUANTISED, soft_limits=limits), torch.float32)


@pytest.mark.parametrize(("latent", "tail"), [(520, 64), (512, 72)])
def test_too_wide_a_latent_is_refused(latent, tail):
    with pytest.raises(KernelError, match=rf"up to 512 \+ 64 values, not {latent} \+ {tail}"):
        record([cases.latent_attention(Layout([(1, 1)]), 4, latent, tail)])


@pytest.mark.parametrize(("topk", "blocks"), [(4097, None), (4, Blocks(129, 2)), (4, Blocks(8, 4097))])
def test_too_wide_a_choice_is_refused(topk, blocks):
    with pytest.raises(KernelError, match="keeps at most 4096 entries, or blocks of up to 128"):
        record([cases.index(Layout([(1, 1)]), 4, 32, MXFP4, 1, topk, blocks)])
