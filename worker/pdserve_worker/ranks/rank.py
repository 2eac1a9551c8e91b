"""Loads one rank, and does its part of each step and each transfer."""

import asyncio
import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from pdserve_api.launch import WorkerLaunch
from pdserve_api.wire import Inbox, Region
from pdserve_worker.distributed.backends import connect_mesh
from pdserve_worker.distributed.mesh import ONE_RANK
from pdserve_worker.engine.load import Worker, load_worker
from pdserve_worker.ranks.adapters import change_adapters
from pdserve_worker.ranks.messages import (
    Close,
    Compute,
    DropAdapter,
    Finish,
    Launch,
    LoadAdapter,
    Open,
    Poison,
    Propose,
    Reply,
    Write,
)
from pdserve_worker.runner.copies import Download
from pdserve_worker.system.device import select_device, use_device, use_own_stream, wait_for
from pdserve_worker.system.heap import HeapTrimmer
from pdserve_worker.system.startup import end_phase
from pdserve_worker.transfer import load_transport, try_transport
from pdserve_worker.transfer.interface import Channel, TransferError, Transport
from pdserve_worker.transfer.plan import Route, plan_pieces, plan_routes


def load_rank(
    launch: WorkerLaunch, rank: int = 0, store: tuple[str, int] | None = None
) -> tuple[Worker, Transport | None]:
    """`store` is where the ranks meet, if there are several."""
    host, mesh, transport = launch.listener.host, ONE_RANK, None
    use_device(device := select_device(launch.device, rank % launch.ranks.per_node, launch.ranks_before))
    end_phase("device")
    if launch.role != "colocated":
        transport = load_transport(
            launch.transfer_backend, launch.transfer_protocol, host, launch.transfer_devices
        )
    end_phase("transport")
    if store is not None:
        mesh = connect_mesh(launch.ranks, rank, store=store, host=host, device=device)
    end_phase("ranks")
    worker = load_worker(launch, mesh)
    if transport is not None:
        try_transport(transport, worker.pool.memory)
    end_phase("transport")
    return worker, transport


@contextlib.contextmanager
def _failing(reply: Future[Reply]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reply.set_exception(error)


class RankExecutor:
    """Runs this process's engine on a thread of its own, and its transfer channels."""

    def __init__(self, worker: Worker, transport: Transport | None) -> None:
        self._worker = worker
        self._transport = transport
        self._device = worker.pool.memory.device
        self._channels: dict[int, asyncio.Future[Channel]] = {}
        self._routes: dict[int, list[Route]] = {}
        # Steps have their own thread, so that cancels and heartbeats never wait for one.
        self._engine_thread = ThreadPoolExecutor(1, "engine", use_own_stream, (self._device,))
        self._collector = ThreadPoolExecutor(1, "collector", use_device, (self._device,))
        self._trimmer = HeapTrimmer()
        use_device(self._device)

    def compute(self, command: Compute) -> asyncio.Future[Reply]:
        """Commands run in the order of these calls. Each is launched without waiting for the one before."""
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

        self._engine_thread.submit(launch)
        return asyncio.wrap_future(reply)

    async def execute(self, command: Open | Write | Close) -> Reply:
        try:
            match command:
                case Open():
                    return Reply(inbox=await self._open(command))
                case Write():
                    return Reply(bytes_written=await self._write(command))
                case Close(channel):
                    self._routes.pop(channel, None)
                    if channel in self._channels:
                        with contextlib.suppress(TransferError):  # it never opened
                            (await self._channels.pop(channel)).close()
                    return Reply()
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

    async def _open(self, command: Open) -> Inbox:
        assert self._transport is not None, "a colocated worker has no peers"
        pool, mesh = self._worker.pool, self._worker.mesh
        group = mesh.data.rank
        sender = sum(rank.group == group for rank in self._worker.ranks[: mesh.world.rank])
        # RDMA pins the whole cache, which may outlast a link's silence. A cancel leaves the rest to `Close`.
        opening = asyncio.ensure_future(asyncio.to_thread(self._transport.open, pool.memory))
        self._channels[command.channel] = opening
        channel = await asyncio.shield(opening)
        self._routes[command.channel] = plan_routes(self._worker.layouts_of(group), sender, command.receivers)
        pages, slots = (Region(state.memory.data_ptr(), state.units) for state in pool.states)
        return Inbox(endpoint=channel.endpoint, group=group, layout=pool.layout, pages=pages, slots=slots)

    async def _write(self, command: Write) -> int:
        """Returns or raises only when every write has ended."""
        channel, states = self._channels[command.channel].result(), self._worker.pool.states
        origins = [(state.memory.data_ptr(), state.unit_bytes) for state in states]

        def write(route: Route) -> int:
            use_device(self._device)
            pieces = plan_pieces(route, origins, command.sources, command.destinations)
            if pieces:
                channel.write(route.inbox.endpoint, pieces)
            return sum(piece.length for piece in pieces)

        routes = [route for route in self._routes[command.channel] if route.inbox.group == command.group]
        writes = [asyncio.ensure_future(asyncio.to_thread(write, route)) for route in routes]
        await asyncio.gather(*writes, return_exceptions=True)
        return sum(each.result() for each in writes)
