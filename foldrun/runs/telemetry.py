"""Exports what a run did since its last export as OpenTelemetry spans, if the environment asks for them.

Spans and attributes are named after OpenTelemetry's GenAI conventions 0.1.0. The SDK is an extra, so it is
imported inside the functions that use it.
"""

import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator
from importlib.metadata import entry_points
from itertools import groupby, islice
from typing import TYPE_CHECKING

from msgspec import Struct

from foldrun.diagnostics import missing_extra
from foldrun.engine.run import Run
from foldrun.journal import queries
from foldrun.journal.events import Answered, Event, Returned, Said
from foldrun.journal.keys import StepKey
from foldrun.journal.records import Notice, StepRecord
from foldrun.journal.stored import decode, encode
from foldrun.messages import Json

if TYPE_CHECKING:
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.sdk.trace.export import SpanExporter

BATCH_SIZE = 512
_NO_LOG = logging.NullHandler()
TIMEOUT_SECONDS = 2  # the exporter's default timeout would delay a finished run by ten seconds
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_FINISH_REASONS = {"done": "stop", "tools": "tool_call", "truncated": "length", "refused": "content_filter"}
_PROVIDERS = {"gemini": "gcp.gemini", "mistral": "mistral_ai", "xai": "x_ai", "azure": "azure.ai.openai"}


class SpanNode(Struct):
    name: str
    attributes: dict[str, Json]
    start: float | None = None  # if None, the span takes its times from its children
    end: float | None = None
    error: str = ""
    is_client: bool = False
    children: list["SpanNode"] = []


class Bookmark(Struct):
    """Where the last export ended. Journals store it, so only add fields that have defaults."""

    traceparent: str = ""  # the run's first span, which is the parent of the spans of each resume
    at: float = 0
    seq: int = 0


def export(run: Run) -> None:
    if not (names := _exporter_names()):
        return
    try:
        _export(run, names)
    except ImportError:
        run.watch(Notice(f"no spans were sent: {missing_extra('otel', 'OpenTelemetry')}"))
    except Exception as error:  # the run is already on disk, and nothing here may fail it
        run.watch(Notice(run.mask(f"not all spans were sent: {' '.join(str(error).split())}")))


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()


def _exporter_names() -> list[str]:
    listed = _setting("TRACES_EXPORTER") or ("otlp" if _otlp_setting("ENDPOINT") else "")
    names = list(dict.fromkeys(listed.replace(",", " ").split()))
    return [] if _setting("SDK_DISABLED") == "true" or "none" in names else names


def _otlp_setting(name: str) -> str:
    return _setting(f"EXPORTER_OTLP_TRACES_{name}") or _setting(f"EXPORTER_OTLP_{name}")


def _exporter(name: str) -> "SpanExporter":
    options: dict[str, object] = {}
    if name == "console":
        options["out"] = sys.stderr  # standard output is the run's result
    elif name == "otlp":
        protocol = _otlp_setting("PROTOCOL") or "http/protobuf"
        name = _OTLP_EXPORTERS.get(protocol, protocol)
        options = {} if _otlp_setting("TIMEOUT") else {"timeout": TIMEOUT_SECONDS}
    for point in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = point.load()(**options)
        return exporter
    raise LookupError(
        f"no OpenTelemetry exporter is installed for {name}; the `otel` extra has http/protobuf"
    )


def _export(run: Run, exporter_names: list[str]) -> None:
    from opentelemetry.context import Context
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import set_span_in_context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    # With no handler, each of the exporter's retries would be a line on the terminal.
    logging.getLogger("opentelemetry").addHandler(_NO_LOG)
    journal, number = run.log.journal, run.log.number
    last = decode(journal.text(number, "telemetry", "{}"), Bookmark)
    capture = _setting("INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT")
    root = _spans_since(run, last.at, last.seq, capture=capture in ("true", "span_only", "span_and_event"))
    seq = queries.last_event_seq(journal, number)

    resource = Resource.create({"service.name": "foldrun"}).merge(OTELResourceDetector().detect())
    tracer = TracerProvider(resource=resource, shutdown_on_exit=False).get_tracer("foldrun")
    exporters, propagator = [_exporter(name) for name in exporter_names], TraceContextTextMapPropagator()
    try:
        traceparent = last.traceparent or os.environ.get("TRACEPARENT", "")
        carrier = {"traceparent": traceparent, "tracestate": os.environ.get("TRACESTATE", "")}
        started = _start(tracer, root, propagator.extract(carrier, Context()))
        propagator.inject(carrier, set_span_in_context(started))
        # Saved before sending, so that no span is sent twice: a request that fails may still have arrived.
        bookmark = Bookmark(last.traceparent or carrier["traceparent"], time.time(), seq)
        journal.put_texts(number, telemetry=encode(bookmark))
        _send(_finish(tracer, root, started), exporters)
    finally:
        for exporter in exporters:
            exporter.shutdown()


