"""Reports progress as log lines, which read well in a terminal and in a pod's log."""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")

_REPORT_SECONDS = 2.0
_log = logging.getLogger(__name__)


def with_progress(items: Sequence[Item], activity: str) -> Iterator[Item]:
    reported = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - reported >= _REPORT_SECONDS:
            _log.info("%s: %d of %d", activity, done, len(items))
            reported = time.monotonic()
        yield item
