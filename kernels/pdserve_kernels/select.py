"""Chooses an implementation of the ops. A choice that cannot work is refused, never replaced."""

import importlib.util
import os
from typing import cast

import torch

from pdserve_kernels.cpu import Library, NativeOps
from pdserve_kernels.cpu.vision import NativeVisionOps
from pdserve_kernels.errors import KernelError
from pdserve_kernels.interface import Ops
from pdserve_kernels.interface.requests import RequestOps
from pdserve_kernels.interface.vision import VisionOps
from pdserve_kernels.reference import ReferenceOps, requests
from pdserve_kernels.reference.vision import TorchVisionOps

__all__ = ["KernelError", "load_ops", "load_request_ops", "load_vision_ops"]


def load_ops(name: str | None, device: torch.device, dtype: torch.dtype) -> Ops:
    """`dtype` is what packed weights hold. The name defaults to `PDSERVE_KERNELS`, then by device."""
    if dtype not in (torch.bfloat16, torch.float32, torch.int8):
        raise KernelError(f"weights must be bfloat16, float32 or int8, not {dtype}")
    if name is None:
        name = os.environ.get("PDSERVE_KERNELS") or ("native" if device.type == "cpu" else "triton")
    if dtype == torch.int8 and name in ("reference", "triton"):
        raise KernelError(f"only the native kernels have int8 weights, not {name}: unset PDSERVE_KERNELS")
    if name == "reference":
        return ReferenceOps(device, dtype)
    if name == "triton":
        return _load_triton(device, dtype)
    if name != "native":
        raise KernelError(f"unknown kernels {name!r}: set PDSERVE_KERNELS to native, reference or triton")
    if device.type != "cpu":
        raise KernelError(
            f"the native kernels need a CPU, not {device.type}: set PDSERVE_KERNELS to triton or reference"
        )
    return NativeOps(Library(os.environ.get("PDSERVE_CPU_ISA")), dtype)


def load_request_ops(ops: Ops) -> RequestOps:
    """Returns the ops on the request table that go with `ops`. Off the CPU, only Triton has them."""
    if ops.name == "native":
        return cast(NativeOps, ops).request_ops()
    if ops.device.type == "cpu" and ops.name != "triton":
        return requests.RequestOps()
    from pdserve_kernels.cuda.triton.requests import RequestOps as TritonRequestOps

    return TritonRequestOps()


def load_vision_ops(ops: Ops) -> VisionOps:
    """Returns the ops of a vision tower that go with `ops`."""
    if ops.name == "native":
        return NativeVisionOps(ops)
    # A CPU install has no Triton, and checks configs with the reference ops on the meta device.
    if ops.device.type == "cpu" or (ops.name, ops.device.type) == ("reference", "meta"):
        return TorchVisionOps(ops.device, ops.activation_dtype)
    from pdserve_kernels.cuda.triton.resize import TritonResizer

    return TorchVisionOps(ops.device, ops.activation_dtype, TritonResizer())


def _load_triton(device: torch.device, dtype: torch.dtype) -> Ops:
    if device.type not in ("cuda", "cpu", "meta"):
        raise KernelError(f"the triton kernels need CUDA or a CPU, not {device.type}")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise KernelError("the triton kernels were asked to run on CUDA, but torch finds no GPU")
    if device.type == "cuda" and (found := torch.cuda.get_device_capability(device)) < (8, 0):
        raise KernelError(
            f"the triton kernels need a GPU of compute capability 8.0 or above, and this one has "
            f"{found[0]}.{found[1]}: set device: cpu"
        )
    if importlib.util.find_spec("triton") is None:
        raise KernelError(
            "the triton kernels need the triton package, which comes with torch's CUDA build: "
            "use the CUDA worker image, or on a CPU run `pip install --no-deps triton==3.7.1`"
        )
    from pdserve_kernels.cuda.ops import TritonOps
    from pdserve_kernels.cuda.triton.disk_cache import guard_cache

    guard_cache()
    return TritonOps(device, dtype)
