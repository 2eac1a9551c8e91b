"""The mixture-of-experts layer of every family and weight format.

A pipeline stage's ranks hold one copy of the experts between them.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from pdserve_kernels.interface import ExpertGroups, Matrix, Norm, Routing
from pdserve_kernels.interface.moe import Addend
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.expert_weights import (
    PROJECTIONS,
    ExpertShape,
    ReadExperts,
    Share,
    read_one,
    read_separate,
)
from pdserve_worker.models.layers.routing import Router, TopKRouter
from pdserve_worker.models.layers.stack import Sublayer
from pdserve_worker.models.layers.weights import Weights


class RoutedExperts:
    """Runs this rank's share of the routed experts, and sums the results over its stage."""

    def __init__(
        self, weights: Weights, shape: ExpertShape, count: int, read: ReadExperts = read_separate
    ) -> None:
        self._mesh = weights.mesh
        self._moe = weights.ops.moe
        self._own, columns = weights.mesh.experts(count, shape.width)
        self._experts = self._moe.pack(read(weights, shape, Share(count, self._own, columns)))

    def __call__(self, x: Tensor, routing: Routing, partial: Addend) -> Tensor:
        """`partial` is added to this rank's term. Ranks that have other rows take none."""
        others = self._mesh.rows
        if others.size == 1:
            return self._mesh.stage.sum(self._compute(x, routing, partial))
        gathered = [others.gather(each).flatten(0, 1) for each in (x, routing.experts, routing.weights)]
        by_rank = self._compute(gathered[0], Routing(*gathered[1:]), None).view(others.size, len(x), -1)
        assert partial is None
        return self._mesh.stage.sum(by_rank)[others.rank]

    def with_shared(self, x: Tensor, routing: Routing, sharing: Callable[[], Tensor | None]) -> Tensor:
        """Adds the shared expert's result, of which each TP rank may have a term."""
        if self._mesh.rows.size == 1:
            return self(x, routing, sharing)
        # Within the stage's sum, its place would depend on which rank has the row, and so would the bits.
        term = sharing()
        shared = self._mesh.tensor.sum(torch.zeros_like(x) if term is None else term)
        return self(x, routing, None) + shared

    def add_to(
        self, residual: Addend, x: Tensor, routing: Routing, next_norm: Norm | None, context: ForwardContext
    ) -> Tensor:
        """For a stage of one rank. Leaves the result's `next_norm` in the context."""
        if next_norm is None:
            return self(x, routing, residual)
        state, context.normalised = self._moe.experts_and_norm(
            x, self._experts, routing, next_norm, residual=residual
        )
        return state

    def _compute(self, x: Tensor, routing: Routing, residual: Addend) -> Tensor:
        if self._own.start:
            routing = Routing(routing.experts - self._own.start, routing.weights)
        return self._moe.experts(x, self._experts, routing, residual=residual)


class SharedExpert:
    """Runs the expert that every row takes, weighed by the sigmoid of any `opener`'s one output.

    TP ranks split it, unless that would cut its quantised blocks: then the first has it all.
    """

    def __init__(self, weights: Weights, shape: ExpertShape, opener: Matrix | None = None) -> None:
        group, width = weights.mesh.tensor, shape.width
        self._ops = weights.ops
        self._moe = weights.ops.moe
        self._opener = opener
        self._expert = None
        is_split = width % (group.size * weights.checkpoint.quantisation.largest_block) == 0
        if is_split or group.rank == 0:
            part = group.part(width, "columns in an expert") if is_split else None
            self._expert = self._moe.pack(read_one(weights, shape, part))

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor | None:
        """This rank's term of the result plus `residual`, if it has either."""
        if self._expert is None:
            return residual
        if self._opener is None:
            return self._moe.experts(x, self._expert, residual=residual)
        opening = self._ops.logits(x, self._opener)
        return self._ops.sigmoid_gate(self._moe.experts(x, self._expert), opening, residual=residual)


