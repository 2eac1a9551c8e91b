"""Runs one kernel at its problem's sizes. Each has a process of its own, which calls `prepare` first."""

import timeit
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.gpu.libraries import attention, delta_rule, indexer, products, unfolded
from benchmarks.gpu.libraries.problem import Call, Inputs, Problem, Size


class Timed(NamedTuple):
    microseconds: float
    probe: NDArray[np.float32]


_calls: dict[Size, Call] = {}


def problems(*, tiny: bool) -> dict[str, Problem]:
    modules = products, attention, unfolded, indexer, delta_rule
    return {name: each for module in modules for name, each in module.problems(tiny=tiny).items()}


def prepare(name: str, library: str, *, tiny: bool) -> None:
    """Draws the inputs, and runs each size once, which compiles its kernels."""
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    problem = problems(tiny=tiny)[name]
    sized = problem.kernels[library](Inputs(device))
    _calls.clear()
    for size in problem.sizes:
        _calls[size] = sized(size)
        _calls[size].run().flatten()[0].item()
    torch.cuda.empty_cache()


def measure() -> list[Timed]:
    results = []
    for size, (run, finish) in _calls.items():
        result = run()
        probe = finish(result).reshape(size.total, -1)[size.rows - 1].float().cpu().numpy()
        seconds = _on_gpu(run) if result.is_cuda else min(timeit.repeat(run, number=1, repeat=2))
        results.append(Timed(1e6 * seconds, probe))
    return results


def _on_gpu(run: Callable[[], object]) -> float:
    """The median replay of a graph, from a cold cache. So no kernel pays for its Python."""
    from triton.testing import do_bench  # a CPU's install has no Triton

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return float(do_bench(graph.replay, warmup=10, rep=40, return_mode="median")) / 1000
