"""Joins several projections of one input into one matrix, in whatever format the checkpoint has them."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from pdserve_api.errors import UserError
from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.interface import Matrix
from pdserve_worker.checkpoint.reader import slices
from pdserve_worker.distributed.ops import InputShare
from pdserve_worker.models.layers.weights import Weights


def read_projection(
    weights: Weights, name: str, outputs: int, inputs: int, rows: range | None = None
) -> PackedMatrix:
    return weights.checkpoint.packed(weights.prefix + name, outputs, inputs, "linear", (rows, None))


def cut_rows(weights: Weights, matrix: PackedMatrix, rows: range) -> PackedMatrix:
    if rows.start % matrix.block[0]:
        raise _cannot_join(weights, f"row {rows.start} lies inside a block of {matrix.block[0]}")
    scales = None if matrix.scales is None else matrix.scales[slices((rows,), matrix.block)]
    return replace(matrix, values=matrix.values[slices((rows,))], scales=scales)


def join(weights: Weights, parts: Sequence[PackedMatrix]) -> Matrix:
    """Stacks the parts' outputs."""
    first = parts[0]
    if not any(part.element for part in parts):
        return weights.ops.pack(torch.cat([part.values for part in parts]))
    if len({part.format for part in parts}) > 1 or first.factor is not None:
        raise _cannot_join(weights, f"they differ in format or factor, and the first is {first.format}")
    if cut := [part.outputs for part in parts[:-1] if part.outputs % first.block[0]]:
        raise _cannot_join(weights, f"a share of {cut[0]} rows ends inside a block of {first.block[0]}")
    scales = torch.cat([part.scales for part in parts if part.scales is not None])
    return weights.ops.pack(replace(first, values=torch.cat([part.values for part in parts]), scales=scales))


def output_projection(weights: Weights, name: str, outputs: int, inputs: int, columns: range) -> Matrix:
    """A linear layer whose products `Ops.linear` adds up over the tensor-parallel ranks."""
    stored = weights.checkpoint.packed(weights.prefix + name, outputs, inputs, "linear", (None, columns))
    own = weights.ops.pack(stored if stored.element else stored.values)
    return InputShare(own.data, own.outputs, own.inputs) if weights.mesh.tensor.size > 1 else own


def _cannot_join(weights: Weights, cause: str) -> UserError:
    return UserError(
        f"the quantised projections of {weights.prefix[:-1]} in {weights.checkpoint.folder} cannot be "
        f"joined: {cause}; lower tp, or serve another checkpoint"
    )
