"""Computes the loss of one answer, on a sample of the blocks and rows that most raise acceptance."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pdserve_tools.training.answers import Answer
from pdserve_tools.training.backbone import Rows
from pdserve_tools.training.model import DraftModel, Output

_TEMPERATURE = 0.7  # of target and draft alike: between greedy requests and those at 1
_LEAST_LABEL = 0.004
_CERTAIN_MASS = 0.08  # a column with this much probability, over all rows, is always sampled
_OVERLAP_WEIGHT = 2.0
_CONFIDENCE_WEIGHT = 0.2
_ROWS_PER_UNIT_LOSS = 500


class Loss(NamedTuple):
    value: Tensor
    first_overlap: float  # mean over the blocks' first rows: about their chance of acceptance


def answer_loss(model: DraftModel, answer: Answer, generator: torch.Generator) -> Loss:
    """Every answer token but the last is an anchor, so the answer must have two."""
    start, spaces = answer.prompt_length, model.spaces
    labels = (answer.top_logprobs / _TEMPERATURE).softmax(1)
    is_chosen = answer.top_ids == answer.tokens[start:, None]
    kept = _sample_depths((labels * is_chosen).sum(1), model.shape.block_size, generator)
    rows = Rows.of_blocks(start + torch.arange(len(kept)), kept)

    label_columns = spaces.columns[answer.top_ids]
    labels = labels * ((label_columns < len(spaces.token_ids)) & (labels > _LEAST_LABEL))

    predicted = rows.positions + 1 - start
    output = model(answer.tokens, answer.taps, rows)
    target = labels[predicted]
    log_draft = _log_probabilities(model, output, label_columns[predicted].where(target > 0, 0), generator)
    draft = log_draft.exp()
    overlap = torch.minimum(draft, target).sum(1)
    losses = -(target * log_draft).sum(1) - _OVERLAP_WEIGHT * overlap
    losses += _CONFIDENCE_WEIGHT * functional.binary_cross_entropy_with_logits(
        output.confidence_logits, overlap.detach().clamp(max=1), reduction="none"
    )
    agreement = (
        (draft.detach() / target.clamp(min=1e-6)).clamp(max=1) * is_chosen[predicted] * (target > 0)
    ).sum(1)
    value = (losses * _reach(agreement, kept)).sum() / _ROWS_PER_UNIT_LOSS
    return Loss(value, float(overlap.detach()[rows.offsets == 0].mean()))


def _sample_depths(chosen: Tensor, block_size: int, generator: torch.Generator) -> Tensor:
    """Which rows of each block to compute, given the target's probability of each answer token.

    Verification seldom gets past a token that the target itself found unlikely, so blocks mostly stop there.
    """
    anchors = len(chosen) - 1
    inputs = torch.arange(anchors)[:, None] + torch.arange(block_size)
    goes_on = torch.rand(inputs.shape, generator=generator) < 0.3 + 0.45 * chosen[inputs.clamp(max=anchors)]
    goes_on[:, 0] = True
    return (goes_on & (inputs < anchors)).cummin(1).values


def _log_probabilities(
    model: DraftModel, output: Output, wanted: Tensor, generator: torch.Generator
) -> Tensor:
    """Exact values at the columns `wanted`, with an unbiased gradient from a sample of the other columns.

    Sampling the forward pass as well would teach the draft to overrate every rare token.
    """
    with torch.no_grad():
        logits = model.logits(output).div_(_TEMPERATURE)
        peaks = logits.amax(1, keepdim=True)
        masses = logits.sub_(peaks).exp_()
        totals = masses.sum(1, keepdim=True)
        chances = ((1 / totals).T @ masses / _CERTAIN_MASS)[0].clamp(max=1)
        chances[wanted] = 1
        columns = (torch.rand(len(chances), generator=generator) < chances).nonzero().flatten()
    sampled = model.logits(output, columns) / _TEMPERATURE - (peaks + totals.log())
    total = (sampled.exp() @ (1 / chances[columns]))[:, None]  # 1 on average, and its gradient is what counts
    return sampled.gather(1, torch.searchsorted(columns, wanted)) - (total - total.detach())


def _reach(agreement: Tensor, kept: Tensor) -> Tensor:
    """Each row's weight, halved for every earlier row that the draft itself would have missed."""
    factors = torch.ones(len(kept), kept.shape[1] + 1)
    factors[:, 1:][kept] = (1 + agreement) / 2
    return factors.cumprod(1)[:, :-1][kept]
