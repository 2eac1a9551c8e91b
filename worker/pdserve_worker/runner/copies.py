"""Copies values to and from the device without waiting for it.

Torch's allocator of pinned memory rotates the buffers: it hands one out again only after its copy has ended.
"""

import numpy as np
import torch
from torch import Tensor

_BYTES = torch.int32.itemsize


def upload(data: bytes, into: Tensor) -> None:
    """Queues a copy of `data` to the start of the flat tensor `into`."""
    target = into[: len(data) // into.itemsize]
    source = target if target.is_cpu else _on_host(len(target), target.device, into.dtype)
    values = source.numpy()
    values[:] = np.frombuffer(data, values.dtype)
    if source is not target:
        target.copy_(source, non_blocking=True)


def uploaded(data: bytes, device: torch.device) -> Tensor:
    if device.type == "cpu" and data:
        return torch.frombuffer(bytearray(data), dtype=torch.int32)
    upload(data, into := torch.empty(len(data) // _BYTES, dtype=torch.int32, device=device))
    return into


def reserve_pinned(device: torch.device, most_values: int, copies: int) -> None:
    """Allocates pinned buffers of each size now, since that stalls the device."""
    _held = [_on_host(1 << bits, device) for bits in range(most_values.bit_length()) for _ in range(copies)]


class Download:
    """A copy to the host, queued behind all that this thread has launched."""

    def __init__(self, parts: list[Tensor], device: torch.device) -> None:
        """`parts` are flat."""
        self._values = torch.cat(parts) if parts else None
        self._event = None
        if self._values is not None and device.type != "cpu":
            self._values = _on_host(len(self._values), device).copy_(self._values, non_blocking=True)
        if device.type == "cuda":
            self._event = torch.cuda.Event()
            self._event.record(torch.cuda.current_stream(device))

    @property
    def is_pending(self) -> bool:
        return self._event is not None

    def collect(self) -> bytes:
        """Waits until all that was launched before it has ended. Any thread may call it."""
        if self._event is not None:
            self._event.synchronize()
        return b"" if self._values is None else self._values.numpy().tobytes()


def _on_host(count: int, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.empty(count, dtype=dtype, pin_memory=device.type == "cuda")
