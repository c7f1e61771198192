"""Sends a tree of spans through the OpenTelemetry SDK. Importing this needs the extra `otel`."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SpanExporter, SpanExportResult
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from foldrun.runs.spans import Span

BATCH = 512
TIMEOUT_SECONDS = 2  # the exporter's own default would hold a finished run for ten
_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}

# With no handler, each of the exporter's retries would be a line on the terminal.
logging.getLogger("opentelemetry").addHandler(logging.NullHandler())


class _Batches(SpanProcessor):
    """The SDK's batch processor drops what overflows its queue, and a whole run arrives at once."""

    def __init__(self, exporters: list[SpanExporter]) -> None:
        self._exporters = exporters
        self._spans: list[ReadableSpan] = []

    def on_end(self, span: ReadableSpan) -> None:
        self._spans.append(span)
        if len(self._spans) >= BATCH:
            self.send()

    def send(self) -> None:
        spans, self._spans = self._spans, []
        if spans and SpanExportResult.FAILURE in [exporter.export(spans) for exporter in self._exporters]:
            raise ConnectionError("the OpenTelemetry collector refused them or did not answer in time")

    def shutdown(self) -> None:
        for exporter in self._exporters:
            exporter.shutdown()


@contextmanager
def sending(exporters: list[str], root: Span, traceparent: str) -> Iterator[str]:
    """Yield the root's own traceparent, then send the tree."""
    resource = Resource.create({"service.name": "foldrun"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(batches := _Batches([_exporter(name) for name in exporters]))
    try:
        tracer, propagator = provider.get_tracer("foldrun"), TraceContextTextMapPropagator()
        carrier = {"traceparent": traceparent, "tracestate": os.environ.get("TRACESTATE", "")}
        started = _start(tracer, root, propagator.extract(carrier, Context()))
        propagator.inject(carrier, trace.set_span_in_context(started))
        yield carrier["traceparent"]
        _finish(tracer, root, started)
        batches.send()
    finally:
        provider.shutdown()


def _otlp_setting(name: str) -> str:
    variables = (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, map(os.environ.get, variables)), "").strip().lower()


def _exporter(name: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter(out=sys.stderr)  # standard output is the run's result
    options = {}
    if name == "otlp":
        protocol = _otlp_setting("PROTOCOL") or "http/protobuf"
        name = _OTLP.get(protocol, protocol)
        options = {} if _otlp_setting("TIMEOUT") else {"timeout": TIMEOUT_SECONDS}
    for point in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = point.load()(**options)
        return exporter
    raise LookupError(
        f"no OpenTelemetry exporter is installed for {name}; the `otel` extra has http/protobuf"
    )


def _start(tracer: trace.Tracer, span: Span, parent: Context) -> trace.Span:
    kind = trace.SpanKind.CLIENT if span.is_client else trace.SpanKind.INTERNAL
    attributes = {name: value for name, value in span.attributes.items() if value is not None}
    return tracer.start_span(span.name, parent, kind, attributes, start_time=_nanoseconds(span.start))


def _finish(tracer: trace.Tracer, span: Span, started: trace.Span) -> None:
    inside = trace.set_span_in_context(started)
    for child in span.children:
        _finish(tracer, child, _start(tracer, child, inside))
    if span.attributes.get("error.type"):
        started.set_status(trace.StatusCode.ERROR, span.error or None)
    started.end(_nanoseconds(span.end))


def _nanoseconds(at: float | None) -> int | None:
    return None if at is None else int(at * 1e9)
