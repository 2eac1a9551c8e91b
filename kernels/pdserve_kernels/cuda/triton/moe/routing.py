"""Chooses each row's experts, by score or by token, and weighs them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.activations import softplus
from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.sort_keys import BELOW_ALL, logit_of, sort_key_of
from pdserve_kernels.cuda.triton.tiles import span, whole_rows
from pdserve_kernels.interface import ONE_GROUP, ExpertGroups, Routing, Scoring

_EXPERTS_OF_A_WARP = 128


@triton.jit
def _scores(logits):
    return tl.sqrt(softplus(logits))


@triton.jit
def _shares(scores, is_picked, scale):
    return scores / (tl.sum(tl.where(is_picked, scores, 0.0), 1)[:, None] + 1e-20) * scale


@triton.jit
def _best(sort_key, count):
    """Marks each row's `count` highest sort keys, wherever they stand."""
    left = sort_key
    for _ in range(count):
        left = tl.where(left == tl.max(left, 1)[:, None], BELOW_ALL, left)
    return left != sort_key


@triton.jit
def _sort_keys_of_groups(sort_key, group, groups):
    """Gives each expert the sort key of its group."""
    result = tl.full(sort_key.shape, BELOW_ALL, tl.int64)
    for number in range(groups):
        members = tl.where(group == number, sort_key, BELOW_ALL)
        first = tl.max(members, 1)[:, None]
        second = tl.max(tl.where(members == first, BELOW_ALL, members), 1)[:, None]
        result = tl.where(group == number, sort_key_of(logit_of(first) + logit_of(second), group), result)
    return result


@triton.jit(do_not_specialize=["top", "groups", "kept_groups"])
def route_kernel(
    logits,
    bias,
    expert_scales,
    chosen,
    weights,
    stride,
    experts,
    top,
    groups,
    kept_groups,
    scale,
    scoring: tl.constexpr,
    normalise: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, tile_width)[None, :]
    inside = expert < experts
    biases = tl.load(bias + expert, inside, -float("inf"))
    wait_for_previous(chained)
    let_next_start(chained)
    logit = tl.load(logits + row * stride + expert, inside, 0.0)
    if scoring == "softmax":
        rating = logit + biases
        scores = tl.exp(rating - tl.max(rating, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    else:
        scores = tl.sigmoid(logit) if scoring == "sigmoid" else _scores(logit)
        rating = scores + biases
    sort_key = tl.where(inside, sort_key_of(rating, expert), BELOW_ALL)
    if kept_groups < groups:
        group_sort_key = _sort_keys_of_groups(sort_key, expert // (experts // groups), groups)
        sort_key = tl.where(_best(group_sort_key, kept_groups), sort_key, BELOW_ALL)
    is_picked = _best(sort_key, top)
    place = row * top + tl.cumsum(is_picked.to(tl.int32), 1) - 1
    tl.store(chosen + place, expert, is_picked)
    shares = _shares(scores, is_picked, scale) if normalise else scores * scale
    if expert_scales is not None:
        shares *= tl.load(expert_scales + expert, expert < experts, 0.0)
    tl.store(weights + place, shares, is_picked)


@triton.jit(do_not_specialize=["token_ids", "rows", "top"])
def route_by_token_kernel(
    logits,
    table,
    token_ids,
    chosen,
    weights,
    stride,
    rows,
    top,
    scale,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    let_next_start(chained)
    row, choice = span(0, tile_rows)[:, None], tl.arange(0, tile_width)[None, :]
    inside = (row < rows) & (choice < top)
    expert = tl.load(table + tl.load(token_ids + row, row < rows, 0).to(tl.int64) * top + choice, inside, 0)
    scores = _scores(tl.load(logits + row * stride + expert, inside, 0.0))
    tl.store(chosen + row * top + choice, expert, inside)
    tl.store(weights + row * top + choice, _shares(scores, inside, scale), inside)


class Router:
    """The part of `Ops.moe` that chooses experts."""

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
    ) -> Routing:
        chosen, weights = _empty(logits, top)
        (rows, experts), tile = logits.shape, triton.next_power_of_2(logits.shape[1])
        sizes = (logits.stride(0), experts, top, *groups)
        tensors = (logits, bias, expert_scales, chosen, weights)
        warps = triton.cdiv(tile, _EXPERTS_OF_A_WARP)
        launch(
            route_kernel, (rows,), *tensors, *sizes, float(scale), scoring, normalise, tile, num_warps=warps
        )
        return Routing(chosen, weights)

    def route_by_token(self, logits: Tensor, table: Tensor, token_ids: Tensor, *, scale: float) -> Routing:
        chosen, weights = _empty(logits, table.shape[1])
        grid, tiles = whole_rows(*chosen.shape)
        tensors = (logits, table.contiguous(), token_ids.contiguous(), chosen, weights)
        launch(route_by_token_kernel, grid, *tensors, logits.stride(0), *chosen.shape, float(scale), **tiles)
        return Routing(chosen, weights)


def _empty(logits: Tensor, top: int) -> tuple[Tensor, Tensor]:
    return logits.new_empty(len(logits), top, dtype=torch.int32), logits.new_empty(len(logits), top)
