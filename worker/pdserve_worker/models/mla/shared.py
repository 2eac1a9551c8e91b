"""What all layers of a model, its MTP layer included, are built from."""

from dataclasses import dataclass

from torch import Tensor

from pdserve_kernels.formats import RowFormat
from pdserve_kernels.interface.sparse_ops import SparseOps
from pdserve_worker.models.mla.config import MlaConfig


@dataclass(frozen=True, kw_only=True)
class Shared:
    config: MlaConfig
    sparse: SparseOps
    rotary: Tensor
    index_format: RowFormat  # of the indexers' keys and queries
