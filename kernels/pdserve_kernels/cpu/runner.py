"""Runs commands one by one, and records them for replay in a single foreign call."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic

import torch
from torch import Tensor

from pdserve_kernels.cpu.commands import Field, Opcode, encode
from pdserve_kernels.cpu.library import Library
from pdserve_kernels.cpu.memory import Temporaries
from pdserve_kernels.interface import Result


@dataclass(slots=True)
class _Recording:
    commands: list[bytes] = field(default_factory=list)
    inputs: dict[int, torch.UntypedStorage] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class _Graph(Generic[Result]):
    commands: bytes
    inputs: tuple[torch.UntypedStorage, ...]  # held so that no address in the commands can dangle
    result: Result


class Runner:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._temporaries = Temporaries()
        self._recording: _Recording | None = None

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Memory for an op's result."""
        if self._recording is None or 0 in shape:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return self._temporaries.empty(math.prod(shape), dtype).view(shape)

    def run(self, opcode: Opcode, *fields: Field) -> None:
        command = encode(opcode, fields)
        if self._recording is not None:
            self._recording.commands.append(command)
            for value in fields:
                if isinstance(value, Tensor) and not self._temporaries.owns(value):
                    storage = value.untyped_storage()
                    self._recording.inputs[storage.data_ptr()] = storage
        self._library.run(command)

    def capture(self, function: Callable[[], Result]) -> Callable[[], Result]:
        graph: _Graph[Result] | None = None

        def call() -> Result:
            nonlocal graph
            if self._recording is not None:  # inside another capture, which records these ops too
                return function()
            if graph is None:
                graph = self._record(function)
            else:
                self._library.run(graph.commands)
            return graph.result

        return call

    def _record(self, function: Callable[[], Result]) -> _Graph[Result]:
        self._temporaries.release_all()
        self._recording = recording = _Recording()
        try:
            result = function()
        finally:
            self._recording = None
        return _Graph(b"".join(recording.commands), tuple(recording.inputs.values()), result)
