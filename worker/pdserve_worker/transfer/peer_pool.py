"""Lets a decode rank read the pool of a prefill rank on the same machine.

On GPUs that is CUDA IPC. On a CPU, `/proc` stands in for it, so that the protocol can be tested anywhere.
"""

import ctypes
import functools
import os
from pathlib import Path
from typing import Protocol

import msgspec
import torch
from torch import Tensor

from pdserve_worker.transfer.copies import Copier
from pdserve_worker.transfer.interface import Pieces, TransferError

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_LAZY_ENABLE_PEER_ACCESS = 1
_PR_SET_PTRACER, _PR_SET_PTRACER_ANY = 0x59616D61, -1
_MOST_READ_BYTES = 1 << 30  # Linux reads less than 2 GiB in a call


class PoolHandle(msgspec.Struct, frozen=True, kw_only=True):
    """Names a pool to another process."""

    machine: str
    size: int
    offset: int  # within the allocation on a GPU, or else within the process
    allocation: bytes = b""  # CUDA's handle
    pid: int = 0


class PeerPool(Protocol):
    """Another process's pool, for reading."""

    size: int

    def read(self, pieces: Pieces, copier: Copier) -> None:
        """Returns once the bytes are in our pool. It never waits for the other process."""

    def close(self) -> None:
        """Follows the last read. If the owner has died, its memory is free from then on."""


def export_pool(pool: Tensor) -> PoolHandle:
    machine = _BOOT_ID.read_text().strip()
    if not pool.is_cuda:
        # Without this, Yama lets only a process's ancestors read it. Other users still cannot.
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_long(_PR_SET_PTRACER_ANY), 0, 0, 0)
        return PoolHandle(machine=machine, size=pool.nbytes, offset=pool.data_ptr(), pid=os.getpid())
    base, handle = ctypes.c_uint64(), _IpcHandle()
    _call(pool, "cuMemGetAddressRange_v2", ctypes.byref(base), None, ctypes.c_uint64(pool.data_ptr()))
    _call(pool, "cuIpcGetMemHandle", ctypes.byref(handle), base)
    offset = pool.data_ptr() - base.value
    return PoolHandle(machine=machine, size=pool.nbytes, offset=offset, allocation=bytes(handle))


def open_pool(handle: PoolHandle, ours: Tensor) -> PeerPool:
    """Raises `TransferError`, with the reason, if it cannot be reached from our pool's device."""
    if handle.machine != _BOOT_ID.read_text().strip():
        raise TransferError("it is on another machine")
    if bool(handle.allocation) != ours.is_cuda:
        raise TransferError("only one of the two is on a GPU")
    return _CudaPool(handle, ours) if ours.is_cuda else _HostPool(handle, ours)


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class _CudaPool:
    """The driver keeps an allocation until every process has unmapped it, even if its owner dies."""

    def __init__(self, handle: PoolHandle, ours: Tensor) -> None:
        self.size = handle.size
        self._ours, self._base = ours, ctypes.c_uint64()
        theirs = _IpcHandle.from_buffer_copy(handle.allocation)
        _call(ours, "cuIpcOpenMemHandle_v2", ctypes.byref(self._base), theirs, _LAZY_ENABLE_PEER_ACCESS)
        # It counts as our device's memory, even if our kernels reach it over NVLink.
        address = self._base.value + handle.offset
        storage = torch._C._construct_storage_from_data_pointer(address, ours.device, handle.size)
        self._memory = ours.new_empty(0).set_(storage)

    def read(self, pieces: Pieces, copier: Copier) -> None:
        copier.pull(self._memory, pieces)

    def close(self) -> None:
        _call(self._ours, "cuIpcCloseMemHandle", self._base)


class _HostPool:
    def __init__(self, handle: PoolHandle, ours: Tensor) -> None:
        self.size = handle.size
        self._ours, self._base = ours.numpy().data, handle.offset
        try:
            self._memory = os.open(f"/proc/{handle.pid}/mem", os.O_RDONLY)
        except OSError as error:
            raise TransferError(str(error)) from None

    def read(self, pieces: Pieces, copier: Copier) -> None:
        for source, destination, length in pieces.tolist():
            for at in range(0, length, _MOST_READ_BYTES):
                part = self._ours[destination + at : destination + min(at + _MOST_READ_BYTES, length)]
                if os.preadv(self._memory, [part], self._base + source + at) != len(part):
                    raise TransferError("the prefill worker has ended")

    def close(self) -> None:
        os.close(self._memory)


def _call(pool: Tensor, name: str, *arguments: object) -> None:
    """Calls CUDA's driver, without the GIL."""
    with torch.cuda.device(pool.device):
        torch.cuda.current_stream().query()  # the runtime gives a new thread its context
        if code := getattr(_driver(), name)(*arguments):
            _driver().cuGetErrorString(code, ctypes.byref(text := ctypes.c_char_p()))
            raise TransferError(f"{name} failed: {(text.value or b'').decode() or code}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
