"""The ops, put together."""

import torch

from pdserve_kernels.cuda.triton.attention.caches import Caches
from pdserve_kernels.cuda.triton.attention.compressor import Compressor
from pdserve_kernels.cuda.triton.attention.indexer import Indexer
from pdserve_kernels.cuda.triton.attention.latent import Latent
from pdserve_kernels.cuda.triton.attention.selection import Selector
from pdserve_kernels.cuda.triton.attention.sparse import Attention
from pdserve_kernels.cuda.triton.host_memory import HostMemory
from pdserve_kernels.cuda.triton.moe.experts import MixtureOfExperts
from pdserve_kernels.cuda.triton.moe.routing import Router
from pdserve_kernels.cuda.triton.recurrent import Delta
from pdserve_kernels.cuda.triton.residual.depths import Depths
from pdserve_kernels.cuda.triton.residual.engram import Engram
from pdserve_kernels.cuda.triton.residual.hyper_connections import Streams


class TritonSparseOps(
    Attention,
    Caches,
    Compressor,
    Delta,
    Depths,
    Engram,
    Indexer,
    Latent,
    MixtureOfExperts,
    Router,
    Selector,
    Streams,
):
    def __init__(self, device: torch.device, activation_dtype: torch.dtype) -> None:
        self.activation_dtype = activation_dtype
        self.host_memory = HostMemory(device)
