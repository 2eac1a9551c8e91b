"""Samples tokens from hidden states. Penalties follow from a sequence's tokens alone."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdserve_api.wire import Logprobs, Request
from pdserve_kernels.interface import Matrix, Ops
from pdserve_worker.runner.buffers import SamplingBuffers
from pdserve_worker.runner.penalties import Penalties
from pdserve_worker.sequence import Sample, Sequence

# Rows at once, which bounds the memory of logits whatever the batch.
_CPU_GROUP_ROWS = 48
_GPU_GROUP_ROWS = 512


class SampleRow(NamedTuple):
    """Asks for the token that follows a sequence's tokens and then `drafted`."""

    sequence: Sequence
    drafted: tuple[int, ...] = ()
    allowed: bytes | None = None  # the grammar's mask after `drafted`, if that is not empty


class DeviceSamples(NamedTuple):
    """Sampled tokens that are still on the device."""

    tokens: Tensor
    logprobs: tuple[Tensor, ...]  # as `Ops.logprobs` gives them; empty if no request wants any
    faults: dict[int, str]  # by row

    def samples(self, draws: list[SampleRow], tokens: list[int]) -> list[Sample]:
        """`tokens` is the host's copy."""
        if not self.logprobs:
            return [Sample(token, None, self.faults.get(row)) for row, token in enumerate(tokens)]
        wanted = [draw.sequence.request.logprobs for draw in draws]
        reported = zip(wanted, tokens, *(part.cpu().tolist() for part in self.logprobs), strict=True)
        return [
            Sample(token, None if top is None else Logprobs(own, ids[:top], best[:top]), self.faults.get(row))
            for row, (top, token, own, ids, best) in enumerate(reported)
        ]


class Sampler:
    """Computes logits, applies penalties and grammar masks, and draws one token for each row."""

    def __init__(self, ops: Ops, head: Matrix, max_rows: int) -> None:
        self._ops = ops
        self._head = head
        self._penalties = Penalties()
        self._group_rows = _CPU_GROUP_ROWS if ops.device.type == "cpu" else _GPU_GROUP_ROWS
        self._buffers = SamplingBuffers(ops.device, max_rows)

    def sample(self, hidden: Tensor, draws: list[SampleRow]) -> list[Sample]:
        if not draws:
            return []
        drawn = self.draw(hidden, draws)
        return drawn.samples(draws, drawn.tokens.cpu().tolist())

    def draw(self, hidden: Tensor, draws: list[SampleRow]) -> DeviceSamples:
        """`hidden` has one row for each draw."""
        requests = [draw.sequence.request for draw in draws]
        self._buffers.load(
            [request.sampling for request in requests],
            [len(sequence.tokens) + len(drafted) for sequence, drafted, _ in draws],
        )
        top = max((request.logprobs for request in requests if request.logprobs is not None), default=None)
        groups = []
        faults: dict[int, str] = {}
        for start in range(0, len(draws), self._group_rows):
            stop = min(start + self._group_rows, len(draws))
            logits = self._ops.logits(hidden[start:stop], self._head)
            rows = [row for row in range(start, stop) if _adjusts(draws[row])]
            # Logprobs report the model's own distribution.
            adjusted = logits.clone(memory_format=torch.contiguous_format) if rows else logits
            self._penalties.apply(
                adjusted, [(row - start, draws[row].sequence, draws[row].drafted) for row in rows]
            )
            for row in rows:
                if (mask := draws[row].sequence.mask) is not None and mask.fault:
                    faults[row] = mask.fault
                else:
                    _adjust(adjusted[row - start], draws[row], _allowed(draws[row], logits.shape[1]))
            tokens = self._ops.sample(adjusted, self._buffers.rows(start, stop))
            reported = () if top is None else self._ops.logprobs(logits, tokens, min(top, logits.shape[1]))
            groups.append((tokens, *reported))
        tokens, *logprobs = groups[0] if len(groups) == 1 else map(torch.cat, zip(*groups, strict=True))
        return DeviceSamples(tokens, tuple(logprobs), faults)

    def score(self, hidden: Tensor, following: list[int], top: int) -> list[Logprobs]:
        """The logprob of the given token after each row of `hidden`."""
        scores = []
        for start in range(0, len(following), self._group_rows):
            group = following[start : start + self._group_rows]
            logits = self._ops.logits(hidden[start : start + len(group)], self._head)
            tokens = torch.tensor(group, dtype=torch.int32, device=logits.device)
            parts = self._ops.logprobs(logits, tokens, min(max(top, 1), logits.shape[1]))
            reported = zip(*(part.cpu().tolist() for part in parts), strict=True)
            scores += [Logprobs(own, ids[:top], best[:top]) for own, ids, best in reported]
        return scores


def _allowed(draw: SampleRow, vocab_size: int) -> NDArray[np.bool_] | None:
    sequence = draw.sequence
    assert sequence.has_mask, "a constrained sequence sits out until it has its mask"
    bits = draw.allowed if draw.drafted or sequence.mask is None else sequence.mask.bits
    if bits is None:
        return None
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=vocab_size, bitorder="little").view(np.bool_)


def reads_draft(request: Request) -> bool:
    """Then a row's logits depend on the tokens drafted before it, which the host must know."""
    sampling = request.sampling
    penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    return bool(penalised) or request.grammar is not None


def _adjusts(draw: SampleRow) -> bool:
    request = draw.sequence.request
    return reads_draft(request) or bool(request.sampling.logit_bias) or _is_too_early_to_stop(draw)


def _is_too_early_to_stop(draw: SampleRow) -> bool:
    return draw.sequence.emitted + len(draw.drafted) < draw.sequence.request.min_tokens


def _adjust(logits: Tensor, draw: SampleRow, allowed: NDArray[np.bool_] | None) -> None:
    """Applies a grammar's mask, and `min_tokens` as far as the grammar leaves a choice."""
    if allowed is None:
        return
    stops = draw.sequence.request.stop_token_ids if _is_too_early_to_stop(draw) else []
    going_on = allowed.copy()
    going_on[[token for token in stops if 0 <= token < len(logits)]] = False
    forbidden = ~(going_on if going_on.any() else allowed)  # a finished grammar outranks `min_tokens`
    logits.masked_fill_(torch.from_numpy(forbidden).to(logits.device), -math.inf)
