"""Pairs the linked workers that are compatible, and chooses a pair for each request."""

import asyncio
import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from pdserve_api.identity import ModelIdentity, differences
from pdserve_api.page_keys import KeyScheme
from pdserve_router.fleet.adapters import Adapters
from pdserve_router.fleet.context import EncodedContext
from pdserve_router.fleet.images import HeldImages
from pdserve_router.fleet.names import ServedNames
from pdserve_router.fleet.prefixes import Held
from pdserve_router.fleet.revisions import Revisions
from pdserve_router.fleet.worker import Worker
from pdserve_router.shared import Shared

# Costs are in tokens to prefill. These two are estimates, for a model of any size.
_REQUEST_COST = 256  # of sharing a decode worker with one more request
_TOKENS_SENT_PER_COMPUTED = 16

logger = logging.getLogger(__name__)


class Load(NamedTuple):
    """The deployment's load, as this router's gauges report it."""

    waiting: int  # this router's requests that a worker has, but without a token yet
    running: int
    kv_usage: float  # the mean over decode workers


class Pair(NamedTuple):
    """A decode worker and a prefill worker that can serve a request together."""

    decode: Worker
    prefill: Worker | None  # None when `decode` is colocated

    @property
    def workers(self) -> list[Worker]:
        return [worker for worker in self if worker is not None]

    @property
    def model(self) -> ModelIdentity:
        return self.decode.info.compatibility.model

    @property
    def revision(self) -> str:
        return self.decode.info.revision

    @property
    def max_length(self) -> int:
        return min(worker.max_length for worker in self.workers)

    @property
    def is_ready(self) -> bool:
        return all(worker.state == "ready" for worker in self.workers)

    @property
    def prefiller(self) -> Worker:
        return self.prefill or self.decode

    def has_adapter(self, fingerprint: str) -> bool:
        return not fingerprint or all(fingerprint in worker.adapters for worker in self.workers)

    def cost(self, cached: dict[Worker, int]) -> int:
        """The pair's load, less the work that its caches save. `cached` has each worker's tokens."""
        unsent = cached[self.decode] // _TOKENS_SENT_PER_COMPUTED if self.prefill else 0
        return (
            _REQUEST_COST * self.decode.running
            + self.prefiller.prefill_tokens.total
            - cached[self.prefiller]
            - unsent
        )


class _Sent(NamedTuple):
    url: str
    digests: list[int]


class _Served(NamedTuple):
    ready: list[Pair]
    resuming: list[Pair]
    max_lengths: dict[str, int]  # by revision


