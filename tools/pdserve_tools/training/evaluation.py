"""Replays verification on held-out answers, without running the target again.

The draft samples with each answer's own noise. While its proposals are accepted they equal the answer's
tokens, so feeding it those tokens gives what serving would.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn import functional

from pdserve_kernels.interface import Ops
from pdserve_tools.training.answers import StoredAnswer
from pdserve_tools.training.backbone import Rows
from pdserve_tools.training.model import DraftModel
from pdserve_worker.runner.request_table import sampling_rows

_CALIBRATION_BINS = 10


class Replay(NamedTuple):
    """The outcome of replaying verification.

    The last two have one entry for each proposal whose predecessors were accepted.
    """

    answer: StoredAnswer
    rounds: int
    accepted: Tensor
    confidence_logits: Tensor


class Calibration(Struct, frozen=True):
    slope: float
    offset: float
    error: float  # the mean gap between confidence and acceptance, over bins of confidence


@torch.no_grad()
def replay(model: DraftModel, ops: Ops, stored: StoredAnswer) -> Replay:
    answer, block_size = stored.read(), model.shape.block_size
    anchors = torch.arange(answer.prompt_length, len(answer.tokens) - 1)
    if not len(anchors):
        return Replay(stored, 0, torch.zeros(0, dtype=torch.bool), torch.zeros(0))
    rows = Rows.of_blocks(anchors, anchors[:, None] + torch.arange(block_size) <= anchors[-1])
    output = model(answer.tokens, answer.taps, rows)
    count, token_ids = len(rows.offsets), model.spaces.token_ids.int()
    sampling = sampling_rows([stored.sampling] * count, (rows.positions + 1).tolist(), ops.device)
    proposals = ops.sample(model.logits(output), sampling, token_ids=token_ids)
    matches = proposals == answer.tokens[rows.positions + 1]

    reached: list[int] = []
    rounds, anchor = 0, answer.prompt_length
    while anchor <= anchors[-1]:
        block = (rows.anchors == anchor).nonzero().flatten()
        accepted = int(matches[block].cumprod(0).sum())
        reached += block[: accepted + 1].tolist()
        rounds, anchor = rounds + 1, anchor + accepted + 1
    return Replay(stored, rounds, matches[reached], output.confidence_logits[reached])


def acceptance_lengths(replays: Sequence[Replay]) -> dict[str, float]:
    """Tokens for each round of verification, its own token included: over all, and by source."""
    groups: dict[str, list[Replay]] = {}
    for one in replays:
        mode = "sampled" if one.answer.sampling.temperature else "greedy"
        for name in (mode, f"{mode}, {one.answer.source}"):
            groups.setdefault(name, []).append(one)
    return {
        name: 1 + sum(int(one.accepted.sum()) for one in group) / max(sum(one.rounds for one in group), 1)
        for name, group in sorted(groups.items())
    }


def calibrate(replays: Sequence[Replay]) -> Calibration:
    """Platt scaling. A draft is right more often on its training answers, and so learns overconfidence."""
    logits = torch.cat([one.confidence_logits for one in replays])
    accepted = torch.cat([one.accepted for one in replays]).float()
    change = torch.zeros(2, requires_grad=True)
    optimiser = torch.optim.LBFGS([change], line_search_fn="strong_wolfe")

    def scaled() -> Tensor:
        return (1 + change[0]) * logits + change[1]

    def loss() -> Tensor:
        misfit = functional.binary_cross_entropy_with_logits(scaled(), accepted, reduction="sum")
        value = (misfit + change.square().sum()) / max(len(logits), 1)  # the prior keeps a small sample sane
        change.grad = torch.autograd.grad(value, change)[0]
        return value.detach()

    optimiser.step(loss)
    confidence = scaled().detach().sigmoid()
    bins = (confidence * _CALIBRATION_BINS).long().clamp(max=_CALIBRATION_BINS - 1)
    gaps = torch.zeros(_CALIBRATION_BINS).index_add_(0, bins, confidence - accepted)
    slope, offset = change.tolist()
    return Calibration(1 + slope, offset, float(gaps.abs().sum()) / max(len(logits), 1))
