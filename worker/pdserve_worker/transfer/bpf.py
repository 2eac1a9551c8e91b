"""Assembles programs of classic BPF, for socket filters and for seccomp."""

import contextlib
import ctypes
import struct
from collections.abc import Iterator, Sequence

# An operation, how many instructions to skip if its test holds and if it does not, and a constant.
Instruction = tuple[int, int, int, int]

LOAD_WORD, LOAD_HALF, LOAD_BYTE, LOAD_LENGTH = 0x20, 0x28, 0x30, 0x80
SHIFT_LEFT, SHIFT_RIGHT, KEEP = 0x64, 0x74, 0x07
IF_EQUAL, IF_EQUAL_TO_KEPT, IF_ANY_BIT, RETURN = 0x15, 0x1D, 0x45, 0x06


@contextlib.contextmanager
def program(instructions: Sequence[Instruction]) -> Iterator[bytes]:
    """Yields a `sock_fprog`, which is valid within the block."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    yield struct.pack("HP", len(instructions), ctypes.addressof(code))
