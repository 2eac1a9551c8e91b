"""Decodes images in other processes.

In a thread, Pillow would keep the interpreter from the steps for milliseconds, and no limit could stop it.
"""

import asyncio
import contextlib
import queue
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import msgspec

from pdserve_api.helper_process import Helper, read_frame, write_frame
from pdserve_api.image_files import ImageError
from pdserve_api.image_processors import ImageProcessor, Size
from pdserve_worker.pixels.job import MAX_BYTES, Job, pixel_bytes

MAX_SECONDS = 20.0
PIECE_BYTES = 1 << 20


class Decoders:
    """Starts up to `count` processes, as they are needed."""

    def __init__(self, processor: ImageProcessor, count: int) -> None:
        self._processor = processor
        self._threads = ThreadPoolExecutor(count, "images")
        self._helpers = [
            Helper("pdserve_worker.pixels.process", pipe_bytes=PIECE_BYTES) for _ in range(count)
        ]
        self._idle = queue.LifoQueue[Helper]()  # so that the ones that have started are used again
        for helper in self._helpers:
            self._idle.put(helper)

    async def decode(self, file: list[bytes], size: Size, *, is_tiled: bool) -> list[bytes]:
        """Takes a file in pieces, and returns its pixels in pieces, so that no long copy is ever made."""
        job = Job(self._processor, size, is_tiled, sum(map(len, file)), MAX_SECONDS)
        return await asyncio.wrap_future(self._threads.submit(self._decode, job, file))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for helper in self._helpers:
            helper.kill()  # a thread that waits for one then closes it
        with contextlib.suppress(queue.Empty):
            while True:
                self._idle.get_nowait().close()

    def _decode(self, job: Job, file: list[bytes]) -> list[bytes]:
        helper = self._idle.get_nowait()  # there is one for each thread, until `close`
        try:
            with helper.exchange() as pipes:
                fault, pixels = _exchange(*pipes, job, file)
        except (EOFError, BrokenPipeError):
            raise ImageError(
                f"could not be decoded within {MAX_SECONDS:g} s and {MAX_BYTES >> 30} GiB"
            ) from None
        finally:
            self._idle.put(helper)
        if fault:
            raise ImageError(fault)
        return pixels


def _exchange(jobs: IO[bytes], replies: IO[bytes], job: Job, file: list[bytes]) -> tuple[str, list[bytes]]:
    write_frame(jobs, msgspec.msgpack.encode(job))
    jobs.writelines(file)
    jobs.flush()
    if fault := read_frame(replies):
        return fault.decode(), []
    total = pixel_bytes(job.processor, job.size, is_tiled=job.is_tiled)
    pixels = [replies.read(min(PIECE_BYTES, total - at)) for at in range(0, total, PIECE_BYTES)]
    if sum(map(len, pixels)) < total:
        raise EOFError
    return "", pixels
