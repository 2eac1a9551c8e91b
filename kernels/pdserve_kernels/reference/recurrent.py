"""The delta rule, one sequence and one position at a time."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pdserve_kernels.interface import Batch
from pdserve_kernels.interface.recurrent import (
    BLOCK,
    DECAYS_AFTER_STRENGTH,
    LEAST_LOG_DECAY,
    UNIT_EPS,
    DeltaRule,
    DeltaState,
    OutputGate,
)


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
        *inputs, decays, strengths = (
            torch.unflatten(part, 1, (heads, -1)).to(state.ring.dtype)
            for part in (queries, keys, values, decays, strengths)
        )
        parts = (torch.cat(inputs, 2), decays, strengths)
        result = qkv.new_empty(len(qkv), heads, width, dtype=self.activation_dtype)
        starts = batch.row_starts.tolist()
        for start, stop, length, slot in zip(
            starts[:-1], starts[1:], batch.lengths.tolist(), batch.request_slots.tolist(), strict=True
        ):
            if stop > start:
                result[start:stop] = _advance([part[start:stop] for part in parts], length, rule, state, slot)
        return (result if gate is None else _gated(result.double(), gate)).flatten(1).to(result.dtype)


def _gated(result: Tensor, gate: OutputGate) -> Tensor:
    gates = gate.gates.double().reshape_as(result)
    normalised = torch.nn.functional.rms_norm(
        result, result.shape[2:], gate.norm.weight.double(), gate.norm.eps
    )
    return normalised * gates.sigmoid() * (gates if gate.silu else 1)


def _advance(own: list[Tensor], length: int, rule: DeltaRule, state: DeltaState, slot: int) -> Tensor:
    """Takes one sequence's inputs, decays and strengths, and returns its results in float64."""
    (inputs, decays, strengths), width = own, rule.decay_bias.shape[1]
    first, reach = length - len(inputs), rule.filters.shape[1] - 1
    old_end = min(max(int(state.ends[slot, 0]), first - state.lag, 0), first) // BLOCK * BLOCK
    new_end = max(first, length - state.lag) // BLOCK * BLOCK
    filtered = _filtered(_through(state.inputs[slot], first - reach, first, inputs).double(), rule)
    gates = strengths.double().sigmoid(), _log_decays(decays.double(), rule)
    queries, *recorded = (each.to(inputs.dtype) for each in (*filtered, *gates))
    ring, at = state.ring[slot], 2 * width + DECAYS_AFTER_STRENGTH
    places = (
        slice(width),
        slice(width, 2 * width),
        slice(2 * width, 2 * width + 1),
        slice(at, at + decays.shape[2]),
    )
    keys, values, strengths, decays = (
        _through(ring[..., place], old_end, first, part).double()
        for place, part in zip(places, recorded, strict=True)
    )
    terms = (each[..., None] for each in (keys, values, strengths, decays.exp()))

    matrix = state.matrices[slot].double() if old_end else torch.zeros_like(state.matrices[slot]).double()
    results = []
    for position, (key, value, strength, decay) in enumerate(zip(*terms, strict=True), start=old_end):
        if position == new_end > old_end:
            state.matrices[slot] = matrix
        matrix = matrix * decay.mT
        matrix = torch.addcmul(matrix, strength * (value - matrix @ key), key.mT).float().double()
        if position >= first:
            results.append(matrix @ queries[position - first, ..., None].double())
    state.ends[slot] = new_end
    return torch.stack(results)[..., 0] / math.sqrt(width)


def _through(ring: Tensor, start: int, first: int, own: Tensor) -> Tensor:
    """Returns `[positions, heads, columns]` from `start` on, and leaves the step's `own` in the ring."""
    ring = ring.transpose(0, 1)
    positions = torch.arange(start, first + len(own), device=own.device)
    earlier, kept = positions[: -len(own)], own[-len(ring) :]
    whole = torch.cat([ring[earlier % len(ring)].masked_fill(earlier[:, None, None] < 0, 0), own])
    ring[positions[-len(kept) :] % len(ring)] = kept
    return whole


def _filtered(inputs: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor, Tensor]:
    """Of the positions whose filters lie within `inputs`."""
    queries, keys, values = (
        torch.nn.functional.silu((part.unfold(0, len(weights), 1) * weights.permute(1, 2, 0)).sum(3))
        for part, weights in zip(inputs.chunk(3, dim=2), rule.filters, strict=True)
    )
    queries, keys = (x * torch.rsqrt(x.square().sum(2, keepdim=True) + UNIT_EPS) for x in (queries, keys))
    return queries, keys, values


def _log_decays(logits: Tensor, rule: DeltaRule) -> Tensor:
    rates, biased = rule.decay_rates[:, None], logits + rule.decay_bias[:, : logits.shape[2]]
    if rule.decay_floor is None:
        return (-rates * torch.nn.functional.softplus(biased, threshold=40)).clamp(min=LEAST_LOG_DECAY)
    return rule.decay_floor * (rates * biased).sigmoid()
