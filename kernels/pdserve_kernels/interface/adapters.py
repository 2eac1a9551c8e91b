"""Linear layers with LoRA: each row adds the low-rank product of its own adapter, if it has one."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol, TypeVar

from torch import Tensor

from pdserve_kernels.interface.batch import Batch
from pdserve_kernels.interface.linear import Activation, Matrix

Plan = TypeVar("Plan")

ADAPTER_SLOTS = 128  # slot 0 is that of rows without an adapter, and has rank 0 everywhere
MAX_RANK = 256
MAX_PARTS = 4
ALIGNMENT = 64  # values; every offset is a multiple of it


class Field(IntEnum):
    """What the index says of one adapter's share in one part of a matrix."""

    RANK = 0
    DOWN = 1  # the offset of `[rank, inputs]`
    UP = 2  # that of `[rank, the part's outputs]`, which is already scaled


@dataclass(frozen=True, slots=True)
class LowRank:
    """The adapters of one matrix. Its outputs are up to `MAX_PARTS` projections, side by side."""

    values: Tensor  # flat, in the activations' dtype; all matrices share it
    index: Tensor  # int64 [parts, ADAPTER_SLOTS, len(Field)]
    widths: tuple[int, ...]  # of the parts; a gated matrix has the gate's and then the other's


class AdapterOps(Protocol[Plan]):
    """A row of slot 0 gets the bits of `LinearOps`, and no row's bits depend on its neighbours."""

    def plan(self, batch: Batch) -> Plan:
        """Runs once a step, for a batch that has `adapter_slots`."""

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        adapters: LowRank,
        plan: Plan,
        *,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`LinearOps.linear`, plus `x @ down.T @ up` in each part."""

    def gated_linear(
        self, x: Tensor, weight: Matrix, adapters: LowRank, plan: Plan, activation: Activation
    ) -> Tensor:
        """`LinearOps.gated_linear`, with those products added before the activation."""
