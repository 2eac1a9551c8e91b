"""Sends messages through the pipes between a process and a helper that it has started."""

from typing import IO

_LENGTH_BYTES = 4


def write_frame(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(len(data).to_bytes(_LENGTH_BYTES) + data)
    pipe.flush()


def read_frame(pipe: IO[bytes]) -> bytes:
    if len(length := pipe.read(_LENGTH_BYTES)) < _LENGTH_BYTES:
        raise EOFError("the pipe to a helper process has closed")
    return pipe.read(int.from_bytes(length))
