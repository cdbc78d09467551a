import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter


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
    request, first, failed, second = spans()
    assert {span.context.trace_id for span in spans()} == {request.context.trace_id}
    assert first.parent.span_id == request.context.span_id
    assert failed.parent.span_id == second.parent.span_id == first.context.span_id
    assert (failed.status.is_ok, second.status.is_ok) == (False, True)


def test_a_batch_links_to_each_cause(world, spans):
    stream = world.declare(batch=10)
    for _ in range(2):
        with trace.get_tracer("test").start_as_current_span("request"):
            stream.publish("t", {})
    world.burst()
    *requests, batch = spans()
    assert [link.context.span_id for link in batch.links] == [r.context.span_id for r in requests]


def test_a_span_hides_sensitive_values(world, spans):
    def leak(event):
        raise ValueError(f"bad {event.data['token']}")

    stream = world.declare(group=None)
    stream.handler("t", group="g", max_attempts=1)(leak)
    stream.publish("t", {"token": "hunter2"})
    world.burst()
    (span,) = spans()
    assert "hunter2" not in span.to_json()
    assert "ValueError" in span.status.description
