"""The seeded sampler, logprobs, and the acceptance of drafts. docs/design/kernels.md has the noise."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton import sort_keys
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.sort_keys import (
    ABOVE_ALL,
    BELOW_ALL,
    best_in_lanes,
    column_of,
    floor_of_best,
    logit_of,
    read,
    weight_from,
)
from pdserve_kernels.interface import SamplingRows

_SEQUENCES_AT_ONCE = 32


@triton.jit
def _splitmix64(state, index):
    bits = state + (index.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def gumbel_noise(stream, token_id):
    """In float32, as some GPUs have next to no float64. Each branch starts from the side that is exact."""
    bits = _splitmix64(stream, token_id) >> 12
    u = (bits.to(tl.float32) + 0.5) * 2.0**-52
    complement = ((bits ^ (2**52 - 1)).to(tl.float32) + 0.5) * 2.0**-52
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(complement)))


@triton.jit
def _draw(row, columns, token_ids, floor, best, temperature, min_p, stream, tile):
    """The sort key that wins the Gumbel-max among those from `floor` up."""
    peak = logit_of(best)
    lead = tl.full([tile], -float("inf"), tl.float32)
    leader = tl.zeros([tile], tl.int64) + best
    for first in range(0, columns, tile):
        logit, sort_key = read(row, first, columns, tile)
        token_id = first + tl.arange(0, tile)
        if token_ids is not None:
            token_id = tl.load(token_ids + token_id, token_id < columns, 0)
        scaled = (logit - peak) / temperature
        score = scaled + gumbel_noise(stream, token_id)
        is_ahead = (sort_key >= floor) & (tl.exp(scaled) >= min_p) & (score > lead)
        lead, leader = tl.where(is_ahead, score, lead), tl.where(is_ahead, sort_key, leader)
    return tl.max(tl.where(lead == tl.max(lead), leader, BELOW_ALL))


@triton.jit(do_not_specialize=["temperatures", "top_ks", "top_ps", "min_ps", "seeds", "positions"])
def sample_kernel(
    logits,
    tokens,
    token_ids,
    temperatures,
    top_ks,
    top_ps,
    min_ps,
    seeds,
    positions,
    logit_stride,
    columns,
    tile: tl.constexpr,
):
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * logit_stride
    lane_best = best_in_lanes(row, columns, ABOVE_ALL, tile)
    best = tl.max(lane_best)
    winner, peak, temperature = best, logit_of(best), tl.load(temperatures + index)
    if (temperature > 0) & (tl.abs(peak) < float("inf")):
        temperature = tl.clamp(temperature, 1e-30, 1e30)  # so that a division gives no NaN
        top_k, top_p, min_p = tl.load(top_ks + index), tl.load(top_ps + index), tl.load(min_ps + index)
        seed = tl.load(seeds + index).to(tl.uint64, bitcast=True)
        stream = _splitmix64(_splitmix64(seed, tl.full([], 0, tl.int32)), tl.load(positions + index))
        floor = tl.full([], BELOW_ALL, tl.int64)
        if (top_k > 0) & (top_k < columns):
            floor = floor_of_best(row, columns, top_k, lane_best, tile)
        nucleus = float("inf")
        if top_p < 1:
            nucleus = top_p * weight_from(row, columns, floor, peak, temperature, tile)
        # If the tokens above the winner fill the nucleus, they draw again with the same noise.
        is_outside = tl.full([], True, tl.int1)
        while is_outside:
            winner = _draw(row, columns, token_ids, floor, best, temperature, min_p, stream, tile)
            floor = winner + 1
            is_outside = (top_p < 1) & (winner != best)
            if is_outside:
                is_outside = weight_from(row, columns, floor, peak, temperature, tile) >= nucleus
    token = column_of(winner)
    if token_ids is not None:
        token = tl.load(token_ids + token)
    tl.store(tokens + index, token)


@triton.jit(do_not_specialize=["tokens", "top"])
def logprobs_kernel(
    logits, tokens, chosen, top_ids, top_values, logit_stride, columns, top, tile: tl.constexpr
):
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * logit_stride
    sort_key = tl.max(best_in_lanes(row, columns, ABOVE_ALL, tile))
    peak = logit_of(sort_key)
    log_total = tl.log(weight_from(row, columns, BELOW_ALL, peak, 1.0, tile))
    logit = tl.load(row + tl.load(tokens + index))
    tl.store(chosen + index, tl.where(logit == logit, logit, -float("inf")) - peak - log_total)
    for place in range(top):
        if place > 0:
            sort_key = tl.max(best_in_lanes(row, columns, sort_key, tile))
        tl.store(top_ids + index * top + place, column_of(sort_key))
        tl.store(top_values + index * top + place, logit_of(sort_key) - peak - log_total)


@triton.jit(do_not_specialize=["proposed", "sampled", "sequences", "block"])
def accept_kernel(
    proposed, sampled, result, sequences, block, tile_sequences: tl.constexpr, tile_block: tl.constexpr
):
    sequence = (tl.program_id(0) * tile_sequences + tl.arange(0, tile_sequences))[:, None]
    step, is_sequence = tl.arange(0, tile_block)[None, :], sequence < sequences
    drafted = tl.load(proposed + sequence * block + step, is_sequence & (step < block), 0)
    token = tl.load(sampled + sequence * (block + 1) + step, is_sequence & (step <= block), 0)
    accepted = tl.min(tl.where((step < block) & (drafted != token), step, block), 1)[:, None]
    row = tl.where(step <= block, token, accepted)
    tl.store(result + sequence * (block + 2) + step, row, is_sequence & (step < block + 2))


def sample(logits: Tensor, rows: SamplingRows, token_ids: Tensor | None) -> Tensor:
    count, columns = logits.shape
    if not columns:
        raise ValueError("cannot sample from no columns")
    tokens = logits.new_empty(count, dtype=torch.int32)
    launch(
        sample_kernel,
        (count,),
        *(logits, tokens, token_ids, rows.temperature, rows.top_k, rows.top_p, rows.min_p),
        *(rows.seed, rows.position, logits.stride(0), columns),
        **sort_keys.tiling(columns),
    )
    return tokens


def logprobs(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    count, columns = logits.shape
    top = min(top, columns)
    empty = logits.new_empty
    results = empty(count), empty(count, top, dtype=torch.int32), empty(count, top)
    arguments = (logits, tokens.contiguous(), *results, logits.stride(0), columns, top)
    launch(logprobs_kernel, (count,), *arguments, **sort_keys.tiling(columns))
    return results


def accept(proposed: Tensor, sampled: Tensor) -> Tensor:
    sequences, block = proposed.shape
    result = sampled.new_empty(sequences, block + 2)
    launch(
        accept_kernel,
        (triton.cdiv(sequences, _SEQUENCES_AT_ONCE),),
        *(proposed.contiguous(), sampled.contiguous(), result, sequences, block),
        *(_SEQUENCES_AT_ONCE, triton.next_power_of_2(block + 2)),
    )
    return result
