"""Ops that keep a recurrent state in place of a cache: the delta rules of Kimi (KDA) and Gated DeltaNet."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from pdserve_kernels.interface.batch import Batch
from pdserve_kernels.interface.rowwise import Norm

UNIT_EPS = 1e-6  # added to a query's or key's sum of squares
BLOCK = 16  # a stored matrix covers whole blocks of so many positions
DECAYS_AFTER_STRENGTH = 8  # values, for alignment
LEAST_LOG_DECAY = -24.0  # less would leave nothing either, and cost a block's sums their precision
LEAST_DECAY_FLOOR = -5.0  # a block's decays together, and their inverse, must fit in float32


def record_width(width: int, *, by_column: bool) -> int:
    """One head's position: its filtered key and value, its strength, a gap, and its decays' logarithms."""
    return 2 * width + 2 * DECAYS_AFTER_STRENGTH + width * by_column


@dataclass(frozen=True, slots=True)
class DeltaRule:
    """One layer's constants, all float32 and contiguous."""

    filters: Tensor  # [3, taps, heads, width]: of queries, keys and values, the oldest position's first
    decay_rates: Tensor  # [heads]
    decay_bias: Tensor  # [heads, width]
    decay_floor: float | None  # KDA's least logarithm of a decay; None for Gated DeltaNet


@dataclass(frozen=True, slots=True)
class DeltaState:
    """One layer's view of the request slots. Only the first strides, and some second, have gaps.

    A matrix cannot forget a rejected token, so it lags: it covers only the positions below its end,
    and the ring keeps the later ones. Position `t` lies at `t % n` in a ring of `n`.
    """

    matrices: Tensor  # float32 [slots, heads, width, width]: values by keys
    ends: Tensor  # [slots, heads]: multiples of BLOCK; at 0 the matrix may hold anything
    ring: Tensor  # [slots, heads, lag + BLOCK - 1, record_width], in any float dtype
    inputs: Tensor  # [slots, heads, lag + taps - 1, 3 * width], in the ring's dtype: a ring for the filters

    @property
    def lag(self) -> int:
        """How many of a step's last rows the next step may take back."""
        return self.ring.shape[2] - (BLOCK - 1)


class OutputGate(NamedTuple):
    """Normalises each head's result, and multiplies it by `sigmoid(gates)`, or else by `silu(gates)`."""

    gates: Tensor  # [rows, heads * width]
    norm: Norm
    silu: bool = False


class RecurrentOps(Protocol):
    def delta_attention(
        self,
        qkv: Tensor,
        decays: Tensor,
        strengths: Tensor,
        rule: DeltaRule,
        state: DeltaState,
        batch: Batch,
        gate: OutputGate | None = None,
    ) -> Tensor:
        """Takes `[rows, 3 * heads * width]`, `[rows, heads * width]` and `[rows, heads]`.

        Inputs are first rounded to the ring's dtype. Queries, keys and values pass through their causal
        filters and SiLU, and queries and keys are scaled to unit length. They are rounded again, as
        are the strengths' sigmoids and the decays' logarithms. Then each position in turn does this to
        each head's matrix `S`, which starts at zero:

            S *= exp(decay_floor * sigmoid(decay_rate * (decays + decay_bias)))    for each key column
            S += sigmoid(strength) * outer(v - S @ k, k)

        Gated DeltaNet has only one decay for each head, `[rows, heads]`, and its first line is

            S *= exp(-decay_rate * softplus(decay + decay_bias))

        `qkv` may have fewer heads of queries and keys than of values. Neighbouring heads then share them,
        and have equal filters for them.

        The result, `[rows, heads * width]`, is `S @ q / sqrt(width)`, which then passes through any `gate`.

        A sequence may start at 0, or take back up to `lag` of its last step's rows. The positions between
        its end and its first row are replayed from the ring. The new end starts the block that has the
        first of its last `lag` rows. The op is idempotent only if it has no more rows than that.
        """
