"""Measures the two ceilings of the first GPU, or of the CPU if there is none."""

import timeit
from collections.abc import Callable

import torch

from benchmarks.gpu.floors import Card


def measure_card() -> Card:
    if torch.cuda.is_available():
        name, device, values, side, fastest = torch.cuda.get_device_name(), "cuda", 2**28, 8192, _on_gpu
    else:
        name, device, values, side, fastest = "CPU", "cpu", 2**22, 512, _on_cpu
    dtype = torch.bfloat16 if device == "cuda" else torch.float32  # most CPUs only emulate bfloat16
    source = torch.randn(values, device=device, dtype=dtype)
    target, square = torch.empty_like(source), source[: side**2].view(side, side)
    copy, product = fastest(lambda: target.copy_(source)), fastest(lambda: square @ square)
    return Card(name, device, 2 * source.nbytes / copy, 2 * side**3 / product)


def _on_gpu(run: Callable[[], object]) -> float:
    from triton.testing import do_bench  # a CPU's install has no Triton

    return float(do_bench(run, return_mode="min")) / 1000


def _on_cpu(run: Callable[[], object]) -> float:
    return min(timeit.repeat(run, number=1, repeat=5))
