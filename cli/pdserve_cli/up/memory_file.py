"""Small files that `up` shares with its children."""

import os

from pdserve_api.linux import memfd_create


class MemoryFile:
    """A file in memory that lives as long as this process, so even SIGKILL leaves nothing on disk."""

    def __init__(self, name: str, size: int = 0) -> None:
        self._descriptor = memfd_create(f"pdserve-{name}")
        os.ftruncate(self._descriptor, size)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def zero_byte(self, offset: int) -> None:
        os.pwrite(self._descriptor, b"\0", offset)

    def write(self, content: bytes) -> None:
        os.ftruncate(self._descriptor, 0)
        os.pwrite(self._descriptor, content, 0)

    def take_text(self) -> str:
        """Returns the content, and empties the file."""
        content = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
        os.ftruncate(self._descriptor, 0)
        return content.decode(errors="replace")
