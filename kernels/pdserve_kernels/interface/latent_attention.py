"""Multi-head latent attention (MLA): one cached row for each token, which all heads share."""

from typing import Protocol

from torch import Tensor

from pdserve_kernels.interface.attention import Plan, Planned
from pdserve_kernels.interface.caches import RowCache


class LatentAttention(Planned[Plan], Protocol[Plan]):
    def run(
        self,
        folded: Tensor,
        tails: Tensor,
        cache: RowCache,
        plan: Plan,
        *,
        scale: float,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """Causal attention over a paged, unquantised cache, which already holds these rows.

        A cached row is `[latent | tail]`. All of it is the key, and its latent is the value. A query's
        two parts are `folded [rows, heads, latent]` and `tails [rows, heads, tail]`, with unit stride in
        their last dimension. The result is `[rows, heads * latent]`.

        With `chosen [rows, count]`, a row attends to those distinct positions alone, in any order. It skips
        the ones that are negative or after its own, and gives zeros if that leaves none.

        Of the batch it reads only `positions`, `row_sequences` and `page_table`.
        """
