"""The seeded sampler, logprobs, and the acceptance of drafts. docs/design/kernels.md has the noise."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton import sort_keys
from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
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
def _scores(row, first, columns, token_ids, floor, peak, temperature, min_p, stream, tile):
    """A tile's weights, its noisy scores if they are from `floor` up and kept by min-p, and its sort keys."""
    logit, sort_key = read(row, first, columns, tile)
    token_id = first + tl.arange(0, tile)
    if token_ids is not None:
        token_id = tl.load(token_ids + token_id, token_id < columns, 0)
    scaled = (logit - peak) / temperature
    weight = tl.exp(scaled)
    is_kept = (sort_key >= floor) & (weight >= min_p)
    return weight, tl.where(is_kept, scaled + gumbel_noise(stream, token_id), -float("inf")), sort_key


@triton.jit
def _leader(scores, sort_keys):
    return tl.max(tl.where(scores == tl.max(scores), sort_keys, BELOW_ALL))


@triton.jit
def _draw(row, columns, token_ids, floor, draw, leads, leaders, tile):
    """The sort key that wins the Gumbel-max among those from `floor` up, and each piece's lead and leader.

    A higher floor can only lower a piece's lead. So a piece is drawn again only if it seems to win.
    """
    peak, temperature, min_p, stream = draw
    pieces, winner = tl.arange(0, leads.shape[0]), _leader(leads, leaders)
    while winner < floor:
        piece = tl.max(tl.where((leads == tl.max(leads)) & (leaders == winner), pieces, 0))
        _, score, sort_key = _scores(
            row, piece * tile, columns, token_ids, floor, peak, temperature, min_p, stream, tile
        )
        leads = tl.where(pieces == piece, tl.max(score), leads)
        leaders = tl.where(pieces == piece, _leader(score, sort_key), leaders)
        winner = _leader(leads, leaders)
    return winner, leads, leaders


@triton.jit
def _of_pieces(values, pieces, other, tile_pieces):
    piece = tl.arange(0, tile_pieces)
    return tl.load(values + tl.program_id(0) * pieces + piece, piece < pieces, other)


@triton.jit
def _settings(bests, settings, pieces, columns, tile_pieces):
    """The row's best sort key, whether it draws and has a top-k, and its temperature, min-p and noise."""
    temperatures, top_ks, min_ps, seeds, positions = settings
    index, best = tl.program_id(0), tl.max(_of_pieces(bests, pieces, BELOW_ALL, tile_pieces))
    temperature, top_k = tl.load(temperatures + index), tl.load(top_ks + index)
    draws = (temperature > 0) & (tl.abs(logit_of(best)) < float("inf"))
    seed = tl.load(seeds + index).to(tl.uint64, bitcast=True)
    stream = _splitmix64(_splitmix64(seed, tl.full([], 0, tl.int32)), tl.load(positions + index))
    temperature = tl.clamp(temperature, 1e-30, 1e30)  # so that a division gives no NaN
    return best, draws, (top_k > 0) & (top_k < columns), temperature, tl.load(min_ps + index), stream


@triton.jit
def best_of_piece_kernel(logits, bests, logit_stride, columns, tile: tl.constexpr, chained: tl.constexpr):
    wait_for_previous(chained)
    let_next_start(chained)
    index, piece = tl.program_id(0), tl.program_id(1)
    _, sort_key = read(logits + index.to(tl.int64) * logit_stride, piece * tile, columns, tile)
    tl.store(bests + index * tl.num_programs(1) + piece, tl.max(sort_key))


_SETTINGS = ["temperatures", "top_ks", "min_ps", "seeds", "positions"]


@triton.jit(do_not_specialize=_SETTINGS)
def draw_in_piece_kernel(
    logits,
    bests,
    leaders,
    leads,
    weights,
    token_ids,
    temperatures,
    top_ks,
    min_ps,
    seeds,
    positions,
    logit_stride,
    columns,
    tile: tl.constexpr,
    tile_pieces: tl.constexpr,
    chained: tl.constexpr,
):
    """The first draw of a row without a top-k, which is most of a sampler's work."""
    wait_for_previous(chained)
    index, piece, pieces = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    settings = (temperatures, top_ks, min_ps, seeds, positions)
    best, draws, has_top_k, temperature, min_p, stream = _settings(
        bests, settings, pieces, columns, tile_pieces
    )
    if draws & ~has_top_k:
        row = logits + index.to(tl.int64) * logit_stride
        weight, score, sort_key = _scores(
            row, piece * tile, columns, token_ids, BELOW_ALL, logit_of(best), temperature, min_p, stream, tile
        )
        tl.store(leaders + index * pieces + piece, _leader(score, sort_key))
        tl.store(leads + index * pieces + piece, tl.max(score))
        tl.store(weights + index * pieces + piece, tl.sum(weight))


