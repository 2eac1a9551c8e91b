"""Follows the file in which `pdserve up` lists a local deployment's adapters."""

import asyncio
import contextlib
from pathlib import Path

import msgspec

from pdserve_api.adapter_source import AdapterSource
from pdserve_api.fleet_report import Traffic
from pdserve_router.fleet.revisions import Revisions

_POLL_SECONDS = 0.5


def read_adapter_file(path: str, revisions: Revisions) -> None:
    with contextlib.suppress(OSError, msgspec.DecodeError):  # `up` has gone, or is writing
        sources = msgspec.json.decode(Path(path).read_bytes(), type=list[AdapterSource])
        if (traffic := Traffic(adapters={"": sources} if sources else {})) != revisions.traffic:
            revisions.follow(traffic)


async def follow_adapter_file(path: str, revisions: Revisions) -> None:
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        read_adapter_file(path, revisions)
