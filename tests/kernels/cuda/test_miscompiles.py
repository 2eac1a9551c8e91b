"""The code that Triton generates for the edge cases agrees with what the interpreter saw them do."""

import pytest
import torch
import triton
import triton.language as tl

from pdserve_kernels.cuda.triton.attention import sparse
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.products import tilings
from pdserve_kernels.formats.rows import MXFP8, NVFP4
from pdserve_tools.selftest.cases import large_families
from pdserve_tools.selftest.cases.catalogue import EDGE_CASES
from tests.kernels.cuda.interpreted import interpreted_ops
from tests.kernels.cuda.miscompiles import checked_for_miscompiles
from tests.support.slow import one_in, slow


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float32)], ids=str)
@pytest.mark.parametrize("case", one_in(5, EDGE_CASES), ids=str)
def test_edge_cases(case, dtype, monkeypatch):
    monkeypatch.setattr(tilings, "_INTERPRETED", tilings.tilings_for(torch.device("meta"), dtype))
    with checked_for_miscompiles():
        case.call(interpreted_ops(dtype), dtype).run()


@triton.jit
def _gather_kernel(rows, result, first, page_rows):
    lane, byte = tl.arange(0, 128), tl.arange(0, 16)[None, :]
    entry = (first + lane // 4) * 4 + lane % 4
    values = tl.load((rows + entry % page_rows * 20)[:, None] + byte)
    tl.store(result + lane[:, None] * 16 + byte, values)


def test_a_load_that_is_wider_than_its_alignment_is_caught():
    """Once Triton knows that a page has 16 rows, it takes their 20 bytes to start at multiples of 16."""
    rows, result = torch.zeros(2, 128 * 16, dtype=torch.uint8)
    with pytest.raises(AssertionError, match="but only 4 are aligned"), checked_for_miscompiles():
        launch(_gather_kernel, (1,), rows, result, 16, 16)


def test_a_product_that_counts_its_terms_twice_is_caught(monkeypatch):
    monkeypatch.setattr(sparse, "_TILE_KEYS", 16)
    case = large_families.attention(
        large_families.Layout([(1, 12)]), large_families.Reach(8, 2, 4), 4, 64, MXFP8, NVFP4
    )
    with pytest.raises(AssertionError, match="inner dimension of 16 over 32"), checked_for_miscompiles():
        case.call(interpreted_ops(torch.float32), torch.float32).run()
