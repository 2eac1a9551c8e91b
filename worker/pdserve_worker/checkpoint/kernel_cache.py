"""Shares Triton's compiled kernels through `model.cache`, among any number of workers.

Triton loads a kernel from the pod's own copy, so another worker's write cannot pull a file from under it.
A shared file that is missing, torn or unreadable only means that the kernel is compiled again.
"""

import contextlib
import functools
import logging
import os
import uuid
from pathlib import Path

import xxhash
from triton.runtime.cache import RemoteCacheBackend, RemoteCacheManager

from pdserve_api.locations import KERNELS_VARIABLE
from pdserve_kernels.cuda.triton.disk_cache import check_whole, is_whole

_DIGEST_BYTES = 16

_log = logging.getLogger(__name__)


class SharedKernelsManager(RemoteCacheManager):  # type: ignore[misc]
    """Gives its lists of a kernel's files names of their own.

    They are copied to `TRITON_CACHE_DIR` too, where Triton's default manager would crash on their format.
    """

    def get_group(self, filename: str) -> object:
        return super().get_group(f"shared.{filename}")

    def put_group(self, filename: str, group: dict[str, str]) -> object:
        return super().put_group(f"shared.{filename}", group)


class SharedKernels(RemoteCacheBackend):  # type: ignore[misc]
    """Holds the files of one `key`, which covers the source, the compiler and the card."""

    def __init__(self, key: str) -> None:
        self._root, self._key = Path(os.environ[KERNELS_VARIABLE]), key

    def get(self, filenames: list[str]) -> dict[str, bytes]:
        """Returns all of the files or none, since Triton would take part of a kernel for the whole."""
        try:
            stored = {name: self._path(name).read_bytes() for name in filenames}
        except OSError:
            return {}
        files = {name: content[_DIGEST_BYTES:] for name, content in stored.items()}
        is_intact = all(stored[name][:_DIGEST_BYTES] == _digest(files[name]) for name in files)
        return files if is_intact and all(map(is_whole, files, files.values())) else {}

    def put(self, filename: str, data: bytes) -> None:
        check_whole(filename, data)
        new = self._root / f"{uuid.uuid4().hex}.tmp"
        try:
            new.write_bytes(_digest(data) + data)
            new.replace(self._path(filename))
        except OSError as error:
            _warn_once(error.strerror)
            with contextlib.suppress(OSError):
                new.unlink()

    def _path(self, filename: str) -> Path:
        """All lie in one folder, which every user may write to."""
        return self._root / _digest(f"{self._key}/{filename}".encode()).hex()


def _digest(data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(data)


@functools.cache
def _warn_once(reason: str | None) -> None:
    _log.warning("compiled kernels cannot be kept in model.cache: %s", reason)
