"""Puts the router together, and runs it until it has drained."""

import asyncio
import contextlib
import gc
import logging
import socket
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import get_args

from aiohttp import web

from pdserve_api.errors import UserError
from pdserve_api.keys import Keys, api_keys
from pdserve_api.launch import Listener, RouterLaunch
from pdserve_api.linux import TCP_NOTSENT_LOWAT
from pdserve_api.process import listening_socket, termination_event
from pdserve_api.wire import Role
from pdserve_router.budget import Budget, budget_bytes
from pdserve_router.fleet.adapter_file import follow_adapter_file, read_adapter_file
from pdserve_router.fleet.discovery import follow_dns
from pdserve_router.fleet.fleet import Fleet
from pdserve_router.fleet.links import Links
from pdserve_router.fleet.names import ServedNames
from pdserve_router.generation.admission import Admission
from pdserve_router.generation.choices import Services
from pdserve_router.generation.history import PromptHistory
from pdserve_router.generation.image_reader import ImageReader
from pdserve_router.generation.lane import Lane
from pdserve_router.generation.queue import Queue
from pdserve_router.http.body import BodyReader
from pdserve_router.http.completions import CompletionRoutes
from pdserve_router.http.connections import Connections, raise_open_files_limit
from pdserve_router.http.control import control_app
from pdserve_router.http.cors import allow_origins
from pdserve_router.http.gate import Gate
from pdserve_router.http.middleware import add_request_id, request_middleware
from pdserve_router.http.shutdown import Shutdown
from pdserve_router.http.status import StatusRoutes
from pdserve_router.http.tokens import TokenRoutes
from pdserve_router.metrics import Metrics
from pdserve_router.processes import Processes
from pdserve_router.reports import Reports
from pdserve_router.scrape import Scraper
from pdserve_router.tenant_limits import Limits
from pdserve_router.timeouts import Timeouts

_LAST_WRITES_SECONDS = 1.0  # after the drain, for replies that are still on their way out
# By default, each step of many streams would set off collections. Few objects gather for the middle
# generation too, since collecting holds up the streams.
_COLLECTOR_THRESHOLDS = (20_000, 1, 100)
_SWITCH_SECONDS = 0.001  # that the loop may wait for the interpreter, each time that a thread has it
_READ_BUFFER_BYTES = 32 << 10
_KERNEL_UNSENT_BYTES = 128 << 10
_KERNEL_UNREAD_BYTES = 256 << 10  # Linux would let each upload's buffer grow to many MiB

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Router:
    """The parts of a listening router that its owner drives."""

    links: Links
    gate: Gate
    budget: Budget
    shutdown: Shutdown
    app: web.Application
    processes: Processes


async def serve(launch: RouterLaunch, secret: Keys) -> None:
    logging.getLogger().setLevel(launch.log_level.upper())
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()
    gc.set_threshold(*_COLLECTOR_THRESHOLDS)
    terminated, timeouts = termination_event(), Timeouts()
    async with open_router(launch, secret, api_keys(), timeouts) as router:
        router.links.update(launch.workers)
        await terminated.wait()
        if router.processes.is_first:
            logger.info("draining %d requests", router.gate.everywhere.total)
        router.processes.ask_to_drain()
        seconds = launch.drain_seconds
        if launch.cluster:
            seconds = await router.shutdown.serve_late_requests(seconds, launch.overtime_seconds)
        await router.gate.drain(seconds)
        await router.processes.leave_together(launch.drain_seconds + launch.overtime_seconds)


