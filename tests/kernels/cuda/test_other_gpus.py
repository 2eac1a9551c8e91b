"""What differs on Ampere, Ada and the small Blackwells: no FP8 type before sm_89, and less shared memory."""

import pytest
import torch
import triton
import triton.language as tl

from pdserve_kernels.cuda.triton import e4m3
from pdserve_kernels.cuda.triton.e4m3 import load_floats, store_floats
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.select import KernelError, load_ops
from pdserve_tools.selftest.cases import decoders, paged
from pdserve_tools.selftest.cases.catalogue import MODEL_CASES
from tests.kernels.ahead_of_time import compile_all, record
from tests.kernels.cuda.interpreted import assert_matches_reference
from tests.kernels.cuda.miscompiles import assert_products_fill_their_operands

SHARED_BYTES = 99 * 1024
FP8 = torch.float8_e4m3fn


@pytest.fixture
def before_sm_89(monkeypatch):
    monkeypatch.setattr(e4m3, "capability", lambda device: 80)
    monkeypatch.setattr(e4m3, "_has_type", lambda: False)


@triton.jit
def convert_kernel(source, target, count: tl.constexpr):
    index = tl.arange(0, count)
    store_floats(target + index, load_floats(source + index, index >= 0), index >= 0)


def converted(source, dtype):
    target = torch.empty(len(source), dtype=dtype)
    launch(convert_kernel, (1,), e4m3.as_argument(source), e4m3.as_argument(target), len(source))
    return target


def test_integers_convert_e4m3_as_torch_does(before_sm_89):
    """bfloat16's values hold every tie. Each is also nudged up and down."""
    codes = torch.arange(256, dtype=torch.uint8).view(FP8)
    torch.testing.assert_close(converted(codes, torch.float32), codes.float(), rtol=0, atol=0, equal_nan=True)
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float()
    for values in (every, every.nextafter(every * 2), every.nextafter(every.nan_to_num() * 0)):
        found, expected = converted(values, FP8), values.clamp(-448, 448).to(FP8)
        assert torch.equal(found.float().isnan(), is_nan := values.isnan())
        assert torch.equal(found.view(torch.uint8)[~is_nan], expected.view(torch.uint8)[~is_nan])


def test_an_fp8_cache_needs_no_fp8_type(before_sm_89):
    heads, spans = paged.Heads(2, 1, 64, fp8=True), [(3, 20), (1, 9)]
    for case in (paged.cache_in_fp8(heads, spans), paged.attention("ragged", heads, spans)):
        assert_matches_reference(case, torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 86, 89, 120])
def test_every_kernel_compiles_and_fits(capability):
    windowed = decoders.ring_attention(paged.Heads(32, 16, 128, 64), [(256, 2048), (1, 3000)], 1024)
    for kernel in compile_all(record([*MODEL_CASES, windowed], capability=capability), capability):
        assert kernel.shared_bytes <= SHARED_BYTES, kernel.name
        assert_products_fill_their_operands(kernel.name, kernel.ttgir)


def test_a_gpu_without_bfloat16_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(KernelError, match=r"capability 8\.0 or above, and this one has 7\.5"):
        load_ops("triton", torch.device("cuda", 0), torch.bfloat16)
