"""Keeps serving after SIGTERM, until the running requests have ended.

On a cluster, requests still come after SIGTERM: from proxies that lag, and on kept-alive connections.
"""

import asyncio

from aiohttp import hdrs, web

from pdserve_router.http.gate import Gate
from pdserve_router.timeouts import Timeouts

_POLL_SECONDS = 0.1
_QUIET_POLLS = 5  # a client whose stream has just ended may send its next request on that connection


class Shutdown:
    """Answers late requests and closes their connections, before the router drains."""

    def __init__(self, gate: Gate, timeouts: Timeouts) -> None:
        self._gate = gate
        self._timeouts = timeouts
        self._leaving = False

    async def on_response(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._leaving:
            response.force_close()
            response.headers[hdrs.CONNECTION] = "close"

    async def serve_late_requests(self, seconds: float, overtime: float) -> float:
        """Answers them, and closes their connections. Returns what is left of both times once all is quiet.

        Once the running requests have ended it waits only `seconds` more, so new ones cannot keep it.
        """
        self._leaving = True
        await asyncio.sleep(self._timeouts.late_requests)
        now, quiet = asyncio.get_running_loop().time, 0
        end, running = now() + seconds + overtime, self._gate.snapshot()
        while (running := running & self._gate.snapshot()) and now() < end:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        deadline = min(end, now() + seconds)
        while quiet < _QUIET_POLLS and now() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            quiet = 0 if self._gate.everywhere.total else quiet + 1
        return max(0, end - now())
