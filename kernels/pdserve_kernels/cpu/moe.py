"""Routing and experts in C. Each op lists the fields of its struct in csrc/commands.h, in order."""

from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from pdserve_kernels.cpu import commands
from pdserve_kernels.cpu.commands import Field, Opcode
from pdserve_kernels.cpu.packing import Packer
from pdserve_kernels.cpu.runner import Runner
from pdserve_kernels.errors import KernelError
from pdserve_kernels.formats import concatenate, have_one_format
from pdserve_kernels.interface import ONE_GROUP, ExpertGroups, Experts, Norm, Routing, Scoring
from pdserve_kernels.interface.moe import Addend, ready

_MOST_EXPERTS = 4096  # a row's scores lie on a thread's stack


@dataclass(frozen=True, slots=True)
class PackedExperts:
    hidden: int
    fields: tuple[Field, ...]  # those of the struct from `count` on


class Moe:
    """Implements `Ops.moe`."""

    def __init__(self, runner: Runner, packer: Packer) -> None:
        self._runner = runner
        self._packer = packer

    def route(
        self,
        logits: Tensor,
        bias: Tensor,
        *,
        top: int,
        scale: float,
        scoring: Scoring = "sqrtsoftplus",
        groups: ExpertGroups = ONE_GROUP,
        normalise: bool = True,
        expert_scales: Tensor | None = None,
        shared: bool = False,
    ) -> Routing:
        if shared:
            raise KernelError("the native kernels route to no shared expert: unset PDSERVE_KERNELS")
        rows, count = logits.shape
        if count > _MOST_EXPERTS:
            raise KernelError(f"the native kernels route to at most {_MOST_EXPERTS} experts, not {count}")
        if not (0 < groups.kept <= groups.total and 0 < top <= count // groups.total * groups.kept):
            raise ValueError(f"cannot pick {top} of {count} experts in {groups}")
        routing = Routing(self._runner.empty(rows, top, dtype=torch.int32), self._runner.empty(rows, top))
        self._runner.run(
            Opcode.ROUTE,
            *(routing.experts, routing.weights),
            *commands.rows(logits, rows, count),
            *(commands.vector(each, count, torch.float32) for each in (bias, expert_scales)),
            *(rows, count, top, get_args(Scoring).index(scoring), *groups, normalise, float(scale)),
        )
        return routing

    def route_by_token(self, logits: Tensor, table: Tensor, token_ids: Tensor, *, scale: float) -> Routing:
        raise KernelError("the native kernels cannot route by token: unset PDSERVE_KERNELS")

    def pack(self, experts: Experts) -> PackedExperts:
        if experts.soft_limits:
            raise KernelError("the native kernels have no such experts: unset PDSERVE_KERNELS")
        count, width, hidden = len(experts.gate.values), experts.gate.outputs, experts.gate.inputs
        pairs = [(experts.gate[index], experts.up[index]) for index in range(count)]
        if not all(map(have_one_format, pairs)):
            raise KernelError("an expert's gate and up projection differ in format")
        gate_up, gate_up_bytes = self._packer.stack(map(concatenate, pairs), count)
        down, down_bytes = self._packer.stack((experts.down[index] for index in range(count)), count)
        biases: tuple[Field, Field] = None, None
        if experts.biases:
            gate_up_bias, down_bias = torch.cat(experts.biases[:2], 1).flatten(), experts.biases[2].flatten()
            biases = (
                commands.vector(gate_up_bias, count * 2 * width, torch.float32),
                commands.vector(down_bias, count * hidden, torch.float32),
            )
        activation = commands.ACTIVATIONS.index(experts.activation), float(experts.limit)
        return PackedExperts(
            hidden, (count, *gate_up, *down, gate_up_bytes, down_bytes, *biases, *activation)
        )

    def experts(
        self, x: Tensor, experts: PackedExperts, routing: Routing | None = None, *, residual: Addend = None
    ) -> Tensor:
        rows, hidden, top = len(x), experts.hidden, routing.experts.shape[1] if routing else 1
        out = self._runner.empty(rows, hidden)
        self._runner.run(
            Opcode.EXPERTS,
            *(out, hidden),
            *commands.rows(x, rows, hidden),
            *commands.rows(ready(residual), rows, hidden),
            commands.vector(routing.experts.view(-1) if routing else None, rows * top, torch.int32),
            commands.vector(routing.weights.view(-1) if routing else None, rows * top, torch.float32),
            *(rows, top, *experts.fields),
        )
        return out

    def experts_and_norm(
        self, x: Tensor, experts: PackedExperts, routing: Routing, norm: Norm, *, residual: Addend = None
    ) -> tuple[Tensor, None]:
        return self.experts(x, experts, routing, residual=residual), None
