"""Estimates what each worker's prefix cache holds. A wrong estimate costs only time."""

import hashlib
from collections import OrderedDict

BLOCK_TOKENS = 64
_MAX_BLOCKS = 2**16  # for each worker


def stable_hash(data: bytes, secret: bytes) -> int:
    """It is the same in all of a router's processes, and no client can predict it."""
    return int.from_bytes(hashlib.blake2b(data, key=secret, digest_size=7).digest())


def block_hashes(tokens: list[int], secret: bytes) -> list[int]:
    """Each stands for all tokens up to its block's end. The last token is never cached."""
    hashes, last = [], stable_hash(b"", secret)
    for stop in range(BLOCK_TOKENS, len(tokens), BLOCK_TOKENS):
        hashes.append(last := hash((last, *tokens[stop - BLOCK_TOKENS : stop])))
    return hashes


def salted(hashes: list[int], salt: str, secret: bytes) -> list[int]:
    seed = stable_hash(salt.encode(), secret)
    return [hash((seed, each)) for each in hashes]


def block_keys(tokens: list[int], salt: str, secret: bytes) -> list[int]:
    return salted(block_hashes(tokens, secret), salt, secret)


class PrefixIndex:
    """Remembers the prompt blocks that were sent to one worker.

    Forgets as the worker does: the least recently used first, and a prompt's end before its start.
    """

    def __init__(self, tokens: int) -> None:
        self._capacity = min(tokens // BLOCK_TOKENS, _MAX_BLOCKS)
        self._keys: OrderedDict[int, None] = OrderedDict()

    def remember(self, keys: list[int]) -> None:
        for key in reversed(keys[: self._capacity]):
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._capacity:
            self._keys.popitem(last=False)

    def tokens_of(self, keys: list[int]) -> int:
        return BLOCK_TOKENS * next((at for at, key in enumerate(keys) if key not in self._keys), len(keys))
