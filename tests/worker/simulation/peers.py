"""A link between decode and prefill, with a transfer engine beside it or with a pull.

As with the real engines, a write may land after it has failed, and after its sender has died. Only the
fence stops it. A pull's order may be read after prefill has given up, and its copy may take any time.
"""

from typing import NamedTuple

import torch

from pdserve_api import wire
from pdserve_api.link import LinkError
from pdserve_worker.serving.prefill import DecodePeer
from pdserve_worker.transfer.inlet import pulling_store
from pdserve_worker.transfer.interface import as_pieces
from tests.worker.simulation.clock import Pipe

_ANY_POOL, _ANY_PIECES = torch.zeros(16, dtype=torch.uint8), as_pieces([(0, 0, 16)])


class PeerLink:
    """Simulates the link and the writes between one decode and one prefill worker."""

    def __init__(self, world, decode, decodes_end):
        self.world, self.decode, self.prefill = world, decode, world.prefills[decodes_end.url]
        self.fenced = False
        self._decodes_end, self._prefills_end = decodes_end, None
        self._down, self._up = Pipe(world.clock, self._to_prefill), Pipe(world.clock, self._to_decode)
        self._writes = Pipe(world.clock, self._start_write)
        self._landing = Pipe(world.clock, lambda action: action())
        self._promised = {}  # by attempt: the lives of decode's units when it named them
        world.clock.later(self._open)

    def cut(self):
        """Each end finds out in its own time."""
        if not self._up.is_cut:
            self._up.is_cut = self._down.is_cut = True
            self.world.clock.later(self._decode_gives_up)
            self.world.clock.later(self._prefill_gives_up)

    def fence(self):
        self.fenced = True

    def _open(self):
        if not self.prefill.alive:
            self.cut()
        if self._up.is_cut or not self.decode.alive:
            return
        inboxes = [
            wire.Inbox(
                endpoint="",
                group=group,
                layout=self.decode.pool.layout,
                pages=wire.Region(0, memory.allocator.total),
                slots=wire.Region(0, len(memory.slots)),
            )
            for group, memory in enumerate(self.decode.memories)
        ]
        self._prefills_end = DecodePeer(inboxes, self._up.send, self._writes.send)
        self.prefill.service.join(self._prefills_end)
        self._decodes_end.opened(self._from_decode)

    def _from_decode(self, message):
        if isinstance(message, wire.Fill):
            self._promised[message.attempt] = self.decode.memories[message.group].lives(
                message.pages, message.slot
            )
            self.world.counts["pages not sent"] += message.held
        self._down.send(message)

    def _to_prefill(self, message):
        self.prefill.service.handle(self._prefills_end, message)

    def _to_decode(self, message):
        try:
            self._decodes_end.handle(message)
        except LinkError as error:
            if "bytes" not in str(error) or not self.world.counts["short writes"]:
                raise
            self.cut()
            self._decode_gives_up()

    def _decode_gives_up(self):
        if self.decode.alive and not self._decodes_end.ended:
            self.fence()
            self._decodes_end.end("lost")

    def _prefill_gives_up(self):
        if self.prefill.alive and self._prefills_end:
            self.prefill.service.lose(self._prefills_end)

    def _start_write(self, write):
        service, clock = self.prefill.service, self.world.clock
        if not self.prefill.alive:
            return
        if self._prefills_end.lost:
            service.write_ended(write)
            return
        fill, command = service._jobs[write.sequence].fill, service.command(write, 0)
        luck = clock.rng.random() / self.world.write_faults
        if luck < 1:
            self.world.counts["failed writes"] += 1
            clock.at(clock.now + 10 * clock.rng.random(), self._land, fill, command, write.sequence.group)
            self._landing.send(lambda: self._end_write(write, None))
            return
        if luck < 1.5 and command.sources[0]:
            self.world.counts["short writes"] += 1
            del command.sources[0][0], command.destinations[0][0]
        self._landing.send(lambda: self._end_write(write, self._land(fill, command, write.sequence.group)))

    def _land(self, fill, command, group):
        """Returns the bytes that it wrote, or None if it failed."""
        if self.fenced or not self.decode.alive:
            self.world.counts["writes fenced off"] += self.fenced
            return None
        self.world.counts["writes after the link's end"] += self._up.is_cut
        source, target = self.prefill.memories[group], self.decode.memories[fill.group]
        assert target.lives(fill.pages, fill.slot) == self._promised[fill.attempt], "written after release"
        target.check_writable(fill.request.id, command.destinations[0], fill.slot)
        for ours, theirs in zip(command.sources[0], command.destinations[0], strict=True):
            target.rows[target.page(theirs)] = source.rows[source.page(ours)]
        for ours, theirs in zip(command.sources[1], command.destinations[1], strict=True):
            target.slots[theirs] = source.slots[ours]
        layout = self.decode.pool.layout
        return len(command.sources[0]) * layout.page_bytes + len(command.sources[1]) * layout.slot_bytes

    def _end_write(self, write, written):
        if self.prefill.alive:
            if written is None:
                self._prefill_gives_up()
                self.cut()
            self.prefill.service.write_ended(write, written or 0)


