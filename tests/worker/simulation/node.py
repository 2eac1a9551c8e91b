"""A worker with the real services, schedulers and allocators, around an engine that only checks memory.

A row holds a hash of the salt and the tokens that it depends on, and so does a slot. Freed memory is wiped.
As on a GPU, a step may be launched before the last has run, and is committed some time after it has.
"""

import dataclasses
import functools
from collections import deque
from types import SimpleNamespace

import torch

from pdserve_api import wire
from pdserve_api.layout import Component, StateLayout
from pdserve_api.page_keys import digest_of
from pdserve_worker.cache.allocator import PageAllocator
from pdserve_worker.cache.host_tier import HostTier
from pdserve_worker.cache.inventory import Inventory
from pdserve_worker.cache.pool import Pool
from pdserve_worker.cache.prefixes import Caching
from pdserve_worker.cache.sizing import PoolSize
from pdserve_worker.engine.batch_limits import BatchLimits
from pdserve_worker.engine.worker import RankLayout, Worker
from pdserve_worker.sequence import Decoded, Limits, StepResult
from pdserve_worker.serving.decode import DecodeService
from pdserve_worker.serving.fillers import LocalFiller
from pdserve_worker.serving.metrics import Metrics
from pdserve_worker.serving.prefill import PrefillService
from pdserve_worker.serving.remote_filler import RemoteFiller
from pdserve_worker.speculation.speculator import Speculator
from tests.worker.simulation.clock import Pipe
from tests.worker.simulation.tier import HostMemory

MOST_TOKENS = 24
VOCABULARY = 8
_METRICS = Metrics(3)
_NO_FIELDS = dict.fromkeys(field.name for field in dataclasses.fields(Worker))
_LOGPROBS = wire.Logprobs(0.0, [], [])


@functools.cache
def pool_for(page_tokens, has_slots):
    parts = [Component(name="keys", layer=0, width=4, row_format="float32")]
    parts += [Component(name="ring", layer=0, width=4, row_format="float32", kind="ring")] * has_slots
    return Pool(StateLayout(page_size=page_tokens, components=tuple(parts)), 1, torch.device("cpu"))


class Memory:
    """Simulates one DP group's cache. A page's or slot's `life` counts how often it has been freed."""

    def __init__(self, allocator, slots):
        self.allocator, self.size = allocator, allocator.page_tokens
        self.rows, self.slots = [None] * (allocator.total * self.size), [None] * slots
        self.page_lives, self.slot_lives = [0] * allocator.total, [0] * slots
        allocator.on_free = self._wipe

    def page(self, page):
        return slice(page * self.size, (page + 1) * self.size)

    def lives(self, pages, slot):
        return [self.page_lives[page] for page in pages], self.slot_lives[slot]

    def check_writable(self, request_id, pages, slot):
        for sequence in self.allocator.leases:
            if sequence.slot == slot or not set(pages).isdisjoint(sequence.pages):
                assert sequence.request.id == request_id, "a shared page or slot is written"
        assert self.allocator._pages._keys.keys().isdisjoint(pages), "a cached page is written"
        assert slot not in self.allocator.slots._keys, "a snapshot is written"

    def check_empty(self):
        for blocks, total in (
            (self.allocator._pages, self.allocator.total),
            (self.allocator.slots, len(self.slots)),
        ):
            assert sorted([*blocks._free, *blocks._untouched, *blocks._idle]) == list(range(total)), "leaked"
            assert len(blocks._idle) == blocks.cached <= blocks._max_idle

    def _wipe(self, pages, slots):
        for page in pages:
            self.rows[self.page(page)] = [None] * self.size
            self.page_lives[page] += 1
        for slot in slots:
            self.slots[slot] = None
            self.slot_lives[slot] += 1


