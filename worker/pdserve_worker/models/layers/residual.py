"""The plain residual: one vector for each row, to which every sublayer adds."""

from torch import Tensor

from pdserve_kernels.interface import Norm
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.stack import DecoderLayer, Sublayer
from pdserve_worker.models.layers.weights import Weights


class PreNorm:
    """Connects a sublayer as `x + sublayer(norm(x))`."""

    def __init__(self, weights: Weights, name: str, hidden: int, eps: float) -> None:
        self._ops = weights.ops
        self.norm = weights.norm(name, hidden, eps)

    def __call__(self, state: Tensor, sublayer: Sublayer, context: ForwardContext) -> Tensor:
        x, context.normalised = context.normalised, None
        return sublayer.add_to(state, self._ops.rms_norm(state, self.norm) if x is None else x, context)


class SandwichNorm:
    """Connects a sublayer as `(x + after(sublayer(before(x)))) * scale`."""

    def __init__(self, weights: Weights, before: Norm | None, after: Norm, scale: float = 1.0) -> None:
        self._ops = weights.ops
        self._before = before
        self._after = after
        self._scale = scale

    def __call__(self, state: Tensor, sublayer: Sublayer, context: ForwardContext) -> Tensor:
        ops = self._ops
        x = state if self._before is None else ops.rms_norm(state, self._before)
        return ops.add(state, ops.rms_norm(sublayer(x, context), self._after), self._scale)


class PlainResidual:
    """Starts as the embedding times `scale`, and ends in the norm called `name`."""

    def __init__(self, weights: Weights, name: str, hidden: int, eps: float, scale: float = 1.0) -> None:
        self._ops = weights.ops
        self._mesh = weights.mesh
        self._hidden = hidden
        self._scale = scale
        self._norm = weights.norm(name, hidden, eps)

    def start(self, embedded: Tensor) -> Tensor:
        return embedded if self._scale == 1 else self._ops.add(embedded, None, self._scale)

    def receive(self, context: ForwardContext) -> Tensor:
        ids = context.own_token_ids
        return self._mesh.take_over(ids.new_empty(len(ids), self._hidden, dtype=self._ops.activation_dtype))

    def send(self, state: Tensor, context: ForwardContext) -> None:
        self._mesh.pass_on(state)

    def tap(self, state: Tensor) -> Tensor:
        return state

    def flat(self, state: Tensor) -> Tensor:
        return state

    def finish(self, state: Tensor) -> Tensor:
        return self._ops.rms_norm(state, self._norm)


def pre_norm_layer(
    weights: Weights, mixer: Sublayer, feed_forward: Sublayer, hidden: int, eps: float
) -> DecoderLayer[Tensor]:
    """A layer whose two norms have their usual names."""
    return DecoderLayer(
        mixer=mixer,
        mixer_connection=PreNorm(weights, "input_layernorm", hidden, eps),
        feed_forward=feed_forward,
        feed_forward_connection=PreNorm(weights, "post_attention_layernorm", hidden, eps),
    )
