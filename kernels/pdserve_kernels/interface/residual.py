"""Ops on residuals that are more than a sum: hyper-connections, attention residuals and Engram.

A residual of several streams is `[rows, streams * hidden]`.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.interface.batch import Batch
from pdserve_kernels.interface.rowwise import Norm


@dataclass(frozen=True, slots=True)
class HyperConnectionWeights:
    """The weights of one hyper-connection.

    `outputs` is `streams * (2 + streams)`, or just `streams` before the head.
    """

    weight: Tensor  # from `ResidualOps.pack`
    base: Tensor  # float32 [outputs]
    scale: Tensor  # float32 [3], or [1] before the head
    streams: int
    norm_eps: float
    eps: float
    iterations: int


@dataclass(frozen=True, slots=True)
class Projection:
    """The streams times a hyper-connection's weight."""

    streams: Tensor
    sums: Tensor  # in the form that the implementation chooses
    mixer: HyperConnectionWeights


@dataclass(frozen=True, slots=True)
class Mix:
    """How each row's streams are mixed. All float32, with any row stride."""

    pre: Tensor  # [rows, streams]
    post: Tensor  # [rows, streams]
    carry: Tensor  # [rows, streams * streams]: column `i * streams + j` takes stream `i` to stream `j`


@dataclass(frozen=True, slots=True)
class Update:
    """A sublayer's result on its way into the streams. An op that takes one works as if after `expand`."""

    result: Tensor  # [rows, hidden]
    post: Tensor  # these two are of its `Mix`
    carry: Tensor


@dataclass(frozen=True, slots=True)
class NgramHash:
    """The constants that hash n-grams to a table's rows.

    A column is one head of one n-gram size. Sizes run from 2 to `longest`, each with all its heads.
    """

    token_map: Tensor  # [vocabulary]: each token's compressed id
    padding: int  # the compressed id of positions before the start
    multipliers: Tensor  # int64 [longest]; no product with a compressed id overflows
    moduli: Tensor  # int64 [columns]
    offsets: Tensor  # int64 [columns]


class ResidualOps(Protocol):
    def pack(self, weight: Tensor) -> Tensor:
        """Prepares a hyper-connection's float32 `[outputs, streams * hidden]`."""

    def project(
        self, streams: Tensor, mixer: HyperConnectionWeights, update: Update | None = None
    ) -> Projection:
        """`weight @ rms(streams)`."""

    def mix(self, projection: Projection) -> Mix:
        """Splits a projection in three, and multiplies each part by its scale before `base`.

        `pre` is `sigmoid + eps`, and `post` is `2 * sigmoid`. `carry` is a softmax over `j`, plus `eps`. It
        is then divided by `sum over i + eps`, and `iterations - 1` more times by `sum over j + eps` and
        `sum over i + eps` in turn. Before the head, `post` and `carry` have no columns.
        """

    def collapse(
        self,
        streams: Tensor,
        pre: Tensor | Projection,
        norm: Norm | None = None,
        update: Update | None = None,
    ) -> Tensor:
        """`[rows, hidden]`: the streams' sum under `pre`, then normalised. `pre` may have row stride 0.

        A projection stands for the `pre` of its mix, so that a sublayer need not wait for the rest of that.
        It has already taken any update. With an `update`, the new streams are summed without being rounded.
        """

    def expand(self, streams: Tensor, update: Update) -> Tensor:
        """New stream `j` is `post[j] * result` plus the sum over `i` of `carry[i, j] * streams[i]`."""

    def mix_depths(self, saved: Tensor, current: Tensor, query: Tensor, norm: Norm) -> Tensor:
        """Sums `current [rows, hidden]` and the parts of `saved [rows, count * hidden]`, and normalises.

        The weights are a softmax over each one's `rms(part) . query`, with the norm's epsilon. The query is
        float32 `[hidden]`, and `count` may be 0.
        """

    def map_table(self, table: PackedMatrix) -> None:
        """Lets the device read a host table in place. A GPU locks its pages, which must be writable."""

    def ngram_embed(
        self, token_ids: Tensor, ring: Tensor, batch: Batch, hashing: NgramHash, table: PackedMatrix
    ) -> Tensor:
        """`[rows, columns * table width]`: for each column, the table's row `hash % modulus + offset`.

        The hash of size `s` at `t` is the XOR over `i < s` of `token_map[id at t - i] * multipliers[i]`.
        The ring is `[slots, n, 1]` token ids, which are clamped into the vocabulary. The table is
        in host memory whatever the device, has over 2**31 values, and is read in place.
        """

    def ngram_update(self, streams: Tensor, keys_and_value: Tensor, weight: Tensor, *, eps: float) -> Tensor:
        """Adds `sigmoid(copysign(sqrt(max(|d|, 1e-6)), d)) * value` to each stream.

        `keys_and_value` is `[rows, (streams + 1) * hidden]`, and `weight` float32 `[streams, hidden]`. For
        each stream, `d` is `sum(rms(stream) * rms(key) * weight) / sqrt(hidden)`.
        """
