"""Knows what each worker's prefix cache holds, from its reports. A stale answer costs only time."""

import itertools
import time
from collections import OrderedDict
from typing import NamedTuple

from pdserve_api.page_keys import key_scheme, reporting_stride
from pdserve_api.wire import CacheChanges, WorkerInfo
from pdserve_router.fleet.context import EncodedContext

EXPECTED_SECONDS = 30.0  # for which a prompt that was sent counts as cached, if the worker says nothing of it
_MOST_EXPECTED_PAGES = 8192  # of one prompt; so many already decide where its twins go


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

    def missing(self, context: EncodedContext) -> list[int]:
        """The first digests that the worker will report once it has computed the context."""
        digests = context.digests(self.scheme)[: self._most_pages] if self._most_pages else []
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

    def held(self, context: EncodedContext) -> Held:
        if not self._most_pages:
            return Held()
        expected, now = self._expected, time.monotonic()
        while expected and next(iter(expected.values())) < now:
            expected.popitem(last=False)
        paged = usable = 0
        for count, digest in enumerate(context.digests(self.scheme), start=1):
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
