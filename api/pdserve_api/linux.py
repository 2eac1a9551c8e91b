"""Linux's calls and constants that conda's builds of Python lack, since they are made for an old glibc."""

import ctypes
import os

TCP_NOTSENT_LOWAT = 25

_MFD_CLOEXEC = 1
_LIBC = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str) -> int:
    """Returns the descriptor of a new file in memory, as `os.memfd_create` does."""
    descriptor: int = _LIBC.memfd_create(os.fsencode(name), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor
