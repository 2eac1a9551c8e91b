"""Cases for the delta rule, and for mixing a residual's saved sums."""

import torch
from torch import Tensor

from pdserve_kernels.interface import Ops
from pdserve_kernels.interface.recurrent import BLOCK, DeltaRule, DeltaState, OutputGate, record_width
from pdserve_tools.selftest.cases.case import Call, Case, Draw
from pdserve_tools.selftest.cases.dense import random_norm, strided
from pdserve_tools.selftest.cases.inputs import Layout, State

_LAG = 17


def delta_attention(
    layout: Layout, heads: int, width: int, *, taps: int = 4, replayed: int = 2, key_heads: int = 0
) -> Case:
    """Each sequence replays at least `replayed` positions. With `key_heads` it is Gated DeltaNet."""

    def prepare(ops: Ops, draw: Draw) -> Call:
        state = State(draw, layout)
        sizes = (heads + 2 * (key_heads or heads)) * width, heads * (1 if key_heads else width), heads
        qkv, decays, strengths = (strided(draw, state.rows, each) for each in sizes)
        filters, bias = draw.normal(3, taps, heads, width, scale=0.5), draw.normal(heads, width) - 3
        if key_heads:
            bias = bias[:, :1].repeat(1, width)
            filters[:2] = filters[:2, :, :key_heads].repeat_interleave(heads // key_heads, dim=2)
        rule = DeltaRule(filters, draw.normal(heads, scale=0.3).exp(), bias, None if key_heads else -5.0)
        gate = OutputGate(strided(draw, state.rows, heads * width), random_norm(draw, width), bool(key_heads))
        before, after = (
            _state(draw, layout, state.batch.request_slots, rule, replayed, key_heads or heads)
            for _ in range(2)
        )

        def run() -> tuple[Tensor, ...]:
            if state.batch.most_rows > _LAG:  # a long chunk overwrites what it started from
                for name in ("matrices", "ends", "ring", "inputs"):
                    getattr(after, name).copy_(getattr(before, name))
            result = ops.recurrent.delta_attention(qkv, decays, strengths, rule, after, state.batch, gate)
            return result, after.matrices, after.ends, after.ring, after.inputs

        return Call(run, 2 * before.matrices[1:].nbytes + qkv.nbytes + 2 * decays.nbytes)

    return Case(
        "delta_attention", f"{layout}, {heads} heads of {width}" + ", gated" * bool(key_heads), prepare
    )


def _state(
    draw: Draw, layout: Layout, slots: Tensor, rule: DeltaRule, replayed: int, key_heads: int
) -> DeltaState:
    """Whatever the step may not read is poisoned, and there are gaps between slots as in a pool."""
    _, taps, heads, width = rule.filters.shape
    count, columns = len(layout.spans) + 1, record_width(width, by_column=rule.decay_floor is not None)
    ring, inputs = (
        torch.full((count, heads, _LAG + window, each), torch.nan, dtype=draw.dtype, device=draw.device)[
            :, :, 1:
        ]
        for window, each in ((BLOCK, columns), (taps, 3 * width))
    )
    matrices = torch.full((count, heads + 1, width, width), torch.nan, device=draw.device)[:, 1:]
    state = DeltaState(matrices, draw.ints([[[-1] * 4] * heads] * count)[..., 0], ring, inputs)
    for index, (rows, length) in enumerate(layout.spans):
        if first := length - rows:
            slot, end = slots[index : index + 1], max(0, first - replayed) // BLOCK * BLOCK
            if end:
                matrices[slot] = draw.normal(1, heads, width, width, scale=0.2)
            state.ends[slot] = draw.ints([end])
            records = draw.normal(first - end, heads, columns, dtype=draw.dtype)
            records[..., :width] *= width**-0.5
            records[..., 2 * width :].sigmoid_()[..., 1:] *= -0.3  # a strength, and logarithms of decays
            ring[slot, :, draw.ints(range(end, first)) % ring.shape[2]] = records
            positions = draw.ints(range(max(0, first - taps + 1), first))
            earlier = draw.normal(len(positions), key_heads, 3 * width, dtype=draw.dtype)
            inputs[slot, :, positions % inputs.shape[2]] = earlier.repeat_interleave(
                heads // key_heads, dim=1
            )
    return state


def mix_depths(rows: int, count: int, width: int) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        saved, current = (
            strided(draw, rows, count * width),
            strided(draw, rows, width),
        )
        query, norm = draw.normal(width, scale=2 * width**-0.5), random_norm(draw, width)
        return Call(
            lambda: ops.residual.mix_depths(saved, current, query, norm), saved.nbytes + 2 * current.nbytes
        )

    return Case("mix_depths", f"{rows} x {count} x {width}", prepare)
