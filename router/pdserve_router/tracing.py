"""Turns a finished request's times into OpenTelemetry spans. They hold no part of a prompt or a reply."""

import itertools
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from pdserve_router.errors import ApiError
from pdserve_router.fleet.statistics import Attempt, Fill, Statistics
from pdserve_router.request_log import RequestLog, error_code

MAX_SPANS = 64  # of one request, which may have many choices and resumes; each takes the loop some time

_TRACES_PATH = "/v1/traces"
_EXPORT_SECONDS = 3.0  # for one batch, and for all that is left at a shutdown
_QUEUED_SPANS = 8192  # more are dropped

_Attributes = Mapping[str, str | int | float | list[str] | None]


class _Phase(NamedTuple):
    name: str
    start: float  # on the clock of `time.perf_counter`
    end: float
    attributes: _Attributes
    inner: "tuple[_Phase, ...]" = ()


class Tracer:
    """Sends spans to a collector over OTLP/HTTP, from the SDK's own thread."""

    def __init__(self, endpoint: str) -> None:
        url = endpoint.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH
        resource = Resource.create({SERVICE_NAME: os.environ.get("OTEL_SERVICE_NAME") or "pdserve"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint=url, timeout=_EXPORT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=_QUEUED_SPANS))
        self._tracer = self._provider.get_tracer("pdserve")
        self._propagator = TraceContextTextMapPropagator()

    def record(self, log: RequestLog, status: int, error: ApiError | None) -> str:
        """Returns the trace's id."""
        epoch, now = log.arrived - log.started, time.perf_counter()
        root = self._tracer.start_span(
            f"POST {log.route}",
            self._propagator.extract(log.trace_headers),
            SpanKind.SERVER,
            start_time=_nanoseconds(epoch + log.started),
        )
        if root.is_recording():
            root.set_attributes(_present(_request_attributes(log, status, error)))
            if status >= 500:
                root.set_status(StatusCode.ERROR)
            room = MAX_SPANS - 1
            for choice, statistics in enumerate(log.statistics):
                if room > 0:
                    room = self._add(root, _phases(statistics, now), {"pdserve.choice": choice}, epoch, room)
        root.end(_nanoseconds(epoch + now))
        return format_trace_id(root.get_span_context().trace_id)

    def close(self) -> None:
        """With a collector that is down, the SDK would try for 30 s, which is longer than a pod may take."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_EXPORT_SECONDS)

    def _add(self, parent: Span, phases: list[_Phase], common: _Attributes, epoch: float, room: int) -> int:
        """Returns how many more spans the request may have."""
        for phase in phases:
            if room > 0:
                span = self._tracer.start_span(
                    phase.name,
                    set_span_in_context(parent),
                    attributes=_present({**common, **phase.attributes}),
                    start_time=_nanoseconds(epoch + phase.start),
                )
                room = self._add(span, list(phase.inner), common, epoch, room - 1)
                span.end(_nanoseconds(epoch + phase.end))
        return room


def _request_attributes(log: RequestLog, status: int, error: ApiError | None) -> _Attributes:
    miss = log.miss
    return {
        "http.request.method": "POST",
        "http.route": log.route,
        "http.response.status_code": status,
        "error.type": error_code(error) if error else None,
        "gen_ai.request.id": log.request_id,
        "gen_ai.response.id": log.reply_id,
        "gen_ai.response.finish_reasons": list(log.finishes) or None,
        "gen_ai.usage.input_tokens": log.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": log.cached_tokens,
        "gen_ai.usage.output_tokens": log.completion_tokens,
        "gen_ai.latency.time_to_first_token": log.first_token_seconds,
        "pdserve.tenant": log.tenant.name if log.tenant else None,
        "pdserve.prefix_miss": miss.public_reason if miss else None,
        "pdserve.changed_message": miss.message if miss else None,
    }


def _phases(statistics: Statistics, now: float) -> list[_Phase]:
    """One choice's phases. A resume lasts from the failure or retraction until decoding goes on."""
    phases, failed = list[_Phase](), None
    for attempt in statistics.attempts:
        end = attempt.ended or now
        starts = [attempt.started]
        for earlier, later in itertools.pairwise(attempt.fills):
            starts.append(max(earlier.ended, later.ended - later.seconds))
        starts.append(end)
        fills: Sequence[Fill | None] = attempt.fills or [None]
        for index, fill in enumerate(fills):
            start, stop = starts[index], end if fill is None else max(starts[index], fill.ended)
            filling = _filling(attempt, fill, start, stop)
            if index:
                phases.append(_Phase("resume", start, stop, {"pdserve.cause": "retraction"}, filling))
            elif failed:
                phases.append(_Phase("resume", failed[0], stop, {"pdserve.cause": failed[1]}, filling))
            else:
                phases += filling
            if fill is not None:
                worker = {"pdserve.worker": attempt.decode_name}
                phases.append(_Phase("decode", stop, max(stop, starts[index + 1]), worker))
        failed = end, attempt.failure or "worker_too_small"
    return phases


def _filling(attempt: Attempt, fill: Fill | None, start: float, end: float) -> tuple[_Phase, ...]:
    """Workers report durations, since their clocks may differ. These lay them out on the router's."""
    decode, prefill = {"pdserve.worker": attempt.decode_name}, attempt.prefill_name
    if fill is None:
        return (_Phase("queue", start, end, decode),)
    queued = min(end, start + fill.queue_seconds)
    computed: _Attributes = {
        "pdserve.worker": prefill or attempt.decode_name,
        "pdserve.cached_tokens": fill.cached_tokens,
    }
    phases = (
        _Phase("queue", start, queued, decode),
        _Phase("prefill", queued, min(end, queued + fill.prefill_seconds), computed),
    )
    handoff = _Phase("handoff", max(queued, end - fill.transfer_seconds), end, {"pdserve.worker": prefill})
    return (*phases, handoff) if prefill else phases


def _present(attributes: _Attributes) -> dict[str, str | int | float | list[str]]:
    return {name: value for name, value in attributes.items() if value is not None}


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
