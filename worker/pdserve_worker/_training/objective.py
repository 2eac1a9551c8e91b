"""The loss of one answer. Its two kinds of sampling spend arithmetic where it raises acceptance."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pdserve_worker._training.answers import Answer
from pdserve_worker._training.backbone import Rows
from pdserve_worker._training.model import DraftModel
from pdserve_worker._training.spaces import Spaces

_TEMPERATURE = 0.7  # of target and draft alike: between greedy requests and those at 1
_LEAST_LABEL = 0.004
_RANDOM_COLUMNS = 400
_OVERLAP_WEIGHT = 2.0
_CONFIDENCE_WEIGHT = 0.2
_ROWS_PER_UNIT_LOSS = 500


class Loss(NamedTuple):
    value: Tensor
    first_overlap: float  # mean over the blocks' first slots: about their chance of acceptance


def answer_loss(model: DraftModel, answer: Answer, generator: torch.Generator) -> Loss:
    """Every answer token but the last is an anchor, so the answer must have two."""
    start, spaces = answer.prompt_length, model.spaces
    labels = (answer.top_logprobs / _TEMPERATURE).softmax(1)
    is_chosen = answer.top_ids == answer.tokens[start:, None]
    kept = _sample_depths((labels * is_chosen).sum(1), model.shape.block_size, generator)
    rows = Rows.of_blocks(start + torch.arange(len(kept)), kept)

    label_columns = spaces.columns[answer.top_ids]
    labels = labels * ((label_columns < len(spaces.token_ids)) & (labels > _LEAST_LABEL))
    needed = torch.cat([label_columns[labels > 0], spaces.columns[answer.tokens]])
    columns, chances = _sample_columns(spaces, needed, generator)
    places = torch.searchsorted(columns, label_columns).clamp(max=len(columns) - 1)

    predicted = rows.positions + 1 - start
    output = model(answer.tokens, answer.taps, rows, columns)
    log_draft = (output.logits / _TEMPERATURE - chances.log()).log_softmax(1).gather(1, places[predicted])
    target, draft = labels[predicted], log_draft.exp()
    overlap = torch.minimum(draft, target).sum(1)
    losses = -(target * log_draft).sum(1) - _OVERLAP_WEIGHT * overlap
    losses += _CONFIDENCE_WEIGHT * functional.binary_cross_entropy_with_logits(
        output.confidence_logits, overlap.detach().clamp(max=1), reduction="none"
    )
    agreement = (
        (draft.detach() / target.clamp(min=1e-6)).clamp(max=1) * is_chosen[predicted] * (target > 0)
    ).sum(1)
    value = (losses * _reach(agreement, kept)).sum() / _ROWS_PER_UNIT_LOSS
    return Loss(value, float(overlap.detach()[rows.slots == 0].mean()))


def _sample_depths(chosen: Tensor, block_size: int, generator: torch.Generator) -> Tensor:
    """Which slots of each block to compute, given the target's probability of each answer token.

    Verification seldom gets past a token that the target itself found unlikely, so blocks mostly stop there.
    """
    anchors = len(chosen) - 1
    inputs = torch.arange(anchors)[:, None] + torch.arange(block_size)
    goes_on = torch.rand(inputs.shape, generator=generator) < 0.3 + 0.45 * chosen[inputs.clamp(max=anchors)]
    goes_on[:, 0] = True
    return (goes_on & (inputs < anchors)).cummin(1).values


def _sample_columns(spaces: Spaces, needed: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """A sampled softmax: the columns to compute, ascending, and the chance that each had."""
    weights = spaces.frequency**0.6
    chances = (weights * (_RANDOM_COLUMNS / weights.sum())).clamp(max=1)
    chances[needed[needed < len(chances)]] = 1
    columns = (torch.rand(len(chances), generator=generator) < chances).nonzero().flatten()
    return columns, chances[columns]


def _reach(agreement: Tensor, kept: Tensor) -> Tensor:
    """Each row's weight, halved for every earlier slot that the draft itself would have missed."""
    factors = torch.ones(len(kept), kept.shape[1] + 1)
    factors[:, 1:][kept] = (1 + agreement) / 2
    return factors.cumprod(1)[:, :-1][kept]
