"""The Triton kernels against the reference, under the interpreter."""

import mmap

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve_kernels.cuda.triton import sampling as triton_sampling
from pdserve_kernels.cuda.triton import sort_keys
from pdserve_kernels.cuda.triton.activations import Gating
from pdserve_kernels.cuda.triton.attention.softmax import Spacing, segment_count, segment_start
from pdserve_kernels.cuda.triton.attention.work import list_work
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.products.job import Job
from pdserve_kernels.cuda.triton.products.tiled import TiledProduct
from pdserve_kernels.cuda.triton.products.tilings import NARROW, tilings_for
from pdserve_kernels.interface import KVCache
from pdserve_kernels.reference.sampling import gumbel_noise, splitmix64
from pdserve_kernels.select import load_ops
from pdserve_tools.selftest.cases import dense, paged, sampling
from pdserve_tools.selftest.cases.case import TOLERANCE, Draw
from tests.kernels.ahead_of_time import DENSE_KERNELS, record
from tests.kernels.cases import attend, ints, random_norm, rotary_table, sampling_rows
from tests.kernels.cuda.interpreted import DTYPES, assert_matches_reference, bounds_checked, interpreted_ops
from tests.kernels.cuda.same_bits import assert_attention_keeps_its_bits

CPU = torch.device("cpu")
seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize("activations", DTYPES, ids=str)
@pytest.mark.parametrize("case", dense.EDGE_CASES + paged.EDGE_CASES, ids=str)
def test_edge_cases(case, activations):
    assert_matches_reference(case, activations)


@pytest.mark.parametrize("case", sampling.EDGE_CASES, ids=str)
def test_sampling_edge_cases(case):
    assert_matches_reference(case, torch.float32)


def test_the_edge_cases_reach_every_kernel():
    launches = record(dense.EDGE_CASES + paged.EDGE_CASES + sampling.EDGE_CASES)
    assert {each.kernel.__name__ for each in launches} == DENSE_KERNELS


@pytest.mark.parametrize("tiling", tilings_for(torch.device("meta"), torch.bfloat16), ids=str)
def test_each_tiling_of_a_product_covers_ragged_shapes(tiling):
    x, weight = torch.randn(9 * tiling.rows + 1, 24), torch.randn(tiling.outputs + 6, 24)
    with bounds_checked():
        gated = TiledProduct(weight[None], (tiling,))(Job(x, torch.float32, gating=Gating()))
    expected = torch.nn.functional.silu(x @ weight[::2].T) * (x @ weight[1::2].T)
    torch.testing.assert_close(gated, expected, rtol=1e-4, atol=1e-4)


def test_a_narrow_weight_adds_the_sums_of_its_blocks_in_order():
    """As its kernel for a few rows does, which only a GPU can run."""
    x, weight = torch.randn(3, 300), torch.randn(5, 300)
    blocks = zip(x.double().split(128, 1), weight.double().split(128, 1), strict=True)
    expected = sum((left @ right.T).float() for left, right in blocks)
    for tiling in NARROW:
        assert torch.equal(TiledProduct(weight[None], (tiling,))(Job(x, torch.float32)), expected)


@pytest.mark.parametrize(
    ("lengths", "split"), [([2000] * 4, 0), ([2000] * 5, 5), ([2000] * 2, 2), ([6000, 900, 900, 900], 4)]
)
def test_sequences_stay_whole_if_they_fill_the_gpu_once_and_evenly(lengths, split):
    draw = Draw(torch.device("cpu"), torch.float32, torch.float32)
    batch = paged.Pages(draw, paged.Heads(1, 1, 16, 256), [(1, length) for length in lengths]).batch
    assert list_work(batch, 8, 1, 16, 256, 16, 16, 2**30, programs=32).merges[0, 0] == split


@pytest.mark.parametrize("spacing", [Spacing(512, 4), Spacing(128, 8)], ids=str)
def test_the_host_counts_the_segments_that_the_kernels_use(spacing):
    starts = torch.empty(64, dtype=torch.int32)
    launch(starts_kernel, (1,), starts, spacing, len(starts))
    assert starts[0] == 0 and (starts.diff() >= spacing.least).all() and (starts % spacing.least == 0).all()
    for count, start in list(enumerate(starts.tolist()))[1:]:
        assert (segment_count(start, spacing), segment_count(start + 1, spacing)) == (
            count,
            count + 1,
        )


@triton.jit
def starts_kernel(starts, spacing: tl.constexpr, count: tl.constexpr):
    tl.store(starts + tl.arange(0, count), segment_start(tl.arange(0, count), spacing))


def test_attention_has_the_same_bits_split_whole_and_in_a_chunk(monkeypatch):
    assert_attention_keeps_its_bits(interpreted_ops(torch.float32), paged.Heads(2, 1, 32), 1040, monkeypatch)


@st.composite
def layouts(draw):
    kv_heads, group = draw(st.integers(1, 2)), draw(st.sampled_from([1, 2, 3, 4, 7, 8]))
    page_tokens = draw(st.sampled_from([1, 5, 16, 64, 256]))
    heads = paged.Heads(kv_heads * group, kv_heads, draw(st.integers(4, 16)) * 16, page_tokens)
    near_a_boundary = st.builds(
        lambda pages, by: pages * page_tokens + by, st.integers(1, 2), st.integers(-1, 1)
    )
    length = st.one_of(near_a_boundary, st.integers(0, 600))
    span = st.builds(lambda rows, end: (min(rows, end), end), st.sampled_from([1, 1, 6, 19, 0]), length)
    return heads, draw(st.lists(span, min_size=1, max_size=3))


