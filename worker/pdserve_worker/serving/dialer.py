"""Connects a decode worker to prefill workers."""

import logging
import time
from dataclasses import dataclass

import aiohttp

from pdserve_api import wire
from pdserve_api.identity import differences
from pdserve_api.keys import Keys
from pdserve_api.link import Link, LinkError, connect
from pdserve_worker.ranks.rank_group import RankGroup
from pdserve_worker.serving.metrics import Metrics
from pdserve_worker.serving.remote_filler import PrefillPeer
from pdserve_worker.system.tasks import Spawn
from pdserve_worker.transfer.interface import TransferError
from pdserve_worker.transfer.protocol import modes_of

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dialer:
    """Opens and runs the link of each `PrefillPeer`."""

    info: wire.WorkerInfo
    metrics: Metrics
    session: aiohttp.ClientSession
    secret: Keys
    rank_group: RankGroup
    spawn: Spawn  # if the task fails, the worker exits

    def dial(self, peer: PrefillPeer) -> None:
        self.spawn(self._run(peer))

    async def _run(self, peer: PrefillPeer) -> None:
        try:
            async with connect(
                self.session, peer.url + wire.PEER_LINK_PATH, self.secret, wire.ToDecode
            ) as link:
                try:
                    await self._handshake(link)
                    await self._receive_fills(link, peer)
                except (LinkError, TransferError) as error:
                    _end(peer, error)  # at once: closing a link to a frozen peer takes a while
        except LinkError as error:
            _end(peer, error)

    async def _handshake(self, link: Link[wire.ToDecode]) -> None:
        link.send(wire.PeerHello(self.info))
        match await link.receive():
            case wire.PeerHello(info):
                found = differences(info.compatibility, self.info.compatibility)
            case wire.Refused(named):
                found = named or ["it gave no reason"]
            case _:
                raise LinkError("it skipped the handshake")
        self.metrics.handshakes.labels("refused" if found else "accepted").inc()
        if found:
            raise LinkError(f"it is not compatible: {'; '.join(found)}")

    async def _receive_fills(self, link: Link[wire.ToDecode], peer: PrefillPeer) -> None:
        senders, started = (await link.expect(wire.Outboxes)).outboxes, time.monotonic()
        # Its end is the fence that makes it safe to free the pages of unfinished fills.
        async with self.rank_group.inlet(senders) as inboxes:
            link.send(wire.OpenInbox(inboxes))
            await link.expect(wire.Connected)
            modes = " and ".join(sorted(modes_of(inboxes)))
            _log.info(
                "linked to %s in %.2f s; the handoff is: %s", peer.url, time.monotonic() - started, modes
            )
            link.start_heartbeats(peer.heartbeat)
            peer.opened(lambda message: self.rank_group.after_poisoning(lambda: link.send(message)))
            while True:
                peer.handle(await link.receive())


def _end(peer: PrefillPeer, error: Exception) -> None:
    detail = f"prefill worker {peer.url}: {error}"
    _log.log(logging.WARNING if peer.is_busy else logging.INFO, "%s", detail)
    peer.end(detail)
