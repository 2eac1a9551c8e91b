"""Puts the router together, and runs it until it has drained."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from typing import get_args

from aiohttp import web

from pdserve_api._launch import API_KEY_VARIABLE, RouterLaunch
from pdserve_api._process import listening_socket, termination_event
from pdserve_api._wire import Role
from pdserve_router._fleet.fleet import Fleet
from pdserve_router._fleet.links import Links
from pdserve_router._http.completions import CompletionRoutes
from pdserve_router._http.gate import Gate
from pdserve_router._http.middleware import front_door
from pdserve_router._http.status import StatusRoutes
from pdserve_router._metrics import Metrics
from pdserve_router._patience import Patience

_LAST_WRITES_SECONDS = 1.0  # after the drain, for replies that are still on their way out

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Router:
    links: Links
    gate: Gate


async def serve(launch: RouterLaunch, secret: str) -> None:
    terminated = termination_event()
    async with open_router(launch, secret, os.environ.get(API_KEY_VARIABLE), Patience()) as router:
        router.links.update(launch.workers)
        await terminated.wait()
        logger.info("draining %d requests", router.gate.open_requests)
        await router.gate.drain(launch.drain_seconds)


@contextlib.asynccontextmanager
async def open_router(
    launch: RouterLaunch, secret: str, api_key: str | None, patience: Patience
) -> AsyncIterator[Router]:
    """A router that listens, and knows no worker until its links are given addresses."""
    fleet, gate, metrics = Fleet(), Gate(), Metrics()
    metrics.open_requests.set_function(lambda: gate.open_requests)
    for role in get_args(Role):
        metrics.ready_workers.labels(role).set_function(partial(fleet.count_ready, role))

    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(listening_socket(launch.listener))
        links = await stack.enter_async_context(contextlib.aclosing(Links(fleet, secret, patience)))
        completions = CompletionRoutes(launch.served_name, fleet, gate, metrics, patience)
        stack.callback(completions.close)

        app = web.Application(middlewares=[front_door(api_key, metrics)])
        app.add_routes([*completions.routes(), *StatusRoutes(launch, fleet, links, gate, metrics).routes()])
        runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=_LAST_WRITES_SECONDS
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, backlog=2048).start()
        yield Router(links, gate)
