"""Ops of a mixture of experts: routing, and experts whose weights stay in the checkpoint's formats."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.interface.linear import Activation
from pdserve_kernels.interface.rowwise import Norm

Scoring = Literal["sqrtsoftplus", "sigmoid", "softmax"]
Addend = (
    Tensor | Callable[[], Tensor | None] | None
)  # a callable, as from `beside`, is called as late as can be


def ready(addend: Addend) -> Tensor | None:
    return addend if addend is None or isinstance(addend, Tensor) else addend()


@dataclass(frozen=True, slots=True)
class Experts:
    """A layer's expert weights, each stacked over the experts."""

    gate: PackedMatrix  # [experts, width, hidden]
    up: PackedMatrix  # the same
    down: PackedMatrix  # [experts, hidden, width]
    limit: float  # may be infinite
    soft_limits: tuple[float, float] | None = None  # of the gate and of the up projection
    activation: Activation = "silu"
    biases: tuple[Tensor, Tensor, Tensor] | None = None  # of gate, up and down: float32 [experts, outputs]


class ExpertGroups(NamedTuple):
    total: int = 1  # equal runs of neighbouring experts
    kept: int = 1


ONE_GROUP = ExpertGroups()


@dataclass(frozen=True, slots=True)
class Routing:
    experts: Tensor  # [rows, top], ascending; an expert may repeat
    weights: Tensor  # float32 [rows, top]


class MoeOps(Protocol):
    def route(
        self,
        logits: Tensor,
        bias: Tensor,
        *,
        top: int,
        scale: float,
        scoring: Scoring = "sqrtsoftplus",
        groups: ExpertGroups = ONE_GROUP,
        normalise: bool = True,
        expert_scales: Tensor | None = None,
        shared: bool = False,
    ) -> Routing:
        """Scores float32 `[rows, experts]` by that function, and picks the best `score + bias`.

        It picks only within the best groups. A group rates as the sum of its two best `score + bias`.
        The weights are the picked scores, divided by their sum plus 1e-20 if `normalise`, times `scale`
        and their float32 `expert_scales`.

        With softmax, the bias is instead part of the logits, and the best of those are picked.

        With `shared`, every row also takes the expert that follows those that have a bias. Its weight is the
        sigmoid of its logit. Any logits after that one are ignored.
        """

    def route_by_token(self, logits: Tensor, table: Tensor, token_ids: Tensor, *, scale: float) -> Routing:
        """Like `route`, but picks `table[token id]`. Each row of the `[vocabulary, top]` table ascends."""

    def pack(self, experts: Experts) -> Any:
        """Returns the weights in the form that `experts` takes."""

    def experts(
        self, x: Tensor, experts: Any, routing: Routing | None = None, *, residual: Addend = None
    ) -> Tensor:
        """The weighted sum of each row's experts, in their order, plus `residual`.

        An expert computes `down(activation(min(gate(x), limit), clamp(up(x), -limit, limit)))`.
        Without `routing` the stack holds one expert, which every row takes with weight 1. An index outside
        the stack adds nothing.

        With `soft_limits` `(a, b)`, of the clamped `g` and `u` it computes
        `down(a * tanh(g / a) * sigmoid(g) * b * tanh(u / b))`.
        """

    def experts_and_norm(
        self, x: Tensor, experts: Any, routing: Routing, norm: Norm, *, residual: Addend = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns what `experts` does, and its `rms_norm` if the ops can compute that along with it."""
