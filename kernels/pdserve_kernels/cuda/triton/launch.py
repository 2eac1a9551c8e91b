"""Launches every kernel, in the way that suits the device of its tensors."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from subprocess import CalledProcessError
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from triton.runtime.errors import PTXASError

from pdserve_kernels.cuda.triton.disk_cache import blame_a_full_disk
from pdserve_kernels.errors import KernelError

_LARGEST_GRID = (2**31 - 1, 65535, 65535)  # CUDA's limits
META_CAPABILITY = 90  # the GPU that the meta device stands for


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: Any  # a `triton.jit` function
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]  # more arguments, and options such as `num_warps`


_recordings: list[list[Launch]] = []


@contextmanager
def recording() -> Iterator[list[Launch]]:
    """Collects the launches of all threads and devices. They still run, if their tensors are real."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


@functools.cache
def _properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


@functools.cache
def is_real_gpu(device: torch.device) -> bool:
    """Tests that have no GPU give fake tensors its name."""
    return device.type == "cuda" and torch.cuda.is_available()


def capability(device: torch.device) -> int:
    """As in `sm_90`. The interpreter has none."""
    if is_real_gpu(device):
        return 10 * int(_properties(device).major) + int(_properties(device).minor)
    return 0 if device.type == "cpu" else META_CAPABILITY


def has_large_shared_memory(device: torch.device) -> bool:
    """Hopper and the large Blackwells give a program 227 KiB. Other GPUs give 99 or 163."""
    return capability(device) // 10 not in (8, 12)


def multiprocessors(device: torch.device) -> int:
    if is_real_gpu(device):
        return int(_properties(device).multi_processor_count)
    return 3 if device.type == "cpu" else 132


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **keywords: Any) -> None:
    tensors = [value for value in (*arguments, *keywords.values()) if isinstance(value, Tensor)]
    device = tensors[0].device
    if any(tensor.device != device for tensor in tensors):
        devices = " and ".join(sorted({str(tensor.device) for tensor in tensors}))
        raise KernelError(f"{kernel.__name__} was given tensors on {devices}")
    if any(size > largest for size, largest in zip(grid, _LARGEST_GRID, strict=False)):
        raise KernelError(f"{kernel.__name__} needs a grid of {grid}, and the limit is {_LARGEST_GRID}")
    if 0 in grid:
        return
    # The compiler fuses multiply-adds differently for each row of a tile, which would show in its bits.
    keywords.setdefault("enable_fp_fusion", False)
    if "chained" in kernel.arg_names:
        chained = capability(device) >= 90
        keywords |= {"chained": chained, "launch_pdl": chained}
    for launches in _recordings:
        launches.append(Launch(kernel, grid, arguments, keywords))
    if device.type == "meta" or isinstance(tensors[0], FakeTensor):
        return
    if device.type == "cpu":
        # Imported late: it leans on Triton's internals, and a GPU must not depend on those.
        from pdserve_kernels.cuda.triton.interpreter import interpret

        interpret(Launch(kernel, grid, arguments, keywords))
    else:
        try:
            with torch.cuda.device(device):  # Triton launches on the thread's current device
                kernel[grid](*arguments, **keywords)
        except (OSError, CalledProcessError, PTXASError) as error:
            blame_a_full_disk(error)
            raise
