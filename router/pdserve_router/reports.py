"""Reports each finished request: in the metrics, in a trace and in the log."""

from typing import TYPE_CHECKING, get_args

from pdserve_api.keys import Keys, tenants_of
from pdserve_router.errors import ApiError
from pdserve_router.fleet.misses import Miss, Reason
from pdserve_router.metrics import Metrics
from pdserve_router.request_log import RequestLog
from pdserve_router.tenant_limits import OverLimitError
from pdserve_router.tenants import UNNAMED

if TYPE_CHECKING:
    from pdserve_router.tracing import Tracer

MAX_TENANT_LABELS = 512  # twice the keys of a file; later names count as one

_OTHER = "other"
_TOKEN_KINDS = ("prompt", "cached", "completion")


class Reports:
    """Does all of its work at a request's end, so a token costs nothing."""

    def __init__(self, metrics: Metrics, keys: Keys | None, tracing_endpoint: str | None) -> None:
        self._metrics = metrics
        self._keys = keys
        self._labels: set[str] = set()
        self._tracer: Tracer | None = None
        if tracing_endpoint is not None:
            from pdserve_router import tracing

            self._tracer = tracing.Tracer(tracing_endpoint)
        self._declare_tenants()
        for reason in get_args(Reason):
            metrics.prefix_misses.labels(Miss(reason).public_reason)

    def finish(self, log: RequestLog, status: int, error: ApiError | None, *, is_poll: bool) -> None:
        self._metrics.requests.labels(log.route, str(status)).inc()
        if log.route == "/metrics":
            self._declare_tenants()
        if log.tenant is not None and not is_poll:
            self._count(log, self._label(log.tenant.settings.name), status, error)
            if self._tracer is not None:
                log.trace_id = self._tracer.record(log, status, error)
        log.write(status, error, is_poll=is_poll)

    def close(self) -> None:
        if self._tracer is not None:
            self._tracer.close()

    def _count(self, log: RequestLog, tenant: str, status: int, error: ApiError | None) -> None:
        self._metrics.tenant_requests.labels(tenant, str(status)).inc()
        if isinstance(error, OverLimitError):
            self._metrics.tenant_limited.labels(tenant).inc()
        counts = log.prompt_tokens, log.cached_tokens, log.completion_tokens
        for kind, count in zip(_TOKEN_KINDS, counts, strict=True):
            self._metrics.tenant_tokens.labels(tenant, kind).inc(count)
        if miss := log.miss:
            self._metrics.prefix_misses.labels(miss.public_reason).inc()

    def _declare_tenants(self) -> None:
        """A series that exists before its first request lets `increase` see that request."""
        for name in {each.name for each in tenants_of(self._keys or "").values()}:
            self._label(name)

    def _label(self, name: str | None) -> str:
        label = name or UNNAMED
        if label not in self._labels:
            if len(self._labels) >= MAX_TENANT_LABELS:
                return _OTHER
            self._labels.add(label)
            self._metrics.tenant_limited.labels(label)
            for status in ("200", "429"):
                self._metrics.tenant_requests.labels(label, status)
            for kind in _TOKEN_KINDS:
                self._metrics.tenant_tokens.labels(label, kind)
        return label
