"""Waits for a starting deployment. Nothing polls once it serves."""

import asyncio
import contextlib
import time

import aiohttp

from pdserve_api.keys import Keys, authorization, first_key
from pdserve_cli.up.log import log

_POLL_SECONDS = 0.1
_REPORT_SECONDS = 15


async def wait_until_serving(router_url: str, keys: Keys | None) -> None:
    """Returns when the router is healthy and every worker is ready. A load may take any time."""
    timeout = aiohttp.ClientTimeout(total=_REPORT_SECONDS)
    started = reported = time.monotonic()
    async with aiohttp.ClientSession(router_url, timeout=timeout) as session:
        while missing := await _waiting_for(session, keys):
            if time.monotonic() - reported >= _REPORT_SECONDS:
                reported = time.monotonic()
                log("up", f"after {reported - started:.0f} s, still waiting for {missing}")
            await asyncio.sleep(_POLL_SECONDS)


async def _waiting_for(session: aiohttp.ClientSession, keys: Keys | None) -> str | None:
    headers = authorization(first_key(keys)) if keys else {}  # anew each time: the key may rotate
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with session.get("/workers", headers=headers, raise_for_status=True) as response:
            roles = {worker["role"] for worker in await response.json() if worker["state"] != "ready"}
        if roles:
            return " and ".join(sorted(roles))
        async with session.get("/health") as response:
            return None if response.status == 200 else "a compatible pair of workers"
    return "the router"
