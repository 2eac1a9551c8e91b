"""Puts the operator together, and runs it until it is told to stop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, cast

import aiohttp
import kopf
from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from pdserve_api.errors import UserError
from pdserve_api.launch import Listener
from pdserve_api.process import listening_socket, termination_event
from pdserve_operator.controller import Controller
from pdserve_operator.handlers import kopf_registry, kopf_settings
from pdserve_operator.kube.client import Client
from pdserve_operator.kube.lease import Lease
from pdserve_operator.metrics import Metrics
from pdserve_operator.settings import Settings

_SHUTDOWN_DELAY_SECONDS = 3  # after SIGTERM, until the API server has stopped calling this replica's webhook


async def serve(settings: Settings) -> None:
    for name in ("tls.crt", "tls.key"):
        if not (path := settings.cert_dir / name).is_file():
            raise UserError(f"the webhook needs a certificate, but there is no {path}")
    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(contextlib.aclosing(await Client.connect()))
        # Without keep-alive: a look at the routers comes too seldom to be worth a socket for each.
        connector = aiohttp.TCPConnector(force_close=True, limit=0)
        session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        controller = Controller(settings, client, session)
        await stack.enter_async_context(_probes(settings, controller.metrics))
        await controller.list_all()
        await _operate(settings, client, controller)


async def _operate(settings: Settings, client: Client, controller: Controller) -> None:
    """If any of the tasks fails, the process ends."""
    started, stop = asyncio.Event(), asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        watching = tasks.create_task(
            kopf.operator(
                registry=kopf_registry(settings, client, controller),
                settings=kopf_settings(settings),
                standalone=True,
                identity=cast(Any, settings.pod_name),  # kopf's own needs the user to be in /etc/passwd
                clusterwide=settings.watch_namespace is None,
                namespaces=[settings.watch_namespace] if settings.watch_namespace else [],
                ready_flag=started,
                stop_flag=stop,
            )
        )
        await started.wait()
        terminated = termination_event()  # only now, to take the signals from kopf, which would stop at once
        watching.add_done_callback(lambda _: terminated.set())
        listing = tasks.create_task(controller.keep_listing())
        leading = tasks.create_task(Lease(client, settings).campaign(controller.set_leading))
        await terminated.wait()
        listing.cancel()
        leading.cancel()
        await asyncio.sleep(_SHUTDOWN_DELAY_SECONDS)
        stop.set()


@contextlib.asynccontextmanager
async def _probes(settings: Settings, metrics: Metrics) -> AsyncIterator[None]:
    async def is_alive(request: web.Request) -> web.Response:
        return web.Response()

    async def is_ready(request: web.Request) -> web.Response:
        try:
            _, writer = await asyncio.open_connection(settings.pod_ip, settings.webhook_port)
        except OSError:
            return web.Response(status=503, text="the webhook does not listen yet")
        writer.close()
        return web.Response()

    app = web.Application()
    scrape = make_aiohttp_handler(metrics.registry)
    app.add_routes([web.get("/healthz", is_alive), web.get("/readyz", is_ready), web.get("/metrics", scrape)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(
            runner, listening_socket(Listener(host=settings.pod_ip, port=settings.http_port))
        ).start()
        yield
    finally:
        await runner.cleanup()
