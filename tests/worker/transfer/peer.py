"""A channel in a process of its own, which a test can freeze or kill."""

import contextlib
import multiprocessing
import time
from pathlib import Path

import psutil
import torch

from pdserve_worker.transfer.interface import TransferError, as_pieces
from tests.support.deployment import wait_for
from tests.worker.transfer.links import open_transport

SIZE = 16 << 20  # more than the sockets between two peers hold
TIMEOUT_SECONDS = 25  # less than any timeout that the engines have of their own

_PROCESSES = multiprocessing.get_context("forkserver")  # which imports torch only once
_PROCESSES.set_forkserver_preload([__name__])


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


def _serve(pipe, *arguments):
    inside = _Inside(*arguments)
    while True:
        name, *values = pipe.recv()
        pipe.send(getattr(inside, name)(*values))


class Peer:
    def __init__(self, backend, fill):
        self._pipe, theirs = _PROCESSES.Pipe()
        self._process = _PROCESSES.Process(target=_serve, args=(theirs, backend, fill))
        self._process.start()
        theirs.close()
        self._control = psutil.Process(self._process.pid)
        self.start("where")
        self.where = self.result(timeout=180)

    def start(self, *call):
        self._pipe.send(call)

    def result(self, timeout=TIMEOUT_SECONDS):
        assert self._pipe.poll(timeout), "the peer is stuck"
        return self._pipe.recv()

    def call(self, *call):
        self.start(*call)
        return self.result()

    def unread_bytes(self):
        """What has reached this peer's sockets, and not yet its memory."""
        ports = {found.laddr.port for found in self._control.net_connections("tcp")}
        rows = [
            line.split()
            for table in ("tcp", "tcp6")
            for path in Path(f"/proc/{self._process.pid}/net").glob(table)
            for line in path.read_text().splitlines()[1:]
        ]
        return sum(int(row[4].split(":")[1], 16) for row in rows if int(row[1].split(":")[1], 16) in ports)

    def freeze(self):
        self._control.suspend()
        wait_for(lambda: self._control.status() == psutil.STATUS_STOPPED, "the peer to stop")

    def thaw(self):
        self._control.resume()

    def kill(self):
        self._process.kill()
        self._process.join()
