"""`Ops`, the one object through which models compute, and the rules that all ops keep.

- Batches are flat: the rows of all sequences, back to back. Every row belongs to a sequence. A sequence may
  have no rows, and then length 0.
- Padding sequences share a scratch page and slot. Their results may be anything, NaN included, but no value
  in a cache or an activation may make an op index out of bounds, or reach another sequence's results.
- Only the reference reads a tensor's values on the host, so that it costs what the live context costs.
- All ops are *batch-invariant*: a row's result depends on that row's inputs alone, bit for bit, and not on
  its neighbours, the order of pages or the number of threads.
- Activations have the dtype `Ops.activation_dtype`, unit stride in their last dimension and any row stride.
  Indices are int32. Results are new tensors unless an op says otherwise.
- A choice of the best compares float32 values. The lower index wins a tie, and NaN counts as minus infinity.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch

from pdserve_kernels.interface.adapters import AdapterOps
from pdserve_kernels.interface.attention import KVCacheOps, PagedAttention
from pdserve_kernels.interface.caches import CacheOps
from pdserve_kernels.interface.indexer import IndexerOps
from pdserve_kernels.interface.latent_attention import LatentAttention
from pdserve_kernels.interface.linear import LinearOps
from pdserve_kernels.interface.moe import MoeOps
from pdserve_kernels.interface.recurrent import RecurrentOps
from pdserve_kernels.interface.residual import ResidualOps
from pdserve_kernels.interface.rowwise import RowwiseOps
from pdserve_kernels.interface.sampling import SamplingOps
from pdserve_kernels.interface.sparse_attention import SparseAttention

Result = TypeVar("Result")


def at_once(function: Callable[..., Result], *arguments: Any) -> Callable[[], Result]:
    """`Ops.beside`, where nothing runs side by side."""
    result = function(*arguments)
    return lambda: result


class Ops(LinearOps, RowwiseOps, KVCacheOps, SamplingOps, Protocol):
    """One implementation of the ops. Asking for an op or group that it lacks raises `KernelError`."""

    name: str
    device: torch.device
    activation_dtype: torch.dtype
    pads_batches: bool  # whether a capture is so dear that steps should be padded to a few shapes

    @property
    def paged_attention(self) -> PagedAttention[Any]: ...

    @property
    def latent_attention(self) -> LatentAttention[Any]: ...

    @property
    def sparse_attention(self) -> SparseAttention: ...

    @property
    def caches(self) -> CacheOps: ...

    @property
    def indexer(self) -> IndexerOps: ...

    @property
    def moe(self) -> MoeOps: ...

    @property
    def adapters(self) -> AdapterOps[Any]: ...

    @property
    def recurrent(self) -> RecurrentOps: ...

    @property
    def residual(self) -> ResidualOps: ...

    def set_threads(self, count: int) -> None:
        """Cheap enough to call before every step. Threads sleep when there is no work."""

    def beside(self, function: Callable[..., Result], *arguments: Any) -> Callable[[], Result]:
        """Calls `function`, whose ops a graph may run beside the caller's next ones.

        The returned callable waits for them and gives the result, and must be called once. Tensors that the
        function reads are passed as `arguments`, which keeps them alive. It may not use a collective,
        but may start branches of its own, and wait for any.
        """

    def capture(self, function: Callable[[], Result]) -> Callable[[], Result]:
        """Returns a callable with the effect of `function`, which may replay it as a graph.

        `function` must compute only through these ops and views, on tensors whose addresses and
        shapes never change. Its ops take effect once for each call. Its result is valid until the next call
        of any captured function begins, so it cannot be the input of another.
        """
