import pytest
from django.db import transaction
from opentelemetry import propagate, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from streams_app import Stream


@pytest.fixture
def spans(monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter.get_finished_spans


def test_one_trace_runs_from_the_request_through_a_retry_and_a_chain(world, spans):
    stream = world.declare(types=["second"])
    stream.handler("first", group="g")(lambda event: stream.publish("second", {"fails": 1}))
    with trace.get_tracer("test").start_as_current_span("request"):
        stream.publish("first", {})
    world.burst()
    sent, request, sent_on, first, failed, second = spans()
    assert {span.context.trace_id for span in spans()} == {request.context.trace_id}
    chain = [request, sent, first, sent_on, failed]
    assert [span.parent.span_id for span in chain[1:]] == [s.context.span_id for s in chain[:-1]]
    assert second.parent == failed.parent
    assert (failed.status.is_ok, second.status.is_ok) == (False, True)
    assert [(s.kind.name, s.attributes["messaging.operation.name"]) for s in (sent, first)] == [
        ("PRODUCER", "send"),
        ("CONSUMER", "process"),
    ]


def test_a_span_carries_tracestate_and_covers_the_commit(world, spans):
    stream, in_hook = Stream("s"), []
    stream.handler("t", group="g")(
        lambda event: transaction.on_commit(lambda: in_hook.append(trace.get_current_span()))
    )
    incoming = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "vendor=1"}
    with trace.get_tracer("test").start_as_current_span("request", propagate.extract(incoming)):
        stream.publish("t", {})
    world.burst()
    assert (in_hook[0].name, spans()[-1].context.trace_state["vendor"]) == ("process s", "1")


def test_a_batch_links_to_each_cause(world, spans):
    stream = world.declare(batch=10)
    for _ in range(2):
        with trace.get_tracer("test").start_as_current_span("request"):
            stream.publish("t", {})
    world.burst()
    *requests, batch = spans()
    assert [link.context.span_id for link in batch.links] == [
        r.context.span_id for r in requests[::2]
    ]


def test_a_span_hides_sensitive_values(world, spans):
    def leak(event):
        raise ValueError(f"bad {event.data['token']}")

    stream = world.declare(group=None)
    stream.handler("t", group="g", max_attempts=1)(leak)
    stream.publish("t", {"token": "hunter2"})
    world.burst()
    _, span = spans()
    assert "hunter2" not in span.to_json()
    assert "ValueError" in span.status.description
