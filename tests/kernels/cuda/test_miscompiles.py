"""The code that Triton generates for the edge cases agrees with what the interpreter saw them do."""

import pytest
import torch
import triton

from pdserve_kernels.cuda.triton.attention import indexer, sparse
from pdserve_kernels.cuda.triton.products import tilings
from pdserve_kernels.formats.rows import MXFP4, MXFP8, NVFP4
from pdserve_kernels.interface import Blocks
from pdserve_tools.selftest.cases import large_families
from pdserve_tools.selftest.cases.catalogue import EDGE_CASES
from tests.kernels.cuda.interpreted import interpreted_ops
from tests.kernels.cuda.miscompiles import checked_for_miscompiles
from tests.support.slow import one_in, slow


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float32)], ids=str)
@pytest.mark.parametrize("case", one_in(2, EDGE_CASES), ids=str)
def test_edge_cases(case, dtype, monkeypatch):
    monkeypatch.setattr(tilings, "_INTERPRETED", tilings.tilings_for(torch.device("meta"), dtype))
    with checked_for_miscompiles():
        case.call(interpreted_ops(dtype), dtype).run()


def test_a_load_that_is_wider_than_its_alignment_is_caught(monkeypatch):
    """Once Triton knows that a page has 16 rows, it takes their 20 bytes to start at multiples of 8."""
    monkeypatch.setattr(indexer, "index_scores_kernel", triton.jit(indexer.index_scores_kernel.fn))
    case = large_families.index(
        large_families.Layout([(3, 40)]), 32, 32, MXFP4, ratio=1, topk=4, blocks=Blocks(4, 5)
    )
    with pytest.raises(AssertionError, match="but only 4 are aligned"), checked_for_miscompiles():
        case.call(interpreted_ops(torch.float32), torch.float32).run()


def test_a_product_that_counts_its_terms_twice_is_caught(monkeypatch):
    monkeypatch.setattr(sparse, "_TILE_KEYS", 16)
    case = large_families.attention(
        large_families.Layout([(1, 12)]), large_families.Reach(8, 2, 4), 4, 64, MXFP8, NVFP4
    )
    with pytest.raises(AssertionError, match="inner dimension of 16 over 32"), checked_for_miscompiles():
        case.call(interpreted_ops(torch.float32), torch.float32).run()
