"""Captures functions as CUDA graphs, which share one pool of memory."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from pdserve_kernels.interface import Result
from pdserve_kernels.interface.ops import at_once


@dataclass(frozen=True, slots=True)
class _Branch:
    """What others may use again only once they have waited for a branch, since streams reuse their memory."""

    idle: list[torch.cuda.Stream] = field(default_factory=list)  # those that it has joined
    in_use: list[object] = field(default_factory=list)


class Graphs:
    """Captures and replays graphs.

    For one thread at a time. Other threads may use the GPU meanwhile, on streams of their own.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Graphs share a pool only if one stream captured them all.
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        # None is ever freed: a pool ends with its last graph, and freeing one can break a capture.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._open = [_Branch()]  # the trunk, and the branches that are being recorded
        self._is_capturing = False

    def capture(self, function: Callable[[], Result]) -> Callable[[], Result]:
        captured: tuple[torch.cuda.CUDAGraph, Result] | None = None

        def call() -> Result:
            nonlocal captured
            if self._is_capturing:  # inside another capture, which records these ops too
                return function()
            if captured is None:
                with torch.cuda.device(self._device):
                    result, captured = self._run_and_record(function)
            else:
                graph, result = captured
                graph.replay()  # on its own device
            return result

        return call

    def beside(self, function: Callable[..., Result], *arguments: Any) -> Callable[[], Result]:
        """Makes a branch of the graph. Eager steps are large, and fill the GPU without branches."""
        if not self._is_capturing:
            return at_once(function, *arguments)
        idle = next((each.idle for each in reversed(self._open) if each.idle), None)
        stream = idle.pop() if idle else torch.cuda.Stream(self._device)
        stream.wait_stream(torch.cuda.current_stream())
        self._open.append(branch := _Branch(in_use=list(arguments)))
        try:
            with torch.cuda.stream(stream):
                result = function(*arguments)
        finally:
            self._open.pop()

        def join() -> Result:
            torch.cuda.current_stream().wait_stream(stream)
            self._open[-1].idle.extend([*branch.idle, stream])
            if len(self._open) > 1:
                self._open[-1].in_use.extend(branch.in_use)
            branch.in_use.clear()
            return result

        return join

    def _run_and_record(
        self, function: Callable[[], Result]
    ) -> tuple[Result, tuple[torch.cuda.CUDAGraph, Result]]:
        """The run compiles the kernels, and is the call's only effect: a capture computes nothing."""
        graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._is_capturing = True
        try:
            self._stream.wait_stream(caller)
            with torch.cuda.stream(self._stream):
                first = function()
            caller.wait_stream(self._stream)
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                result = function()
        finally:
            self._is_capturing = False
        self._graphs.append(graph)
        return first, (graph, result)