class LatentSpace:
    """Narrows rows for routed experts that work in a latent space, and widens their result."""

    def __init__(
        self, weights: Weights, names: tuple[str, str, str], hidden: int, latent: int, eps: float
    ) -> None:
        down, norm, up = names
        self._ops = weights.ops
        self._own = weights.mesh.tensor.part(latent, "latent columns")
        self._down = weights.matrix(down, latent, hidden)
        self._norm = weights.norm(norm, latent, eps)
        self._up = weights.matrix(up, hidden, latent, columns=self._own, quantisable=True)

    def narrow(self, x: Tensor) -> Tensor:
        return self._ops.linear(x, self._down)

    def widen(self, latents: Tensor) -> Tensor:
        """This rank's term of a sum over the TP ranks."""
        normalised = self._ops.rms_norm(latents, self._norm)
        return self._ops.linear(normalised[:, self._own.start : self._own.stop], self._up)


class MixtureOfExperts(Sublayer):
    """Routes each row to some experts, and adds the shared expert's result to theirs."""

    def __init__(
        self,
        weights: Weights,
        router: Router,
        routed: ExpertShape,
        shared: ExpertShape,
        latent: LatentSpace | None = None,
        *,
        read: ReadExperts = read_separate,
        shared_name: str = "shared_experts",
        opener: Matrix | None = None,
    ) -> None:
        self._ops = weights.ops
        self._tensor_ranks = weights.mesh.tensor
        self._is_alone = weights.mesh.stage.size == 1
        self._router = router
        self._routed = RoutedExperts(weights, routed, router.experts, read)
        self._shared = SharedExpert(weights.under(shared_name), shared, opener)
        self._latent = latent

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        sharing = self._ops.beside(self._shared, x)
        if self._latent is None:
            return self._routed.with_shared(x, self._router(x, context), sharing)
        narrowing = self._ops.beside(self._latent.narrow, x)
        routing = self._router(x, context)
        # The latent norm needs the routed experts' whole sum, so TP ranks add up twice.
        term = self._latent.widen(self._routed(narrowing(), routing, None))
        shared = sharing()
        return self._tensor_ranks.sum(term if shared is None else term + shared)

    def add_to(self, residual: Tensor, x: Tensor, context: ForwardContext) -> Tensor:
        if self._is_alone and self._latent is None:
            sharing = self._ops.beside(self._shared, x, residual)
            return self._routed.add_to(sharing, x, self._router(x, context), self.next_norm, context)
        return self._ops.add(residual, self(x, context))


class GroupedExpertsConfig(Protocol):
    """The keys of DeepSeek V3's experts, which GLM and Kimi K2 have too."""

    @property
    def hidden_size(self) -> int: ...
    @property
    def moe_intermediate_size(self) -> int: ...
    @property
    def n_routed_experts(self) -> int: ...
    @property
    def n_shared_experts(self) -> int: ...
    @property
    def num_experts_per_tok(self) -> int: ...
    @property
    def n_group(self) -> int: ...
    @property
    def topk_group(self) -> int: ...
    @property
    def routed_scaling_factor(self) -> float: ...


def grouped_experts(weights: Weights, config: GroupedExpertsConfig) -> MixtureOfExperts:
    router = TopKRouter(
        weights,
        config.hidden_size,
        config.n_routed_experts,
        top=config.num_experts_per_tok,
        scale=config.routed_scaling_factor,
        scoring="sigmoid",
        groups=ExpertGroups(config.n_group, config.topk_group),
    )
    routed = ExpertShape(PROJECTIONS, config.hidden_size, config.moe_intermediate_size)
    return MixtureOfExperts(
        weights, router, routed, routed._replace(width=routed.width * config.n_shared_experts)
    )


class RoutedMlp(Sublayer):
    """Routes each row to some experts, and has no shared one."""

    def __init__(
        self, weights: Weights, router: Router, shape: ExpertShape, read: ReadExperts = read_separate
    ) -> None:
        self._ops = weights.ops
        self._is_alone = weights.mesh.stage.size == 1
        self._router = router
        self._routed = RoutedExperts(weights, shape, router.experts, read)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self._routed(x, self._router(x, context), None)

    def add_to(self, residual: Tensor, x: Tensor, context: ForwardContext) -> Tensor:
        if self._is_alone:
            return self._routed.add_to(residual, x, self._router(x, context), self.next_norm, context)
        return self._ops.add(residual, self(x, context))


class ExpertMlp(Sublayer):
    """Runs a dense layer among mixtures of experts as one wide expert, in any weight format."""

    def __init__(self, weights: Weights, shape: ExpertShape) -> None:
        self._tensor_ranks = weights.mesh.tensor
        self._expert = SharedExpert(weights, shape)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        term = self._expert(x)
        return self._tensor_ranks.sum(torch.zeros_like(x) if term is None else term)
