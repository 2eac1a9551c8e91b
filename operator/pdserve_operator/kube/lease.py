"""Elects the leader. Every replica answers the webhook, but only the holder of a Lease reconciles."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime

from pdserve_operator.kube.client import RESOURCES, ApiError, Client
from pdserve_operator.names import Object
from pdserve_operator.settings import Settings

_DURATION_SECONDS = 15
_STEP_DOWN_SECONDS = 10  # without a renewal: before another replica may take over
_RETRY_SECONDS = 2

logger = logging.getLogger(__name__)


class Lease:
    """Acquires and renews the operator's Lease."""

    def __init__(self, client: Client, settings: Settings) -> None:
        self._client = client
        self._metadata = {"namespace": settings.pod_namespace, "name": settings.lease_name}
        self._identity = settings.pod_name
        self._live: Object | None = None
        self._changed_at = 0.0  # on our own clock, so that the nodes' clocks may differ

    async def campaign(self, set_leading: Callable[[bool], None]) -> None:
        """Runs until it is cancelled, and then hands the Lease back."""
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_STEP_DOWN_SECONDS) as deadline:
                        while True:
                            started = asyncio.get_running_loop().time()
                            if await self._claim():
                                deadline.reschedule(started + _STEP_DOWN_SECONDS)
                                set_leading(True)
                            await asyncio.sleep(_RETRY_SECONDS)
                set_leading(False)
        finally:
            set_leading(False)
            if self._live and self._live["spec"].get("holderIdentity") == self._identity:
                with contextlib.suppress(ApiError, TimeoutError):
                    await asyncio.wait_for(self._client.replace(self._live | {"spec": {}}), _RETRY_SECONDS)

    async def _claim(self) -> bool:
        try:
            live = await self._client.get("Lease", **self._metadata)
            if live != self._live:
                self._live, self._changed_at = live, time.monotonic()
            holder = live and live["spec"].get("holderIdentity")
            if (
                holder
                and holder != self._identity
                and time.monotonic() < self._changed_at + _DURATION_SECONDS
            ):
                return False
            spec = {
                "holderIdentity": self._identity,
                "leaseDurationSeconds": _DURATION_SECONDS,
                "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            }
            blank = {"apiVersion": RESOURCES["Lease"][0], "kind": "Lease", "metadata": self._metadata}
            write = self._client.replace if live else self._client.create
            self._live = await write((live or blank) | {"spec": spec})
        except ApiError as error:
            logger.warning("cannot claim the Lease: %s", error)
            return False
        return True
