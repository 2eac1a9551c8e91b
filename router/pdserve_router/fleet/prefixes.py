"""Knows what each worker's prefix cache holds, from its reports. A stale answer costs only time."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from pdserve_api.page_keys import KeyScheme, digest_of, extend_keys, key_scheme, reporting_stride
from pdserve_api.wire import CacheChanges, Request, WorkerInfo, packed

EXPECTED_SECONDS = 30.0  # for which a prompt that was sent counts as cached, if the worker says nothing of it
_MOST_EXPECTED_PAGES = 8192  # of one prompt; so many already decide where its twins go


class ContextKeys:
    """The keys of a request's pages that could be cached, hashed once for each scheme.

    It also packs the prompt. A first call takes time in proportion to the context, and may run in a thread.
    """

    def __init__(
        self, request: Request, emitted: Sequence[int] = (), of_prompt: "ContextKeys | None" = None
    ) -> None:
        self._request = request
        self._emitted = emitted[:-1]  # the boundary token has no state yet
        self._of_prompt = of_prompt
        self._packed = b""
        self._keys: dict[KeyScheme, list[bytes]] = {}
        self._digests: dict[KeyScheme, list[int]] = {}

    def followed_by(self, emitted: Sequence[int]) -> "ContextKeys":
        """Returns those of a resume, which hashes only what follows this prompt."""
        return ContextKeys(self._request, emitted, self) if emitted else self

    def packed_prompt(self) -> bytes:
        self._packed = self._packed or packed(self._request.prompt)
        return self._packed

    def keys(self, scheme: KeyScheme) -> list[bytes]:
        if scheme not in self._keys:
            tokens = [*self._request.prompt, *self._emitted] if self._emitted else self._request.prompt
            count = (len(tokens) - 1) // scheme.page_tokens  # the last token is always computed
            known = [*self._of_prompt.keys(scheme)] if self._of_prompt else []
            self._keys[scheme] = extend_keys(known, self._request, tokens, count, scheme)
        return self._keys[scheme]

    def digests(self, scheme: KeyScheme) -> list[int]:
        if scheme not in self._digests:
            known = self._of_prompt.digests(scheme) if self._of_prompt else []
            self._digests[scheme] = [*known, *map(digest_of, self.keys(scheme)[len(known) :])]
        return self._digests[scheme]


class Held(NamedTuple):
    """How many leading tokens of a context a worker has."""

    usable: int = 0  # that it need not compute
    paged: int = 0  # whose pages it has, with a snapshot at their end or without


class PrefixIndex:
    """Holds the keys that one worker has reported, and those that it is about to compute."""

    def __init__(self, info: WorkerInfo) -> None:
        self.scheme = key_scheme(info.compatibility)
        self._most_pages = info.prefix_tokens // self.scheme.page_tokens
        self._stride = reporting_stride(self._most_pages)
        self._needs_snapshots = info.needs_snapshots
        self._pages: set[int] = set()
        self._snapshots: set[int] = set()
        self._expected: OrderedDict[int, float] = OrderedDict()  # until when; the earliest first

    def update(self, changes: CacheChanges) -> None:
        for own, theirs in ((self._pages, changes.pages), (self._snapshots, changes.snapshots)):
            own.update(theirs.held)
            own.difference_update(theirs.dropped)
        for digest in changes.pages.held + changes.pages.dropped:
            self._expected.pop(digest, None)

    def missing(self, keys: ContextKeys) -> list[int]:
        """The first digests that the worker will report once it has computed the context."""
        digests = keys.digests(self.scheme)[: self._most_pages] if self._most_pages else []
        new = (each for each in digests if each not in self._pages and not each % self._stride)
        return list(itertools.islice(new, _MOST_EXPECTED_PAGES))

    def expect(self, digests: list[int]) -> None:
        """So that a burst of one prefix goes to one worker."""
        expected, deadline = self._expected, time.monotonic() + EXPECTED_SECONDS
        for digest in reversed(digests):
            if digest not in self._pages:
                expected[digest] = deadline
                expected.move_to_end(digest)
        while len(expected) > self._most_pages // self._stride:
            expected.popitem(last=False)

    def held(self, keys: ContextKeys) -> Held:
        if not self._most_pages:
            return Held()
        expected, now = self._expected, time.monotonic()
        while expected and next(iter(expected.values())) < now:
            expected.popitem(last=False)
        paged = usable = 0
        for count, digest in enumerate(keys.digests(self.scheme), start=1):
            if digest in expected:
                paged = usable = count
            elif digest in self._pages:
                paged = count
            elif not digest % self._stride:
                break
            if digest in self._snapshots:
                paged = usable = count
        size = self.scheme.page_tokens
        return Held(size * (usable if self._needs_snapshots else paged), size * paged)