def _send(spans: "Iterator[trace.Span]", exporters: "list[SpanExporter]") -> None:
    """The SDK's batch processor would drop what overflows its queue, and a whole run arrives at once."""
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.sdk.trace.export import SpanExportResult

    sampled = (span for span in spans if isinstance(span, ReadableSpan))
    while batch := list(islice(sampled, BATCH_SIZE)):
        if SpanExportResult.FAILURE in [exporter.export(batch) for exporter in exporters]:
            raise ConnectionError("the OpenTelemetry collector refused them or did not answer in time")


def _start(tracer: "trace.Tracer", node: SpanNode, parent: "Context") -> "trace.Span":
    from opentelemetry.trace import SpanKind

    kind = SpanKind.CLIENT if node.is_client else SpanKind.INTERNAL
    attributes = {name: value for name, value in node.attributes.items() if value is not None}
    return tracer.start_span(node.name, parent, kind, attributes, start_time=_nanoseconds(node.start))


def _finish(tracer: "trace.Tracer", node: SpanNode, started: "trace.Span") -> "Iterator[trace.Span]":
    """Yield the spans of the tree as they end, children first."""
    from opentelemetry.trace import StatusCode, set_span_in_context

    for child in node.children:
        yield from _finish(tracer, child, _start(tracer, child, set_span_in_context(started)))
    if node.attributes.get("error.type"):
        started.set_status(StatusCode.ERROR, node.error or None)
    started.end(_nanoseconds(node.end))
    yield started


def _nanoseconds(at: float | None) -> int | None:
    return None if at is None else int(at * 1e9)


def _spans_since(run: Run, since: float, after: int, *, capture: bool) -> SpanNode:
    """What happened after the time `since` and the event `after`. Texts are included only with `capture`."""
    journal, number = run.log.journal, run.log.number
    summary = journal.summary(run.log.id)
    attributes = _invocation("invoke_workflow", summary.flow) | {
        "foldrun.run.id": summary.id,
        "foldrun.status": summary.status,
    }
    root = SpanNode(f"invoke_workflow {summary.flow}", attributes, None, summary.ended_at)
    root.start = summary.started_at if summary.started_at > since else None
    if summary.status == "failed":
        attributes["error.type"], root.error = "run_failed", (capture and summary.error) or ""
    rows = {row.record.key: row for row in journal.steps(number)}
    steps = {key: _step(row.record, since, capture) for key, row in rows.items()}
    for row in rows.values():
        if row.fan_out and row.fan_out not in steps:
            steps[row.fan_out] = SpanNode(f"each {row.record.agent}", {"foldrun.step.key": row.fan_out})
    events = sorted(journal.events(number, after), key=lambda event: event.step)
    for key, own in groupby(events, lambda event: event.step):
        if not run.replay:  # a replay's journal holds copies of calls that were never made
            steps.get(key, root).children += _calls(run, own, capture)
    for key, span in steps.items():
        parent = (rows[key].fan_out if key in rows else None) or StepKey(key).caller
        steps.get(parent, root).children.append(span)
    _fit(root, summary.ended_at or since)
    return root


def _fit(span: SpanNode, now: float) -> bool:
    """Widen the span to hold its children. False if none of it happened since the last export."""
    span.children = [child for child in span.children if _fit(child, now)]
    times = [at for part in (span, *span.children) for at in (part.start, part.end) if at is not None]
    if not times:
        return False
    is_unfinished = span.attributes.get("foldrun.status") in ("running", "waiting")
    span.start, span.end = min(times), now if is_unfinished else max(times)
    return True


