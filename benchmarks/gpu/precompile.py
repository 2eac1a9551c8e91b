"""Fills Triton's cache with a model's kernels, from a rehearsal on the meta device."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.rig import Rig
from benchmarks.gpu.rows import StepRow
from pdserve_worker.checkpoint.empty import EmptyCheckpoint
from pdserve_worker.sequence import Sequence, Step


class _Rehearsal(Rig):
    def draft(self, sequences: list[Sequence]) -> None:
        with _until_the_download():
            super().draft(sequences)

    def _launch(self, step: Step) -> Callable[[], object]:
        with _until_the_download():
            super()._launch(step)
        return lambda: None


@contextmanager
def _until_the_download() -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        if "meta tensor" not in str(error):
            raise


def precompile(config: dict[str, Any], rows: list[StepRow], share: int, shares: int) -> int:
    """Compiles one of several shares of the rows' kernels, and returns how many it has."""
    # A CPU's install has no Triton.
    from triton.runtime import driver

    from pdserve_kernels.cuda.triton.launch import recording

    os.nice(10)  # the server starts meanwhile
    torch.set_num_threads(1)
    with recording() as launches:
        rig = _Rehearsal(EmptyCheckpoint(config), torch.device("meta"), rows)
        for row in rows:
            rig.prepare(row, same_context=True)()
    owners: dict[str, int] = {}
    compiled = {}
    for launch in launches:
        variant = repr([launch.kernel.__name__, *map(_kind, launch.arguments), *_constants(launch.keywords)])
        if owners.setdefault(variant, len(owners) % shares) == share:
            kernel = launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.keywords)
            compiled[kernel.hash] = kernel
    for kernel in compiled.values():
        driver.active.launcher_cls(kernel.src, kernel.metadata)  # Triton 3.6 compiles C for each signature
    return len(compiled)


def _kind(argument: object) -> object:
    return argument.dtype if isinstance(argument, Tensor) else type(argument)


def _constants(keywords: dict[str, Any]) -> list[object]:
    return [_kind(value) if isinstance(value, Tensor) else value for value in keywords.values()]
