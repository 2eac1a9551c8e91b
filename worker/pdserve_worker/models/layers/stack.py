"""Runs any family's layers: the embedding or the previous stage's state, each layer, and the final norm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar, cast

from torch import Tensor

from pdserve_api.layout import Component
from pdserve_kernels.interface import Batch, Matrix, Norm
from pdserve_worker.cache.pool import Pool
from pdserve_worker.distributed.group import ALONE
from pdserve_worker.models.interface import Cut
from pdserve_worker.models.layers.adaptable import AdaptableMatrix
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.system.progress import with_progress

State = TypeVar("State")  # what a residual carries from layer to layer

STATE_TAP = -1  # the tap of the whole residual that leaves the last layer


class Sublayer(ABC):
    """Computes half of a layer: the mixer, such as attention, or the feed-forward network."""

    components: tuple[Component, ...] = ()  # its caches
    adaptable: tuple[AdaptableMatrix, ...] = ()
    # Of a mixer that keeps nothing but one ring: a row depends on the inputs of so many, up to itself.
    reach: int | None = None
    # Of a mixer whose cache rows each follow from one input row: writes them, and computes no more.
    fill_caches: Callable[[Tensor, ForwardContext], None] | None = None
    next_norm: Norm | None = None  # of the `PreNorm` that the result of `add_to` goes to unchanged

    @abstractmethod
    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        """From normalised `[rows, hidden]` to the same shape, summed over the tensor-parallel ranks."""

    def add_to(self, residual: Tensor, x: Tensor, context: ForwardContext) -> Tensor:
        """`residual + self(x)`. A sublayer may fuse the sum into its last product."""
        return residual + self(x, context)


class _Filling(Sublayer):
    """Stands in for a mixer, to get its input from its connection. The result means nothing."""

    def __init__(self, fill_caches: Callable[[Tensor, ForwardContext], None]) -> None:
        self._fill_caches = fill_caches

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        self._fill_caches(x, context)
        return x

    def add_to(self, residual: Tensor, x: Tensor, context: ForwardContext) -> Tensor:
        return self(x, context)


class Connection(Protocol[State]):
    """Feeds one sublayer from the residual, and writes its result back."""

    def __call__(self, state: State, sublayer: Sublayer, context: ForwardContext) -> State: ...


class Residual(Protocol[State]):
    """Starts and ends one kind of residual, and carries it between pipeline stages."""

    def start(self, embedded: Tensor) -> State: ...

    def receive(self, context: ForwardContext) -> State:
        """The state that the previous stage sent."""

    def send(self, state: State, context: ForwardContext) -> None: ...

    def tap(self, state: State) -> Tensor:
        """`[rows, hidden]`, unnormalised: what a draft reads."""

    def flat(self, state: State) -> Tensor:
        """The tensor that the layers update, whatever its width."""

    def finish(self, state: State) -> Tensor:
        """The head's input."""


class Prelude(Protocol[State]):
    """Updates the residual before a layer, and before that layer's tap."""

    components: tuple[Component, ...]

    def __call__(self, state: State, context: ForwardContext) -> State: ...


@dataclass(frozen=True, kw_only=True)
class DecoderLayer(Generic[State]):
    """Runs a mixer and then a feed-forward network, each through its connection to the residual."""

    mixer: Sublayer
    mixer_connection: Connection[State]
    feed_forward: Sublayer
    feed_forward_connection: Connection[State]

    @property
    def components(self) -> tuple[Component, ...]:
        return self.mixer.components + self.feed_forward.components

    def __call__(self, state: State, context: ForwardContext) -> State:
        state = self.mixer_connection(state, self.mixer, context)
        return self.feed_forward_connection(state, self.feed_forward, context)

    def cutting(self, state: State, context: ForwardContext, cut: Cut) -> tuple[State, ForwardContext]:
        """Writes all rows to the caches, but computes the result only of those that go on."""
        if self.mixer.fill_caches is None:
            state, context = _cut(self.mixer_connection(state, self.mixer, context), context, cut)
            return self.feed_forward_connection(state, self.feed_forward, context), context
        self.mixer_connection(state, _Filling(self.mixer.fill_caches), context)
        state, context = _cut(state, context, cut)
        return self(state, context), context


