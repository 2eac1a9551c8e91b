"""Hashes every byte of a checkpoint's tensors, mostly while they are read anyway.

Each tensor has a digest of its own, so neither the files' layout nor the split into ranks changes the result.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_worker.checkpoint.stored_tensors import StoredTensor
from pdserve_worker.distributed.group import Group

_FIRST_RELEASE_WHOLE_BYTES = 16 * 2**30
_SAMPLED_ROWS = 4


class _Progress(NamedTuple):
    hashed: list[int]  # tensors, by their place among the sorted names
    needed: list[int]  # those that the rank read a part of, and did not hash


class Digests:
    """Collects one rank's digests. The machine that loads a tensor is also the one that hashes it."""

    def __init__(self, stored: Mapping[str, StoredTensor], ranks_per_node: int, threads: int = 1) -> None:
        self._stored = stored
        self._ranks_per_node = ranks_per_node
        self._known: dict[str, bytes] = {}
        self._pending: dict[str, Future[bytes]] = {}
        self._needed: set[str] = set()
        self._threads = ThreadPoolExecutor(threads, "fingerprint")
        self._is_finished = False

    def read(self, name: str) -> Tensor:
        """Returns a tensor's bytes. Each chunk is hashed while it is still in the processor's cache."""
        stored = self._stored[name]
        data = torch.empty(stored.size, dtype=torch.uint8)
        self._known[name] = _digest(stored.read_into(data.numpy().data))
        return data

    def chunks(self, name: str) -> Iterator[bytes]:
        """Yields a tensor's bytes. If the caller does not take them all, `finish` reads them."""
        self._needed.add(name)
        return self._hashed_chunks(name)

    def note_part(self, name: str, index: int, parts: int) -> None:
        """Notes that this rank reads one of a tensor's parts. One rank on its machine hashes them all."""
        self._needed.add(name)
        readers = min(parts, self._ranks_per_node)
        is_own = zlib.crc32(name.encode()) % readers == index % readers
        if is_own:
            self.hash_meanwhile(name)

    def hash_meanwhile(self, name: str) -> None:
        """Hashes a tensor on another thread, which reads it again from the page cache."""
        if name not in self._pending and not self._is_finished:
            self._pending[name] = self._threads.submit(_digest, self._stored[name].chunks())

    def wait(self) -> None:
        """Waits for the digests that the background thread has been given."""
        self._known = {name: future.result() for name, future in self._pending.items()} | self._known

    def finish(self, world: Group) -> str:
        """Hashes what is left, and returns the fingerprint. Every rank of `world` must call it."""
        names = sorted(self._stored)
        self.wait()
        self._is_finished = True
        self._threads.shutdown()
        if world.size > self._ranks_per_node:  # nodes may load different tensors, so compare samples too
            is_first = world.rank % self._ranks_per_node == 0
            _require_same(world.exchange(_sequential(self._stored, whole=False) if is_first else "", str))
        _require_same(world.exchange(_digest(name.encode() for name in names).hex(), str))
        for place in self._own_leftovers(names, world):
            self._known[names[place]] = _digest(self._stored[names[place]].chunks())
        own = {place: self._known[name] for place, name in enumerate(names) if name in self._known}
        digests: dict[int, bytes] = {}
        for each in world.exchange(own, dict[int, bytes]):
            for place, digest in each.items():
                _require_same([digests.setdefault(place, digest), digest])
        return _digest(_label(name, self._stored[name]) + digests[i] for i, name in enumerate(names)).hex()

    def _own_leftovers(self, names: list[str], world: Group) -> list[int]:
        """A machine's ranks share what they used and did not hash, and all ranks share what none used."""
        own = _Progress(
            hashed=[place for place, name in enumerate(names) if name in self._known],
            needed=[place for place, name in enumerate(names) if name in self._needed],
        )
        ranks, count = world.exchange(own, _Progress), min(self._ranks_per_node, world.size)
        local_rank = world.rank % count
        node = ranks[world.rank - local_rank :][:count]
        missed = set().union(*(rank.needed for rank in node)).difference(*(rank.hashed for rank in node))
        unused = set(range(len(names))).difference(*(rank.hashed + rank.needed for rank in ranks))
        return sorted(missed)[local_rank::count] + sorted(unused)[world.rank :: world.size]

    def _hashed_chunks(self, name: str) -> Iterator[bytes]:
        digest = xxhash.xxh3_128()
        for chunk in self._stored[name].chunks():
            digest.update(chunk)
            yield chunk
        self._known[name] = digest.digest()


def first_release_fingerprint(stored: Mapping[str, StoredTensor]) -> str:
    """Returns the `target_fingerprint` that the first release wrote into its drafts."""
    size = sum(path.stat().st_size for path in {tensor.path for tensor in stored.values()})
    return _sequential(stored, whole=size <= _FIRST_RELEASE_WHOLE_BYTES)


def _sequential(stored: Mapping[str, StoredTensor], *, whole: bool) -> str:
    """Hashes the tensors in one stream: whole, or only the first and last rows of each."""
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(stored.items()):
        digest.update(_label(name, tensor))
        is_sampled = not whole and tensor.shape and tensor.shape[0] > _SAMPLED_ROWS
        for chunk in tensor.end_rows(_SAMPLED_ROWS) if is_sampled else tensor.chunks():
            digest.update(chunk)
    return digest.hexdigest()


def _label(name: str, tensor: StoredTensor) -> bytes:
    return f"{name} {tensor.dtype} {tensor.shape}".encode()


def _digest(chunks: Iterable[bytes | memoryview]) -> bytes:
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk)
    return digest.digest()


def _require_same(values: Iterable[str | bytes]) -> None:
    if len(set(filter(None, values))) > 1:
        raise UserError("this worker's ranks read different weights; give all of its nodes the same files")
