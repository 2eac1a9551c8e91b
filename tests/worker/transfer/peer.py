"""A channel in a process of its own, which a test can freeze or kill."""

import multiprocessing
from pathlib import Path

import psutil

from tests.support.deployment import wait_for
from tests.worker.transfer.peer_process import serve

TIMEOUT_SECONDS = 25  # less than any timeout that the engines have of their own

_PROCESSES = multiprocessing.get_context("forkserver")  # which imports torch only once
_PROCESSES.set_forkserver_preload([serve.__module__])


class Peer:
    def __init__(self, backend, fill):
        self._pipe, theirs = _PROCESSES.Pipe()
        self._process = _PROCESSES.Process(target=serve, args=(theirs, backend, fill))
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
