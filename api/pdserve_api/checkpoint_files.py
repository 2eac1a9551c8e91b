"""Says which files make up a checkpoint, and checks a downloaded one against its source's checksum."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pdserve_api.families import DEEPSEEK_V4_ENCODER

# A repository often holds the same weights in further formats, most of them in subfolders.
WANTED_FILES = ["*.json", "*.jinja", "*.safetensors", "tiktoken.model"]
UNWANTED_FILES = ["*/*", "consolidated*"]
LACKS_A_FILE = "lacks a file: a checkpoint needs config.json and safetensors"

_WANTED_IN_SUBFOLDERS = ["additional_chat_templates/*.jinja", DEEPSEEK_V4_ENCODER]
_CHUNK_BYTES = 2**20

OnBytes = Callable[[int], None]


class Listing(NamedTuple):
    """One version of a remote checkpoint."""

    version: str  # a hub commit, or a digest of a bucket's listing
    sizes: dict[str, int]  # by file name
    download: Callable[[str, Path, OnBytes], None]  # writes the named file into a folder
    is_intact: Callable[[str, Path], bool]  # whether a file has the checksum of the named one


def is_wanted(name: str, only: Collection[str] = ()) -> bool:
    if only:
        return name in only

    def matches(patterns: list[str]) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in patterns)

    if ".." in name.split("/"):
        return False
    return matches(_WANTED_IN_SUBFOLDERS) or (matches(WANTED_FILES) and not matches(UNWANTED_FILES))


def has_hub_etag(path: Path, etag: str) -> bool:
    """The hub tags a large file with its SHA-256, and a small one with git's hash. Some mirrors use SHA-1."""
    size = path.stat().st_size
    starts = {64: [("sha256", b"")], 40: [("sha1", b"blob %d\0" % size), ("sha1", b"")]}.get(len(etag))
    if starts is None or etag.strip("0123456789abcdef"):
        return True
    return any(next(_digests(path, kind, [size], start)).hex() == etag for kind, start in starts)


def s3_etag(path: Path, part_sizes: list[int] | None = None) -> str:
    """Returns the ETag of a file that was uploaded whole, or in parts of these sizes."""
    if part_sizes is None:
        return next(_digests(path, "md5", [path.stat().st_size])).hex()
    joined = b"".join(_digests(path, "md5", part_sizes))
    return f"{hashlib.md5(joined, usedforsecurity=False).hexdigest()}-{len(part_sizes)}"


def flush(path: Path) -> None:
    """Puts a file or folder on its disk, and out of memory, so that the next read shows what was stored."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if hasattr(os, "posix_fadvise"):  # macOS lacks it
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


def _digests(path: Path, kind: str, sizes: Iterable[int], start: bytes = b"") -> Iterator[bytes]:
    with path.open("rb") as file:
        for size in sizes:
            digest = hashlib.new(kind, start, usedforsecurity=False)
            for chunk in _chunks(file, size):
                digest.update(chunk)
            yield digest.digest()


def _chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
    return (file.read(min(_CHUNK_BYTES, size - at)) for at in range(0, size, _CHUNK_BYTES))