def _invocation(operation: str, name: str) -> dict[str, Json]:
    kind = operation.removeprefix("invoke_")
    return {"gen_ai.operation.name": operation, f"gen_ai.{kind}.name": name}


def _step(record: StepRecord, since: float, capture: bool) -> SpanNode:
    attributes: dict[str, Json] = {
        "foldrun.step.key": record.key,
        "foldrun.status": record.status,
        "foldrun.step.attempts": record.attempts,
        "foldrun.step.reused": record.reused,
    }
    name = record.agent.removeprefix("each:").removeprefix("flow:")
    operation = "invoke_agent" if record.model else None
    if name != record.agent:
        operation = "invoke_workflow"
    if operation:
        attributes |= _invocation(operation, name)
    start, end = (at if at and at > since else None for at in (record.started_at, record.ended_at))
    span = SpanNode(f"{operation or 'step'} {name}", attributes, start, end)
    if record.status == "failed":
        # A reason can quote a reply, so it counts as content.
        attributes["error.type"], span.error = "step_failed", (capture and record.error) or ""
    return span


def _calls(run: Run, events: Iterable[Event], capture: bool) -> Iterator[SpanNode]:
    mask = run.mask
    prompts: list[Json] = []
    arguments: dict[str, str] = {}
    consults: dict[str, SpanNode] = {}
    for event in events:
        if capture and (said := event.read(Said)):
            text = f"{run.log.text(said.shared)}\n\n{said.text}" if said.shared else said.text
            prompts.append({"role": "user", "parts": [{"type": "text", "content": mask(text)}]})
        elif (answered := event.read(Answered)) and answered.provider and not answered.reused:
            span = _model_call(answered, event.at)
            if capture:
                arguments.update((call.id, mask(call.arguments)) for call in answered.reply.message.calls)
                span.attributes["gen_ai.input.messages"] = encode(prompts) if prompts else None
                span.attributes["gen_ai.output.messages"] = encode([_output(run, answered)])
                prompts = []
            if event.key.endswith("/consult"):
                consults[event.key.removesuffix("/consult")] = span
            else:
                yield span
        elif returned := event.read(Returned):
            span = _tool_call(returned, event.at)
            if capture:
                span.attributes["gen_ai.tool.call.arguments"] = arguments.get(returned.result.call_id)
                span.attributes["gen_ai.tool.call.result"] = mask(returned.result.text)
            if event.key in consults:
                span.children.append(consults.pop(event.key))
            yield span
    yield from consults.values()


def _finish_reason(answered: Answered) -> str:
    return _FINISH_REASONS.get(answered.reply.stop, answered.reply.stop)


def _model_call(answered: Answered, at: float) -> SpanNode:
    attributes: dict[str, Json] = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDERS.get(answered.provider, answered.provider),
        "gen_ai.request.model": answered.model,
        "gen_ai.response.finish_reasons": [_finish_reason(answered)],
        "foldrun.cost_usd": answered.cost,
    }
    if usage := answered.reply.usage:
        attributes |= {
            "gen_ai.usage.input_tokens": usage.input,
            "gen_ai.usage.output_tokens": usage.output,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
            "gen_ai.usage.cache_write.input_tokens": usage.cache_write,
        }
    return SpanNode(f"chat {answered.model}", attributes, at - answered.took, at, is_client=True)


def _tool_call(returned: Returned, at: float) -> SpanNode:
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": returned.tool,
        "gen_ai.tool.call.id": returned.result.call_id,
        "error.type": "tool_error" if returned.result.is_error else None,
    }
    return SpanNode(f"execute_tool {returned.tool}", attributes, at - returned.took, at)


def _output(run: Run, answered: Answered) -> Json:
    mask, message = run.mask, answered.reply.message
    parts = [{"type": "text", "content": mask(message.text)}] if message.text else []
    for call in message.calls:
        parts.append(
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": mask(call.arguments)}
        )
    return {"role": "assistant", "parts": parts, "finish_reason": _finish_reason(answered)}
