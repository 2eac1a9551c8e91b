"""Makes a native library's `listen` and `connect` calls in its place, through seccomp's notifications."""

import contextlib
import ctypes
import fcntl
import os
import platform
import select
import socket
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pdserve_worker.transfer import bpf
from pdserve_worker.transfer.interface import TransferError

Result = TypeVar("Result")
Handler = Callable[[socket.socket, Callable[[], int]], int]  # gets a socket and the call; returns an errno

_SYSCALLS = {"x86_64": (317, 50, 42), "aarch64": (277, 201, 203)}  # seccomp, listen and connect
_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = 1
_SPEC_ALLOW, _NEW_LISTENER = 1 << 2, 1 << 3
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTIFICATION = struct.Struct("Q8xi12x3Q24x")  # its id, the call's number and three arguments
_RESPONSE = struct.Struct("QqiI")
_LIBC = ctypes.CDLL(None, use_errno=True)


def supervise(call: Callable[[], Result], on_listen: Handler, on_connect: Handler) -> Result:
    """Runs `call`, which must release the GIL, on a new thread. The handlers get its TCP sockets.

    Threads that it starts can neither listen nor connect once it has returned. If the process is stopped
    meanwhile, the kernel repeats a call.
    """
    seccomp, listen, connect = _SYSCALLS[platform.machine()]
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, ended := os.eventfd(0))
        thread = stack.enter_context(ThreadPoolExecutor(1, "kv engine"))
        stack.callback(os.close, calls := thread.submit(_confine, seccomp, listen, connect).result())
        (result := thread.submit(call)).add_done_callback(lambda _: os.eventfd_write(ended, 1))
        poller = select.poll()
        for descriptor in (calls, ended):
            poller.register(descriptor, select.POLLIN)
        while ended not in dict(poller.poll()):
            with contextlib.suppress(FileNotFoundError, InterruptedError):  # the call was interrupted
                _answer(calls, {listen: on_listen, connect: on_connect})
    return result.result()


def _confine(seccomp: int, listen: int, connect: int) -> int:
    """Holds up this thread's calls, and returns the descriptor on which they are announced."""
    code = [(bpf.LOAD_WORD, 0, 0, 0), (bpf.IF_EQUAL, 2, 0, listen), (bpf.IF_EQUAL, 1, 0, connect)]
    with bpf.program([*code, (bpf.RETURN, 0, 0, _ALLOW), (bpf.RETURN, 0, 0, _NOTIFY)]) as program:
        _LIBC.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_long, (1, 0, 0, 0)))
        arguments = map(ctypes.c_long, (seccomp, _SET_MODE_FILTER, _SPEC_ALLOW | _NEW_LISTENER))
        if (descriptor := int(_LIBC.syscall(*arguments, program))) < 0:
            raise TransferError(
                "it needs seccomp's user notifications to keep its ports private, and this system refuses "
                f"them ({os.strerror(ctypes.get_errno())}). Set transfer.backend: mooncake"
            )
    return descriptor


def _answer(calls: int, handlers: dict[int, Handler]) -> None:
    fcntl.ioctl(calls, _RECEIVE, notification := bytearray(_NOTIFICATION.size))
    identity, number, *arguments = _NOTIFICATION.unpack(notification)

    def make_call() -> int:
        return ctypes.get_errno() if _LIBC.syscall(*map(ctypes.c_long, (number, *arguments))) else 0

    with socket.socket(fileno=socket.dup(arguments[0])) as theirs:
        is_tcp = theirs.proto == socket.IPPROTO_TCP and theirs.family in (socket.AF_INET, socket.AF_INET6)
        error = handlers[number](theirs, make_call) if is_tcp else make_call()
    fcntl.ioctl(calls, _SEND, _RESPONSE.pack(identity, 0, -error, 0))
