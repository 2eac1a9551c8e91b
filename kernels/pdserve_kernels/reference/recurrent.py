"""The delta rule, one sequence and one position at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pdserve_kernels.interface import Batch
from pdserve_kernels.interface.recurrent import UNIT_EPS, DeltaRule, DeltaState, OutputGate


@dataclass(frozen=True)
class Recurrent:
    """Implements `Ops.recurrent`."""

    activation_dtype: torch.dtype

    def delta_attention(
        self,
        qkv: Tensor,
        decays: Tensor,
        strengths: Tensor,
        rule: DeltaRule,
        state: DeltaState,
        batch: Batch,
        gate: OutputGate | None = None,
    ) -> Tensor:
        heads, width = rule.decay_bias.shape
        shared, values = qkv.tensor_split([-heads * width], dim=1)
        by_head = torch.unflatten(shared, 1, (2, -1, width))
        queries, keys = by_head.repeat_interleave(heads // by_head.shape[2], dim=2).flatten(2).unbind(1)
        if rule.decay_floor is None:
            decays = decays.repeat_interleave(width, dim=1)
        parts = (queries, keys, values, decays, strengths)
        records = torch.cat([torch.unflatten(part, 1, (heads, -1)) for part in parts], 2).to(state.ring.dtype)
        result = qkv.new_empty(len(qkv), heads, width, dtype=self.activation_dtype)
        starts = batch.row_starts.tolist()
        for start, stop, length, slot in zip(
            starts[:-1], starts[1:], batch.lengths.tolist(), batch.request_slots.tolist(), strict=True
        ):
            if stop > start:
                result[start:stop] = _advance(records[start:stop], length, rule, state, slot)
        return (result if gate is None else _gated(result.double(), gate)).flatten(1).to(result.dtype)


def _gated(result: Tensor, gate: OutputGate) -> Tensor:
    gates = gate.gates.double().reshape_as(result)
    normalised = torch.nn.functional.rms_norm(
        result, result.shape[2:], gate.norm.weight.double(), gate.norm.eps
    )
    return normalised * gates.sigmoid() * (gates if gate.silu else 1)


def _advance(own: Tensor, length: int, rule: DeltaRule, state: DeltaState, slot: int) -> Tensor:
    """Takes one sequence's records `[rows, heads, columns]`, and returns its results in float64."""
    first, lag, reach = length - len(own), state.lag(rule), rule.filters.shape[1] - 1
    ring = state.ring[slot, ..., : own.shape[2]].transpose(0, 1)
    old_end, new_end = min(max(int(state.ends[slot]), first - lag, 0), first), max(first, length - lag)
    positions = torch.arange(old_end - reach, length, device=own.device)
    earlier = positions[: -len(own)]
    records = torch.cat([ring[earlier % len(ring)].masked_fill(earlier[:, None, None] < 0, 0), own])

    matrix = state.matrices[slot].double() if first else torch.zeros_like(state.matrices[slot]).double()
    results = []
    for position, (query, key, value, decay, strength) in enumerate(
        zip(*_terms(records.double(), rule), strict=True), start=old_end
    ):
        if position == new_end:
            state.matrices[slot] = matrix
        matrix = matrix * decay.mT
        matrix = torch.addcmul(matrix, strength * (value - matrix @ key), key.mT).float().double()
        if position >= first:
            results.append(matrix @ query)
    state.ends[slot] = new_end
    ring[positions[-len(own) :][-len(ring) :] % len(ring)] = own[-len(ring) :]
    return torch.stack(results)[..., 0]


def _terms(records: Tensor, rule: DeltaRule) -> list[Tensor]:
    """Columns `[positions, heads, width or 1, 1]`, for the positions whose filters lie within `records`."""
    taps, (_, width) = rule.filters.shape[1], rule.decay_bias.shape
    *unfiltered, decays, strengths = records.tensor_split([width, 2 * width, 3 * width, 4 * width], dim=2)
    queries, keys, values = (
        torch.nn.functional.silu((part.unfold(0, taps, 1) * weights.permute(1, 2, 0)).sum(3))
        for part, weights in zip(unfiltered, rule.filters, strict=True)
    )
    queries, keys = (x * torch.rsqrt(x.square().sum(2, keepdim=True) + UNIT_EPS) for x in (queries, keys))
    rates, biased = rule.decay_rates[:, None], decays[taps - 1 :] + rule.decay_bias
    if rule.decay_floor is None:
        decays = (-rates * torch.nn.functional.softplus(biased, threshold=40)).exp()
    else:
        decays = (rule.decay_floor * (rates * biased).sigmoid()).exp()
    strengths = strengths[taps - 1 :].sigmoid()
    return [each[..., None] for each in (queries * width**-0.5, keys, values, decays, strengths)]
