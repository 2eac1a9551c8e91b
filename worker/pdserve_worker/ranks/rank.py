"""Loads one rank, and does its part of each step and each transfer."""

import asyncio
import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from pdserve_api.launch import WorkerLaunch
from pdserve_worker.cache.moves import AwaitMoves, Move
from pdserve_worker.distributed.backends import Rendezvous, connect_mesh
from pdserve_worker.distributed.mesh import ONE_RANK
from pdserve_worker.engine.load import load_worker
from pdserve_worker.engine.worker import Worker
from pdserve_worker.ranks.adapters import change_adapters
from pdserve_worker.ranks.channels import Channels
from pdserve_worker.ranks.messages import (
    Compute,
    DropAdapter,
    Finish,
    Launch,
    LoadAdapter,
    Poison,
    Propose,
    Reply,
    Transfer,
)
from pdserve_worker.runner.copies import Download
from pdserve_worker.system.cores import usable_cores
from pdserve_worker.system.device import select_device, use_device, use_own_stream, wait_for
from pdserve_worker.system.heap import HeapTrimmer
from pdserve_worker.system.startup import end_phase
from pdserve_worker.transfer import load_transport
from pdserve_worker.transfer.handoff import Handoff, handoff_choice, lanes_for
from pdserve_worker.transfer.interface import TransferError


def load_rank(
    launch: WorkerLaunch, rank: int = 0, rendezvous: Rendezvous | None = None
) -> tuple[Worker, Handoff | None]:
    """`rendezvous` is where the ranks meet, if there are several."""
    host, mesh, transport, choice = launch.listener.host, ONE_RANK, None, handoff_choice()
    use_device(device := select_device(launch.device, rank % launch.ranks.per_node, launch.ranks_before))
    end_phase("device")
    if launch.role != "colocated":
        transport = load_transport(
            launch.transfer_backend, launch.transfer_protocol, host, launch.transfer_devices
        )
    end_phase("transport")
    if rendezvous is not None:
        mesh = connect_mesh(launch, rank, rendezvous, device)
    end_phase("ranks")
    worker = load_worker(launch, mesh)
    if transport is None:
        return worker, None
    # A CPU's cores are the model's, and it fills pages far slower than one lane moves them.
    cores = usable_cores() // launch.ranks.per_node
    lanes = lanes_for(cores, launch.transfer_backend) if device.type == "cuda" else 1
    handoff = Handoff(transport, worker.pool.memory, worker.pool.layout, lanes, choice)
    handoff.check()
    end_phase("transport")
    return worker, handoff


@contextlib.contextmanager
def _failing(reply: Future[Reply]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reply.set_exception(error)


class RankExecutor:
    """Runs this process's engine on a thread of its own, and its transfer channels."""

    def __init__(self, worker: Worker, handoff: Handoff | None) -> None:
        self._worker = worker
        self._device = worker.pool.memory.device
        self._channels = Channels(worker, handoff) if handoff else None
        # Steps have their own thread, so that cancels and heartbeats never wait for one.
        self._engine_thread = ThreadPoolExecutor(1, "engine", use_own_stream, (self._device,))
        self._collector = ThreadPoolExecutor(1, "collector", use_device, (self._device,))
        self._trimmer = HeapTrimmer()
        use_device(self._device)

    def compute(self, command: Compute) -> asyncio.Future[Reply]:
        """Commands run in the order of these calls. None waits for the one before, and moves run aside."""
        reply = Future[Reply]()
        reply.set_running_or_notify_cancel()

        def collect(download: Download | None) -> None:
            with _failing(reply):
                output = download.collect() if download else None
                reply.set_result(Reply(output=output if self._worker.mesh.reports_results else None))

        def launch() -> None:
            with _failing(reply):
                if (download := self._launch(command)) and download.is_pending:
                    self._collector.submit(collect, download)
                else:
                    collect(download)
                self._trimmer.trim_if_due()

        def moved(ended: Future[None]) -> None:
            with _failing(reply):
                ended.result()
                reply.set_result(Reply())

        if isinstance(command, Move):
            assert self._worker.host_pool is not None
            self._worker.host_pool.start(command).add_done_callback(moved)
        else:
            self._engine_thread.submit(launch)
        return asyncio.wrap_future(reply)

    async def execute(self, command: Transfer) -> Reply:
        assert self._channels is not None, "a colocated worker has no peers"
        try:
            return await self._channels.execute(command)
        except TransferError as error:
            return Reply(transfer_error=str(error))

    async def change_adapters(self, command: LoadAdapter | DropAdapter) -> Reply:
        return await change_adapters(self._worker.adapters, self._engine_thread, command)

    def poison(self, command: Poison) -> None:
        self._worker.pool.poison(command.pages, command.slots)
        wait_for(self._device)  # a peer may write there next

    def _launch(self, command: Compute) -> Download | None:
        engine = self._worker.engine
        match command:
            case Propose(work, threads):
                return engine.draft(work, threads)
            case Launch(work, threads, finish):
                engine.launch(work, threads)
                return None if finish is None else engine.finish(finish.masks)
            case Finish(masks):
                return engine.finish(masks)
            case AwaitMoves() if self._worker.host_pool:
                self._worker.host_pool.wait(command)
        return None
