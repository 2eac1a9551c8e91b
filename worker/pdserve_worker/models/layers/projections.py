"""Joins several projections of one input into one matrix, in whatever format the checkpoint has them."""

from collections.abc import Sequence

import torch

from pdserve_kernels.formats import PackedMatrix, concatenate, have_one_format
from pdserve_kernels.interface import Matrix, Ops


def join(ops: Ops, parts: Sequence[PackedMatrix]) -> Matrix:
    """Stacks the parts' outputs. Parts in different formats are unpacked."""
    if parts[0].element and have_one_format(parts):
        return ops.pack(concatenate(parts))
    return ops.pack(torch.cat([part.unpacked() for part in parts]))


def join_gated(ops: Ops, gate: PackedMatrix, up: PackedMatrix) -> Matrix:
    if gate.element and gate.block == up.block and have_one_format([gate, up]):
        return ops.pack_gated(gate, up)
    return ops.pack_gated(gate.unpacked(), up.unpacked())
