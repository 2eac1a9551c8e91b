"""Limits the shape of a JSON body as its bytes arrive."""

from itertools import accumulate

from pdserve_router.errors import ApiError

MAX_DEPTH = 128
MAX_NODES = 2**17  # objects, arrays and fields
_BEYOND_16_BITS = (b"\xf0", b"\xf1", b"\xf2", b"\xf3", b"\xf4", b"\\ud", b"\\uD")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class JsonMeter:
    """Measures JSON, in chunks that may be cut anywhere. Whether it is valid is the decoder's to say."""

    def __init__(self, max_values: int) -> None:
        self._max_values = max_values
        self._open_escape = b""
        self._in_string = 0
        self._depth = 0
        self.deepest = self.nodes = self.commas = 0
        self.character_bytes = 1  # Python stores every character of a string at the width of the widest
        self._tail = b""

    def feed(self, chunk: bytes) -> None:
        self._note_width(self._tail + chunk)
        data = (self._open_escape + chunk).replace(b"\\\\", b"")
        self._open_escape = b"\\" if data.endswith(b"\\") else b""
        between_quotes = data.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE).split(b'"')
        structure = b"".join(between_quotes[self._in_string :: 2])
        self._in_string ^= (len(between_quotes) - 1) % 2
        steps = memoryview(structure.translate(_DEPTH_STEPS, b",:")).cast("b")
        depths = list(accumulate(steps, initial=self._depth))
        self._depth, self.deepest = depths[-1], max(self.deepest, max(depths))
        self.nodes += sum(map(structure.count, b"[{:"))
        self.commas += structure.count(b",")
        if self.deepest > MAX_DEPTH:
            raise ApiError(f"the body is nested more than {MAX_DEPTH} levels deep")
        if self.nodes > MAX_NODES:
            raise ApiError(f"the body has more than {MAX_NODES} objects, arrays and fields", status=413)
        if self.commas >= self._max_values:
            raise ApiError(f"the body has more than {self._max_values} values", status=413)

    def _note_width(self, data: bytes) -> None:
        self._tail = data[-2:]  # an escape may be cut
        if self.character_bytes < 4 and not (data.isascii() and (b"\\" not in data or b"\\u" not in data)):
            self.character_bytes = 4 if any(start in data for start in _BEYOND_16_BITS) else 2
