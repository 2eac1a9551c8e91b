"""Times and profiles engine steps. Each model has a process of its own, which calls `load` first."""

import statistics
import timeit
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.drawn import DrawnCheckpoint
from benchmarks.gpu.floors import Card, ExpertFloors, Size
from benchmarks.gpu.rig import Rig
from benchmarks.gpu.rows import Result, StepRow
from benchmarks.gpu.shapes import draft_config

_DECODE_RUNS = 10
_PREFILL_RUNS = 3


class Kernel(NamedTuple):
    name: str
    calls: int
    ms: float


@dataclass(frozen=True)
class _Loaded:
    rig: Rig
    config: dict[str, Any]
    weights: dict[str, Size]
    card: Card


_loaded: _Loaded


def load(config: dict[str, Any], rows: list[StepRow], card: Card, *, dspark: bool = False) -> int:
    """Draws the model on the card, and returns the bytes of its weights, without any draft's."""
    global _loaded
    weights: dict[str, Size] = {}

    of_draft = ("mtp.", f"model.layers.{config.get('text_config', config)['num_hidden_layers']}.")

    def count(name: str, values: int, tensors: dict[str, Tensor]) -> None:
        # A table of integers has no values, and a step reads only a few of its rows.
        if values and not name.startswith(of_draft):
            weights[name] = Size(sum(tensor.nbytes for tensor in tensors.values()), values)

    torch.set_num_threads(1)  # as in a worker
    device = torch.device("cuda", 0) if card.device == "cuda" else torch.device("cpu")
    draft = DrawnCheckpoint(draft_config(config), device, lambda *_: None) if dspark else None
    rig = Rig(DrawnCheckpoint(config, device, count), device, rows, dspark=draft)
    _loaded = _Loaded(rig, config, weights, card)
    return sum(size.bytes for size in weights.values())


def measure(row: StepRow) -> Result:
    """Takes the fastest run, since the first loads kernels and records a graph.

    Where steps overlap, one run can gain at the cost of another, so it takes their median.
    """
    floors = ExpertFloors.of(_loaded.config, _loaded.weights, _loaded.card)
    runs = _PREFILL_RUNS if row.prompt else _DECODE_RUNS
    times = timeit.repeat(_loaded.rig.prepare(row), number=1, repeat=runs)
    seconds = statistics.median(times[2:]) if row.overlaps else min(times)
    floor = floors.prefill(row.prompt) if row.prompt else floors.decode(row.streams)
    return Result(seconds * 1e3, floor * 1e3)


def profile_kernels(row: StepRow) -> list[Kernel]:
    """Returns the kernels of one run, the slowest first. On a CPU, they are torch's ops."""
    run = _loaded.rig.prepare(row, same_context=_loaded.config["model_type"] == "llama")
    run()
    on_gpu = _loaded.card.device == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        run()
    kernels = [
        Kernel(each.key, each.count, (each.device_time_total if on_gpu else each.self_cpu_time_total) / 1e3)
        for each in profiler.key_averages()
    ]
    return sorted((kernel for kernel in kernels if kernel.ms), key=lambda kernel: -kernel.ms)
