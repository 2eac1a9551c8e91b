"""The ranks' side of a host tier. Each direction copies in its own time, and reports some time later."""

from collections import deque

from pdserve_worker.cache.moves import PAGES, opposite
from tests.worker.simulation.clock import Pipe


class HostMemory:
    """Simulates one DP group's tier. As on a rank, a move waits only for the one that it names."""

    def __init__(self, node, memory):
        self.copied = {"store": 0, "load": 0}
        self._node, self._memory, self._tier = node, memory, memory.allocator.tier
        self._blocks = {}
        self._arrived = {direction: deque() for direction in self.copied}
        clock = node.world.clock
        commands = {direction: Pipe(clock, self._arrive) for direction in self.copied}
        self._reports = {direction: Pipe(clock, self._report) for direction in self.copied}
        self._tier.moves.send = lambda move: commands[move.direction].send(move)

    def has_ended(self, moves):
        return self.copied["store"] >= moves.store and self.copied["load"] >= moves.load

    def check_empty(self):
        assert self._tier.moves.is_quiet, "a move is stuck"
        for blocks in (self._tier.pages, self._tier.snapshots):
            assert blocks.available == blocks.total, "leaked"

    def _arrive(self, move):
        self._arrived[move.direction].append(move)
        while ready := [queue for queue in self._arrived.values() if queue and self.may_start(queue[0])]:
            self._copy(ready[0].popleft())
        self._node.run_steps()

    def may_start(self, move):
        return move.after <= self.copied[opposite(move.direction)]

    def _copy(self, move):
        memory, is_paged = self._memory, move.state == PAGES
        for unit, block in zip(move.units, move.blocks, strict=True):
            cells, place = (memory.rows, memory.page(unit)) if is_paged else (memory.slots, unit)
            if move.direction == "load":
                cells[place] = self._blocks.get((move.state, block), [None] * memory.size)
                continue
            self._blocks[move.state, block] = cells[place]
            if move.frees:
                cells[place] = [None] * memory.size if is_paged else None
        counts = self._node.world.counts
        counts[f"{'page' if is_paged else 'snapshot'} {move.direction}s"] += 1
        counts["stores ahead"] += move.direction == "store" and not move.frees
        counts["moves that waited"] += move.after > 0
        self.copied[move.direction] = move.number
        self._reports[move.direction].send(move)

    def _report(self, move):
        self._tier.moves.end(move)
        if move.direction == "load":
            self._node.wake()