class _Order(NamedTuple):
    write: object
    fill: wire.Fill
    command: object
    lives: tuple  # of prefill's units when it gave the order


class PullLink(PeerLink):
    """Simulates a link on which decode copies from prefill's memory.

    The real `pulling_store` takes each order, with this object as both its connection and its source.
    """

    size = _ANY_POOL.nbytes

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._store = pulling_store(_ANY_POOL, {0: self})
        self._orders = Pipe(self.world.clock, self._take)  # a socket's bytes outlive their sender
        self._unanswered, self._taken, self.copies = [], None, 0
        self._has_hung_up = self._is_closing = False

    def is_abandoned(self):
        return self._has_hung_up or not self.prefill.alive

    def read(self, pieces, copier):
        assert self._lives(self._taken.write, self._taken.command) == self._taken.lives, (
            "freed pages are read"
        )
        self.copies += 1
        clock = self.world.clock
        clock.later(self._end_copy, self._taken)
        if clock.rng.random() < self.world.write_faults:  # chance alone seldom kills it in mid-copy
            for place in (url for url, node in self.world.prefills.items() if node is self.prefill):
                clock.at(clock.now, self.world.kill, place)

    def may_close(self):
        return not self.copies

    def _lives(self, write, command):
        return self.prefill.memories[write.sequence.group].lives(command.sources[0], write.sequence.slot)

    def _start_write(self, write):
        if not self.prefill.alive or self._prefills_end.lost:
            super()._start_write(write)
            return
        service, clock = self.prefill.service, self.world.clock
        command = service.command(write, 0)
        order = _Order(write, service._jobs[write.sequence].fill, command, self._lives(write, command))
        self._unanswered.append(order)
        self._orders.send(order)
        if clock.rng.random() < 3 * self.world.write_faults:
            clock.later(self._answer, order, None)  # prefill loses patience

    def _take(self, order):
        self._taken = order
        try:
            if self._is_closing or not self.decode.alive:
                raise ConnectionError
            self._store(self, 0, _ANY_PIECES)
        except ConnectionError:
            self.world.counts["orders withdrawn"] += self.is_abandoned()
            self.world.clock.later(self._answer, order, None)

    def _end_copy(self, order):
        """If its source was freed meanwhile, decode must never use what it read."""
        self.copies -= 1
        self.world.counts["pulls"] += 1
        self.world.counts["pulls from a dead worker"] += not self.prefill.alive
        self.world.counts["pulls that outlast their order"] += order not in self._unanswered
        self.fenced = False  # nothing stops a copy that has begun
        written = self._land(order.fill, order.command, order.write.sequence.group)
        self.world.clock.later(self._answer, order, written)
        if self._is_closing:
            self._decode_gives_up()

    def _answer(self, order, written):
        if order in self._unanswered:
            self._unanswered.remove(order)
            self._has_hung_up |= written is None
            self._end_write(order.write, written)

    def _decode_gives_up(self):
        self._is_closing = True
        if self.may_close():
            super()._decode_gives_up()
