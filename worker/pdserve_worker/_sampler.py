"""From hidden states to tokens. It keeps no state: penalties are rebuilt from a sequence's tokens."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_api._wire import Logprobs, Sampling
from pdserve_kernels._ops import Matrix, Ops
from pdserve_worker._buffers import SamplingBuffers
from pdserve_worker._sequence import Sample, Sequence

_GROUP_ROWS = 48  # bounds the memory of logits, whatever the batch


class Draw(NamedTuple):
    """Asks for the token that follows a sequence's tokens and then `drafted`."""

    sequence: Sequence
    drafted: tuple[int, ...] = ()


class Sampler:
    def __init__(self, ops: Ops, head: Matrix) -> None:
        self._ops = ops
        self._head = head
        self._buffers = SamplingBuffers(ops.device, _GROUP_ROWS)

    def sample(self, hidden: Tensor, draws: list[Draw]) -> list[Sample]:
        """`hidden` has one row for each draw."""
        samples: list[Sample] = []
        for start in range(0, len(draws), _GROUP_ROWS):
            group = slice(start, start + _GROUP_ROWS)
            samples += self.sample_logits(self._ops.logits(hidden[group], self._head), draws[group])
        return samples

    def sample_logits(self, logits: Tensor, draws: list[Draw]) -> list[Sample]:
        requests = [draw.sequence.request for draw in draws]
        self._buffers.load(
            [request.sampling for request in requests],
            [len(sequence.tokens) + len(drafted) for sequence, drafted in draws],
        )
        tokens = self._ops.sample(_adjusted(logits, draws), self._buffers.rows(0, len(draws)))
        wanted = [request.logprobs for request in requests if request.logprobs is not None]
        if not wanted:
            return [Sample(token) for token in tokens.tolist()]
        reported = self._ops.logprobs(logits, tokens, min(max(wanted), logits.shape[1]))
        return [
            Sample(token, None if (top := request.logprobs) is None else Logprobs(own, ids[:top], best[:top]))
            for request, token, own, ids, best in zip(
                requests, tokens.tolist(), *(part.tolist() for part in reported), strict=True
            )
        ]


def _adjusted(logits: Tensor, draws: list[Draw]) -> Tensor:
    rows = [row for row, draw in enumerate(draws) if _adjusts(draw.sequence.request.sampling)]
    if rows:
        logits = logits.clone()  # logprobs report the model's own distribution
    for row in rows:
        _adjust(logits[row], draws[row])
    return logits


def _adjusts(sampling: Sampling) -> bool:
    penalises = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    return bool(penalises or sampling.logit_bias)


def _adjust(logits: Tensor, draw: Draw) -> None:
    """Single additions and multiplications round the same way in any batch, so torch will do here."""
    sequence, sampling = draw.sequence, draw.sequence.request.sampling
    _add(logits, sampling.logit_bias)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(list({*sequence.tokens, *draw.drafted}), device=logits.device)
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values * (1 / penalty), values * penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        counts = Counter([*sequence.tokens[len(sequence.request.prompt) :], *draw.drafted])
        presence, frequency = sampling.presence_penalty, sampling.frequency_penalty
        _add(logits, {token: -presence - frequency * count for token, count in counts.items()})


def _add(logits: Tensor, amounts: dict[int, float]) -> None:
    if amounts:
        logits[torch.tensor(list(amounts), device=logits.device)] += logits.new_tensor(list(amounts.values()))
