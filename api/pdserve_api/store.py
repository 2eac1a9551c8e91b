"""Keeps downloaded checkpoints in a folder that many processes share.

SOURCE/VERSION/          a whole checkpoint, which appears by one rename and never changes
SOURCE/refs/HASH         the version that a branch or tag stood for at the last fill
SOURCE/VERSION.partial/  the files that have been verified so far
SOURCE/scratch/          downloads under way
"""

import contextlib
import fcntl
import functools
import hashlib
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from pdserve_api.checkpoint_files import LACKS_A_FILE, Listing, flush
from pdserve_api.downloads import Progress, run_downloads
from pdserve_api.errors import UserError
from pdserve_api.files import read_json

_VERSION = re.compile(r"[0-9a-f]{40,64}")
_INDEX = "model.safetensors.index.json"
_ATTEMPTS = 2


class Store:
    """Holds the versions of one source, such as a hub id."""

    def __init__(self, root: Path, source: str, *, holds_models: bool = True) -> None:
        self._source = source
        self._holds_models = holds_models
        self._folder = root / f"{re.sub(r'[^A-Za-z0-9.]+', '-', source)[-80:]}-{_hash(source)}"

    def whole(self, version: str | None) -> Path | None:
        """Returns the folder of exactly this version, if it is here."""
        is_here = version and _VERSION.fullmatch(version) and (self._folder / version).is_dir()
        return self._folder / version if version and is_here else None

    def find(self, revision: str | None) -> Path | None:
        """Returns the folder of a version, or of what a revision stood for. It asks no server."""
        with contextlib.suppress(FileNotFoundError):
            return self.whole(revision) or self.whole(self._ref(revision).read_text())
        return None

    def fill(self, listing: Listing, revision: str | None, progress: Progress) -> Path:
        """Downloads what an earlier fill has not, and returns the checkpoint's folder."""
        if not _VERSION.fullmatch(listing.version):
            raise UserError(f"{self._source} has the commit {listing.version[:80]!r}, which is no git hash")
        try:
            with self._locked():
                if self.whole(listing.version) is None:
                    self._download(listing, progress)
                progress.received |= listing.sizes
                self._record(revision, listing.version)
        except OSError as error:
            raise UserError(f"cannot store {self._source} in {self._folder.parent}: {error}") from None
        return self._folder / listing.version

    def _download(self, listing: Listing, progress: Progress) -> None:
        partial, scratch = self._folder / f"{listing.version}.partial", self._folder / "scratch"
        for abandoned in {scratch, *self._folder.glob("*.partial")} - {partial}:
            shutil.rmtree(abandoned, ignore_errors=True)
        for folder in (partial, scratch):
            folder.mkdir(exist_ok=True)
        missing = [name for name in listing.sizes if not (partial / name).exists()]
        progress.received |= {name: size for name, size in listing.sizes.items() if name not in missing}
        if (needed := sum(map(listing.sizes.__getitem__, missing))) > (
            free := shutil.disk_usage(partial).free
        ):
            raise UserError(
                f"{self._source} needs {needed / 2**30:,.1f}Gi more in {self._folder.parent}, and "
                f"{free / 2**30:,.1f}Gi is free; make room, or on a cluster raise model.cache.size"
            )
        fetch = functools.partial(self._fetch, listing, partial, scratch, progress)
        run_downloads(fetch, [name for name in missing if not name.endswith(".safetensors")], progress)
        if self._holds_models:
            self._require_all_shards(listing, partial)
        run_downloads(fetch, [name for name in missing if name.endswith(".safetensors")], progress)
        for name in listing.sizes:
            (partial / name).stat()  # someone may have tidied up meanwhile
        flush(partial)
        partial.rename(self._folder / listing.version)
        flush(self._folder)
        shutil.rmtree(scratch)

    def _fetch(self, listing: Listing, partial: Path, scratch: Path, progress: Progress, name: str) -> None:
        for _ in range(_ATTEMPTS):
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                listing.download(name, Path(folder), progress.counter(name))
                (path := Path(folder, name)).chmod(0o644)  # workers may run as other users
                flush(path)
                if path.stat().st_size == listing.sizes[name] and listing.is_intact(name, path):
                    (partial / name).parent.mkdir(parents=True, exist_ok=True)
                    path.rename(partial / name)
                    return
        raise UserError(
            f"{name} of {self._source} was downloaded twice, and never had its size and checksum; "
            "check the source, any proxy, and the disk"
        )

    def _require_all_shards(self, listing: Listing, partial: Path) -> None:
        """A bucket shows a checkpoint's files one by one as they are uploaded."""
        if "config.json" not in listing.sizes or not any(n.endswith(".safetensors") for n in listing.sizes):
            raise UserError(f"{self._source} {LACKS_A_FILE}")
        if _INDEX in listing.sizes and "model.safetensors" not in listing.sizes:
            shards = read_json(partial / _INDEX).get("weight_map")
            for shard in map(str, shards.values() if isinstance(shards, dict) else ()):
                if shard not in listing.sizes:
                    raise UserError(f"{self._source} lacks {shard}, which its {_INDEX} names")

    def _record(self, revision: str | None, version: str) -> None:
        if revision != version:
            (ref := self._ref(revision)).parent.mkdir(exist_ok=True)
            (new := ref.with_suffix(f".{uuid.uuid4().hex}")).write_text(version)
            flush(new)
            new.replace(ref)

    def _ref(self, revision: str | None) -> Path:
        return self._folder / "refs" / _hash(revision or "main")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Where a file system ignores locks, two fills may make each other fail, and start again."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
