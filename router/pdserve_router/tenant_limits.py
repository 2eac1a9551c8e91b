"""Keeps each tenant to the limits of the key file."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterator

from pdserve_router.errors import ApiError
from pdserve_router.shared import Shared
from pdserve_router.tenants import Tenant

_SECOND = 10**9  # in nanoseconds, which the processes' counts hold
_MINUTE = 60 * _SECOND
_CHARGE_SECONDS = 1.0  # between charges for a running request's tokens


class OverLimitError(ApiError):
    """Refuses a tenant that has reached a limit of its own."""

    def __init__(self, limit: str, retry_after: int) -> None:
        super().__init__(
            f"this key's tenant has reached its rate limit of {limit}", status=429, code="rate_limit_exceeded"
        )
        self.retry_after = retry_after


class TokenBucket:
    """Holds a minute's tokens, refills evenly, and can be overdrawn.

    Its whole state is the time at which it will be full again: the latest that any process has written.
    """

    def __init__(self, shared: Shared, tenant: str, per_minute: int) -> None:
        self._full_at = shared.tally(f"tokens of {tenant} at {per_minute}")
        self._per_minute = per_minute

    def refuse_if_empty(self) -> None:
        if (wait := max(self._full_at.parts) - time.monotonic_ns() - _MINUTE) >= 0:
            raise OverLimitError(f"{self._per_minute} tokens a minute", math.floor(wait / _SECOND) + 1)

    def take(self, tokens: int) -> None:
        start = max(*self._full_at.parts, time.monotonic_ns())
        self._full_at.set_own(min(start + tokens * _MINUTE // self._per_minute, 2**63 - 1))


class Allowance:
    """Charges one request's tokens: its prompts before they are sent, and its reply as it grows."""

    def __init__(self, bucket: TokenBucket | None, generated: Callable[[], int]) -> None:
        self._bucket = bucket
        self._generated = generated
        self._charged = 0
        self._timer: asyncio.TimerHandle | None = None

    def begin(self, prompt_tokens: int) -> None:
        """Checks again, since a burst of requests all find the bucket full before any is tokenised."""
        if self._bucket is not None and self._timer is None:
            self._bucket.refuse_if_empty()
            self._bucket.take(prompt_tokens)
            self._keep_charging()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._charge()

    def _keep_charging(self) -> None:
        self._charge()
        self._timer = asyncio.get_running_loop().call_later(_CHARGE_SECONDS, self._keep_charging)

    def _charge(self) -> None:
        if self._bucket is not None and (new := self._generated() - self._charged) > 0:
            self._bucket.take(new)
            self._charged += new


class Limits:
    """Counts each tenant's requests and tokens over all of the router's processes."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared

    @contextlib.contextmanager
    def admit(self, tenant: Tenant, generated: Callable[[], int]) -> Iterator[Allowance]:
        """The block lasts as long as the request. `generated` returns how many tokens it has so far."""
        most, per_minute = tenant.settings.max_requests, tenant.settings.tokens_per_minute
        bucket = None if per_minute is None else TokenBucket(self._shared, tenant.id, per_minute)
        if bucket is not None:
            bucket.refuse_if_empty()
        requests = self._shared.tally(f"requests of {tenant.id}")  # also without a limit: one may be added
        requests.add(1)
        try:
            if most is not None and requests.total > most:
                raise OverLimitError(f"{most} requests at once", retry_after=1)
            with contextlib.closing(Allowance(bucket, generated)) as allowance:
                yield allowance
        finally:
            requests.add(-1)