@settings(seeded, max_examples=30)
@given(layouts(), st.sampled_from(DTYPES), st.none() | st.integers(1, 400), st.booleans(), st.booleans())
def test_generated_attention(layout, activations, window, causal, anchored):
    case = paged.attention("generated", *layout, window=window, causal=causal, anchored=anchored)
    assert_matches_reference(case, activations)


@settings(seeded, max_examples=15)
@given(layouts(), st.sampled_from(DTYPES), st.booleans())
def test_generated_cache_writes(layout, activations, norms):
    assert_matches_reference(paged.rope_and_cache("generated", *layout, norms=norms), activations)


@settings(seeded, max_examples=15)
@given(st.integers(0, 9), st.integers(1, 5000), st.sampled_from(DTYPES))
def test_generated_rows(rows, width, activations):
    for case in (dense.rms_norm(rows, width), dense.gated_linear(rows, 16, width)):
        assert_matches_reference(case, activations)
    assert_matches_reference(sampling.logprobs(rows % 3, width, rows), torch.float32)


def test_hundreds_of_sequences_without_rows():
    spans = [(1, 3), *[(0, 0)] * 270, (2, 20), (0, 0)]
    assert_matches_reference(paged.attention("padded", paged.Heads(2, 1, 64), spans), torch.float16)


@pytest.mark.parametrize(
    "case",
    [
        dense.linear(7, 48, 101, "bias", "residual"),
        dense.logits(5, 16, 101),
        paged.rope_and_cache("norms", paged.Heads(4, 2, 64), [(5, 33)], norms=True),
        paged.attention("verify", paged.Heads(4, 2, 64), [(5, 33)]),
    ],
    ids=str,
)
def test_a_cpu_has_float32_activations_beside_bfloat16_weights(case):
    ops = load_ops("triton", CPU, torch.bfloat16)
    # A key may round to its neighbour in the cache. All else is as exact as float32.
    rounded_to = torch.bfloat16 if case.op == "rope_and_cache" else torch.float32
    assert ops.activation_dtype == torch.float32
    assert case.error(ops, torch.bfloat16) <= TOLERANCE[rounded_to]


@pytest.fixture
def spread(tmp_path):
    """Copies a tensor so that each stride fits 32 bits, but the third row's offset does not."""

    def copy(tensor):
        stride = 2**30 + 2**10
        with (tmp_path / "sparse").open("w+b") as file:
            (tmp_path / "sparse").unlink()
            file.truncate(len(tensor) * stride * tensor.itemsize)
            memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=tensor.dtype)
        return memory.as_strided(tensor.shape, (stride, *tensor.contiguous().stride()[1:])).copy_(tensor)

    return copy


def test_offsets_beyond_32_bits(spread):
    ops = interpreted_ops(torch.float32)
    pages = paged.Pages(Draw(CPU, torch.float32, torch.float32), paged.Heads(2, 1, 64, 1), [(3, 3)])
    qkv, norm, logits = torch.randn(3, 256), random_norm(256), torch.randn(3, 50)

    def run(place):
        cache = KVCache(place(pages.cache.keys), place(pages.cache.values))
        queries = ops.rope_and_cache(place(qkv), place(rotary_table(3, 64)), cache, pages.batch)
        return [
            attend(ops, place(queries), cache, pages.batch, scale=0.1),
            ops.rms_norm(place(qkv), norm),
            ops.sample(place(logits), sampling_rows(3)),
            *ops.logprobs(place(logits), ints([0, 1, 2]), 2),
        ]

    torch.testing.assert_close(run(spread), run(torch.clone), rtol=0, atol=0)


@triton.jit
def noise_kernel(stream, noise, count: tl.constexpr):
    token_id = tl.arange(0, count)
    state = tl.load(stream).to(tl.uint64, bitcast=True)
    tl.store(noise + token_id, triton_sampling.gumbel_noise(state, token_id))


def test_the_noise_is_the_references_in_both_tails():
    seed, position, noise = torch.tensor([-77]), torch.tensor([5]), torch.empty(2**19)
    launch(noise_kernel, (1,), splitmix64(splitmix64(seed, 0), position), noise, len(noise))
    expected = gumbel_noise(seed, position, torch.arange(len(noise)))
    assert expected.min() < -2.4 and expected.max() > 12
    torch.testing.assert_close(noise.double(), expected, rtol=0, atol=3e-6)


def test_top_k_when_the_best_tokens_share_a_lane():
    logits = torch.randn(16, 9000) - 9
    logits[:, [7, 4103, 8199, 100]] = torch.tensor([1.0, 1.1, 0.9, 0.8])
    tokens = interpreted_ops(torch.float32).sample(logits, sampling_rows(16, temperature=9, top_k=3))
    assert set(tokens.tolist()) == {7, 4103, 8199}


@pytest.mark.parametrize("filters", [{"top_p": 0.3}, {"top_k": 9, "top_p": 0.5}, {"top_k": 1}], ids=str)
def test_redrawing_only_some_pieces_gives_the_references_tokens(filters, monkeypatch):
    monkeypatch.setattr(sort_keys, "tiling", lambda columns: {"tile": 32, "num_warps": 1})
    logits = torch.randn(8, 150, generator=torch.Generator().manual_seed(0))
    rows = sampling_rows(len(logits), temperature=2, **filters)
    expected = load_ops("reference", CPU, torch.float32).sample(logits, rows)
    assert torch.equal(interpreted_ops(torch.float32).sample(logits, rows), expected)
