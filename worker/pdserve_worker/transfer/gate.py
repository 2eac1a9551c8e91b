"""Lets UCX exchange bytes over TCP only with a peer that has the link's key.

UCX reads and writes at any address of this process that the other end of a connection names. So its listener
has a packet filter before it listens, and each connection carries nothing until both ends have vouched for
it over a sealed one.

UCX may not call a second time, since that call would not pass through here. It then crashes if a connection
ends during its handshake. So the filters also hide a connection's end for that long.
"""

import contextlib
import errno
import ipaddress
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import msgspec

from pdserve_worker.transfer import bpf, sockets, waiting
from pdserve_worker.transfer.interface import Address, Conversation, TransferError
from pdserve_worker.transfer.seccomp import supervise

Result = TypeVar("Result")

_SO_ATTACH_FILTER = 26
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_PASS, _DROP = (bpf.RETURN, 0, 0, 0xFFFFFFFF), (bpf.RETURN, 0, 0, 0)
_SOURCE_ADDRESS = {4: 0xFFF00000 + 12, 6: 0xFFF00000 + 8}  # offsets of the IP header; others are TCP's
_WITHOUT_PAYLOAD = [  # the packet is no longer than its header
    (bpf.LOAD_BYTE, 0, 0, 12),
    (bpf.SHIFT_RIGHT, 0, 0, 4),
    (bpf.SHIFT_LEFT, 0, 0, 2),
    (bpf.KEEP, 0, 0, 0),
    (bpf.LOAD_LENGTH, 0, 0, 0),
    (bpf.IF_EQUAL_TO_KEPT, 1, 0, 0),
    _DROP,
]
_WITHOUT_END = [(bpf.LOAD_BYTE, 0, 0, 13), (bpf.IF_ANY_BIT, 0, 1, 0x05), _DROP]  # neither FIN nor RST


class Gate:
    """Guards the sockets of one agent."""

    def __init__(self) -> None:
        self._listening_at: Address = ("", 0)
        self._own_callers: list[Address] = []  # of the agent's connections to itself
        self._one_caller = threading.Lock()

    def start(self, create: Callable[[], object]) -> None:
        """`create` listens, and then connects to itself."""

        def listen(listener: socket.socket, call: Callable[[], int]) -> int:
            _set_filter(listener, [_DROP])
            self._listening_at = listener.getsockname()[:2]
            return call()

        def connect(ours: socket.socket, call: Callable[[], int]) -> int:
            self._own_callers.append(address := self._bound(ours))
            self._filter_calls([*_only_from(address), _PASS])  # no other can have a port that we hold
            return _connect(ours, call)

        supervise(create, listen, connect)
        for address in self._own_callers:
            with self._accepted(address):
                self._filter_calls([_DROP])

    def dial(self, load: Callable[[], Result], peer: Conversation) -> tuple[Result, Callable[[], None]]:
        """`load` connects to the agent whose gate runs `admit`. UCX gets the socket only after that.

        Call the returned function after the first write, which ends the handshake.
        """
        vouched: list[Address] = []

        def connect(ours: socket.socket, call: Callable[[], int]) -> int:
            if (address := self._bound(ours)) in vouched:
                return 0
            _set_filter(ours, [*_WITHOUT_PAYLOAD, _PASS])
            peer.send(msgspec.msgpack.encode(address))
            peer.receive()
            if error := _connect(ours, call):
                raise OSError(error, os.strerror(error))
            peer.receive()  # so the port was still the peer's
            peer.send(b"")
            peer.receive()
            vouched.append(address)
            _set_filter(ours, [*_WITHOUT_END, _PASS])
            return 0

        def show_ends() -> None:
            for _, found in sockets.own_sockets():
                if found.getsockname()[:2] in vouched:
                    _set_filter(found, [_PASS])

        return supervise(load, lambda *_: errno.EPERM, connect), show_ends

    def admit(self, peer: Conversation) -> None:
        """A connection inherits the listener's filter.

        The caller may have died since it named its address, and another may have taken that. So the filter is
        lifted only if the caller still speaks after the connection was made.
        """
        address = msgspec.msgpack.decode(peer.receive(), type=Address)
        with contextlib.ExitStack() as stack:
            with self._one_caller:
                try:
                    self._filter_calls([*_only_from(address), *_WITHOUT_PAYLOAD, _PASS])
                    peer.send(b"")
                    connection = stack.enter_context(self._accepted(address, peer.is_abandoned))
                finally:
                    self._filter_calls([_DROP])
            peer.send(b"")
            peer.receive()
            _set_filter(connection, [*_WITHOUT_END, _PASS])  # for good, since the link's end closes it
            peer.send(b"")

    def shut(self) -> None:
        """Lets no more bytes in from callers. They learn of it when UCX closes their connections."""
        for port, found in sockets.own_sockets():
            if port == self._listening_at[1] and sockets.peer_of(found) not in (None, *self._own_callers):
                _set_filter(found, [_DROP])
                found.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)

    def _bound(self, ours: socket.socket) -> Address:
        if not ours.getsockname()[1]:
            ours.bind((self._listening_at[0], 0))
        host, port = ours.getsockname()[:2]
        return host, port

    def _filter_calls(self, instructions: list[bpf.Instruction]) -> None:
        with bpf.program(instructions) as program:
            sockets.set_listener_option({self._listening_at[1]}, _SO_ATTACH_FILTER, program)

    @contextlib.contextmanager
    def _accepted(self, caller: Address, is_gone: Callable[[], bool] = bool) -> Iterator[socket.socket]:
        """Waits until UCX's thread has accepted the call."""
        deadline = time.monotonic() + waiting.GRACE_SECONDS
        while time.monotonic() < deadline and not is_gone():
            for _, found in sockets.own_sockets():
                if found.getsockname()[:2] == self._listening_at and sockets.peer_of(found) == caller:
                    yield found
                    return
            time.sleep(0.001)
        raise TransferError(f"no call came from {caller[0]}, port {caller[1]}")


def _set_filter(target: socket.socket, instructions: list[bpf.Instruction]) -> None:
    with bpf.program(instructions) as program:
        target.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)


def _only_from(caller: Address) -> list[bpf.Instruction]:
    host = ipaddress.ip_address(caller[0])
    tests = [(bpf.LOAD_HALF, 0, caller[1])] + [
        (bpf.LOAD_WORD, _SOURCE_ADDRESS[host.version] + at, int.from_bytes(host.packed[at : at + 4]))
        for at in range(0, len(host.packed), 4)
    ]
    return [
        instruction
        for load, offset, value in tests
        for instruction in ((load, 0, 0, offset), (bpf.IF_EQUAL, 1, 0, value), _DROP)
    ]


def _connect(ours: socket.socket, call: Callable[[], int]) -> int:
    """UCX's sockets do not block."""
    if (error := call()) not in (errno.EINPROGRESS, errno.EALREADY):
        return 0 if error == errno.EISCONN else error
    poller = select.poll()
    poller.register(ours, select.POLLOUT)
    if not poller.poll(waiting.GRACE_SECONDS * 1000):
        return errno.ETIMEDOUT
    return ours.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
