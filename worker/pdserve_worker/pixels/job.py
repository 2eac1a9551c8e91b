"""Defines what a worker asks of a process that decodes images."""

from typing import NamedTuple

from pdserve_api.image_processors import ImageProcessor, Size

MAX_BYTES = 2 << 30  # of the process's memory


class Job(NamedTuple):
    """The file follows it. The answer is a frame with the image's fault, and if that is empty, the pixels."""

    processor: ImageProcessor
    size: Size
    is_tiled: bool  # the pixels are the tiles, and not the whole image
    file_bytes: int
    seconds: float  # of processor time, so that a busy machine refuses no more than a quiet one


def pixel_bytes(processor: ImageProcessor, size: Size, *, is_tiled: bool) -> int:
    return processor.layout(*size).pixel_bytes if is_tiled else 3 * size[0] * size[1]
