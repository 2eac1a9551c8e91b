"""What runs in a peer's process.

A process has one fork server, which a worker's ranks may have started. Each peer then imports this file anew,
so it must import little more than a worker does.
"""

import contextlib
import time

import psutil
import torch

from pdserve_worker.transfer.interface import TransferError, as_pieces
from tests.worker.transfer.links import open_transport

SIZE = 16 << 20  # more than the sockets between two peers hold


class _Inside:
    def __init__(self, backend, fill):
        torch.set_num_threads(1)
        self._memory = torch.full((SIZE,), fill, dtype=torch.uint8)
        self._channel = open_transport(backend).open(self._memory)

    def where(self):
        return self._channel.endpoint, self._memory.data_ptr()

    def count(self, value):
        return int(self._memory.eq(value).sum())

    def write(self, endpoint, address):
        self._channel.write(endpoint, as_pieces([(self._memory.data_ptr(), address, SIZE)]))

    def write_until_it_fails(self, endpoint, address):
        with contextlib.suppress(TransferError):
            while True:
                self.write(endpoint, address)

    def close_and_zero(self):
        """Returns how many connections are left, through which a byte could come."""
        self._channel.close()
        self._memory.zero_()
        return len([found for found in psutil.Process().net_connections("tcp") if found.raddr])

    def cpu_seconds(self):
        return time.process_time()


def serve(pipe, *arguments):
    inside = _Inside(*arguments)
    while True:
        name, *values = pipe.recv()
        pipe.send(getattr(inside, name)(*values))
