"""Loads the compiled library and calls it. ctypes releases the GIL for each call."""

import ctypes
import itertools
import os
import weakref
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

from pdserve_kernels.cpu.commands import Opcode
from pdserve_kernels.errors import KernelError

_INSTALLED = Path(__file__).with_name("libkernels.abi3.so")

_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "pdserve_isa": (c_char_p, [c_int]),
    "pdserve_open": (c_void_p, [c_int]),
    "pdserve_close": (None, [c_void_p]),
    "pdserve_panel_width": (c_int, [c_void_p]),
    "pdserve_set_threads": (None, [c_void_p, c_int]),
    "pdserve_run": (c_int, [c_void_p, c_char_p, c_size_t]),
}

# By `Status` in csrc/commands.h.
_FAILURES = {
    1: "an id, position, cache location or page is out of range",
    2: "row_starts, lengths and the page table disagree",
    3: "out of memory",
}


class Library:
    """The kernels of one instruction set, by default the fastest, with their own thread pool."""

    def __init__(self, isa: str | None = None, path: Path = _INSTALLED) -> None:
        self._c = _load(path)
        names = itertools.takewhile(bool, map(self._c.pdserve_isa, itertools.count()))
        self.supported_isas: list[str] = [name.decode() for name in names]
        self.isa = isa or self.supported_isas[0]
        if self.isa not in self.supported_isas:
            raise KernelError(
                f"this CPU cannot run {self.isa!r} kernels: "
                f"unset PDSERVE_CPU_ISA, or choose from {', '.join(self.supported_isas)}"
            )
        self._context = self._c.pdserve_open(self.supported_isas.index(self.isa))
        if not self._context:
            raise MemoryError("no memory for the kernels' thread pool")
        self.panel_width: int = self._c.pdserve_panel_width(self._context)
        # Not at exit, when a daemon thread may still be inside an op.
        weakref.finalize(self, _close, self._c, self._context, os.getpid()).atexit = False

    def set_threads(self, count: int) -> None:
        if count < 1:
            raise ValueError(f"the thread count must be at least 1, not {count}")
        self._c.pdserve_set_threads(self._context, count)

    def run(self, commands: bytes) -> None:
        if failure := self._c.pdserve_run(self._context, commands, len(commands)):
            opcode, status = divmod(failure, 256)
            raise KernelError(f"{Opcode(opcode).name.lower()}: {_FAILURES[status]}")


def _load(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise KernelError(
            f"cannot load the native kernels ({error}): reinstall pdserve on a machine with a C compiler, "
            "or set PDSERVE_KERNELS=reference for the slow ones"
        ) from error
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _close(library: ctypes.CDLL, context: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child has none of the threads that closing waits for
        library.pdserve_close(context)