@triton.jit(do_not_specialize=[*_SETTINGS, "top_ps"])
def sample_kernel(
    logits,
    bests,
    leaders,
    leads,
    weights,
    token_ids,
    temperatures,
    top_ks,
    min_ps,
    seeds,
    positions,
    logit_stride,
    columns,
    top_ps,
    tokens,
    tile: tl.constexpr,
    tile_pieces: tl.constexpr,
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    index, pieces = tl.program_id(0), tl.cdiv(columns, tile)
    row = logits + index.to(tl.int64) * logit_stride
    settings = (temperatures, top_ks, min_ps, seeds, positions)
    best, draws, has_top_k, temperature, min_p, stream = _settings(
        bests, settings, pieces, columns, tile_pieces
    )
    winner, peak = best, logit_of(best)
    if draws:
        top_p, draw = tl.load(top_ps + index), (peak, temperature, min_p, stream)
        if has_top_k:
            lane_best = best_in_lanes(row, columns, ABOVE_ALL, tile)
            floor = floor_of_best(row, columns, tl.load(top_ks + index), lane_best, tile)
            may_win = _of_pieces(bests, pieces, BELOW_ALL, tile_pieces) >= floor
            lead = tl.where(may_win, float("inf"), -float("inf"))
            leader = tl.full([tile_pieces], BELOW_ALL, tl.int64)
            winner, lead, leader = _draw(row, columns, token_ids, floor, draw, lead, leader, tile)
            total = weight_from(row, columns, floor, peak, temperature, tile) if top_p < 1 else 0.0
        else:
            lead = _of_pieces(leads, pieces, -float("inf"), tile_pieces)
            leader = _of_pieces(leaders, pieces, BELOW_ALL, tile_pieces)
            winner, total = _leader(lead, leader), tl.sum(_of_pieces(weights, pieces, 0.0, tile_pieces))
        # If the tokens above the winner fill the nucleus, they draw again with the same noise.
        may_be_outside = (top_p < 1) & (winner != best)
        while may_be_outside:
            may_be_outside = weight_from(row, columns, winner + 1, peak, temperature, tile) >= top_p * total
            if may_be_outside:
                winner, lead, leader = _draw(row, columns, token_ids, winner + 1, draw, lead, leader, tile)
                may_be_outside = winner != best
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


def sample(logits: Tensor, rows: SamplingRows, token_ids: Tensor | None) -> Tensor:
    count, columns = logits.shape
    if not columns:
        raise ValueError("cannot sample from no columns")
    tokens = logits.new_empty(count, dtype=torch.int32)
    # A row is cut into pieces by its columns alone, so that a few rows fill the GPU and keep their bits.
    tiling = sort_keys.tiling(columns)
    pieces = triton.cdiv(columns, tiling["tile"])
    bests, leaders = (logits.new_empty(count, pieces, dtype=torch.int64) for _ in range(2))
    leads, weights = (logits.new_empty(count, pieces) for _ in range(2))
    sizes = (logits.stride(0), columns)
    launch(best_of_piece_kernel, (count, pieces), logits, bests, *sizes, tiling["tile"])
    settings = (rows.temperature, rows.top_k, rows.min_p, rows.seed, rows.position)
    arguments = (logits, bests, leaders, leads, weights, token_ids, *settings, *sizes)
    tiling["tile_pieces"] = triton.next_power_of_2(pieces)
    launch(
        draw_in_piece_kernel,
        (count, pieces),
        *arguments,
        **tiling | {"num_warps": min(8, tiling["num_warps"])},
    )
    launch(sample_kernel, (count,), *arguments, rows.top_p, tokens, **tiling)
    return tokens


def logprobs(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    count, columns = logits.shape
    top = min(top, columns)
    empty = logits.new_empty
    results = empty(count), empty(count, top, dtype=torch.int32), empty(count, top)
    arguments = (logits, tokens.contiguous(), *results, logits.stride(0), columns, top)
    launch(logprobs_kernel, (count,), *arguments, **sort_keys.tiling(columns))
    return results
