"""The ops that models are written against, and the types that they take."""

from pdserve_kernels.interface.attention import KVCache, KVCacheOps, PagedAttention, Planned
from pdserve_kernels.interface.batch import Batch, ImageRows
from pdserve_kernels.interface.caches import CacheOps, Pooling, RowCache
from pdserve_kernels.interface.indexer import Blocks, Candidates, IndexerOps
from pdserve_kernels.interface.latent_attention import LatentAttention
from pdserve_kernels.interface.linear import Activation, LinearOps, Matrix
from pdserve_kernels.interface.moe import ONE_GROUP, ExpertGroups, Experts, MoeOps, Routing, Scoring
from pdserve_kernels.interface.ops import Ops, Result
from pdserve_kernels.interface.recurrent import RecurrentOps
from pdserve_kernels.interface.residual import (
    HyperConnectionWeights,
    Mix,
    NgramHash,
    Projection,
    ResidualOps,
    Update,
)
from pdserve_kernels.interface.rowwise import Norm, RowwiseOps
from pdserve_kernels.interface.sampling import SamplingOps, SamplingRows
from pdserve_kernels.interface.sparse_attention import Rotation, Selection, SparseAttention

__all__ = [
    "ONE_GROUP",
    "Activation",
    "Batch",
    "Blocks",
    "CacheOps",
    "Candidates",
    "ExpertGroups",
    "Experts",
    "HyperConnectionWeights",
    "ImageRows",
    "IndexerOps",
    "KVCache",
    "KVCacheOps",
    "LatentAttention",
    "LinearOps",
    "Matrix",
    "Mix",
    "MoeOps",
    "NgramHash",
    "Norm",
    "Ops",
    "PagedAttention",
    "Planned",
    "Pooling",
    "Projection",
    "RecurrentOps",
    "ResidualOps",
    "Result",
    "Rotation",
    "Routing",
    "RowCache",
    "RowwiseOps",
    "SamplingOps",
    "SamplingRows",
    "Scoring",
    "Selection",
    "SparseAttention",
    "Update",
]