class Fleet:
    """Holds the linked workers and their pairs, and balances requests over them."""

    def __init__(self, names: ServedNames, shared: Shared) -> None:
        self.shared = shared
        self.names = names
        self.revisions = Revisions(shared, self.announce_change)
        self.unproven_pairs: list[Pair] = []  # ready, but their revision has yet to answer a probe
        self.workers: dict[str, Worker] = {}  # by URL
        self.adapters = Adapters(self.workers)
        self.longest_request = 0  # in tokens, on any worker so far
        self.takes_images = False  # the same
        self.images = HeldImages()
        self.pairs: list[Pair] = []  # compatible, in any state
        self._by_model: dict[ModelIdentity, _Served] = {}  # as of the last change, since pairs are many
        self._ready: list[Pair] = []
        self._changed = asyncio.Event()
        self._choices_made = itertools.count(1)
        self._served_until = -math.inf  # infinite while a pair is ready
        self._share_prompt = shared.channel("prompt", _Sent, self._remember)

    @property
    def last_served(self) -> float:
        """When a pair was last ready, on the loop's clock."""
        return min(self._served_until, asyncio.get_running_loop().time())

    def add(self, worker: Worker) -> None:
        if worker.info.role == "colocated":
            self.pairs.append(Pair(worker, None))
        for other in self.workers.values():
            by_role = {each.info.role: each for each in (worker, other)}
            if by_role.keys() == {"prefill", "decode"} and _belong_together(worker, other):
                self._pair_if_compatible(by_role["prefill"], by_role["decode"])
        self.workers[worker.url] = worker
        self.longest_request = max(self.longest_request, worker.max_length)
        self.takes_images |= worker.info.image_processor is not None
        self.announce_change()

    def remove(self, worker: Worker) -> None:
        if self.workers.get(worker.url) is worker:
            del self.workers[worker.url]
        self.pairs = [pair for pair in self.pairs if worker not in pair]
        self.announce_change()

    def announce_change(self) -> None:
        self.adapters.follow(self.revisions.traffic.adapters)
        proven = [pair for pair in self.pairs if self.revisions.is_proven(pair.revision)]
        self.unproven_pairs = [
            pair for pair in self.pairs if not self.revisions.is_proven(pair.revision) and pair.is_ready
        ]
        self._ready, self._by_model = self._unless_rejected([pair for pair in proven if pair.is_ready]), {}
        resuming, taking = [pair for pair in proven if pair.decode.state == "ready"], set(self._ready)
        for model in {pair.model for pair in resuming}:
            same = [pair for pair in resuming if pair.model == model]
            ready = [pair for pair in same if pair in taking]  # rejected ones too, if no others are ready
            own = list(dict.fromkeys(self._unless_rejected(same) + ready))
            shortest_last = sorted(own, key=lambda pair: -pair.max_length)
            self._by_model[model] = _Served(
                ready, own, {pair.revision: pair.max_length for pair in shortest_last}
            )
        ready_workers = [worker for worker in self.workers.values() if worker.state == "ready"]
        self.names.update(ready_workers, serving={pair.decode for pair in self._ready})
        self._served_until = math.inf if self.ready_pairs() else self.last_served
        self._changed.set()
        self._changed = asyncio.Event()

    def ready_pairs(self, model: ModelIdentity | None = None) -> list[Pair]:
        """Those that take new requests."""
        return self._ready if model is None else self._served(model).ready

    def pairs_named(self, name: str) -> list[Pair]:
        """The ready pairs whose weights were given that name, or that have loaded an adapter of that name."""
        is_adapter = name in self.adapters.names
        return [
            pair
            for pair in self._ready
            if name in self.names.all_of(pair.decode)
            or (is_adapter and self.adapters.are_loaded(name, pair.workers))
        ]

    def served_adapters(self) -> list[str]:
        return sorted(filter(self.pairs_named, self.adapters.names) if self._ready else self.adapters.names)

    def on_side_of(self, conversation: str, pairs: list[Pair]) -> list[Pair]:
        """Those of `pairs` that a canary gives the conversation, or all of them if that side has none."""
        if (traffic := self.revisions.traffic).percent is None:
            return pairs
        is_new = self.revisions.goes_to_candidate(conversation)
        return [pair for pair in pairs if (pair.revision == traffic.candidate) == is_new] or pairs

    def resuming_pairs(self, model: ModelIdentity) -> list[Pair]:
        """A draining prefill worker still serves resumes."""
        return self._served(model).resuming

    def max_length(self, pair: Pair) -> int:
        """The longest request that can resume anywhere in a ready pair's revision."""
        return self._served(pair.model).max_lengths[pair.revision]

    def has_returned(self, worker: Worker) -> bool:
        """Whether the same process has linked again, so that it was only frozen or cut off."""
        current = self.workers.get(worker.url, worker)
        return current is not worker and current.info.incarnation == worker.info.incarnation

    def count_ready(self, role: str) -> int:
        return sum(each.info.role == role and each.state == "ready" for each in self.workers.values())

    def load(self) -> Load:
        workers = [worker for worker in self.workers.values() if worker.info.role != "prefill"]
        waiting = sum(min(worker.waiting.total, worker.running) for worker in workers)
        usage = sum(worker.kv_usage for worker in workers) / max(1, len(workers))
        return Load(waiting, sum(worker.running for worker in workers) - waiting, usage)

    def choose_pair(
        self,
        pairs: list[Pair],
        tokens: int,
        held: dict[Worker, Held],
        failures: Counter[Worker | Pair],
        revision: str = "",
    ) -> Pair:
        """The cheapest pair among those that suit a request of `tokens` best."""
        workers = {worker for worker in itertools.chain(*pairs) if worker is not None}
        cached = {worker: held[worker].usable if worker in held else 0 for worker in workers}
        small = {worker for worker in workers if worker.max_length < tokens}
        draining = {worker for worker in workers if worker.state != "ready"}

        def preference(pair: Pair) -> tuple[int, ...]:
            failed = (sum(failures[worker] for worker in pair.workers), failures[pair]) if failures else ()
            fitness = (
                not small.isdisjoint(pair),
                *failed,
                not draining.isdisjoint(pair),
                pair.revision != revision,
            )
            return *fitness, pair.cost(cached), pair.decode.last_chosen, pair.prefiller.last_chosen

        chosen, turn = min(pairs, key=preference), next(self._choices_made)
        for worker in chosen.workers:
            worker.last_chosen = turn
        return chosen

    def key_schemes(self) -> set[KeyScheme]:
        return {worker.prefixes.scheme for worker in self.workers.values() if worker.info.prefix_tokens}

    def holders(self, model: ModelIdentity, context: EncodedContext) -> dict[Worker, Held]:
        """Returns the workers that have some of a context, in any state."""
        workers = [each for each in self.workers.values() if each.info.compatibility.model == model]
        return {worker: held for worker in workers if (held := worker.prefixes.held(context)).paged}

    def remember(self, pair: Pair, context: EncodedContext) -> None:
        """Notes, in every process, that the pair was sent this context."""
        for worker in pair.workers:
            if digests := worker.prefixes.missing(context):
                self._remember(sent := _Sent(worker.url, digests))
                self._share_prompt(sent)

    def _remember(self, sent: _Sent) -> None:
        if worker := self.workers.get(sent.url):
            worker.prefixes.expect(sent.digests)

    async def wait_for(self, find: Callable[[], list[Pair]], deadline: float) -> list[Pair]:
        """The first pairs that `find` returns; none if the loop's clock reaches `deadline` first."""
        self.revisions.note_request()
        if pairs := find():
            return pairs
        self.revisions.held.add(1)
        try:
            async with asyncio.timeout_at(deadline):
                while not (pairs := find()):
                    await self.changed()
        except TimeoutError:
            return []
        finally:
            self.revisions.held.add(-1)
        return pairs

    async def changed(self) -> None:
        await self._changed.wait()

    def _unless_rejected(self, pairs: list[Pair]) -> list[Pair]:
        """A rejected revision is still better than none."""
        return [pair for pair in pairs if not self.revisions.is_rejected(pair.revision)] or pairs

    def _served(self, model: ModelIdentity) -> _Served:
        return self._by_model.get(model) or _Served([], [], {})

    def _pair_if_compatible(self, prefill: Worker, decode: Worker) -> None:
        if lines := differences(prefill.info.compatibility, decode.info.compatibility):
            logger.warning("not pairing %s with %s: %s", prefill, decode, "; ".join(lines))
        else:
            self.pairs.append(Pair(decode, prefill))


def _belong_together(one: Worker, other: Worker) -> bool:
    is_unbound = not (one.partner_url or other.partner_url)
    are_partners = (one.partner_url, other.partner_url) == (other.url, one.url)
    return one.info.revision == other.info.revision and (is_unbound or are_partners)
