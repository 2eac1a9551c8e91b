"""Decides when each deployment is reconciled: one task for each, woken by changes and by time."""

import asyncio
import contextlib
import logging
from http import HTTPStatus

import aiohttp
import msgspec

from pdserve_api.fleet_report import FLEET_PATH, TRAFFIC_PATH, FleetReport, Traffic
from pdserve_api.launch import http_url
from pdserve_api.spec import KIND
from pdserve_operator.kube.cache import Cache, Key
from pdserve_operator.kube.client import ApiError, Client
from pdserve_operator.metrics import Metrics
from pdserve_operator.names import CONTROL_PORT, MANAGER, MANAGER_LABEL, Object, Owner, is_terminating
from pdserve_operator.observed_state import pod_ip, routers_behind, routers_to_poll
from pdserve_operator.reconcile import Reconciler
from pdserve_operator.settings import Settings

_CHILD_KINDS = (
    "PDPool",
    "Deployment",
    "Pod",
    "Service",
    "PodDisruptionBudget",
    "NetworkPolicy",
    "Job",
    "PersistentVolumeClaim",
)
WATCHED = {KIND: ""} | dict.fromkeys(_CHILD_KINDS, f"{MANAGER_LABEL}={MANAGER}")  # with their label selectors

_CONCURRENT_RECONCILES = 8  # more would only keep admission reviews waiting
_CONCURRENT_REFRESHES = 4  # only so many queue for a turn, so that new specs overtake the others
_BATCH_SECONDS = 0.1  # one change comes as several events
_FIRST_RETRY_SECONDS = 0.25
_MAX_RETRY_SECONDS = 30
_RELIST_SECONDS = 300
_POLL_TIMEOUT = aiohttp.ClientTimeout(total=3)
_MAX_REPORT_BYTES = 4 * 2**20

logger = logging.getLogger(__name__)


class Controller:
    """Runs a reconcile loop for each deployment, while this replica is the leader."""

    def __init__(self, settings: Settings, client: Client, session: aiohttp.ClientSession) -> None:
        self.cache = Cache(self._wake)
        self.metrics = Metrics(lambda: self.cache.resources() if self._is_leading else [])
        self._settings = settings
        self._client = client
        self._session = session
        self._is_leading = False
        self._loops: dict[Key, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._reconcile_limit = asyncio.Semaphore(_CONCURRENT_RECONCILES)
        self._refresh_limit = asyncio.Semaphore(_CONCURRENT_REFRESHES)

    async def list_all(self) -> None:
        """Fills the cache. No reconcile may start earlier, as it would take an unlisted child for deleted."""
        while True:
            try:
                for kind, selector in WATCHED.items():
                    self.cache.replace(
                        kind, await self._client.list(kind, self._settings.watch_namespace, selector)
                    )
                return
            except ApiError as error:
                logger.warning("cannot list %s objects: %s", kind, error)
                await asyncio.sleep(2)

    async def keep_listing(self) -> None:
        while True:
            await asyncio.sleep(_RELIST_SECONDS)
            await self.list_all()

    def set_leading(self, is_leading: bool) -> None:
        if is_leading == self._is_leading:
            return
        logger.info("this replica %s", "reconciles" if is_leading else "no longer reconciles")
        self._is_leading = is_leading
        self.metrics.leader.set(is_leading)
        while self._loops:
            self._loops.popitem()[1][0].cancel()
        for owner in map(Owner.of, self.cache.resources()):
            self._wake((owner.namespace, owner.name))

    def _wake(self, key: Key) -> None:
        if key in self._loops:
            self._loops[key][1].set()
        elif self._is_leading and self.cache.resource(key):
            changed = asyncio.Event()
            self._loops[key] = asyncio.create_task(self._reconcile_loop(key, changed)), changed

    async def _reconcile_loop(self, key: Key, changed: asyncio.Event) -> None:
        reconciler, retry = None, _FIRST_RETRY_SECONDS
        while (resource := self.cache.resource(key)) and not is_terminating(resource):
            if reconciler is None or reconciler.owner != Owner.of(resource):
                reconciler = Reconciler(Owner.of(resource), self._settings, self._client, self.cache)
            try:
                wait, retry = await self._reconcile(key, reconciler, changed), _FIRST_RETRY_SECONDS
                self.metrics.reconciles.labels("ok").inc()
            except Exception as error:  # one deployment's trouble must not stop the others
                wait, retry = retry, min(2 * retry, _MAX_RETRY_SECONDS)
                self._log_failure(key, error)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), wait)
            await asyncio.sleep(_BATCH_SECONDS)
        del self._loops[key]

    async def _reconcile(self, key: Key, reconciler: Reconciler, changed: asyncio.Event) -> float:
        changed.clear()
        addresses = [pod_ip(pod) for pod in routers_to_poll(self.cache.children(key, "Pod"))]
        headers = await reconciler.router_headers() if addresses else {}
        answers = await asyncio.gather(*(self._fetch_report(address, headers) for address in addresses))
        reports = dict(zip(addresses, answers, strict=True))
        is_refresh = _is_observed(self.cache.resource(key) or {})
        async with self._refresh_limit if is_refresh else contextlib.nullcontext(), self._reconcile_limit:
            resource, pods = self.cache.resource(key), self.cache.children(key, "Pod")
            if resource is None or is_terminating(resource) or Owner.of(resource) != reconciler.owner:
                return 0
            if addresses != [pod_ip(pod) for pod in routers_to_poll(pods)]:
                return 0
            with self.metrics.reconcile_seconds.time():
                wait = await reconciler.reconcile(resource, pods, reports)
        if traffic := reconciler.traffic:
            behind = routers_behind(pods, reports, traffic)
            await asyncio.gather(*(self._send_traffic(pod_ip(pod), headers, traffic) for pod in behind))
        return wait

    async def _send_traffic(self, address: str, headers: dict[str, str], traffic: Traffic) -> None:
        """A router that misses it says so in its next report."""
        url, body = http_url(address, CONTROL_PORT) + TRAFFIC_PATH, msgspec.json.encode(traffic)
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with self._session.put(
                url, data=body, headers=headers, timeout=_POLL_TIMEOUT, allow_redirects=False
            ):
                pass

    async def _fetch_report(self, address: str, headers: dict[str, str]) -> FleetReport | None:
        url = http_url(address, CONTROL_PORT) + FLEET_PATH
        with contextlib.suppress(aiohttp.ClientError, OSError, msgspec.DecodeError):
            async with self._session.get(
                url, headers=headers, timeout=_POLL_TIMEOUT, allow_redirects=False, auto_decompress=False
            ) as response:
                if 0 < (response.content_length or 0) <= _MAX_REPORT_BYTES:
                    return msgspec.json.decode(await response.read(), type=FleetReport)
        return None

    def _log_failure(self, key: Key, error: Exception) -> None:
        is_expected = isinstance(error, ApiError)
        if isinstance(error, ApiError) and error.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
            logger.info("%s/%s changed meanwhile: %s", *key, error)
        else:
            self.metrics.reconciles.labels("error").inc()
            logger.error("cannot reconcile %s/%s: %s", *key, error, exc_info=not is_expected)


def _is_observed(resource: Object) -> bool:
    observed = resource.get("status", {}).get("observedGeneration")
    return bool(observed == resource.get("metadata", {}).get("generation"))
