"""Counts and least-squares fits over the answers, from which a draft gets its first weights."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pdserve_tools.training.answers import Answer
from pdserve_tools.training.target import TargetWeights

OFFSETS = (-2, -1, 1, 2, 3)  # of the tokens that are fitted to a position's taps

_FITTED_TOKENS = 64_000
_ROWS_PER_PRODUCT = 2048
_RIDGE = 0.2


class Statistics(NamedTuple):
    """Holds the counts and fits.

    The fits read whitened taps. Their columns are one embedding for each offset, then a constant.
    """

    usage: Tensor  # [vocabulary]: in about how many answers each token is of use
    occurrences: Tensor  # [vocabulary]
    state_sums: Tensor  # [vocabulary, hidden]: the head's inputs at each token, added up
    whitening: Tensor  # [taps, hidden, hidden]
    moments: Tensor  # [taps * hidden, columns]: mean products of taps and columns
    coefficients: Tensor  # the same shape


def principal_axes(second_moment: Tensor) -> tuple[Tensor, Tensor]:
    """Directions as columns, widest first, and their spreads, which are safe to divide by."""
    variances, axes = torch.linalg.eigh(second_moment)
    variances = variances.clamp(min=0)
    floor = 0.03 * variances.median() + 1e-6 * variances.mean() + 1e-12
    return axes.flip(1), (variances.flip(0) + floor).sqrt()


def gather_statistics(answers: Iterable[Answer], target: TargetWeights, opening: int) -> Statistics:
    """Leaves out the first `opening` positions, which all prompts share and which hold huge outliers."""
    vocabulary, hidden = target.embedding.shape
    usage, occurrences = torch.zeros(2, vocabulary)
    state_sums = torch.zeros(vocabulary, hidden)
    fit = _Fit(target)
    for answer in answers:
        expected = torch.zeros(vocabulary)
        expected.index_add_(0, answer.top_ids.flatten(), answer.top_logprobs.exp().flatten())
        expected[answer.tokens] += 0.3  # answers copy from prompts
        usage += expected.clamp(max=2)
        inputs = answer.tokens[opening:-1]
        occurrences.index_add_(0, inputs, torch.ones(len(inputs)))
        states = functional.rms_norm(answer.taps[opening:, -hidden:].float(), [hidden], target.final_norm)
        state_sums.index_add_(0, inputs, states)
        if fit.count < _FITTED_TOKENS:
            fit.add(answer, opening)
    return Statistics(usage.clone(), occurrences.clone(), state_sums, *fit.solve())


class _Fit:
    def __init__(self, target: TargetWeights) -> None:
        self.count = 0
        self._hidden = target.config.hidden_size
        tables = (target.embedding if offset < 0 else target.head for offset in OFFSETS)
        self._tables = [(table, table.mean(0)) for table in tables]
        width = len(target.taps) * self._hidden
        self._gram = torch.zeros(width, width)
        self._moments = torch.zeros(width, len(OFFSETS) * self._hidden + 1)
        self._pending: list[tuple[Tensor, Tensor]] = []

    def add(self, answer: Answer, opening: int) -> None:
        positions = torch.arange(len(answer.tokens))[max(opening, -min(OFFSETS)) : -max(OFFSETS)]
        columns = [
            table[answer.tokens[positions + offset]] - mean
            for offset, (table, mean) in zip(OFFSETS, self._tables, strict=True)
        ]
        constant = torch.ones(len(positions), 1)
        self._pending.append((answer.taps[positions].float(), torch.cat([*columns, constant], dim=1)))
        self.count += len(positions)
        if sum(len(taps) for taps, _ in self._pending) >= _ROWS_PER_PRODUCT:
            self._flush()

    def solve(self) -> tuple[Tensor, Tensor, Tensor]:
        self._flush()
        count = max(self.count, 1)
        gram = (self._gram.triu() + self._gram.triu(1).T) / count
        whitenings = []
        for start in range(0, len(gram), self._hidden):
            tap = slice(start, start + self._hidden)
            axes, spreads = principal_axes(gram[tap, tap])
            whitenings.append(axes / spreads @ axes.T)
        whitening = torch.stack(whitenings)

        def whitened(rows: Tensor) -> Tensor:
            return (whitening @ rows.reshape(len(whitening), self._hidden, -1)).flatten(0, 1)

        gram = whitened(whitened(gram).T)
        gram.diagonal().add_(_RIDGE)
        moments = whitened(self._moments / count)
        return whitening, moments, torch.linalg.solve(gram, moments)

    def _flush(self) -> None:
        if not self._pending:
            return
        taps, columns = (torch.cat(parts) for parts in zip(*self._pending, strict=True))
        self._pending = []
        self._moments.addmm_(taps.T, columns)
        for start in range(0, len(self._gram), self._hidden):  # the upper triangle is enough
            tap = slice(start, start + self._hidden)
            self._gram[tap, start:].addmm_(taps[:, tap].T, taps[:, start:])
