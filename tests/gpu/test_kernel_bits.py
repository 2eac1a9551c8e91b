"""On a GPU, a row has the same bits in every batch."""

import pytest
import torch

from pdserve_kernels.cuda.triton.products.packing import Packer
from pdserve_kernels.cuda.triton.products.tilings import tilings_for
from pdserve_kernels.formats.rows import BFLOAT16, FP8, MXFP4, MXFP8, NVFP4, fp8_with_tail
from pdserve_kernels.interface import Blocks
from pdserve_kernels.select import load_ops
from pdserve_tools.selftest.cases.paged import Heads
from tests.kernels.cuda import products
from tests.kernels.cuda.same_bits import (
    assert_a_norm_keeps_its_bits_after_experts,
    assert_attention_keeps_its_bits,
    assert_latent_attention_keeps_its_bits,
    assert_sparse_attention_keeps_its_bits,
    assert_the_delta_rule_keeps_its_bits,
    assert_the_indexer_keeps_its_choice,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

CUDA = torch.device("cuda", 0)
BF16 = torch.bfloat16
_PACKED_ROWS = (1, 16, 30, 64, 500, 2100)


@pytest.mark.parametrize("scaling", [None, "row", "block"])
def test_no_tiling_is_dropped_at_start_up(scaling):
    assert Packer(CUDA, BF16, BF16).tilings(scaling) == tilings_for(CUDA, BF16, scaling)


@pytest.mark.parametrize(
    ("outputs", "inputs"), [(6144, 4096), (4096, 14336), (1000, 264), (257, 2048), (32, 2880)]
)
@pytest.mark.parametrize("op", ["linear", "gated_linear", "logits"])
def test_products(op, outputs, inputs):
    ops = load_ops("triton", CUDA, BF16)
    x, residual = (torch.randn(2100, width, device=CUDA).to(BF16) for width in (inputs, outputs))
    weight, other = (torch.randn(2, outputs, inputs, device=CUDA) * inputs**-0.5).to(BF16)
    matrix = ops.pack_gated(weight, other) if op == "gated_linear" else ops.pack(weight)

    def run(rows):
        addend = {"residual": residual[rows]} if op == "linear" else {}
        return getattr(ops, op)(x[rows], matrix, **addend)

    whole, exact = run(slice(None)), x.double() @ weight.double().T
    if op == "linear":
        exact += residual
    if op == "gated_linear":
        exact = torch.nn.functional.silu(exact) * (x.double() @ other.double().T)
    torch.testing.assert_close(whole.double(), exact, rtol=2**-7, atol=1e-3)
    for count in (1, 16, 17, 33, 64, 100, 129, 160, 192, 256, 500, 768, 1024):
        assert torch.equal(run(slice(7, 7 + count)), whole[7 : 7 + count]), count


@pytest.mark.parametrize("window", [None, 700])
@pytest.mark.parametrize(
    "heads",
    [
        Heads(32, 8, 128, 64),
        Heads(9, 3, 64, 256),
        Heads(32, 8, 128, 16),
        Heads(4, 2, 256, 64),
        Heads(9, 3, 64, 16),
        Heads(32, 8, 128, 64, fp8=True),
        Heads(9, 3, 64, 64, fp8=True),
    ],
    ids=repr,
)
def test_attention(heads, window, monkeypatch):
    ops = load_ops("triton", CUDA, BF16)
    assert_attention_keeps_its_bits(ops, heads, 9001, monkeypatch, chunk=700, window=window)


@pytest.mark.parametrize("name", products.WEIGHTS)
def test_packed_products(name):
    products.assert_right_in_every_batch(load_ops("triton", CUDA, BF16), name, 768, 1280, _PACKED_ROWS)


def test_persistent_programs_take_many_tiles():
    """The batches take three shapes of tile. The last tiles hang over a group's outputs, and an expert's."""
    ops, name = load_ops("triton", CUDA, BF16), "FP8 by 128, FP8 inputs"
    products.assert_right_in_every_batch(ops, name, 8960, 640, (1, 100, 128, 2100))
    products.assert_experts_right_in_every_batch(ops, name, 1152, 640, (1, 150, 4100))


@pytest.mark.parametrize("name", products.WEIGHTS)
def test_experts(name):
    products.assert_experts_right_in_every_batch(
        load_ops("triton", CUDA, BF16), name, 768, 384, (1, 40, 90, 2100)
    )


@pytest.mark.parametrize(
    "formats", [(MXFP8, NVFP4), (fp8_with_tail(64),) * 2, (BFLOAT16,) * 2], ids=["V4.1", "V4", "plain"]
)
def test_sparse_attention(formats):
    """There are more queries than programs, with odd and even numbers of tiles."""
    assert_sparse_attention_keeps_its_bits(load_ops("triton", CUDA, BF16), 64, 512, formats, 200)


@pytest.mark.parametrize(("heads", "topk"), [(96, 0), (8, 0), (64, 2048)])
def test_latent_attention(heads, topk):
    assert_latent_attention_keeps_its_bits(
        load_ops("triton", CUDA, BF16), heads, (512, 64), topk, 300, 10_400
    )


def test_a_norm_after_experts():
    assert_a_norm_keeps_its_bits_after_experts(load_ops("triton", CUDA, BF16), 2880, 500)


@pytest.mark.parametrize("floor", [-5.0, None])
def test_the_delta_rule(floor):
    assert_the_delta_rule_keeps_its_bits(load_ops("triton", CUDA, BF16), 16, 128, floor)


@pytest.mark.parametrize(("heads", "row_format"), [(32, MXFP4), (32, FP8), (64, FP8), (32, BFLOAT16)])
def test_the_indexer(heads, row_format):
    ops = load_ops("triton", CUDA, BF16)
    assert_the_indexer_keeps_its_choice(ops, heads, 128, row_format, 512, Blocks(8, 2048), 20_000)
