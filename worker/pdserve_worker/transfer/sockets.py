"""Reaches sockets that a native library opened in this process."""

import contextlib
import socket
from collections import deque
from collections.abc import Container, Iterator
from pathlib import Path

from pdserve_worker.transfer.interface import Address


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


def peer_of(connection: socket.socket) -> Address | None:
    try:
        host, port = connection.getpeername()[:2]
    except OSError:
        return None
    return host, port


def stop_listening(port: int) -> None:
    """Wakes a thread that waits in `accept`."""
    for its_port, found in own_sockets():
        if its_port == port and is_listening(found):
            found.shutdown(socket.SHUT_RDWR)


def cut_connections(ports: Container[int] = (), peers: Container[Address] = ()) -> None:
    """Those accepted on `ports`, and those made to `peers`."""
    for port, found in own_sockets():
        with contextlib.suppress(OSError):
            if not is_listening(found) and (port in ports or peer_of(found) in peers):
                found.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def retire(ports: set[int], retired: deque[socket.socket]) -> Iterator[None]:
    """The block closes the listeners. Their ports then refuse calls, and no process can take them.

    That lasts until newer ones push them out of `retired`.
    """
    listeners: dict[int, socket.socket] = {}
    for port, found in own_sockets():
        if port in ports and port not in listeners and is_listening(found):
            # Not `found.dup()`: that makes the socket blocking, and its owner may yet call `accept`.
            listeners[port] = socket.socket(fileno=socket.dup(found.fileno()))
    yield
    for listener in listeners.values():
        listener.shutdown(socket.SHUT_RDWR)
        if len(retired) == retired.maxlen:
            retired.popleft().close()
        retired.append(listener)
