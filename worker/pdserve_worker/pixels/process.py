"""Serves a `Decoders`, one image at a time. The kernel ends it at its limits.

It exits when its standard input closes, so it never outlives the worker.
"""

import contextlib
import ctypes
import resource
import signal
import sys

import msgspec
from PIL import PngImagePlugin

from pdserve_api.helper_process import read_frame, write_frame
from pdserve_api.image_files import ImageError
from pdserve_worker.pixels.job import MAX_BYTES, Job
from pdserve_worker.pixels.tiles import pixels_of, tiles_of

_KEPT_BYTES = 32 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _serve() -> None:
    # Faulting fresh memory in would take a third of a screenshot's time.
    for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(option, _KEPT_BYTES)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors write megabytes of XMP
    while True:
        _answer(msgspec.msgpack.decode(read_frame(sys.stdin.buffer), type=Job))


def _answer(job: Job) -> None:
    file, fault, pixels = sys.stdin.buffer.read(job.file_bytes), "", b""
    signal.setitimer(signal.ITIMER_PROF, job.seconds)
    try:
        pixels = tiles_of(file, job.processor, job.size) if job.is_tiled else pixels_of(file, job.size)
    except ImageError as error:
        fault = str(error)
    signal.setitimer(signal.ITIMER_PROF, 0)
    write_frame(sys.stdout.buffer, fault.encode())
    sys.stdout.buffer.write(pixels)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    with contextlib.suppress(EOFError, BrokenPipeError, MemoryError):
        _serve()
