"""Decodes images in other processes.

In a thread, Pillow would keep the interpreter from the steps for milliseconds, and no limit could stop it.
"""

import asyncio
import contextlib
import fcntl
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec

from pdserve_api.frames import read_frame, write_frame
from pdserve_api.image_files import ImageError
from pdserve_api.image_processors import ImageProcessor, Size
from pdserve_worker.pixels.job import MAX_BYTES, Job, pixel_bytes

MAX_SECONDS = 20.0
PIECE_BYTES = 1 << 20

Process = subprocess.Popen[bytes]


class Decoders:
    """Starts up to `count` processes, as they are needed."""

    def __init__(self, processor: ImageProcessor, count: int) -> None:
        self._processor = processor
        self._threads = ThreadPoolExecutor(count, "images")
        self._idle = queue.LifoQueue[Process]()
        self._all: set[Process] = set()

    async def decode(self, file: list[bytes], size: Size, *, is_tiled: bool) -> list[bytes]:
        """Takes a file in pieces, and returns its pixels in pieces, so that no long copy is ever made."""
        job = Job(self._processor, size, is_tiled, sum(map(len, file)), MAX_SECONDS)
        return await asyncio.wrap_future(self._threads.submit(self._decode, job, file))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in list(self._all):
            process.kill()
        while idle := self._take_idle():
            self._end(idle)

    def _decode(self, job: Job, file: list[bytes]) -> list[bytes]:
        process = self._take_idle() or self._start()
        try:
            fault, pixels = self._exchange(process, job, file)
        except (EOFError, BrokenPipeError):
            self._end(process)
            raise ImageError(
                f"could not be decoded within {MAX_SECONDS:g} s and {MAX_BYTES >> 30} GiB"
            ) from None
        self._idle.put(process)
        if fault:
            raise ImageError(fault)
        return pixels

    def _exchange(self, process: Process, job: Job, file: list[bytes]) -> tuple[str, list[bytes]]:
        assert process.stdin is not None
        assert process.stdout is not None
        write_frame(process.stdin, msgspec.msgpack.encode(job))
        process.stdin.writelines(file)
        process.stdin.flush()
        if fault := read_frame(process.stdout):
            return fault.decode(), []
        total = pixel_bytes(job.processor, job.size, is_tiled=job.is_tiled)
        pixels = [process.stdout.read(min(PIECE_BYTES, total - at)) for at in range(0, total, PIECE_BYTES)]
        if sum(map(len, pixels)) < total:
            raise EOFError
        return "", pixels

    def _take_idle(self) -> Process | None:
        """One that has been killed meanwhile must not fail a good image."""
        with contextlib.suppress(queue.Empty):
            while (process := self._idle.get_nowait()).poll() is not None:
                self._end(process)
            return process
        return None

    def _start(self) -> Process:
        command = [sys.executable, "-P", "-m", "pdserve_worker.pixels.process"]
        process = Process(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
        for pipe in filter(None, (process.stdin, process.stdout)):
            with contextlib.suppress(PermissionError):  # one user's pods on a node share 64 MiB of pipes
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIECE_BYTES)
        self._all.add(process)
        return process

    def _end(self, process: Process) -> None:
        self._all.discard(process)
        with contextlib.suppress(BrokenPipeError), process:
            process.kill()
