"""Ops that keep a recurrent state in place of a cache: the delta rules of Kimi (KDA) and Gated DeltaNet."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from pdserve_kernels.interface.batch import Batch
from pdserve_kernels.interface.rowwise import Norm

UNIT_EPS = 1e-6  # added to a query's or key's sum of squares


def record_width(width: int) -> int:
    """One head's inputs at one position: query, key, value, decays, strength, and padding for alignment."""
    return 4 * width + 16


@dataclass(frozen=True, slots=True)
class DeltaRule:
    """One layer's constants, all float32 and contiguous."""

    filters: Tensor  # [3, taps, heads, width]: of queries, keys and values, the oldest position's first
    decay_rates: Tensor  # [heads]
    decay_bias: Tensor  # [heads, width]
    decay_floor: float | None  # KDA's least logarithm of a decay; None for Gated DeltaNet


@dataclass(frozen=True, slots=True)
class DeltaState:
    """One layer's view of the request slots. Only the first strides, and the ring's second, have gaps.

    A matrix cannot forget a rejected token, so it lags: it covers only the positions below its slot's end,
    and the ring keeps the inputs of the later ones, position `t` at `t % n`.
    """

    matrices: Tensor  # float32 [slots, heads, width, width]: values by keys
    ends: Tensor  # [slots]
    ring: Tensor  # [slots, heads, n, record_width(width)], in any float dtype

    def lag(self, rule: DeltaRule) -> int:
        """How many of a step's last rows the next step may take back."""
        return self.ring.shape[2] - (rule.filters.shape[1] - 1)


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
        filters and SiLU, and queries and keys are scaled to unit length. Then each position in turn does
        this to each head's matrix `S`, which starts at zero and is rounded to float32 after every position:

            S *= exp(decay_floor * sigmoid(decay_rate * (decays + decay_bias)))    for each key column
            S += sigmoid(strength) * outer(v - S @ k, k)

        Gated DeltaNet has only one decay for each head, `[rows, heads]`, and its first line is

            S *= exp(-decay_rate * softplus(decay + decay_bias))

        `qkv` may have fewer heads of queries and keys than of values. Neighbouring heads then share them.

        The result, `[rows, heads * width]`, is `S @ q / sqrt(width)`, which then passes through any `gate`.

        A sequence may start at 0, or anywhere from its slot's end to where its last step stopped. The
        positions between that end and its first row are replayed from the ring. The new end lies before
        its last `lag` rows, or at its first if it has fewer; only then is the op idempotent.
        """
