"""Keeps the image files of running requests, for the workers that ask for them by digest."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping

from pdserve_api.wire import IMAGE_PIECE_BYTES, ImagePiece, WantImage


class HeldImages:
    """Holds each file while any request that has it may still start or resume."""

    def __init__(self) -> None:
        self._files: dict[bytes, bytes] = {}
        self._holders = Counter[bytes]()

    def piece(self, wanted: WantImage) -> ImagePiece | None:
        if (data := self._files.get(wanted.digest)) is None:
            return None
        stop = wanted.start + IMAGE_PIECE_BYTES
        return ImagePiece(wanted.digest, wanted.start, data[wanted.start : stop], is_last=stop >= len(data))

    @contextlib.contextmanager
    def holding(self, files: Mapping[bytes, bytes]) -> Iterator[None]:
        self._files.update(files)
        self._holders.update(files.keys())
        try:
            yield
        finally:
            self._holders.subtract(files.keys())
            for digest in files:
                if not self._holders[digest]:
                    del self._holders[digest], self._files[digest]
