"""Kernels that mix or add to the residual: hyper-connections, attention residuals and Engram."""

import torch

from pdserve_kernels.cuda.triton.host_memory import HostMemory
from pdserve_kernels.cuda.triton.residual.depths import Depths
from pdserve_kernels.cuda.triton.residual.engram import Engram
from pdserve_kernels.cuda.triton.residual.hyper_connections import Streams


class Residual(Streams, Depths, Engram):
    """Implements `Ops.residual`."""

    def __init__(self, device: torch.device, activation_dtype: torch.dtype) -> None:
        self.activation_dtype = activation_dtype
        self.host_memory = HostMemory(device)
