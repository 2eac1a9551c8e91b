"""Traces, as a collector on loopback decodes them with the protocol's own library."""

import asyncio
import logging
import socket
import subprocess
import sys
import threading

import openai
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from pdserve_api import wire
from pdserve_router import tracing
from tests.router.rig import eventually

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TIMES = {"queue_seconds": 0.01, "prefill_seconds": 0.02, "transfer_seconds": 0.015}


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


class Collector:
    def __init__(self):
        self.spans = []

    async def receive(self, request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            assert attributes(resource.resource)["service.name"] == "pdserve"
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        body = ExportTraceServiceResponse().SerializeToString()
        return web.Response(body=body, content_type="application/x-protobuf")

    async def root(self):
        """Waits for the next request's own span, which is sent after all of its others."""
        roots = lambda: [each for each in self.spans if each.kind == Span.SPAN_KIND_SERVER]  # noqa: E731
        await eventually(lambda: asyncio.sleep(0, roots()))
        self.spans.remove(root := roots()[0])
        return root

    def children(self, parent):
        return [each for each in self.spans if each.parent_span_id == parent.span_id]


@pytest.fixture
async def traced(unstarted, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    collector, app = Collector(), web.Application()
    app.router.add_post("/v1/traces", collector.receive)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    unstarted.push_async_callback(runner.cleanup)
    await web.SockSite(runner, listener := socket.create_server(("127.0.0.1", 0))).start()
    await unstarted.start(api_key="sesame", tracing_endpoint=f"http://127.0.0.1:{listener.getsockname()[1]}")
    return unstarted, collector


async def fill(attempt):
    """Takes as long as it reports."""
    await asyncio.sleep(0.04)
    attempt._link.send(
        wire.Outputs([wire.Output(attempt._number, [5], None, None, fill=wire.FillReport(**TIMES))])
    )


async def test_a_trace_has_every_phase_and_each_resume_under_the_caller_s_span(traced, caplog):
    caplog.set_level(logging.INFO, "pdserve.requests")
    rig, collector = traced
    _, decode = await rig.add_pair(manual=True)
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "a=b", "X-Request-Id": "mine"}
    call = rig.chat([{"role": "user", "content": "a secret"}], extra_headers=headers)
    await fill(first := await decode.next_attempt())
    await fill(first)  # it was retracted
    first.give_back("prefill_lost")
    (await decode.next_attempt()).finish()
    reply, root = await call, await collector.root()

    assert (root.trace_id.hex(), root.parent_span_id.hex(), root.trace_state) == (TRACE, PARENT, "a=b")
    wanted = {"gen_ai.request.id": "mine", "gen_ai.usage.output_tokens": reply.usage.completion_tokens}
    assert attributes(root).items() >= wanted.items() and first.request.client_id == "mine"
    phases = collector.children(root)
    filling = ["queue", "prefill", "handoff"]
    assert [each.name for each in phases] == [*filling, "decode", "resume", "decode", "resume", "decode"]
    resumes = [each for each in phases if each.name == "resume"]
    assert [attributes(each)["pdserve.cause"] for each in resumes] == ["retraction", "prefill_lost"]
    assert [[each.name for each in collector.children(resume)] for resume in resumes] == [filling] * 2
    seconds = [(each.end_time_unix_nano - each.start_time_unix_nano) / 1e9 for each in phases[:3]]
    assert seconds == pytest.approx(list(TIMES.values()), abs=1e-4)
    for parent in (root, *resumes):
        for each in collector.children(parent):
            times = [parent.start_time_unix_nano, each.start_time_unix_nano]
            times += [each.end_time_unix_nano, parent.end_time_unix_nano]
            assert times == sorted(times), each.name
    (line,) = [each.fields for each in caplog.records if each.name == "pdserve.requests"]
    assert line["trace_id"] == TRACE
    assert not any(word in str([root, collector.spans]) for word in ("secret", "sesame"))


async def test_what_is_traced_and_how_much(traced):
    rig, collector = traced
    worker = await rig.start_worker("colocated")
    worker.prefix_tokens = 4096
    rig.router.links.update([worker.address])
    await rig.wait_for_state(worker, "ready")
    await rig.chat(extra_headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})  # not sampled
    with pytest.raises(openai.AuthenticationError):
        await rig.chat(extra_headers={"Authorization": "Bearer wrong"})
    await rig.complete([5] * 99, n=40, extra_headers={"traceparent": "nonsense"})
    root = await collector.root()
    assert (root.name, root.parent_span_id) == ("POST /v1/completions", b"")
    assert attributes(root)["pdserve.prefix_miss"] == "new"
    assert len(collector.spans) == tracing.MAX_SPANS - 1
    assert {each.name for each in collector.spans} == {"queue", "prefill", "decode"}

    worker.on_attempt = lambda attempt: attempt.give_back("invalid")
    with pytest.raises(openai.BadRequestError):
        await rig.chat()
    root = await collector.root()
    assert (attributes(root)["error.type"], root.status.code) == ("invalid_request", Status.STATUS_CODE_UNSET)
    assert [each.name for each in collector.children(root)] == ["queue"]


def test_a_collector_that_takes_nothing_does_not_hold_up_a_shutdown(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(tracing, "_EXPORT_SECONDS", 0.05)
    monkeypatch.setattr(tracing.TracerProvider, "shutdown", lambda _: released.wait(30) or released.set())
    tracing.Tracer("http://127.0.0.1:4318").close()  # it has no span to send
    assert not released.is_set()
    released.set()


def test_without_an_endpoint_the_sdk_is_never_loaded():
    check = "import sys, pdserve_router.server; sys.exit('opentelemetry' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
