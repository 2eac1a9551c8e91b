"""Keeps damaged binaries out of Triton's cache.

On a full disk, ptxas cuts its output short and reports success. Triton would keep that file for good, and
the driver, which is not told its length, would read past its end.
"""

import json
import shutil
import struct
import tempfile
from collections.abc import Mapping
from pathlib import Path

from triton import knobs
from triton.runtime.cache import FileCacheManager

from pdserve_kernels.errors import KernelError

# Of 64-bit ELF: the magic, the offsets of its two tables, and the size and number of each one's entries.
_HEADER = struct.Struct("<4s28xQQ6xHHHH2x")
_BINARIES = (".cubin", ".so")
_NEARLY_FULL_BYTES = 32 << 20


class WholeFiles(FileCacheManager):  # type: ignore[misc]
    """Takes a damaged file for a missing one, so Triton compiles it again and writes over it."""

    def get_file(self, filename: str) -> str | None:
        path: str | None = super().get_file(filename)
        return path if path and is_whole(filename, Path(path).read_bytes()) else None

    def get_group(self, filename: str) -> dict[str, str] | None:
        try:
            paths: dict[str, str] = super().get_group(filename) or {}
            files = {name: Path(path).read_bytes() for name, path in paths.items() if _is_loaded(name)}
        except (OSError, ValueError):
            return None
        return paths if _is_whole_kernel(files) else None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        check_whole(filename, data)
        return str(super().put(data, filename, binary))


def guard_cache() -> None:
    """Has this process use `WholeFiles`, unless it was given another manager."""
    if knobs.cache.manager_class is None:
        knobs.cache.manager_class = WholeFiles


def _is_whole_kernel(files: Mapping[str, bytes]) -> bool:
    has_binary = any(name.endswith(".cubin") for name in files)
    return has_binary and all(is_whole(name, data) for name, data in files.items())


def is_whole(filename: str, data: bytes) -> bool:
    if filename.endswith(".json"):
        try:
            json.loads(data)
        except ValueError:
            return False
    return not filename.endswith(_BINARIES) or _has_its_tables(data)


def check_whole(filename: str, data: object) -> None:
    """For what a compiler has just made."""
    if isinstance(data, bytes) and not is_whole(filename, data):
        raise _full(f"{filename} was cut at {len(data)} bytes", tempfile.gettempdir())


def blame_a_full_disk(error: Exception) -> None:
    """Raises if one is the likely cause, since compilers report it in many ways."""
    for folder in (Path(knobs.cache.dir), Path(tempfile.tempdir or "/tmp")):
        existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        if shutil.disk_usage(existing).free < _NEARLY_FULL_BYTES:
            raise _full(str(error).partition("\n")[0], folder) from error


def _full(symptom: str, folder: object) -> KernelError:
    return KernelError(
        f"GPU kernels cannot be compiled, because the disk that holds {folder} is full ({symptom}): "
        "make room there, or set TMPDIR and TRITON_CACHE_DIR to folders on another disk"
    )


def _is_loaded(filename: str) -> bool:
    return filename.endswith((".json", *_BINARIES))


def _has_its_tables(data: bytes) -> bool:
    """They are written last."""
    if len(data) < _HEADER.size:
        return False
    magic, programs_at, sections_at, program_size, programs, section_size, sections = _HEADER.unpack_from(
        data
    )
    end = max(programs_at + programs * program_size, sections_at + sections * section_size)
    return bool(magic == b"\x7fELF" and end <= len(data))
