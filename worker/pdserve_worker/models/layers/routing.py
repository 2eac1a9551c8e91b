"""Routers, which choose and weigh each row's experts."""

from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from pdserve_kernels.interface import ONE_GROUP, ExpertGroups, Routing, Scoring
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.weights import Weights


class Router(Protocol):
    experts: int

    def __call__(self, x: Tensor, context: ForwardContext) -> Routing: ...


class TopKRouter:
    """Picks the experts with the best scores. A learned bias sways the choice, but not the weights."""

    def __init__(
        self,
        weights: Weights,
        hidden: int,
        experts: int,
        *,
        top: int,
        scale: float,
        scoring: Scoring,
        groups: ExpertGroups = ONE_GROUP,
        bias_name: str = "gate.e_score_correction_bias",
        image_bias_name: str | None = None,
    ) -> None:
        self.experts = experts
        self._ops = weights.ops
        self._gate = weights.matrix("gate", experts, hidden)
        self._bias = weights.tensor(bias_name, experts)
        self._image_bias = weights.tensor(image_bias_name, experts) if image_bias_name else None
        self._route = partial(weights.ops.moe.route, top=top, scale=scale, scoring=scoring, groups=groups)

    def __call__(self, x: Tensor, context: ForwardContext) -> Routing:
        text = self._route(logits := self._ops.logits(x, self._gate), self._bias)
        if self._image_bias is None or (is_image := context.own_image_rows) is None:
            return text
        image = self._route(logits, self._image_bias)
        return Routing(
            image.experts.where(is_image, text.experts), image.weights.where(is_image, text.weights)
        )


class SoftmaxRouter:
    """Picks the experts with the highest logits, and weighs them by a softmax."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        hidden: int,
        experts: int,
        *,
        top: int,
        has_bias: bool = False,
        normalise: bool = True,
        expert_scales: Tensor | None = None,
        opener: str | None = None,
    ) -> None:
        """With an `opener`, every row takes one more expert, weighed by the sigmoid of that one's output."""
        self.experts = experts + bool(opener)
        self._ops = weights.ops
        self._gate = (
            weights.stacked({name: experts, opener: 1}, hidden)
            if opener
            else weights.matrix(name, experts, hidden)
        )
        self._bias = (
            weights.bias({name: experts}) if has_bias else torch.zeros(experts, device=self._ops.device)
        )
        self._route = partial(
            weights.ops.moe.route,
            top=top,
            scale=1.0,
            scoring="softmax",
            normalise=normalise,
            expert_scales=expert_scales,
            shared=bool(opener),
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Routing:
        return self._route(self._ops.logits(x, self._gate), self._bias)


class TokenRouter:
    """Looks each token's experts up in a table, and only weighs them by their scores."""

    def __init__(
        self, weights: Weights, hidden: int, experts: int, *, top: int, scale: float, vocab_size: int
    ) -> None:
        self.experts = experts
        self._ops = weights.ops
        self._scale = scale
        self._gate = weights.matrix("gate", experts, hidden)
        self._table = weights.integers("gate.tid2eid", vocab_size, top, below=experts).sort().values

    def __call__(self, x: Tensor, context: ForwardContext) -> Routing:
        logits = self._ops.logits(x, self._gate)
        return self._ops.moe.route_by_token(logits, self._table, context.own_token_ids, scale=self._scale)