class Node:
    """Simulates one worker process."""

    def __init__(self, world, role):
        rng = world.clock.rng
        self.world, self.role, self.alive = world, role, True
        self.pool = pool_for(world.page_tokens, world.has_slots)
        pages, slots = (
            self.pool.layout.pages_for(MOST_TOKENS + rng.choice([0, 0, 8, 40])),
            rng.choice([1, 2, 3, 6]),
        )
        snapshots = rng.choice([1, slots]) if world.has_slots and role != "decode" else 0
        caching = Caching(rng.choice([2, pages, pages, pages]), snapshots, world.looks_ahead)
        caching = caching if rng.random() < 0.9 else Caching()
        has_tier = caching.pages and role != "decode" and rng.random() < 0.5
        size = PoolSize(rng.choice([1, 4, 16, 64]), rng.choice([1, 8]) * bool(snapshots))
        self.inventory, allocators = Inventory(), []
        for _ in range(rng.choice([1, 1, 2])):
            tier = HostTier(size, world.page_tokens, (3, 1), self.inventory) if has_tier else None
            allocators.append(PageAllocator(pages, world.page_tokens, slots, caching, self.inventory, tier))
        self.memories = [Memory(allocator, slots) for allocator in allocators]
        self._hosts = [HostMemory(self, memory) for memory in self.memories if has_tier]
        self.limits = Limits(MOST_TOKENS, rng.choice([3, 5, 8, 32]), slots, rng.choice([0, 3]))
        info = SimpleNamespace(
            role=role,
            vocab_size=VOCABULARY,
            compatibility=SimpleNamespace(model=world.model),
            image_processor=None,
        )
        ranks = [RankLayout(group, self.pool.layout) for group in range(len(allocators))]
        parts = {"info": info, "pool": self.pool, "allocators": allocators, "ranks": ranks}
        chunk_tokens, turn_tokens = self.limits.chunk_tokens, MOST_TOKENS // (1 + pages % 4)
        parts["limits"] = BatchLimits(chunk_tokens, chunk_tokens // 2, slots, turn_tokens)
        self.service = self._service(Worker(**_NO_FIELDS | parts | {"engine": self}))
        self._speculator = Speculator(self.limits.lookahead, self.limits, has_model=True)
        self._depth = rng.choice([1, 2, 2, 4] if role == "prefill" else [1, 2, 2])
        self._in_flight, self._is_asleep = 0, True
        self._lengths = {}  # the device's table, by group and slot
        self._steps, self._results = Pipe(world.clock, self._arrive), Pipe(world.clock, self._commit)
        self._arrived = deque()

    def wake(self):
        """As in `StepLoop`, a loop that found no work sleeps until this is called."""
        if self._is_asleep:
            self._is_asleep = False
            self.world.clock.later(self._launch)

    def check_idle(self):
        assert (self.service.scheduler.running, self.service.scheduler.waiting) == (0, 0), "stuck"
        for memory in self.memories + self._hosts:
            memory.check_empty()
        pools = [each.allocator._pages for each in self.memories] + [each._tier.pages for each in self._hosts]
        held = {digest_of(key) for pool in pools for key in pool._blocks}
        assert set(self.inventory.whole().pages.held) == held, "routers would be told wrong"

    def run_steps(self):
        while self._arrived and all(host.has_ended(moves) for host, moves in self._arrived[0][0]):
            self._run_step(self._arrived.popleft()[1])

    def _service(self, worker):
        if self.role == "prefill":
            return PrefillService(worker, _METRICS, self.wake)
        if self.role == "colocated":
            return DecodeService(worker, _METRICS, self.wake, lambda own: LocalFiller(own, worker, _METRICS))
        dial = functools.partial(self.world.dial, self)
        return DecodeService(
            worker, _METRICS, self.wake, lambda own: RemoteFiller(own, worker, _METRICS, dial)
        )

    def _launch(self):
        self._is_asleep = True
        while self.alive and self._in_flight < self._depth and (step := self.service.begin_step()):
            self.world.counts["steps launched ahead"] += any(each.steps > 1 for each in step.decoding)
            self._in_flight += 1
            drafts = self._speculator.begin(step.decoding, 1).most
            known = {each: len(each.tokens) for each in step.decoding if each.steps == 1}
            sequences = step.decoding + [chunk.sequence for chunk in step.chunks]
            lives = {each: self._lives(each, len(each.pages)) for each in sequences}
            awaited = [
                (host, moves)
                for group, host in enumerate(self._hosts)
                if (moves := host._tier.moves_before(step.of_group(group)))
            ]
            self.world.counts["steps that waited"] += bool(awaited)
            self._steps.send((awaited, (step, drafts, known, lives)))

    def _arrive(self, step):
        self._arrived.append(step)
        self.run_steps()

    def _run_step(self, work):
        """The device knows only the pages that a sequence had at the launch."""
        if not self.alive:
            return
        step, drafts, known, lives = work
        for each, was in lives.items():
            assert each.pages and self._lives(each, len(was[0])) == was, "released during a step"
        self._lengths |= {(each.group, each.slot): length for each, length in known.items()}
        self._copy(step.restores)
        decoded = [self._decode(each, drafts.get(each, 0), len(lives[each][0])) for each in step.decoding]
        result = StepResult(decoded, list(map(self._prefill, step.chunks)))
        self._copy(step.saves)
        self.world.counts["restores"] += len(step.restores)
        self._results.send((step, result))

    def _commit(self, work):
        if self.alive:
            self._in_flight -= 1
            self.service.commit(*work)
            self._launch()

    def _lives(self, sequence, pages):
        return self.memories[sequence.group].lives(sequence.pages[:pages], sequence.slot)

    def _copy(self, copies):
        for group, source, target in copies:
            self.memories[group].slots[target] = self.memories[group].slots[source]

    def _prefill(self, chunk):
        sequence, start, stop = chunk
        client = self._compute(sequence, start, stop, stop)
        if sequence.scores_prompt:
            assert start <= len(sequence.prompt_logprobs), "rows were skipped"
            sequence.prompt_logprobs[start:] = [_LOGPROBS] * len(sequence.tokens[start + 1 : stop + 1])
        return client.sample(stop) if chunk.is_last and not sequence.emitted else None

    def _decode(self, sequence, proposed, pages):
        """A step that was launched ahead may run past the request's end, where it samples junk."""
        start = self._lengths[place := (sequence.group, sequence.slot)] - 1
        kept = start + 1 + self.world.clock.rng.randint(0, proposed)
        stop = start + 1 + self.limits.lookahead * bool(proposed)
        assert stop <= min(MOST_TOKENS, pages * self.world.page_tokens), "a row has no page"
        client, self._lengths[place] = self._compute(sequence, start, kept, stop), kept + 1
        return Decoded([client.sample(position + 1) for position in range(start, kept)], proposed)

    def _compute(self, sequence, start, kept, stop):
        """Reads all before `start`, and writes up to `stop`. What lies past `kept` is junk."""
        client, memory = self.world.clients[sequence.request.id], self.memories[sequence.group]
        size, pages, rows = memory.size, sequence.pages, memory.rows
        assert sequence.tokens == client.tokens[: len(sequence.tokens)]
        found = [rows[pages[at // size] * size + at % size] for at in range(start)]
        assert found == client.states[:start], "a wrong row is read"
        if self.world.has_slots and start:
            assert memory.slots[sequence.slot] == client.states[start - 1], "a wrong slot is read"
        memory.check_writable(client.request.id, pages[start // size : (stop - 1) // size + 1], sequence.slot)
        for at in range(start, stop):
            rows[pages[at // size] * size + at % size] = client.states[at] if at < kept else "junk"
        memory.slots[sequence.slot] = client.states[kept - 1]
        return client
