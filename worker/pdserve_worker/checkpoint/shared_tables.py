"""Copies a table from its file into memory that a user's processes on one machine, or in one pod, share.

Mapping the file itself would not do: many GPUs cannot read a read-only mapping, and a file that is rewritten
would change replies. The copy is a memfd, so /dev/shm's size does not limit it, and it ends with the last
process that holds it. A process finds it by its name, among the files that the others have open.
"""

import contextlib
import errno
import logging
import mmap
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import torch
import xxhash
from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_api.linux import memfd_create
from pdserve_worker.checkpoint.stored_tensors import StoredTensor, changed_error, file_version
from pdserve_worker.system.host_memory import available_host_memory

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


def shared_table(stored: StoredTensor, dtype: torch.dtype, chunks: Iterator[bytes] | None = None) -> Tensor:
    """The memory is writable only because CUDA requires that. Nothing may write to it.

    If the table must be copied, its bytes come from `chunks`, by default the tensor's own.
    """
    name, size = _name(stored), stored.end - stored.start
    with _turn(name), _find(name, size) or _copy(name, stored, chunks) as file:
        pages = mmap.mmap(file.fileno(), size)  # it keeps the file open, for the next process to find
    table = torch.frombuffer(pages, dtype=torch.uint8)
    table[:: mmap.PAGESIZE].max()  # touched pages count as this process's memory when its cache is sized
    return table.view(dtype).view(stored.shape)


def _name(stored: StoredTensor) -> str:
    """Changes whenever the file does."""
    identity = file_version(stored.path)
    digest = xxhash.xxh3_128_hexdigest(repr((os.geteuid(), identity, stored.start, stored.end)).encode())
    return f"pdserve-table-{digest}"


@contextlib.contextmanager
def _turn(name: str) -> Iterator[None]:
    """A lock between processes that leaves no file behind: an abstract address has one owner at a time."""
    with socket.socket(socket.AF_UNIX) as lock:
        while True:
            try:
                lock.bind(f"\0{name}")
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            time.sleep(_POLL_SECONDS)
        yield


def _find(name: str, size: int) -> BinaryIO | None:
    for link in _open_files():
        with contextlib.suppress(OSError):  # closed meanwhile
            if _is_named(link, name):
                file = link.open("r+b")
                status, own = os.fstat(file.fileno()), Path(f"/proc/self/fd/{file.fileno()}")
                # A shorter one is from a process that is dying in mid-copy.
                if _is_named(own, name) and (status.st_uid, status.st_size) == (os.geteuid(), size):
                    return file
                file.close()
    return None


def _open_files() -> Iterator[Path]:
    for process in Path("/proc").iterdir():
        if process.name.isdecimal():
            with contextlib.suppress(OSError):  # another user's, or ended
                yield from (process / "fd").iterdir()


def _is_named(link: Path, name: str) -> bool:
    return f"memfd:{name}" in str(link.readlink())


def _copy(name: str, stored: StoredTensor, chunks: Iterator[bytes] | None) -> BinaryIO:
    size = stored.end - stored.start
    needs = f"a table in {stored.path} takes {size / 2**20:,.0f} MiB of host memory"
    if size > (available := available_host_memory()):
        raise UserError(f"{needs}, but only {available / 2**20:,.0f} MiB are available; add memory")
    _log.info("copying a table of %.0f MiB into shared memory", size / 2**20)
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(os.fdopen(memfd_create(name), "r+b"))
        try:
            file.writelines(chunks or stored.chunks())
            file.flush()
        except OSError as error:
            raise UserError(f"{needs}, and cannot be copied there: {error.strerror}") from None
        if file.tell() != size or _name(stored) != name:
            raise changed_error(stored.path)
        on_failure.pop_all()
    return file
