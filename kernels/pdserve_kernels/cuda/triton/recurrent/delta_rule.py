"""Computes the delta rule in three launches: the filters, all blocks' terms, and a scan through them."""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.recurrent.block import PIECE
from pdserve_kernels.cuda.triton.recurrent.filters import delta_filters_kernel
from pdserve_kernels.cuda.triton.recurrent.positions import room_for_blocks
from pdserve_kernels.cuda.triton.recurrent.scan import WARPS, delta_scan_kernel
from pdserve_kernels.cuda.triton.recurrent.terms import delta_terms_kernel
from pdserve_kernels.interface import Batch
from pdserve_kernels.interface.recurrent import BLOCK, DeltaRule, DeltaState, OutputGate

_TILE_HEADS = 8
_RUNS, _LONGEST_RUN = 128, 8  # of rows, which share the loads of the filters
_SHORT_ROWS = 64
_FEW_HEADS = 512  # of all sequences, which leave room for programs that only write the rings
_TERMS_REGISTERS = 128


@dataclass(frozen=True)
class Recurrent:
    """Implements `Ops.recurrent`. A model's batches all take the same compiled kernels."""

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
        (heads, width), rows, sequences = rule.decay_bias.shape, len(qkv), len(batch.lengths)
        result = qkv.new_empty(rows, heads * width, dtype=self.activation_dtype)
        if not rows:
            return result
        filtered, gates = _filter(qkv, decays, strengths, rule, state, batch)
        tile_width = max(PIECE.value, triton.next_power_of_2(width))
        blocks = room_for_blocks(rows, sequences, state.lag) * heads
        # Keys have unit length, so the terms fit in float16, which rounds them eight times as finely.
        kind = torch.float16 if self.activation_dtype == torch.bfloat16 else torch.float32
        terms = (
            qkv.new_empty(blocks, 3, BLOCK, tile_width, dtype=kind),  # keys, queries, and keys at the end
            filtered.new_empty(blocks, BLOCK, tile_width),  # values
            qkv.new_empty(blocks, 2, BLOCK, BLOCK, dtype=kind),  # the solver and the scores
            qkv.new_empty(blocks, tile_width, dtype=torch.float32),  # the whole block's decays
        )
        step = (
            *(terms, int(batch.most_rows <= _SHORT_ROWS)),
            *(batch.row_starts, batch.lengths, batch.request_slots, state.ends, *state.ends.stride()),
            *(heads, state.lag, width, tile_width, rule.decay_floor is not None),
        )
        recorders = sequences if sequences * heads <= _FEW_HEADS else 0
        tasks = sequences + recorders + (-(-rows // BLOCK) if batch.most_rows > 1 else 0)
        launch(
            delta_terms_kernel,
            (tasks * heads,),
            *((qkv, qkv.stride(0)), filtered, gates, _with_strides(state.inputs), _with_strides(state.ring)),
            *(batch.row_sequences, sequences, recorders, *step, _key_heads(qkv, rule)),
            *(state.inputs.shape[2], state.ring.shape[3]),
            num_warps=1,
            maxnreg=_TERMS_REGISTERS if rule.decay_floor is None and kind == torch.float16 else None,
        )
        gating = (
            (None, 0, None, 0.0, False)
            if gate is None
            else (gate.gates, gate.gates.stride(0), gate.norm.weight, float(gate.norm.eps), gate.silu)
        )
        launch(
            delta_scan_kernel,
            (heads, sequences),
            *(result, state.matrices, state.matrices.stride(0), width**-0.5, *gating, *step),
            num_warps=WARPS,
            maxnreg=128 if tile_width <= 128 and kind == torch.float16 else None,  # for two programs at once
        )
        return result


def _filter(
    qkv: Tensor, decays: Tensor, strengths: Tensor, rule: DeltaRule, state: DeltaState, batch: Batch
) -> tuple[Tensor, Tensor]:
    """Returns the filtered `qkv`, and each head's strength and decays as the ring holds them."""
    (heads, width), rows, key_heads = rule.decay_bias.shape, len(qkv), _key_heads(qkv, rule)
    filtered = state.ring.new_empty(qkv.shape)
    gates = state.ring.new_empty(rows, heads, state.ring.shape[3] - 2 * width)
    run = min(_LONGEST_RUN, -(-rows // _RUNS))
    launch(
        delta_filters_kernel,
        (-(-rows // run), sum(-(-count // _TILE_HEADS) for count in (heads, 2 * key_heads + heads))),
        *((qkv, qkv.stride(0)), (decays, decays.stride(0)), strengths, strengths.stride(0)),
        *(_with_strides(state.inputs), rule.filters),
        *((rule.decay_rates, rule.decay_bias, float(rule.decay_floor or 0)), filtered, gates),
        *(batch.row_sequences, batch.row_starts, batch.lengths, batch.request_slots, rows, run),
        *(heads, key_heads, width, rule.filters.shape[1], state.inputs.shape[2]),
        *(rule.decay_floor is not None, _TILE_HEADS, triton.next_power_of_2(width)),
    )
    return filtered, gates


def _key_heads(qkv: Tensor, rule: DeltaRule) -> int:
    heads, width = rule.decay_bias.shape
    return (qkv.shape[1] // width - heads) // 2


def _with_strides(ring: Tensor) -> tuple[Tensor, int, int]:
    return ring, ring.stride(0), ring.stride(1)
