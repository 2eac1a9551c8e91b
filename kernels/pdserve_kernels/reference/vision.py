"""A tower's ops as torch's own. They serve a GPU too, where the libraries behind them are the fastest."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from pdserve_kernels.interface.vision import Resizer

# cuDNN's attention would compile for every new size of image.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TorchVisionOps:
    """Implements `VisionOps`. On a CPU, its bits follow torch's threads, of which a worker has one."""

    head_multiple = 8

    def __init__(self, device: torch.device, dtype: torch.dtype, resizer: Resizer | None = None) -> None:
        self.device = device
        self.dtype = dtype
        self.resizer = resizer
        self.block_rows, self.block_scores = (256, 2**20) if device.type == "cpu" else (8192, 2**26)

    def pack(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype).contiguous()

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        product = functional.linear(x, weight, bias)
        return product if residual is None else product.add_(residual)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        with sdpa_kernel(_BACKENDS):
            return functional.scaled_dot_product_attention(queries, keys, values, scale=scale)
