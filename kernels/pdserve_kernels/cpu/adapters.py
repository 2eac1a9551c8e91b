"""Linear layers with LoRA in C. One command computes the low-rank products, which the next one adds."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_kernels.cpu import commands
from pdserve_kernels.cpu.commands import Opcode
from pdserve_kernels.cpu.runner import Runner
from pdserve_kernels.interface import Activation, Batch, Matrix
from pdserve_kernels.interface.adapters import ADAPTER_SLOTS, MAX_PARTS, Field, LowRank


class Plan(NamedTuple):
    batch: Batch
    slots: Tensor


class Adapters:
    def __init__(self, runner: Runner, linear: Callable[..., Tensor]) -> None:
        """`linear` takes the input, the matrix, a bias, a residual and an activation."""
        self._runner = runner
        self._linear = linear

    def plan(self, batch: Batch) -> Plan:
        assert batch.adapter_slots is not None
        return Plan(batch, batch.adapter_slots)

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
        return self._linear(x, weight, bias, self._low_rank(x, adapters, plan, residual))

    def gated_linear(
        self, x: Tensor, weight: Matrix, adapters: LowRank, plan: Plan, activation: Activation
    ) -> Tensor:
        return self._linear(x, weight, None, self._low_rank(x, adapters, plan, None), activation)

    def _low_rank(self, x: Tensor, adapters: LowRank, plan: Plan, residual: Tensor | None) -> Tensor:
        (count, inputs), (batch, slots), widths = x.shape, plan, adapters.widths
        if len(widths) > MAX_PARTS:
            raise ValueError(f"a matrix has at most {MAX_PARTS} parts, not {len(widths)}")
        out = self._runner.empty(count, outputs := sum(widths))
        self._runner.run(
            Opcode.LOW_RANK,
            *(out, outputs),
            *commands.rows(x, count, inputs),
            *commands.rows(residual, count, outputs),
            commands.vector(batch.row_sequences, count, torch.int32),
            commands.vector(batch.request_slots, len(batch.request_slots), torch.int32),
            *commands.rows(slots[:, None], len(slots), 1, torch.int32),
            commands.vector(adapters.values, len(adapters.values), torch.float32),
            commands.vector(adapters.index.view(-1), len(widths) * ADAPTER_SLOTS * len(Field), torch.int64),
            *(count, len(batch.request_slots), len(slots), len(adapters.values), inputs, len(widths)),
            *(*widths, *[0] * (MAX_PARTS - len(widths))),
        )
        return out
