"""Wires a loaded worker to its role, serves, and drains."""

import asyncio
import contextlib
import functools
import logging
import socket
from collections.abc import Callable, Sequence

import aiohttp
from aiohttp import web

from pdserve_api.keys import Keys
from pdserve_api.launch import WorkerLaunch
from pdserve_worker.engine.worker import Worker
from pdserve_worker.ranks.follower_links import FollowerLink
from pdserve_worker.ranks.rank_group import RankGroup
from pdserve_worker.serving.adapters import AdapterKeeper
from pdserve_worker.serving.decode import DecodeService
from pdserve_worker.serving.dialer import Dialer
from pdserve_worker.serving.fillers import LocalFiller
from pdserve_worker.serving.images import ImageFiles, PromptImages
from pdserve_worker.serving.metrics import Metrics
from pdserve_worker.serving.prefill import PrefillService
from pdserve_worker.serving.remote_filler import RemoteFiller
from pdserve_worker.serving.routes import Routes
from pdserve_worker.serving.sender import Sender
from pdserve_worker.serving.step_loop import StepLoop
from pdserve_worker.serving.tier_moves import TierMoves
from pdserve_worker.system.tasks import background
from pdserve_worker.transfer.handoff import Handoff

_DRAIN_POLL_SECONDS = 0.1
_log = logging.getLogger(__name__)


async def serve_worker(
    worker: Worker,
    handoff: Handoff | None,
    *,
    launch: WorkerLaunch,
    listener: socket.socket,
    secret: Keys,
    stop: asyncio.Event,
    followers: Sequence[FollowerLink] = (),
) -> None:
    """Returns after `stop` is set and the worker has drained. A colocated worker has no handoff."""
    rank_group = RankGroup(worker, handoff, followers)
    metrics, step_loop = Metrics(worker.engine.verify_width - 1), StepLoop(worker, rank_group)
    for group, allocator in enumerate(worker.allocators):
        allocator.on_free = functools.partial(rank_group.poison, group) if worker.pool.is_poisoned else None
    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
        contextlib.AsyncExitStack() as stack,
        background() as spawn,
    ):
        TierMoves(worker, rank_group, metrics, step_loop.wake).start(spawn)
        dialer = Dialer(worker.info, metrics, session, secret, rank_group, spawn)
        files, images = ImageFiles(), None
        if encoder := worker.engine.image_encoder:
            images = PromptImages(encoder, files, metrics, step_loop.wake)
            stack.callback(images.close)
        service = _service(worker, metrics, step_loop.wake, dialer, images)
        handler = (
            Sender(worker.info, metrics, service, rank_group)
            if isinstance(service, PrefillService)
            else service
        )
        adapters = AdapterKeeper(worker, rank_group, step_loop, spawn, launch.model, service.requests)
        routes = Routes(worker, handler, metrics, step_loop.meter, secret, adapters, files)
        runner = web.AppRunner(routes.app, access_log=None, shutdown_timeout=_DRAIN_POLL_SECONDS)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        spawn(step_loop.run(service))
        await stop.wait()
        await _drain(service, routes, launch.drain_seconds, launch.overtime_seconds)
        await runner.cleanup()


def _service(
    worker: Worker, metrics: Metrics, wake: Callable[[], None], dialer: Dialer, images: PromptImages | None
) -> DecodeService | PrefillService:
    service: DecodeService | PrefillService
    if worker.info.role == "colocated":
        service = DecodeService(
            worker, metrics, wake, lambda owner: LocalFiller(owner, worker, metrics, images)
        )
    elif worker.info.role == "decode":
        remote = functools.partial(RemoteFiller, worker=worker, metrics=metrics, dial=dialer.dial)
        service = DecodeService(worker, metrics, wake, remote)
    else:
        service = PrefillService(worker, metrics, wake, images)
    metrics.running.set_function(lambda: service.scheduler.running)
    metrics.waiting.set_function(lambda: service.scheduler.waiting)
    metrics.kv_usage.set_function(lambda: worker.kv_usage)
    metrics.prefix_tokens.set_function(lambda: sum(each.cached_tokens for each in worker.allocators))
    return service


async def _drain(
    service: DecodeService | PrefillService, routes: Routes, seconds: float, overtime: float
) -> None:
    """In the overtime, routers take back the requests that another worker can resume."""
    _log.info("draining")
    routes.start_draining()
    if isinstance(service, DecodeService):
        service.is_draining = True
    await _wait_while(lambda: service.is_needed, seconds)
    routes.is_overdue = True
    if isinstance(service, DecodeService):
        await _wait_while(lambda: service.is_needed, overtime)
        service.hand_over()
    else:
        await _wait_while(lambda: service.serves_draining_peer, overtime)
    await routes.flush()


async def _wait_while(holds: Callable[[], bool], seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while holds():  # noqa: ASYNC110
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
