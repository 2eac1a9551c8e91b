"""Asks prefill workers to fill a decode worker's pages. `dialer.py` does the I/O."""

import functools
import itertools
from collections.abc import Callable

from msgspec import structs

from pdserve_api import wire
from pdserve_api.link import LinkError
from pdserve_worker.engine.worker import Worker
from pdserve_worker.sequence import Chunk, Sample, Sequence, Step
from pdserve_worker.serving.fillers import FillListener
from pdserve_worker.serving.metrics import Metrics
from pdserve_worker.transfer.plan import planned_bytes


class PrefillPeer:
    """Tracks the fills on one link to one prefill worker's process."""

    def __init__(self, listener: FillListener, worker: Worker, metrics: Metrics, url: str) -> None:
        self.url = url
        self.ended = False
        self._listener = listener
        self._worker = worker
        self._metrics = metrics
        self._attempts = itertools.count()
        self._fills: dict[int, Sequence] = {}
        self._send: Callable[[wire.Fill | wire.Cancel], None] | None = None  # once the inbox is open

    @property
    def is_busy(self) -> bool:
        return bool(self._fills)

    def heartbeat(self) -> wire.Heartbeat:
        requests = self._listener.requests_assigned_to(self.url)
        return wire.Heartbeat("draining" if self._listener.is_draining else "ready", requests)

    def fill(self, sequence: Sequence) -> None:
        self._fills[attempt := next(self._attempts)] = sequence
        self._request(attempt)

    def cancel(self, sequence: Sequence) -> None:
        attempt = next(attempt for attempt, other in self._fills.items() if other is sequence)
        if self._send is not None:
            self._send(wire.Cancel(attempt))
        else:
            self._listener.fill_failed(self._fills.pop(attempt), "prefill_unavailable", "cancelled")

    def opened(self, send: Callable[[wire.Fill | wire.Cancel], None]) -> None:
        self._send = send
        for attempt in self._fills:
            self._request(attempt)

    def handle(self, message: wire.ToDecode) -> None:
        """After a `LinkError`, the caller must fence the link and `end` it."""
        if isinstance(message, wire.Heartbeat):
            return
        if not isinstance(message, wire.Filled | wire.Dropped) or message.attempt not in self._fills:
            raise LinkError(f"it sent an unexpected {type(message).__name__}")
        if isinstance(message, wire.Dropped):
            self._listener.fill_failed(self._fills.pop(message.attempt), message.cause, message.detail)
            return
        self._check(message, self._fills[message.attempt])
        self._metrics.transfer_bytes.inc(message.bytes_written)
        first_token = (
            None if message.token is None else Sample(message.token, message.logprobs, message.fault)
        )
        self._listener.filled(self._fills.pop(message.attempt), first_token, message.report)

    def end(self, detail: str) -> None:
        """Frees the pages of unfinished fills, so the link's inbox must be closed first."""
        self.ended = True
        fills, self._fills = self._fills, {}
        for sequence in fills.values():
            self._metrics.transfer_failures.inc()
            self._listener.fill_failed(
                sequence, "prefill_lost" if self._send else "prefill_unavailable", detail
            )

    def _held(self, sequence: Sequence) -> int:
        return self._worker.allocators[sequence.group].leases[sequence].shared

    def _request(self, attempt: int) -> None:
        if self._send is not None:
            sequence = self._fills[attempt]
            held, count = self._held(sequence), self._worker.pool.layout.pages_for(sequence.context_length)
            allocator = self._worker.allocators[sequence.group]
            fill = wire.Fill(
                attempt=attempt,
                request=structs.replace(sequence.resumable_request(), prompt=[]),
                prompt=sequence.packed_prompt,
                page_keys=list(allocator.keys(sequence, allocator.reusable(sequence))),
                held=held,
                pages=sequence.pages[held:count],
                slot=sequence.slot,
                group=sequence.group,
            )
            self._send(fill)

    def _check(self, filled: wire.Filled, sequence: Sequence) -> None:
        tokens = sequence.context_length - self._held(sequence) * self._worker.pool.page_tokens
        planned = planned_bytes(self._worker.layouts_of(sequence.group), tokens)
        if filled.bytes_written != planned:
            raise LinkError(f"it confirmed {filled.bytes_written} bytes, but the plan has {planned}")
        expected = [None] if sequence.emitted else range(self._worker.info.vocab_size)
        if filled.token not in expected and not filled.fault:
            raise LinkError(f"it answered with the first token {filled.token}")


class RemoteFiller:
    """Sends each fill to the prefill worker that its request names, and dials that worker on first use."""

    def __init__(
        self, listener: FillListener, worker: Worker, metrics: Metrics, dial: Callable[[PrefillPeer], None]
    ) -> None:
        self._new_peer = functools.partial(PrefillPeer, listener, worker, metrics)
        self._dial = dial
        self._peers: dict[str, PrefillPeer] = {}

    def start(self, sequence: Sequence, prefill_url: str) -> None:
        if prefill_url not in self._peers or self._peers[prefill_url].ended:
            self._peers = {url: peer for url, peer in self._peers.items() if not peer.ended}
            self._peers[prefill_url] = self._new_peer(prefill_url)
            self._dial(self._peers[prefill_url])
        self._peers[prefill_url].fill(sequence)

    def cancel(self, sequence: Sequence, prefill_url: str) -> None:
        self._peers[prefill_url].cancel(sequence)

    def begin_step(self, *, with_decodes: bool) -> list[Step]:
        return []

    def commit(self, chunks: list[Chunk], first_tokens: list[Sample | None]) -> None:
        """A decode worker computes no chunks."""
