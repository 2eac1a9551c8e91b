"""Waits for a starting deployment. Nothing polls once it serves."""

import asyncio
import contextlib
import time

import aiohttp

from pdserve_cli._up.log import log

_POLL_SECONDS = 0.1
_REPORT_SECONDS = 15


async def wait_until_serving(router_url: str, api_key: str | None) -> None:
    """Returns when the router is healthy and every worker is ready. A load may take any time."""
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    timeout = aiohttp.ClientTimeout(total=_REPORT_SECONDS)
    started = reported = time.monotonic()
    async with aiohttp.ClientSession(router_url, headers=headers, timeout=timeout) as session:
        while awaited := await _awaited(session):
            if time.monotonic() - reported >= _REPORT_SECONDS:
                reported = time.monotonic()
                log("up", f"after {reported - started:.0f} s, still waiting for {awaited}")
            await asyncio.sleep(_POLL_SECONDS)


async def _awaited(session: aiohttp.ClientSession) -> str | None:
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with session.get("/workers", raise_for_status=True) as response:
            roles = {worker["role"] for worker in await response.json() if worker["state"] != "ready"}
        if roles:
            return " and ".join(sorted(roles))
        async with session.get("/health") as response:
            return None if response.status == 200 else "a compatible pair of workers"
    return "the router"
