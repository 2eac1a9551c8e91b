"""Applies logit biases, penalties and `min_tokens` to many rows at once.

Each logit gets single additions and multiplications, which round the same way in any batch.
"""

import math
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdserve_api.wire import Request
from pdserve_worker.sequence import Sequence

Ids = NDArray[np.int64]


class _Fixed(NamedTuple):
    """The arrays of a request that no step changes."""

    bias_ids: Ids
    biases: NDArray[np.float64]
    prompt_ids: Ids  # without repeats, and only if repetition is penalised
    stop_ids: Ids


class _Entries:
    """Collects an amount for each of some logits, so that one indexed op can apply them all."""

    def __init__(self) -> None:
        self._rows: list[int] = []
        self._ids: list[Ids] = []
        self._amounts: list[NDArray[Any]] = []

    def __bool__(self) -> bool:
        return bool(self._rows)

    def add(self, row: int, ids: Ids, amounts: NDArray[Any] | float) -> None:
        if len(ids):
            self._rows.append(row)
            self._ids.append(ids)
            self._amounts.append(amounts if isinstance(amounts, np.ndarray) else np.full(len(ids), amounts))

    def places(self, logits: Tensor) -> Tensor:
        """Returns their indices in the flattened logits."""
        starts = np.repeat(np.array(self._rows) * logits.shape[1], list(map(len, self._ids)))
        return torch.from_numpy(starts + np.concatenate(self._ids)).to(logits.device)

    def amounts(self) -> Tensor:
        return torch.from_numpy(np.concatenate(self._amounts, dtype=np.float64))

    def add_to(self, logits: Tensor) -> None:
        if self:
            logits.view(-1)[self.places(logits)] += self.amounts().to(logits)


class Penalties:
    """Adjusts logits by what follows from a request's options and its tokens so far."""

    def __init__(self) -> None:
        self._fixed: weakref.WeakKeyDictionary[Sequence, _Fixed] = weakref.WeakKeyDictionary()

    def apply(self, logits: Tensor, rows: Iterable[tuple[int, Sequence, tuple[int, ...]]]) -> None:
        """Each row of the contiguous `logits` comes with its sequence, and the tokens drafted before it."""
        biases, repeats, counted, stops = _Entries(), _Entries(), _Entries(), _Entries()
        for row, sequence, drafted in rows:
            request, sampling = sequence.request, sequence.request.sampling
            if (fixed := self._fixed.get(sequence)) is None:
                fixed = self._fixed[sequence] = _fixed(request, logits.shape[1])
            biases.add(row, fixed.bias_ids, fixed.biases)
            if request.grammar is None and sequence.emitted + len(drafted) < request.min_tokens:
                stops.add(row, fixed.stop_ids, -math.inf)  # a grammar's mask does this itself
            is_counted = sampling.presence_penalty or sampling.frequency_penalty
            if not is_counted and sampling.repetition_penalty == 1:
                continue
            ids = _output(sequence, drafted)
            if is_counted:
                ids, counts = np.unique(ids, return_counts=True)
                counted.add(row, ids, -sampling.presence_penalty - sampling.frequency_penalty * counts)
            if sampling.repetition_penalty != 1:  # an id that recurs gets the same value again
                repeats.add(row, np.concatenate([fixed.prompt_ids, ids]), sampling.repetition_penalty)
        biases.add_to(logits)
        if repeats:
            flat, places, penalties = logits.view(-1), repeats.places(logits), repeats.amounts()
            values = flat[places]
            flat[places] = values * torch.where(values > 0, (1 / penalties).to(flat), penalties.to(flat))
        counted.add_to(logits)
        stops.add_to(logits)


def _fixed(request: Request, vocab_size: int) -> _Fixed:
    bias, is_repetition_penalised = request.sampling.logit_bias, request.sampling.repetition_penalty != 1
    return _Fixed(
        np.fromiter(bias, np.int64),
        np.fromiter(bias.values(), np.float64),
        np.unique(np.array(request.prompt if is_repetition_penalised else [], np.int64)),
        np.array([token for token in request.stop_token_ids if 0 <= token < vocab_size], np.int64),
    )


def _output(sequence: Sequence, drafted: tuple[int, ...]) -> Ids:
    emitted = np.frombuffer(sequence.packed_tokens(), np.int32)[len(sequence.request.prompt) :]
    return np.concatenate([emitted, np.array(drafted, np.int64)])
