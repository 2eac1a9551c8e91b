"""Sends requests over the link to one worker, and hands their outputs back."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pdserve_api.adapter_source import AdapterSource
from pdserve_api.launch import WorkerAddress
from pdserve_api.link import Link
from pdserve_api.wire import (
    AdapterState,
    AdapterStates,
    CacheChanges,
    Cancel,
    Generate,
    Heartbeat,
    Hello,
    Output,
    Outputs,
    Request,
    Returned,
    ToRouter,
    WantAdapters,
    WantImage,
)
from pdserve_api.worker_load import WorkerLoad
from pdserve_router.fleet.context import EncodedContext
from pdserve_router.fleet.images import HeldImages
from pdserve_router.fleet.prefixes import PrefixIndex
from pdserve_router.metrics import DECODE_LOST
from pdserve_router.shared import Shared
from pdserve_router.text.codec import Codec


@dataclass(frozen=True)
class Failure:
    """Why an attempt ended early."""

    cause: str  # a `ReturnCause`, or `DECODE_LOST`
    detail: str


# Returns whether it wants more. It runs in the link's task, which spares each token a change of task.
Receiver = Callable[[Output], bool]
AttemptResult = asyncio.Future[Failure | None]


def worker_name(address: WorkerAddress, pod: str = "") -> str:
    return f"{address.role} worker {pod or address.name}".strip()


class Worker:
    """One worker process as the router sees it, for as long as its link lasts."""

    def __init__(
        self, address: WorkerAddress, link: Link[ToRouter], hello: Hello, codec: Codec, shared: Shared
    ) -> None:
        self.address = address
        self.url = address.url
        port = hello.info.partner_port
        self.partner_url = f"{address.url.rpartition(':')[0]}:{port}" if port else None
        self.name = worker_name(address, hello.info.pod)
        self.info = hello.info
        self.state = hello.state
        self.codec = codec
        # Over all of this router's processes: the uncached tokens that a prefill worker owes it, and a decode
        # worker's attempts, without an output yet and in all.
        self.prefill_tokens = shared.tally(f"prefill tokens of {address.url}")
        self.waiting = shared.tally(f"waiting on {address.url}")
        self._running = shared.tally(f"running on {address.url}")
        self.kv_usage = 0.0  # as of its latest heartbeat
        self.load: WorkerLoad | None = None  # the same
        self.prefixes = PrefixIndex(hello.info)
        self.last_chosen = 0  # breaks ties between equally loaded workers
        self.adapters: set[str] = set()  # the fingerprints of those that it has loaded
        self.adapter_states: dict[AdapterSource, AdapterState] = {}
        self._wanted_adapters: list[AdapterSource] = []
        self._link = link
        self._attempts: dict[int, tuple[Receiver, AttemptResult, Callable[[], bool]]] = {}
        self._attempt_numbers = itertools.count()

    def __str__(self) -> str:
        return f"{self.name} at {self.url}"

    @property
    def running(self) -> int:
        return self._running.total

    @property
    def max_length(self) -> int:
        return min(self.info.max_context, self.info.pool_tokens)

    @property
    def is_behind(self) -> bool:
        return self._link.is_behind

    def want_adapters(self, sources: list[AdapterSource]) -> None:
        if sources != self._wanted_adapters:
            self._wanted_adapters = sources
            self._link.send(WantAdapters(sources))

    @contextlib.contextmanager
    def attempt(
        self,
        request: Request,
        context: EncodedContext,
        prefill_url: str | None,
        receive: Receiver,
        can_move: Callable[[], bool],
    ) -> Iterator[AttemptResult]:
        """Leaving the block cancels the attempt, unless the worker has already ended it.

        `context` must be that of this request's prompt, since the worker trusts its keys.
        """
        number, ending = next(self._attempt_numbers), AttemptResult()
        page_keys = context.keys(self.prefixes.scheme) if self.info.prefix_tokens else []
        self._link.send(Generate.of(number, request, prefill_url, context.packed_prompt(), page_keys))
        self._attempts[number] = receive, ending, can_move
        self._running.add(1)
        try:
            yield ending
        finally:
            if self._attempts.pop(number, None) is not None:
                self._running.add(-1)
                self._link.send(Cancel(number))

    async def listen(self, on_state_change: Callable[[], None], images: HeldImages) -> None:
        """Hands each message to its attempt, until the link fails with a `LinkError`."""
        try:
            while True:
                match await self._link.receive():
                    case Outputs(items):
                        self._deliver(items)
                    case Returned(number, cause, detail) if number in self._attempts:
                        self._fail(number, Failure(cause, detail))
                    case WantImage() as wanted if piece := images.piece(wanted):
                        self._link.send(piece)
                    case CacheChanges() as changes:
                        self.prefixes.update(changes)
                    case AdapterStates(states):
                        self.adapter_states = {each.source: each for each in states}
                        self.adapters = {each.loaded.fingerprint for each in states if each.loaded}
                        on_state_change()
                    case Heartbeat(state, kv_usage=kv_usage, is_overdue=is_overdue, load=load):
                        self.load = load
                        self.kv_usage = kv_usage
                        if state != self.state:
                            self.state = state
                            on_state_change()
                        if is_overdue:
                            self._take_back()
        finally:
            for number in list(self._attempts):
                self._fail(number, Failure(DECODE_LOST, f"the link to a {self.info.role} worker ended"))

    def _take_back(self) -> None:
        for number, (_, _, can_move) in list(self._attempts.items()):
            if can_move():
                self._link.send(Cancel(number))
                self._fail(number, Failure("draining", "the worker is shutting down"))

    def _fail(self, number: int, failure: Failure) -> None:
        _, ending, _ = self._attempts.pop(number)
        self._running.add(-1)
        if not ending.done():
            ending.set_result(failure)

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if (attempt := self._attempts.get(output.attempt)) is None:
                continue  # it was cancelled
            receive, ending, _ = attempt
            if output.finish:
                del self._attempts[output.attempt]
                self._running.add(-1)
            try:
                if not ending.done() and (not receive(output) or output.finish):
                    ending.set_result(None)
            except Exception as error:  # one request's fault must not end the link
                ending.set_exception(error)
