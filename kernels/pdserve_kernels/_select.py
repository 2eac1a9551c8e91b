"""Chooses an implementation of the ops. A choice that cannot work is refused, never replaced."""

import os

import torch

from pdserve_kernels._cpu import Library, NativeOps
from pdserve_kernels._errors import KernelError
from pdserve_kernels._ops import Ops
from pdserve_kernels._reference import ReferenceOps

__all__ = ["KernelError", "load_ops"]


def load_ops(name: str | None, device: torch.device, dtype: torch.dtype) -> Ops:
    """`dtype` is what packed weights hold. The name defaults to `PDSERVE_KERNELS`, then to native."""
    if dtype not in (torch.bfloat16, torch.float32):
        raise KernelError(f"weights must be bfloat16 or float32, not {dtype}")
    if name is None:
        name = os.environ.get("PDSERVE_KERNELS") or "native"
    if name == "reference":
        return ReferenceOps(device, dtype)
    if name != "native":
        raise KernelError(f"unknown kernels {name!r}: set PDSERVE_KERNELS to native or reference")
    if device.type != "cpu":
        raise KernelError(
            f"the native kernels need a CPU, not {device.type}: set PDSERVE_KERNELS=reference to run there"
        )
    return NativeOps(Library(os.environ.get("PDSERVE_CPU_ISA")), dtype)
