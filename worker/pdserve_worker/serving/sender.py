"""Sends KV: it serves a prefill worker's links from decode workers, and writes into their memory."""

import asyncio
import logging
import time
from dataclasses import dataclass

from pdserve_api import wire
from pdserve_api.identity import differences
from pdserve_api.link import Link, LinkError
from pdserve_worker.ranks.rank_group import RankGroup
from pdserve_worker.scheduling.prefill import Write
from pdserve_worker.serving.metrics import Metrics
from pdserve_worker.serving.prefill import DecodePeer, PrefillService
from pdserve_worker.transfer.interface import TransferError
from pdserve_worker.transfer.protocol import modes_of

_log = logging.getLogger(__name__)

_Writes = asyncio.Queue[Write | None]  # None follows the last


@dataclass(frozen=True)
class Sender:
    """Runs one link for each decode worker, and that link's writes in order."""

    info: wire.WorkerInfo
    metrics: Metrics
    service: PrefillService
    rank_group: RankGroup

    async def serve_peer(self, link: Link[wire.ToPrefill]) -> None:
        """Returns or raises when the link should close."""
        writes = _Writes()
        peer = DecodePeer(await self._handshake(link), link.send, writes.put_nowait)
        peer.is_staged = "staged" in modes_of(peer.inboxes)
        async with self.rank_group.outlet(peer.inboxes) as channel:
            link.send(wire.Connected())
            self.service.join(peer)
            writer = asyncio.create_task(self._write_pages(peer, writes, channel))
            try:
                link.start_heartbeats()
                while not peer.lost:
                    self.service.handle(peer, await link.receive())
            finally:
                self.service.lose(peer)
                writes.put_nowait(None)
                await writer

    async def _handshake(self, link: Link[wire.ToPrefill]) -> list[wire.Inbox]:
        if not isinstance(hello := await link.receive(), wire.PeerHello):
            raise LinkError("it skipped the handshake")
        found = differences(self.info.compatibility, hello.info.compatibility)
        self.metrics.handshakes.labels("refused" if found else "accepted").inc()
        if found:
            link.send(wire.Refused(found))
            raise LinkError(f"it is not compatible: {'; '.join(found)}")
        link.send(wire.PeerHello(self.info))
        link.send(wire.Outboxes(await self.rank_group.outboxes()))
        return (await link.expect(wire.OpenInbox)).inboxes

    async def _write_pages(self, peer: DecodePeer, writes: _Writes, channel: int) -> None:
        """Runs beside the steps, so that one chunk travels while the next is computed."""
        while write := await writes.get():
            written, started = 0, time.monotonic()
            try:
                if not peer.lost:
                    written = await self.rank_group.write(
                        self.service.command(write, channel), write.sequence.group
                    )
            except Exception as error:  # whatever it is, decode must not be left waiting
                _log.warning("%s", error, exc_info=not isinstance(error, TransferError))
                self.service.lose(peer)
            self.service.write_ended(write, written, time.monotonic() - started)
