"""Fetches a local deployment's adapters, and follows the manifest's list of them while it serves."""

import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from pdserve_api.adapter_source import AdapterSource
from pdserve_api.adapters import fetch_adapter, naming, pinned
from pdserve_api.errors import UserError
from pdserve_api.manifest import STANDARD_INPUT, load_manifest
from pdserve_api.spec import Spec
from pdserve_api.spec_to_launch import adapter_sources
from pdserve_cli.sources import check_adapter, locate
from pdserve_cli.up.log import log
from pdserve_cli.up.memory_file import MemoryFile

_POLL_SECONDS = 0.5


class LocalAdapters:
    """Writes the list for the router. Each entry is a folder, pinned so that restarts serve the same."""

    def __init__(self, manifest: Path, overrides: Sequence[str], spec: Spec) -> None:
        self.file = MemoryFile("adapters")
        self._manifest = manifest
        self._overrides = overrides
        self._spec = spec
        self._stamp = self._read_stamp()
        self._config: dict[str, Any] = {}
        self._found: dict[AdapterSource, AdapterSource] = {}

    def fetch(self, config: dict[str, Any]) -> None:
        """`config` is the model's."""
        self._config = config
        self._list(self._spec)

    def follow(self) -> None:
        """A thread does it, so that no download keeps `up` from ending."""
        if self._manifest != STANDARD_INPUT:
            threading.Thread(target=self._follow, daemon=True).start()

    def _follow_once(self) -> None:
        spec = load_manifest(self._manifest, self._overrides).spec
        if _without_adapters(spec) != _without_adapters(self._spec):
            raise UserError("more than model.adapters has changed; start `up` again to serve that")
        if adapter_sources(spec) != list(self._found):
            self._list(spec)
            log("up", f"the adapters are now: {', '.join(each.name for each in self._found) or 'none'}")

    def _follow(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            if self._stamp != (stamp := self._read_stamp()):
                self._stamp = stamp
                try:
                    self._follow_once()
                except UserError as error:
                    log("up", f"ignoring the change to {self._manifest}: {error}")

    def _list(self, spec: Spec) -> None:
        self._found = {each: self._found.get(each) or self._find(each) for each in adapter_sources(spec)}
        self.file.write(msgspec.json.encode(list(self._found.values())))

    def _find(self, source: AdapterSource) -> AdapterSource:
        here = self._manifest.absolute().parent
        with naming(source.name):
            folder = fetch_adapter(msgspec.structs.replace(source, uri=locate(source.uri, here)))
            adapter = check_adapter(source, folder, locate(self._spec.model.uri, here), self._config)
            return pinned(msgspec.structs.replace(source, uri=str(folder)), adapter)

    def _read_stamp(self) -> tuple[int, ...] | None:
        """None for what cannot be read twice, such as a pipe."""
        try:
            status = self._manifest.stat()
        except OSError:
            return None
        return (status.st_ino, status.st_size, status.st_mtime_ns) if self._manifest.is_file() else None


def _without_adapters(spec: Spec) -> dict[str, Any]:
    return spec.model_dump(exclude={"model": {"adapters"}})
