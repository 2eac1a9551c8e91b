"""The sparse ops in plain torch. Like the dense ones, each computes in float64 and rounds once."""

import torch

from pdserve_kernels.reference import moe, recurrent, residual
from pdserve_kernels.reference.attention import caches, indexer, latent, sparse


class ReferenceSparseOps(
    sparse.Attention,
    caches.Caches,
    recurrent.Delta,
    moe.MixtureOfExperts,
    indexer.Indexer,
    latent.Latent,
    residual.Streams,
):
    def __init__(self, activation_dtype: torch.dtype) -> None:
        self.activation_dtype = activation_dtype
