"""Does one rank's part of each link's transfers, on threads."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from pdserve_api.wire import Inbox, Region
from pdserve_worker.engine.worker import Worker
from pdserve_worker.ranks.messages import (
    Close,
    Describe,
    OpenInlet,
    OpenOutlet,
    Reply,
    Transfer,
    Write,
)
from pdserve_worker.system.device import use_device
from pdserve_worker.transfer.handoff import Handoff
from pdserve_worker.transfer.inlet import Inlet
from pdserve_worker.transfer.interface import TransferError, bytes_in
from pdserve_worker.transfer.outlet import Outlet
from pdserve_worker.transfer.plan import Route, plan_pieces, plan_routes


@dataclass
class _Channel:
    """Its thread runs its commands in order. So a frozen peer holds up no other, and `Close` comes last."""

    thread: ThreadPoolExecutor
    end: Inlet | Outlet | None = None
    routes: list[Route] = field(default_factory=list)


class Channels:
    """Keeps one rank's end of each link."""

    def __init__(self, worker: Worker, handoff: Handoff) -> None:
        self._worker = worker
        self._handoff = handoff
        self._channels: dict[int, _Channel] = {}
        pool = worker.pool
        self._origins = [(0, pool.paged.unit_bytes), (pool.paged.memory.nbytes, pool.requests.unit_bytes)]

    async def execute(self, command: Transfer) -> Reply:
        if isinstance(command, Describe):
            return Reply(outbox=await asyncio.to_thread(self._handoff.outbox))
        if isinstance(command, OpenInlet | OpenOutlet):
            thread = ThreadPoolExecutor(1, "kv link", use_device, (self._worker.pool.memory.device,))
            self._channels[command.channel] = _Channel(thread)
        channel = self._channels[command.channel]
        done = channel.thread.submit(self._run, command, channel)
        if isinstance(command, Close):
            self._channels.pop(command.channel).thread.shutdown(wait=False)
        return await asyncio.shield(asyncio.wrap_future(done))

    def _run(self, command: Transfer, channel: _Channel) -> Reply:
        try:
            match command, channel.end:
                case OpenInlet() as opening, _:
                    return Reply(inbox=self._open_inlet(opening, channel))
                case OpenOutlet() as opening, _:
                    self._open_outlet(opening, channel)
                case Write() as write, Outlet() as outlet:
                    return Reply(bytes_written=self._write(write, outlet, channel.routes))
                case Close(), Inlet() | Outlet() as end:
                    end.close()
        except OSError as error:
            raise TransferError(str(error)) from None
        return Reply()

    def _open_inlet(self, command: OpenInlet, channel: _Channel) -> Inbox:
        pool, group = self._worker.pool, self._worker.mesh.data.rank
        channel.end = inlet = self._handoff.inlet(command.senders)
        pages, slots = (
            Region(offset, state.units) for (offset, _), state in zip(self._origins, pool.states, strict=True)
        )
        return Inbox(
            endpoint=inlet.entrance.encode(), group=group, layout=pool.layout, pages=pages, slots=slots
        )

    def _open_outlet(self, command: OpenOutlet, channel: _Channel) -> None:
        mesh = self._worker.mesh
        sender = sum(rank.group == mesh.data.rank for rank in self._worker.ranks[: mesh.world.rank])
        channel.routes = plan_routes(self._worker.layouts_of(mesh.data.rank), sender, command.receivers)
        channel.end = self._handoff.outlet(
            mesh.world.rank, [route.inbox.endpoint for route in channel.routes]
        )

    def _write(self, command: Write, outlet: Outlet, routes: list[Route]) -> int:
        orders = [
            (index, plan_pieces(route, self._origins, command.sources, command.destinations))
            for index, route in enumerate(routes)
            if route.inbox.group == command.group
        ]
        outlet.write(orders)
        return sum(bytes_in(pieces) for _, pieces in orders)
