"""Waits for a starting deployment. Nothing polls once it serves."""

import asyncio
import contextlib
import time

import aiohttp
import msgspec

from pdserve_api.errors import UserError
from pdserve_api.keys import Keys, authorization, first_key
from pdserve_api.pin import Pin
from pdserve_cli.up.log import log

_POLL_SECONDS = 0.1
_REPORT_SECONDS = 15


class ReadyWorker(msgspec.Struct):
    """Part of an entry of the router's `/workers`, which come in the order of its launch record."""

    pin: Pin
    cache_tokens: int


async def wait_until_serving(router_url: str, keys: Keys | None) -> list[ReadyWorker]:
    """Returns when the router is healthy and every worker is ready. A load may take any time."""
    timeout = aiohttp.ClientTimeout(total=_REPORT_SECONDS)
    started = reported = time.monotonic()
    async with aiohttp.ClientSession(router_url, timeout=timeout) as session:
        while isinstance(found := await _workers_or_missing(session, keys), str):
            if time.monotonic() - reported >= _REPORT_SECONDS:
                reported = time.monotonic()
                log("up", f"after {reported - started:.0f} s, still waiting for {found}")
            await asyncio.sleep(_POLL_SECONDS)
    return found


async def _workers_or_missing(session: aiohttp.ClientSession, keys: Keys | None) -> list[ReadyWorker] | str:
    headers = authorization(first_key(keys)) if keys else {}  # anew each time: the key may rotate
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with session.get("/workers", headers=headers, raise_for_status=True) as response:
            workers = await response.json()
        if roles := {worker["role"] for worker in workers if worker["state"] != "ready"}:
            return " and ".join(sorted(roles))
        for name, state in (each for worker in workers for each in worker.get("adapters", {}).items()):
            if state == "loading":
                return f"adapter {name!r}"
            if state != "ready":
                raise UserError(f"adapter {name!r}: {state}")
        async with session.get("/health") as response:
            if response.status != 200:
                return "a compatible pair of workers"
        return msgspec.convert(workers, list[ReadyWorker])
    return "the router"
