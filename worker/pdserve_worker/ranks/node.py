"""Starts the ranks of one machine. The launched process is the first, and forks the others."""

import asyncio
import contextlib
import functools
import logging
import multiprocessing
import os
import signal
from collections.abc import AsyncIterator, Iterator
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import msgspec
import uvloop

from pdserve_api.errors import UserError
from pdserve_api.keys import Keys
from pdserve_api.launch import LEADER_VARIABLE, NODE_VARIABLE, WorkerLaunch
from pdserve_api.process import required_variable
from pdserve_worker.distributed.backends import hosting_rendezvous, ranks_host
from pdserve_worker.engine.worker import Worker
from pdserve_worker.ranks.follower import follow
from pdserve_worker.ranks.follower_links import FollowerLink, FollowerLinks, RankError
from pdserve_worker.ranks.rank import load_rank
from pdserve_worker.system.device import select_device
from pdserve_worker.system.tasks import Spawn, background, in_daemon_thread
from pdserve_worker.transfer.handoff import Handoff


class Leader(NamedTuple):
    """What rank 0 serves with, once every rank has loaded."""

    worker: Worker
    handoff: Handoff | None
    followers: list[FollowerLink]


def node_index(launch: WorkerLaunch) -> int:
    if launch.ranks.nodes == 1:
        return 0
    if (given := required_variable(NODE_VARIABLE)) not in map(str, range(launch.ranks.nodes)):
        raise UserError(f"{NODE_VARIABLE} is {given!r}, but the worker has {launch.ranks.nodes} nodes")
    return int(given)


@contextlib.asynccontextmanager
async def leading(launch: WorkerLaunch, secret: Keys) -> AsyncIterator[Leader]:
    """Loads every rank. If one is lost, the block ends with a `RankError`."""
    if launch.ranks.count == 1:
        yield Leader(*await in_daemon_thread(functools.partial(load_rank, launch)), [])
        return
    with hosting_rendezvous(launch) as rendezvous:
        followers = FollowerLinks(launch, secret, rendezvous)
        async with followers.listening() as port, background() as spawn:
            with _forked(launch, secret, 0, (ranks_host(launch), port), spawn):
                spawn(followers.watch())
                loaded = await in_daemon_thread(functools.partial(load_rank, launch, 0, rendezvous))
                yield Leader(*loaded, await followers.loaded())


async def follow_from_node(launch: WorkerLaunch, secret: Keys, node: int) -> None:
    """Returns when the leader has gone."""
    leader = required_variable(LEADER_VARIABLE), launch.ranks.port
    async with background() as spawn:
        with _forked(launch, secret, node, leader, spawn):
            await follow(launch, secret, node * launch.ranks.per_node, leader)


@contextlib.contextmanager
def _forked(
    launch: WorkerLaunch, secret: Keys, node: int, leader: tuple[str, int], spawn: Spawn
) -> Iterator[None]:
    count = launch.ranks.per_node
    select_device(launch.device, count - 1)  # too few GPUs are refused once, and at once
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # so torch is imported once, not by every rank
    record, processes = msgspec.json.encode(launch), []
    try:
        for rank in range(node * count + 1, (node + 1) * count):
            arguments = (record, secret, rank, leader, dict(os.environ))
            processes.append(process := context.Process(target=_run, args=arguments, name=f"rank {rank}"))
            process.start()
            spawn(_watch(process))
        yield
    finally:
        for process in processes:
            if process.pid is not None:
                process.kill()


async def _watch(process: BaseProcess) -> None:
    """Its link would tell too, but only once it has one."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(process.sentinel, ended.set)
    try:
        await ended.wait()
    finally:
        loop.remove_reader(process.sentinel)
    if process.exitcode:
        raise RankError(f"{process.name} has ended with code {process.exitcode}")


def _run(
    record: bytes, secret: Keys, rank: int, leader: tuple[str, int], environment: dict[str, str]
) -> None:
    os.environ.clear()
    os.environ.update(environment)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    logging.basicConfig(level=logging.WARNING, format=f"%(asctime)s %(levelname)s rank {rank}: %(message)s")

    async def run() -> None:
        try:
            await follow(msgspec.json.decode(record, type=WorkerLaunch), secret, rank, leader)
        except Exception:
            logging.exception("failed")
            os._exit(1)
        os._exit(0)  # a normal exit would wait for threads that may be stuck in a collective

    uvloop.run(run())
