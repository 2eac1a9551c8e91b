"""Lets kernels read a table in host memory where it lies, so that all ranks share one copy of its pages."""

import contextlib
import weakref

import torch
from torch import Tensor
from triton.runtime.jit import TensorWrapper

from pdserve_kernels.errors import KernelError

# cudaHostRegisterPortable and Mapped. Not all GPUs support ReadOnly, so the memory must be writable.
_FLAGS = 0x01 | 0x02


class HostMemory:
    """Maps host tensors for the device. Each stays alive and page-locked for as long as it does."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._locked: set[int] = set()

    def map(self, tensor: Tensor) -> object:
        """A kernel's argument. Triton's launcher asks CUDA for the address at which the device sees it."""
        if self._device.type == "cpu":
            return tensor
        if self._device.type == "cuda" and tensor.data_ptr() not in self._locked:
            self._lock(tensor)
        return TensorWrapper(tensor, tensor.dtype)  # not a tensor, so `launch` does not ask for its device

    def _lock(self, tensor: Tensor) -> None:
        address = tensor.data_ptr()
        with torch.cuda.device(self._device):
            status = int(torch.cuda.cudart().cudaHostRegister(address, tensor.nbytes, _FLAGS))
        if status:
            # CUDA keeps the error for the next launch that checks, and torch has no other way to clear it.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=self._device)
            raise KernelError(
                f"cudaHostRegister failed with CUDA error {status} for a table of {tensor.nbytes:,} bytes: "
                "the host must have that much memory to lock"
            )
        self._locked.add(address)
        weakref.finalize(self, _unlock, tensor).atexit = False


def _unlock(tensor: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())
