"""Gets the images that prompts need: it asks the routers for each file, and has it decoded."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from pdserve_api import wire
from pdserve_api.image_files import ImageError
from pdserve_api.image_processors import ImageSpan
from pdserve_worker.pixels.decoders import Decoders
from pdserve_worker.runner.images import ImageEncoder
from pdserve_worker.scheduling.images import COST_MARGIN, MOST_UNFINISHED, CachedImage, ImageScheduler
from pdserve_worker.sequence import Sequence, Step
from pdserve_worker.serving.metrics import Metrics

_log = logging.getLogger(__name__)

OnFailure = Callable[[Sequence, wire.ReturnCause, str], None]


class _Router(Protocol):
    def send(self, message: Struct) -> None: ...


class ImageFiles:
    """Fetches files in pieces, so that none holds up a link. All routers are asked, and any may answer."""

    def __init__(self) -> None:
        self.routers: set[_Router] = set()
        self._wanted: dict[asyncio.Future[wire.ImagePiece], wire.WantImage] = {}

    def receive(self, piece: wire.ImagePiece) -> None:
        for future, wanted in self._wanted.items():
            if wanted == wire.WantImage(piece.digest, piece.start) and not future.done():
                future.set_result(piece)

    async def fetch(self, digest: bytes) -> list[bytes]:
        pieces, size = list[bytes](), 0
        while True:
            async with asyncio.timeout(wire.SILENCE_SECONDS):
                piece = await self._piece(wire.WantImage(digest, size))
            pieces.append(piece.data)
            size += len(piece.data)
            if piece.is_last:
                return pieces

    async def _piece(self, wanted: wire.WantImage) -> wire.ImagePiece:
        """Asks again and again, since the router that has the file may be linking anew."""
        self._wanted[future := asyncio.Future[wire.ImagePiece]()] = wanted
        try:
            while not future.done():
                for router in self.routers:
                    router.send(wanted)
                await asyncio.wait([future], timeout=wire.HEARTBEAT_SECONDS)
            return future.result()
        finally:
            del self._wanted[future]


class PromptImages:
    """Serves the images of the sequences whose contexts this worker computes."""

    def __init__(
        self, encoder: ImageEncoder, files: ImageFiles, metrics: Metrics, wake: Callable[[], None]
    ) -> None:
        self._files = files
        self._encoder = encoder
        self._metrics = metrics
        self._wake = wake
        self._scheduler = ImageScheduler(encoder.capacity, self._cost, self._start, self._abandon)
        self._decoders = Decoders(encoder.tower.processor, MOST_UNFINISHED)
        self._loading: dict[CachedImage, asyncio.Task[None]] = {}
        self._on_failure: dict[Sequence, OnFailure] = {}

    def add(self, sequence: Sequence, on_failure: OnFailure) -> None:
        """After `on_failure`, the caller must schedule the sequence no further."""
        if sequence.request.images:
            sequence.image_gate = self._scheduler
            self._on_failure[sequence] = on_failure

    def discard(self, sequence: Sequence) -> None:
        if self._on_failure.pop(sequence, None):
            self._scheduler.release(sequence)
            self._wake()

    def begin_step(self, *, with_decodes: bool) -> None:
        self._scheduler.streams_wait = with_decodes

    def end_step(self, step: Step) -> Step:
        scheduler = self._scheduler
        if scheduler.encoded or scheduler.reused:
            self._metrics.images.labels("encoded").inc(scheduler.encoded)
            self._metrics.images.labels("reused").inc(scheduler.reused)
            scheduler.encoded = scheduler.reused = 0
        return scheduler.end_step(step)

    def close(self) -> None:
        for image in list(self._loading):
            self._abandon(image)
        self._decoders.close()

    def _cost(self, span: ImageSpan) -> int:
        return math.ceil(COST_MARGIN * self._encoder.cost(span.size))

    def _start(self, image: CachedImage) -> None:
        self._loading[image] = asyncio.create_task(self._load(image))

    def _abandon(self, image: CachedImage) -> None:
        with contextlib.suppress(KeyError):
            self._loading.pop(image).cancel()

    async def _load(self, image: CachedImage) -> None:
        try:
            file = await self._files.fetch(image.span.digest)
            is_tiled = self._encoder.takes_tiles(image.span.size)
            image.pixels = await self._decoders.decode(file, image.span.size, is_tiled=is_tiled)
        except TimeoutError:
            self._fail(image, "prefill_unavailable", "was sent by no router")
        except ImageError as error:
            self._fail(image, "invalid", str(error))
        except Exception as error:  # no process can be started; another worker may do better
            _log.exception("could not prepare an image")
            self._fail(image, "prefill_unavailable", f"could not be prepared: {type(error).__name__}")
        self._loading.pop(image, None)
        self._wake()

    def _fail(self, image: CachedImage, cause: wire.ReturnCause, fault: str) -> None:
        del self._loading[image]
        for sequence in list(image.holders):
            if sequence not in image.holders:  # an earlier one's failure has ended it
                continue
            name, on_failure = self._scheduler.span_held_by(sequence).name, self._on_failure[sequence]
            self.discard(sequence)
            on_failure(sequence, cause, f"`{name}` {fault}")
