"""Finds an adapter's folder. From the hub or a bucket, it fetches only the two files that PEFT reads."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from msgspec import structs

from pdserve_api.adapter_source import AdapterSource
from pdserve_api.downloads import Progress
from pdserve_api.errors import UserError
from pdserve_api.hub import at_commit, commit_of, is_folder, list_checkpoint, own_cache
from pdserve_api.locations import CHECKPOINTS_VARIABLE, HubId, S3Folder, remote_source
from pdserve_api.peft import CONFIG_FILE, LACKS_A_FILE, MAX_ADAPTER_BYTES, WEIGHTS_FILE, Adapter
from pdserve_api.store import Store

_FILES = (CONFIG_FILE, WEIGHTS_FILE)


def fetch_adapter(source: AdapterSource) -> Path:
    """With a `model.cache`, it never downloads. Without a server, it takes the version that it last saw."""
    if is_folder(source.uri):
        return Path(source.uri)
    remote, cache = _remote(source), os.environ.get(CHECKPOINTS_VARIABLE)
    try:
        if cache:
            raise UserError("model.cache does not have it yet; see the Job that fetches the adapters")
        return download_adapter(source, own_cache())
    except UserError:
        if folder := _store(Path(cache) if cache else own_cache(), remote).find(remote.revision):
            return folder
        raise


def download_adapter(source: AdapterSource, root: Path) -> Path:
    """Returns a folder under `root` that is named after the adapter's version."""
    store = _store(root, remote := _remote(source))
    if folder := store.whole(remote.revision):
        return folder
    listing = list_checkpoint(remote, _FILES)
    if len(listing.sizes) < len(_FILES):
        raise UserError(f"{remote.name} {LACKS_A_FILE}")
    if sum(listing.sizes.values()) > MAX_ADAPTER_BYTES:
        raise UserError(
            f"{remote.name} is larger than {MAX_ADAPTER_BYTES >> 30} GiB, the limit for an adapter"
        )
    shown = {} if store.whole(listing.version) else listing.sizes
    with contextlib.closing(Progress(remote.name, shown)) as progress:
        return store.fill(listing, remote.revision, progress)


def pinned(source: AdapterSource, adapter: Adapter) -> AdapterSource:
    """Pins the source to the adapter that was found there. An earlier pin must agree."""
    if source.fingerprint not in ("", fingerprint := adapter.fingerprint()):
        raise UserError(
            f"its files have changed since they were first served, from fingerprint {source.fingerprint} to "
            f"{fingerprint}; restore them, or give the new version another uri"
        )
    return structs.replace(source, fingerprint=fingerprint, commit=commit_of(source.uri, adapter.folder))


@contextlib.contextmanager
def naming(adapter: str) -> Iterator[None]:
    """Puts the adapter's name into a refusal."""
    try:
        yield
    except (UserError, OSError) as error:
        raise UserError(f"adapter {adapter!r}: {error}") from None


def _remote(source: AdapterSource) -> HubId | S3Folder:
    return remote_source(at_commit(source.uri, source.commit) if source.commit else source.uri)


def _store(root: Path, remote: HubId | S3Folder) -> Store:
    """A repository may hold a merged model too, whose folder has other files."""
    return Store(root / "adapters", remote.name, holds_models=False)
