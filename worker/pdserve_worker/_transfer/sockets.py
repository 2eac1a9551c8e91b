"""Reaches sockets that a native library opened in this process."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path


def own_sockets() -> Iterator[tuple[int, socket.socket]]:
    """Each TCP socket's local port, and a duplicate of it that is valid until the next one is yielded."""
    for descriptor in [int(entry.name) for entry in Path("/proc/self/fd").iterdir()]:
        try:
            duplicate = socket.dup(descriptor)
        except OSError:
            continue  # closed meanwhile
        try:
            found = socket.socket(fileno=duplicate)
        except OSError:
            socket.close(duplicate)  # not a socket
            continue
        with found:
            if found.family in (socket.AF_INET, socket.AF_INET6) and found.type == socket.SOCK_STREAM:
                yield found.getsockname()[1], found


def is_listening(candidate: socket.socket) -> bool:
    return bool(candidate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


def listening_ports() -> set[int]:
    return {port for port, found in own_sockets() if is_listening(found)}


def set_listener_option(ports: set[int], option: int, value: bytes) -> None:
    for port, found in own_sockets():
        if port in ports and is_listening(found):
            found.setsockopt(socket.SOL_SOCKET, option, value)


def cut_connections(ports: set[int]) -> None:
    for port, found in own_sockets():
        if port in ports and not is_listening(found):
            with contextlib.suppress(OSError):
                found.shutdown(socket.SHUT_RDWR)