@contextlib.asynccontextmanager
async def open_router(
    launch: RouterLaunch, secret: Keys, api_key: Keys | None, timeouts: Timeouts
) -> AsyncIterator[Router]:
    """A router that listens. Off a cluster, it knows no worker until its links are given addresses."""
    shared = (processes := Processes(launch)).shared
    budget = Budget(budget_bytes(launch.memory_mib, launch.processes), shared)
    connections = Connections(budget, timeouts, raise_open_files_limit(), processes)
    fleet, gate, metrics = (
        Fleet(ServedNames(launch.served_name, launch.aliases), shared),
        Gate(budget, shared),
        Metrics(),
    )
    shutdown, queue = Shutdown(gate, timeouts), Queue(fleet, launch.max_queue, shared)
    bodies = BodyReader(fleet, timeouts)
    _connect_gauges(metrics, fleet, gate, queue, connections)

    def tick() -> bool:
        budget.settle()
        return bool(fleet.ready_pairs())

    async with contextlib.AsyncExitStack() as stack:
        listeners = [stack.enter_context(listening_socket(launch.listener))] if processes.is_first else []
        stack.callback(processes.close)
        links = await stack.enter_async_context(contextlib.aclosing(Links(fleet, secret, timeouts)))
        images = ImageReader(launch.image_hosts, timeouts.images)
        stack.push_async_callback(images.aclose)
        admission = Admission(fleet, timeouts, budget, images, share_across_keys=launch.share_across_keys)
        stack.callback(admission.close)
        stack.callback(bodies.close)

        if cluster := launch.cluster:
            stack.callback(asyncio.create_task(follow_dns(cluster, links, timeouts.discovery)).cancel)
        if cluster and processes.is_first:
            control = listening_socket(Listener(host=launch.listener.host, port=cluster.control_port))
            server = await _set_up(stack, control_app(fleet, links, timeouts, secret))
            await _listen(stack, connections.wrap(server, movable=False), stack.enter_context(control))
            with contextlib.suppress(UserError):  # `kubectl port-forward` dials the pod's loopback
                loopback = Listener(host="127.0.0.1", port=launch.listener.port)
                listeners.append(stack.enter_context(listening_socket(loopback)))

        reports = stack.enter_context(contextlib.closing(Reports(metrics, api_key, launch.tracing_endpoint)))
        app = web.Application(middlewares=[request_middleware(api_key, reports)])
        services = Services(fleet, metrics, timeouts, stack.enter_context(contextlib.closing(Lane("render"))))
        limits, history = Limits(shared), PromptHistory(shared)
        app.add_routes(CompletionRoutes(gate, queue, bodies, admission, services, limits, history).routes())
        app.add_routes(TokenRoutes(gate, bodies, admission).routes())
        app.add_routes(StatusRoutes(launch, fleet, links, gate, Scraper(metrics.registry, shared)).routes())
        app.on_response_prepare.extend([shutdown.on_response, add_request_id])
        allow_origins(app, launch.cors_origins)
        make_protocol = connections.wrap(await _set_up(stack, app), movable=processes.is_first)
        await processes.start(make_protocol, tick)
        if launch.adapter_file and processes.is_first:
            read_adapter_file(launch.adapter_file, fleet.revisions)
            stack.callback(
                asyncio.create_task(follow_adapter_file(launch.adapter_file, fleet.revisions)).cancel
            )
        for listener in listeners:
            _bound_kernel_buffers(listener, timeouts.reader)
            await _listen(stack, make_protocol, listener)
        yield Router(links, gate, budget, shutdown, app, processes)


def _connect_gauges(
    metrics: Metrics, fleet: Fleet, gate: Gate, queue: Queue, connections: Connections
) -> None:
    """Each counts over all of the router's processes."""
    budget = connections.budget
    metrics.open_requests.set_function(lambda: gate.everywhere.total)
    metrics.open_connections.set_function(lambda: connections.processes.connections.total)
    metrics.memory_usage.set_function(lambda: budget.total / budget.limit)
    metrics.waiting.set_function(lambda: max(queue.length, fleet.load().waiting))
    metrics.running.set_function(lambda: fleet.load().running)
    metrics.kv_usage.set_function(lambda: fleet.load().kv_usage)
    fleet.revisions.on_outcome = metrics.count_attempt
    for role in get_args(Role):
        metrics.ready_workers.labels(role).set_function(partial(fleet.count_ready, role))


def _bound_kernel_buffers(listener: socket.socket, seconds: float) -> None:
    """Connections inherit these. The kernel resets one whose peer has taken no byte for that long."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _KERNEL_UNREAD_BYTES)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * seconds))
        listener.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, _KERNEL_UNSENT_BYTES)


async def _set_up(stack: contextlib.AsyncExitStack, app: web.Application) -> web.Server:
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        access_log=None,
        shutdown_timeout=_LAST_WRITES_SECONDS,
        read_bufsize=_READ_BUFFER_BYTES,
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    assert runner.server is not None
    return runner.server


async def _listen(
    stack: contextlib.AsyncExitStack, make_protocol: Callable[[], asyncio.Protocol], listener: socket.socket
) -> None:
    server = await asyncio.get_running_loop().create_server(make_protocol, sock=listener, backlog=2048)
    stack.callback(server.close)
