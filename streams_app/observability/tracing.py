"""OpenTelemetry: the publisher's trace continues in the handler. Active once a provider is set."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from streams_app.core import middleware
from streams_app.core.text import printable, scrub, shorten
from streams_app.event import Event

_propagator = TraceContextTextMapPropagator()


def install() -> None:
    middleware.current_traceparent = _current_traceparent
    middleware.around_handlers.insert(0, _trace_handler)


def _current_traceparent() -> str:
    if trace.get_current_span() is trace.INVALID_SPAN:
        return ""
    carrier: dict[str, str] = {}
    _propagator.inject(carrier)
    return carrier.get("traceparent", "")


def _trace_handler(run: middleware.HandlerRun, call_next: Callable[[], None]) -> None:
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        call_next()
    else:
        with _span(*run):
            call_next()


@contextmanager
def _span(group: str, events: Sequence[Event], traceparents: Sequence[str]) -> Iterator[None]:
    parents = [_propagator.extract({"traceparent": text}) for text in traceparents if text]
    stream, single = events[0].stream, len(events) == 1
    attributes: dict[str, str | int] = {
        "messaging.system": "redis",
        "messaging.operation.type": "process",
        "messaging.destination.name": stream,
        "messaging.consumer.group.name": group,
    }
    if single:
        attributes |= {
            "messaging.message.id": events[0].id,
            "cloudevents.event_type": events[0].type,
        }
    else:
        attributes["messaging.batch.message_count"] = len(events)
    # A batch has many causes, so it links to them all and continues none.
    causes = [] if single else [trace.get_current_span(p).get_span_context() for p in parents]
    with trace.get_tracer("streams_app").start_as_current_span(
        f"process {stream}",
        context=parents[0] if single and parents else None,
        kind=trace.SpanKind.CONSUMER,
        attributes=attributes,
        links=[trace.Link(cause) for cause in causes],
        # OpenTelemetry would record the error's text as it is, sensitive values and all.
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield
        except Exception as error:
            text = scrub(f"{type(error).__name__}: {error}", *(event.data for event in events))
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(trace.StatusCode.ERROR, shorten(printable(text), 500))
            raise
