"""Checks that a row with an adapter has the same bits in every batch, on any device."""

import torch

from pdserve_tools.selftest.cases.adapters import Adapted
from pdserve_tools.selftest.cases.case import Draw


def assert_rows_keep_their_bits(ops, dtype, layer, rows, counts):
    """A row without an adapter also has the bits of the plain op."""
    adapted = Adapted(ops, Draw(ops.device, dtype, ops.activation_dtype), layer, rows)
    whole = adapted.call()()
    assert torch.equal((whole == adapted.plain()).all(1).cpu(), adapted.slots == 0)
    for count in counts:
        assert torch.equal(adapted.call(slice(7, 7 + count))(), whole[7 : 7 + count]), count
