"""Runs in a deployment's Job. It fills `model.cache`, or measures what a pod without one will download."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import msgspec
from aiohttp import web

from pdserve_api.adapter_source import AdapterSource
from pdserve_api.adapters import download_adapter, naming
from pdserve_api.downloads import Progress
from pdserve_api.errors import UserError
from pdserve_api.hub import at_commit, is_folder, list_checkpoint
from pdserve_api.keys import Keys
from pdserve_api.launch import PIN_VARIABLE, ProcessLaunch
from pdserve_api.locations import HubId, S3Folder, remote_source
from pdserve_api.pin import Pin
from pdserve_api.process import listening_socket, run_process
from pdserve_api.store import Store

PROGRESS_PATH = "/progress"
CHECKPOINTS_FOLDER, KERNELS_FOLDER = "checkpoints", "kernels"


class DownloadLaunch(ProcessLaunch, frozen=True, kw_only=True):
    """All the settings of the Job. When it succeeds, `error_file` takes its last `Filled`."""

    model: str
    revision: str | None = None
    draft: str | None = None
    volume: str | None = None  # where the cache is mounted; None: only measure
    adapters: tuple[AdapterSource, ...] = ()  # with any, it fetches only these


class Filled(msgspec.Struct, frozen=True):
    """Counts the bytes of the model and its draft."""

    done: int
    total: int


def remote_sources(launch: DownloadLaunch, pin: Pin | None) -> list[HubId | S3Folder]:
    """Returns what the workers will ask for, under the same pin."""
    commits = (pin.commit, pin.draft_commit) if pin else (None, None)
    places = zip((launch.model, launch.draft), (launch.revision, None), commits, strict=True)
    return [
        remote_source(at_commit(uri, commit)) if commit else remote_source(uri, revision)
        for uri, revision, commit in places
        if uri and not is_folder(uri)
    ]


class Fill:
    """Lists its sources when it is made. A version that is already in the cache needs no server."""

    def __init__(self, volume: Path, sources: list[HubId | S3Folder]) -> None:
        self._volume, self._cached = volume, 0
        self._pending = []
        for source in sources:
            store = Store(volume / CHECKPOINTS_FOLDER, source.name)
            if folder := store.whole(source.revision):
                self._cached += sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            else:
                listing = list_checkpoint(source)
                self._pending.append((store, listing, source.revision, Progress(source.name, listing.sizes)))

    def filled(self) -> Filled:
        shown = [progress for *_, progress in self._pending]
        done = sum(min(count, each.sizes[name]) for each in shown for name, count in each.received.items())
        return Filled(self._cached + done, self._cached + sum(sum(each.sizes.values()) for each in shown))

    def run(self) -> None:
        try:
            (self._volume / CHECKPOINTS_FOLDER).mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                (self._volume / KERNELS_FOLDER).mkdir()
                (self._volume / KERNELS_FOLDER).chmod(0o777)  # workers may run as other users
        except OSError as error:
            raise UserError(f"user {os.getuid()} cannot write to model.cache: {error.strerror}") from None
        for store, listing, revision, progress in self._pending:
            with contextlib.closing(progress):
                store.fill(listing, revision, progress)


def fetch_adapters(volume: Path, sources: Iterable[AdapterSource]) -> None:
    """One that fails keeps no other from being fetched."""
    failures = []
    for source in sources:
        try:
            with naming(source.name):
                if not is_folder(source.uri):
                    download_adapter(source, volume / CHECKPOINTS_FOLDER)
        except UserError as error:
            failures.append(str(error))
    if failures:
        raise UserError("\n".join(failures))


async def _fill_and_report(fill: Fill, launch: DownloadLaunch) -> Filled:
    async def report(_: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(fill.filled()), content_type="application/json")

    (app := web.Application()).router.add_get(PROGRESS_PATH, report)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    try:
        await web.SockSite(runner, listening_socket(launch.listener)).start()
        await asyncio.to_thread(fill.run)
    finally:
        await runner.cleanup()
    return fill.filled()


async def _serve(launch: DownloadLaunch, _: Keys) -> None:
    if launch.volume and launch.adapters:
        await asyncio.to_thread(fetch_adapters, Path(launch.volume), launch.adapters)
        return
    pin = msgspec.json.decode(text, type=Pin) if (text := os.environ.get(PIN_VARIABLE)) else None
    sources = remote_sources(launch, pin)
    if launch.volume:
        filled = await _fill_and_report(Fill(Path(launch.volume), sources), launch)
    else:
        filled = Filled(0, sum(sum(list_checkpoint(source).sizes.values()) for source in sources))
    if launch.error_file:
        await asyncio.to_thread(Path(launch.error_file).write_bytes, msgspec.json.encode(filled))


if __name__ == "__main__":
    sys.exit(run_process(DownloadLaunch, _serve))
