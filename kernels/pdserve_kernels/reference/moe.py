"""Routes rows to experts, and runs those with weights that are dequantised for the moment."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.interface import ONE_GROUP, ExpertGroups, Experts, Norm, Routing, Scoring
from pdserve_kernels.interface.moe import Addend, ready
from pdserve_kernels.reference.common import activate, best, rms, tiles


@dataclass(frozen=True)
class Moe:
    """Implements `Ops.moe`."""

    activation_dtype: torch.dtype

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
        logits, further = logits.tensor_split([len(bias)], dim=1)
        if scoring == "softmax":
            ratings = logits + bias
            scores = ratings.double().softmax(1)
        else:
            scores = logits.double().sigmoid() if scoring == "sigmoid" else _scores(logits)
            ratings = scores + bias
        allowed = _in_best_groups(ratings, groups) if groups.kept < groups.total else None
        chosen = best(ratings, top, allowed)
        scales = scale if expert_scales is None else scale * expert_scales[chosen].double()
        routing = _weigh(scores, chosen, scales, normalise=normalise)
        if not shared:
            return routing
        return Routing(
            torch.nn.functional.pad(routing.experts, (0, 1), value=len(bias)),
            torch.cat([routing.weights, further[:, :1].double().sigmoid().float()], dim=1),
        )

    def pack(self, experts: Experts) -> Experts:
        return experts

    def route_by_token(self, logits: Tensor, table: Tensor, token_ids: Tensor, *, scale: float) -> Routing:
        return _weigh(_scores(logits), table.index_select(0, token_ids), scale)

    def experts(
        self, x: Tensor, experts: Experts, routing: Routing | None = None, *, residual: Addend = None
    ) -> Tensor:
        total = _run(x, experts, None)[0] if routing is None else _run_routed(x, experts, routing)
        residual = ready(residual)
        return (total if residual is None else total + residual).to(self.activation_dtype)

    def experts_and_norm(
        self, x: Tensor, experts: Experts, routing: Routing, norm: Norm, *, residual: Addend = None
    ) -> tuple[Tensor, Tensor]:
        total = self.experts(x, experts, routing, residual=residual)
        return total, (rms(total.double(), norm.eps) * norm.weight).to(self.activation_dtype)


def _scores(logits: Tensor) -> Tensor:
    return torch.nn.functional.softplus(logits.double(), threshold=40).sqrt()


def _in_best_groups(ratings: Tensor, groups: ExpertGroups) -> Tensor:
    grouped = torch.unflatten(ratings.float(), 1, (groups.total, -1))
    grouped = grouped.masked_fill(grouped.isnan(), -torch.inf)
    chosen = best(grouped.topk(2).values.sum(-1), groups.kept)
    is_kept = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter_(1, chosen.long(), True)
    return is_kept.repeat_interleave(grouped.shape[2], dim=1)


def _weigh(scores: Tensor, experts: Tensor, scale: float | Tensor, *, normalise: bool = True) -> Routing:
    picked = scores.gather(1, experts.long())
    total = picked.sum(1, keepdim=True) + 1e-20 if normalise else 1
    return Routing(experts, (picked / total * scale).float())


def _run_routed(x: Tensor, experts: Experts, routing: Routing) -> Tensor:
    """Small experts run several at once, on every row that takes any of them."""
    total = torch.zeros_like(x, dtype=torch.float64)
    used = torch.unique(routing.experts)
    used = used[(used >= 0) & (used < len(experts.gate.values))]
    for tile in tiles(len(used), experts.gate.inputs * max(experts.gate.outputs, len(x))):
        takes = routing.experts == used[tile, None, None]  # [experts, rows, top]
        (rows,) = torch.where(takes.any(2).any(0))
        shares = (takes * routing.weights.double()).sum(2, keepdim=True)[:, rows]
        total[rows] += (shares * _run(x[rows], experts, used[tile])).sum(0)
    return total


def _product(x: Tensor, stack: PackedMatrix) -> Tensor:
    return x @ stack.dequantise().double().mT


def _run(x: Tensor, experts: Experts, which: Tensor | None) -> Tensor:
    """`[experts, rows, hidden]`."""
    gate, up, down = (
        each if which is None else each[which] for each in (experts.gate, experts.up, experts.down)
    )
    wide, limit = x.double(), experts.limit
    gate_bias, up_bias, down_bias = (
        [(each if which is None else each[which])[:, None] for each in experts.biases]
        if experts.biases
        else [0.0] * 3
    )
    gates, ups = (
        (_product(wide, gate) + gate_bias).clamp(max=limit),
        (_product(wide, up) + up_bias).clamp(-limit, limit),
    )
    if experts.soft_limits is None:
        return _product(activate(gates, ups, experts.activation), down) + down_bias
    a, b = experts.soft_limits
    return _product(a * (gates / a).tanh() * gates.sigmoid() * b * (ups / b).tanh(), down) + down_bias
