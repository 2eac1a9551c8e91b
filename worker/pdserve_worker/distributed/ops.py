"""Ops for matrices that are split over a tensor-parallel group, so that models need not tell them apart."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from pdserve_kernels.interface import Matrix, Ops, Result
from pdserve_kernels.interface.adapters import AdapterOps, LowRank
from pdserve_worker.distributed.group import Group
from pdserve_worker.distributed.mesh import Mesh


@dataclass(frozen=True, slots=True)
class InputShare(Matrix):
    """Some columns of a matrix. The ranks' products add up to the whole one's."""


@dataclass(frozen=True, slots=True)
class VocabularyShare(Matrix):
    """One rank's rows of the embedding or the head, padded with zeros. Its sizes are the whole one's."""

    own: Matrix


def sharded(ops: Ops, mesh: Mesh) -> Ops:
    return ops if mesh.world.size == 1 else cast(Ops, _ShardedOps(ops, mesh))


def logits_of_own_rows(ops: Ops, group: Group, x: Tensor, head: Matrix) -> Tensor:
    """Returns the logits of this rank's even share of the rows. No rank receives those of the others."""
    if not isinstance(head, VocabularyShare):
        return ops.logits(x, head)
    return group.swap(ops.logits(x, head.own)).transpose(0, 1).flatten(1)[:, : head.outputs]


def _whole(
    group: Group, weight: Matrix, linear: Callable[..., Tensor], bias: Tensor | None, residual: Tensor | None
) -> Tensor:
    if not isinstance(weight, InputShare):
        return linear(bias=bias, residual=residual)
    return group.sum(linear() if group.rank else linear(bias=bias, residual=residual))


class _ShardedAdapters:
    """An adapter's columns are split as the matrix's are, so the same sum completes its product."""

    def __init__(self, ops: AdapterOps[Any], group: Group) -> None:
        self._ops = ops
        self._group = group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        adapters: LowRank,
        plan: object,
        *,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return _whole(
            self._group, weight, partial(self._ops.linear, x, weight, adapters, plan), bias, residual
        )


class _ShardedOps:
    def __init__(self, ops: Ops, mesh: Mesh) -> None:
        self._ops = ops
        self._group = mesh.tensor
        self.adapters = _ShardedAdapters(ops.adapters, mesh.tensor)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def capture(self, function: Callable[[], Result]) -> Callable[[], Result]:
        """A CUDA graph records NCCL's kernels too, but nothing records gloo."""
        return function if self._ops.device.type == "cpu" else self._ops.capture(function)

    def linear(
        self, x: Tensor, weight: Matrix, *, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return _whole(self._group, weight, partial(self._ops.linear, x, weight), bias, residual)

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        if not isinstance(table, VocabularyShare):
            return self._ops.embed(ids, table)
        rows = table.own.outputs
        found = self._ops.embed(ids % rows, table.own)
        return self._group.sum(torch.where((ids // rows == self._group.rank)[:, None], found, 0))

    def logits(self, x: Tensor, weight: Matrix, *, residual: Tensor | None = None) -> Tensor:
        assert not isinstance(weight, VocabularyShare), "no rank gathers all logits: see `logits_of_own_rows`"
        return self._ops.logits(x, weight, residual=residual)
