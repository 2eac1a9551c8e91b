"""The protocol of a family's MTP layer."""

from typing import NamedTuple, Protocol

from torch import Tensor

from pdserve_api.layout import Component
from pdserve_kernels.interface import Batch, Matrix
from pdserve_worker.cache.pool import Pool


class Output(NamedTuple):
    state: Tensor  # [rows, state_width]: the next step's input
    selection: Tensor | None = None  # [rows, seed_width]: positions within each request, then -1


class MtpLayer(Protocol):
    """Joins the state at position `t` with the token at `t + 1`, to predict the one at `t + 2`."""

    components: tuple[Component, ...]
    embedding: Matrix
    state_width: int
    seed_width: int  # 0 unless later steps reuse the first one's selection

    def __call__(
        self, token_ids: Tensor, state: Tensor, batch: Batch, pool: Pool, seed: Tensor | None = None
    ) -> Output:
        """Writes the rows to its cache. With a `seed` it attends to those positions, and selects none."""

    def head_input(self, state: Tensor) -> Tensor: ...
