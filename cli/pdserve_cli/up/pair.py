"""Runs the two workers of a paired pod: `python -m pdserve_cli.up.pair`, started with a `PairLaunch`.

They share a container, since Kubernetes gives each GPU to only one, and CUDA IPC must see both cards.
"""

import asyncio
import os
import sys
from collections.abc import Sequence
from functools import partial

import aiohttp
from aiohttp import web
from msgspec import structs

from pdserve_api.errors import UserError
from pdserve_api.keys import Keys
from pdserve_api.launch import CoreShare, Listener, PairLaunch, WorkerLaunch
from pdserve_api.process import listening_socket, run_process, termination_event
from pdserve_cli.up.child import Child
from pdserve_cli.up.memory_file import MemoryFile

_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=10)
_SPAWN_SECONDS = 0.1


class _WorkerLostError(Exception):
    pass


async def _serve(launch: PairLaunch, secret: Keys) -> None:
    """If one worker fails, so does the container. That also frees the memory that the other has mapped."""
    stop, board = termination_event(), MemoryFile("cores", size=2)

    def record(index: int, own: WorkerLaunch, listener: Listener, *, error_file: str) -> WorkerLaunch:
        cores, overtime = CoreShare(board=board.path, index=index), launch.overtime_seconds
        return structs.replace(
            own, listener=listener, error_file=error_file, cores=cores, overtime_seconds=overtime
        )

    children = [
        Child(
            own.role,
            "pdserve_worker",
            listening_socket(Listener(host=launch.listener.host, port=own.listener.port)),
            partial(record, index, own),
            os.environ,
        )
        for index, own in enumerate((launch.prefill, launch.decode))
    ]

    async with aiohttp.ClientSession(timeout=_PROBE_TIMEOUT) as session:
        app = web.Application()
        app.router.add_get("/{route:health|metrics}", partial(_probe_both, session, children))
        await (runner := web.AppRunner(app, access_log=None)).setup()
        await web.SockSite(runner, listening_socket(launch.listener)).start()
        await asyncio.gather(*(_run(child, stop) for child in children))


async def _run(child: Child, stop: asyncio.Event) -> None:
    async def drain() -> None:
        await stop.wait()
        while not child.ask_to_drain():  # noqa: ASYNC110
            await asyncio.sleep(_SPAWN_SECONDS)

    draining = asyncio.create_task(drain())
    outcome = await child.run()
    draining.cancel()
    if outcome.error:
        raise UserError(f"{child.name} {outcome}")
    if not stop.is_set():
        raise _WorkerLostError(f"{child.name} {outcome}")


async def _probe_both(
    session: aiohttp.ClientSession, children: Sequence[Child], request: web.Request
) -> web.Response:
    for child in children:
        try:
            async with session.get(child.url + request.path, raise_for_status=True) as response:
                await response.read()
        except (aiohttp.ClientError, TimeoutError):
            return web.Response(status=503, text=f"{child.name} failed the probe")
    return web.Response()


if __name__ == "__main__":
    try:
        sys.exit(run_process(PairLaunch, _serve, run=asyncio.run))  # uvloop has no `process_group`
    except _WorkerLostError as error:
        sys.exit(f"error: {error}")
