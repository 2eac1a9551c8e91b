"""Opens one rank's end of each link: by a pull if it can, and else through the named backend."""

import contextlib
import logging
import os
from collections.abc import Sequence

import msgspec
import torch
from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_api.layout import StateLayout
from pdserve_api.wire import Outbox
from pdserve_worker.transfer.copies import ALIGNMENT, Copier
from pdserve_worker.transfer.inlet import Inlet, OrderServer, pulling_store, staged_store
from pdserve_worker.transfer.interface import TransferError, Transport, as_pieces
from pdserve_worker.transfer.outlet import Outlet
from pdserve_worker.transfer.peer_pool import PeerPool, PoolHandle, export_pool, open_pool
from pdserve_worker.transfer.plan import share_a_head
from pdserve_worker.transfer.protocol import Entrance
from pdserve_worker.transfer.staging import (
    MOST_LANES,
    MOST_STREAMS,
    SLOT_BYTES,
    STREAMS_PER_LANE,
    Stager,
    host_bytes,
)

HANDOFF_VARIABLE = "PDSERVE_HANDOFF"
_CHOICES = ("auto", "backend", "pull")
_CORES_PER_LANE = 3
_MOST_MOONCAKE_LANES = 4  # with five, arrivals slow decode's steps by over a tenth
_DIRECT_TRIALS = 3  # each registers the whole cache again, and a driver may run out of room for that
_log = logging.getLogger(__name__)


def handoff_choice() -> str:
    if (choice := os.environ.get(HANDOFF_VARIABLE) or "auto") not in _CHOICES:
        raise UserError(f"{HANDOFF_VARIABLE} is {choice!r}, but must be one of {', '.join(_CHOICES)}")
    return choice


def lanes_for(cores: int, backend: str) -> int:
    most = _MOST_MOONCAKE_LANES if backend == "mooncake" else MOST_LANES
    return min(most, max(1, cores // _CORES_PER_LANE))


class Handoff:
    """Holds what all of a rank's links share. Its calls block, and may come from any thread."""

    def __init__(
        self, transport: Transport, pool: Tensor, layout: StateLayout, lanes: int, choice: str
    ) -> None:
        self.transport = transport
        self._pool, self._layout, self._lanes, self._choice = pool, layout, lanes, choice
        self._may_pull = choice == "pull" or (choice == "auto" and pool.is_cuda)
        self._stager = Stager(pool, 0 if transport.is_direct else lanes * STREAMS_PER_LANE)

    def check(self) -> None:
        """Makes a host on which no link can open fail at start-up, and not at the first request."""
        exposed = [self._pool] * _DIRECT_TRIALS if self.transport.is_direct else [host_bytes(SLOT_BYTES)]
        try:
            with contextlib.ExitStack() as stack:
                for memory in exposed:
                    stack.callback(self.transport.open(memory).close)
        except (TransferError, OSError) as error:
            raise UserError(f"the transfer engine cannot start: {error}") from None
        if self._pool.is_cuda:  # compiles the kernel
            torch.cuda.synchronize(self._pool.device)
            Copier(self._pool).pull(self._pool, as_pieces([(0, 0, ALIGNMENT)]))

    def outbox(self) -> Outbox:
        """Describes a prefill rank to the decode ranks that might pull from it."""
        try:
            handle = msgspec.msgpack.encode(export_pool(self._pool)) if self._may_pull else None
        except (TransferError, OSError) as error:  # as with torch's `expandable_segments`
            _log.warning("decode workers on this machine cannot map the cache: %s", error)
            handle = None
        return Outbox(self._layout, handle)

    def outlet(self, rank: int, endpoints: Sequence[str]) -> Outlet:
        receivers = [Entrance.decode(each) for each in endpoints]
        return Outlet(self.transport, self._pool, rank, receivers, self._stager, self._lanes)

    def inlet(self, senders: Sequence[Outbox]) -> Inlet:
        """`senders` has every rank of the prefill worker."""
        if self._may_pull:
            try:
                return self._pulling(senders)
            except (TransferError, OSError) as error:
                if self._choice == "pull":
                    raise TransferError(f"its cache cannot be mapped: {error}") from None
                _log.info("a prefill worker's cache cannot be mapped: %s", error)
        with contextlib.ExitStack() as stack:
            if self.transport.is_direct:
                stack.callback((channel := self.transport.open(self._pool)).close)
                return Inlet("direct", stack.pop_all(), None, [channel], self._pool)
            slots, channels = host_bytes(len(senders) * MOST_STREAMS * SLOT_BYTES).view(-1, SLOT_BYTES), []
            for _ in range(self._lanes):
                channels.append(self.transport.open(slots))
                stack.callback(channels[-1].close)
            server = OrderServer(self.transport.host, staged_store(self._pool, self._stager, slots), channels)
            stack.callback(server.close)
            return Inlet("staged", stack.pop_all(), server, channels, slots)

    def _pulling(self, senders: Sequence[Outbox]) -> Inlet:
        with contextlib.ExitStack() as stack:
            sources: dict[int, PeerPool] = {}
            for rank, (layout, handle) in enumerate(map(msgspec.structs.astuple, senders)):
                if handle is None:
                    raise TransferError("it does not offer that")
                if share_a_head(layout, self._layout):
                    sources[rank] = open_pool(msgspec.msgpack.decode(handle, type=PoolHandle), self._pool)
                    stack.callback(sources[rank].close)
            server = OrderServer(self.transport.host, pulling_store(self._pool, sources))
            stack.callback(server.close)
            return Inlet("pull", stack.pop_all(), server)
