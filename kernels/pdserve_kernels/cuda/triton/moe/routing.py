"""Chooses each row's experts, by score or by token, and weighs them."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.activations import softplus
from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.products.job import ENTRY
from pdserve_kernels.cuda.triton.sort_keys import float_of, order_of
from pdserve_kernels.interface import ONE_GROUP, ExpertGroups, Routing, Scoring

_WARP = 32
_EXPERTS_OF_A_WARP = 1024  # within one, the largest of some integers takes one instruction
_LOWEST, _HIGHEST = tl.constexpr(-(2**31) + 1), tl.constexpr(2**31 - 1)


@dataclass(frozen=True, slots=True)
class LinedRouting(Routing):
    """Also has each choice as a line and a tile of its own, which for one row needs no more sorting."""

    places: Tensor
    entries: Tensor
    count: int  # of the experts to choose from


@triton.jit
def _scores(logits, scoring: tl.constexpr):
    return tl.sigmoid(logits) if scoring == "sigmoid" else tl.sqrt(softplus(logits))


@triton.jit
def _shares(scores, is_picked, scale):
    return scores / (tl.sum(tl.where(is_picked, scores, 0.0)) + 1e-20) * scale


@triton.jit
def _without_best(order, index):
    """Also returns the index that went: of equal values, the lowest."""
    best = tl.min(tl.where(order == tl.max(order), index, _HIGHEST))
    return tl.where(index == best, _LOWEST, order), best


@triton.jit
def _picks(order, expert, top, choice):
    """The best experts, and the place of each among them when they ascend."""
    picks, places = tl.full(choice.shape, _HIGHEST, tl.int32), tl.zeros_like(choice)
    for number in range(top):
        order, best = _without_best(order, expert)
        places = tl.where(choice == number, tl.sum((picks < best).to(tl.int32)), places + (picks > best))
        picks = tl.where(choice == number, best, picks)
    return picks, places


@triton.jit
def _in_best_groups(order, expert, group, groups, kept_groups):
    of_group = tl.full(order.shape, _LOWEST, tl.int32)
    for number in range(groups):
        members = tl.where(group == number, order, _LOWEST)
        rating = float_of(tl.max(members)) + float_of(tl.max(_without_best(members, expert)[0]))
        of_group = tl.where(group == number, order_of(rating), of_group)
    for _ in range(kept_groups):
        of_group = _without_best(of_group, group)[0]
    return tl.where(of_group == _LOWEST, order, _LOWEST)


@triton.jit
def _store(routing, line, expert, share, inside):
    chosen, weights, places, entries = routing
    tl.store(chosen + line, expert, inside)
    tl.store(weights + line, share, inside)
    tl.store(places + line, line, inside)
    tl.store(entries + line * ENTRY, expert, inside)
    tl.store(entries + line * ENTRY + 1, line, inside)
    tl.store(entries + line * ENTRY + 2, line + 1, inside)


@triton.jit(do_not_specialize=["top", "groups", "kept_groups"])
def route_kernel(
    logits,
    bias,
    expert_scales,
    routing,
    stride,
    experts,
    top,
    groups,
    kept_groups,
    scale,
    scoring: tl.constexpr,
    normalise: tl.constexpr,
    shared: tl.constexpr,
    tile_width: tl.constexpr,
    tile_top: tl.constexpr,
    chained: tl.constexpr,
):
    row, expert = tl.program_id(0), tl.arange(0, tile_width)
    inside = expert < experts
    biases = tl.load(bias + expert, inside, -float("inf"))
    wait_for_previous(chained)
    let_next_start(chained)
    logits += row.to(tl.int64) * stride
    logit = tl.load(logits + expert, inside, 0.0)
    opening = tl.load(logits + experts) if shared else None
    rating = (logit if scoring == "softmax" else _scores(logit, scoring)) + biases
    order = tl.where(inside, order_of(rating), _LOWEST)
    if kept_groups < groups:
        order = _in_best_groups(order, expert, expert // (experts // groups), groups, kept_groups)
    choice = tl.arange(0, tile_top)
    picks, places = _picks(order, expert, top, choice)
    is_pick = choice < top
    picked = tl.load(logits + picks, is_pick, 0.0)
    if scoring == "softmax":
        highest = tl.max(rating)
        scores = tl.exp(picked + tl.load(bias + picks, is_pick, 0.0) - highest) / tl.sum(
            tl.exp(rating - highest)
        )
    else:
        scores = _scores(picked, scoring)
    shares = _shares(scores, is_pick, scale) if normalise else scores * scale
    if expert_scales is not None:
        shares *= tl.load(expert_scales + picks, is_pick, 0.0)
    if shared:
        picks, places = tl.where(is_pick, picks, experts), tl.where(is_pick, places, top)
        shares = tl.where(is_pick, shares, tl.sigmoid(opening))
    _store(routing, row * (top + shared) + places, picks, shares, choice < top + shared)


@triton.jit(do_not_specialize=["token_ids", "top"])
def route_by_token_kernel(
    logits, table, token_ids, routing, stride, top, scale, tile_width: tl.constexpr, chained: tl.constexpr
):
    wait_for_previous(chained)
    let_next_start(chained)
    row, choice = tl.program_id(0), tl.arange(0, tile_width)
    inside = choice < top
    expert = tl.load(table + tl.load(token_ids + row).to(tl.int64) * top + choice, inside, 0)
    scores = _scores(tl.load(logits + row.to(tl.int64) * stride + expert, inside, 0.0), "sqrtsoftplus")
    _store(routing, row * top + choice, expert, _shares(scores, inside, scale), inside)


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
        shared: bool = False,
    ) -> Routing:
        rows, experts, tile = len(logits), len(bias), triton.next_power_of_2(len(bias))
        routing = _empty(logits, top + shared)
        launch(
            route_kernel,
            (rows,),
            *(logits, bias, expert_scales, routing, logits.stride(0), experts, top, *groups),
            *(
                float(scale),
                scoring,
                normalise,
                int(shared),
                tile,
                max(_WARP, triton.next_power_of_2(top + 1)),
            ),
            num_warps=triton.cdiv(tile, _EXPERTS_OF_A_WARP),
        )
        return LinedRouting(*routing, experts + shared)

    def route_by_token(self, logits: Tensor, table: Tensor, token_ids: Tensor, *, scale: float) -> Routing:
        routing = _empty(logits, top := table.shape[1])
        launch(
            route_by_token_kernel,
            (len(logits),),
            *(logits, table.contiguous(), token_ids.contiguous(), routing, logits.stride(0), top),
            *(float(scale), triton.next_power_of_2(top)),
            num_warps=1,
        )
        return LinedRouting(*routing, logits.shape[1])


def _empty(logits: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    chosen = logits.new_empty(len(logits), top, dtype=torch.int32)
    entries = chosen.new_empty(chosen.numel(), ENTRY.value)
    return chosen, logits.new_empty(chosen.shape), torch.empty_like(chosen), entries
