"""Copies a file's bytes to a GPU on several threads, each through a pinned buffer of its own."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import torch
from torch import Tensor

from pdserve_worker.checkpoint.stored_tensors import StoredTensor
from pdserve_worker.system.device import wait_for

_PIECE_BYTES = 4 * 2**20


class Uploader:
    """One thread reads the page cache at a few GB/s, and a GPU's link carries ten times that."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device = device
        self._threads = ThreadPoolExecutor(threads, "upload")
        self._own = threading.local()
        # torch keeps each stream's memory apart, so what is read and dropped leaves no holes among weights.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def read(self, stored: StoredTensor) -> Tensor:
        """Returns the tensor's bytes, once all are on the device."""
        with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            data = torch.empty(stored.size, dtype=torch.uint8, device=self.device)
        wait_for(self.device)  # work on this thread's stream may still use what that memory held before
        starts = range(0, stored.size, _PIECE_BYTES)
        pieces = [self._threads.submit(self._copy, stored, data, start) for start in starts]
        wait(pieces)
        for piece in pieces:
            piece.result()
        return data

    @torch.inference_mode()
    def _copy(self, stored: StoredTensor, data: Tensor, start: int) -> None:
        if not hasattr(self._own, "buffer"):
            if is_gpu := self.device.type == "cuda":
                torch.cuda.set_device(self.device)  # or pinning would make a context on the first GPU
            self._own.buffer = torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=is_gpu)
        place = data[start : start + _PIECE_BYTES]
        buffer = self._own.buffer[: len(place)]
        stored.read_at(start, buffer.numpy().data)
        place.copy_(buffer)  # it returns when the bytes have arrived, so the buffer is free again