def _cut(state: State, context: ForwardContext, cut: Cut) -> tuple[State, ForwardContext]:
    """A state is a tensor, or a named tuple of them."""
    context, take = context.cut(cut)
    if isinstance(state, tuple):
        return type(state)(*map(take, state)), context
    return cast(State, take(cast(Tensor, state))), context


class Transformer(Generic[State]):
    """Implements `Model` for one pipeline stage, from the parts that a family loads."""

    def __init__(
        self,
        weights: Weights,
        *,
        embedding: Matrix,
        head: Matrix,
        residual: Residual[State],
        load_layer: Callable[[int], DecoderLayer[State]],
        own_layers: range,
        layer_count: int,
        max_context: int,
        preludes: Mapping[int, Prelude[State]] | None = None,
        context_parallel: bool = False,
    ) -> None:
        """`context_parallel` says that the layers can compute only this rank's rows."""
        self.vocab_size = embedding.outputs
        self.hidden_size = embedding.inputs
        self.layer_count = layer_count
        self.max_context = max_context
        self.embedding = embedding
        self.head = head
        self._ops = weights.ops
        self._mesh = weights.mesh
        self._context_group = weights.mesh.context if context_parallel else ALONE
        self._residual = residual
        self._preludes = dict(preludes or {})
        self._layers = {index: load_layer(index) for index in with_progress(own_layers, "loading layers")}
        self.adaptable = {
            index: layer.mixer.adaptable + layer.feed_forward.adaptable
            for index, layer in self._layers.items()
        }
        self.components: tuple[Component, ...] = ()
        for index, layer in self._layers.items():
            if index in self._preludes:
                self.components += self._preludes[index].components
            self.components += layer.components

    def tails(self, read_rows: int, taps: Sequence[int], tap_rows: int | None) -> tuple[int, ...]:
        tapped = {self.layer_count if tap == STATE_TAP else min(tap, self.layer_count) for tap in taps}
        tails, rows = [], read_rows
        for index, layer in reversed(self._layers.items()) if self._mesh.is_last_stage else ():
            if index + 1 in tapped:
                if tap_rows is None:
                    break
                rows = max(rows, tap_rows)
            tails.append(rows)
            if layer.mixer.reach is None or index in self._preludes:
                break
            (ring,) = layer.components
            rows = max(rows + layer.mixer.reach - 1, ring.ring_rows)
        return tuple(reversed(tails))

    def forward(
        self, token_ids: Tensor, batch: Batch, pool: Pool, taps: Sequence[int] = (), cuts: Sequence[Cut] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        residual, context = self._residual, ForwardContext(batch, pool, token_ids, self._context_group)
        if self._mesh.is_first_stage:
            state = residual.start(
                context.with_images(self._ops.embed(context.own_token_ids, self.embedding))
            )
        else:
            state = residual.receive(context)
        tapped, cut_at = {}, dict(enumerate(cuts, self.layer_count - len(cuts)))
        for index, layer in self._layers.items():
            if index in self._preludes:
                state = self._preludes[index](state, context)
            if index in taps:
                tapped[index] = context.whole(residual.tap(state))
            if index in cut_at and cut_at[index].rows < len(context.token_ids):
                state, context = layer.cutting(state, context, cut_at[index])
            else:
                state = layer(state, context)
        if not self._mesh.is_last_stage:
            residual.send(state, context)
            return residual.flat(state), []
        if self.layer_count in taps:
            tapped[self.layer_count] = context.whole(residual.tap(state))
        if STATE_TAP in taps:
            tapped[STATE_TAP] = context.whole(residual.flat(state))
        tapped[self.layer_count + 1] = hidden = context.whole(residual.finish(state))
        return hidden, [tapped[tap] for tap in taps]
