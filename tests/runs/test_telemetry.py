from collections import Counter

import pytest
from engine.conftest import project as project  # also checks that every run stays readable

from support.collector import collecting
from support.model import INPUT_TOKENS, Reply, call


@pytest.fixture
def collector(project):
    with collecting() as server:
        project.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        yield server


def paths(spans):
    by_id = {span.span_id: span for span in spans}
    assert len(by_id) == len(spans)
    assert len({span.trace_id for span in spans}) == 1

    def path(span):
        parent = by_id.get(span.parent_span_id)
        return f"{path(parent)} > {span.name}" if parent else span.name

    return Counter(map(path, spans))


def test_spans_nest_join_the_callers_trace_and_hold_no_text(project, model, collector):
    project.env["TRACEPARENT"] = f"00-{'ab' * 16}-{'cd' * 8}-01"
    project.write("storage/rows.csv", "name\nPRIVATE-1\nPRIVATE-2\n")
    project.agent("reader", "tools: [Read]")
    project.flow("1. [[reader]] — PRIVATE\n", "inner")
    reading = call("Read", file_path="storage/rows.csv")
    model.on("reader", lambda request: Reply("PRIVATE", delay=0.05) if request.tool_results else reading)
    project.run("1. [[flow:inner]]\n   each: rows of storage/rows.csv\n")
    agent = "invoke_workflow main > each flow:inner > invoke_workflow inner > invoke_agent reader"
    found, spans = paths(collector.spans), collector.spans
    assert (found[f"{agent} > chat m-default"], found[f"{agent} > execute_tool Read"]) == (4, 2), found
    assert len(spans) == 12
    assert "PRIVATE" not in str(spans)
    assert (spans[-1].trace_id.hex(), spans[-1].parent_span_id.hex()) == ("ab" * 16, "cd" * 8)
    chats = [span for span in spans if span.name == "chat m-default"]
    assert max(span.end_time_unix_nano - span.start_time_unix_nano for span in chats) > 0.049e9
    attributes = {pair.key: pair.value for pair in chats[0].attributes}
    assert attributes["gen_ai.usage.input_tokens"].int_value == INPUT_TOKENS


def test_a_resume_adds_only_what_is_new_to_the_same_trace(project, model, collector):
    project.env["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "true"
    model.on("second", "bad", "GOOD")
    project.run("1. [[first]] — THE-PROMPT\n2. [[second]]\n   verify: contains: GOOD\n", code=1)
    assert [span.status.code for span in collector.spans] == [0, 0, 0, 2, 2]
    assert "THE-PROMPT" in str(collector.spans[0])
    assert "RESULT-first" in str(collector.spans[0])
    project.drive("resume", "last")
    resumed = "invoke_workflow main > invoke_workflow main > invoke_agent second > chat m-default"
    assert paths(collector.spans)[resumed] == 1
    assert len(collector.spans) == 8


def test_a_refusing_collector_costs_one_line(project, collector):
    collector.status = 401
    project.flow("1. [[only]]\n")
    outcome = project.cli("run", "main")
    assert outcome.code == 0
    assert outcome.err.count("spans") == 1
    assert "401" not in outcome.err.split()


@pytest.mark.parametrize("off", [{"OTEL_SDK_DISABLED": "TRUE"}, {"OTEL_TRACES_EXPORTER": "none"}])
def test_export_can_be_turned_off(project, collector, off):
    project.env |= off
    assert "spans" not in project.run("1. [[only]]\n").err
    assert collector.spans == []


def test_a_missing_extra_costs_one_line(project, collector):
    (project.home / "opentelemetry.py").write_text("raise ImportError")
    project.env["PYTHONPATH"] += f":{project.home}"
    project.flow("1. [[only]]\n")
    outcome = project.cli("run", "main")
    assert outcome.code == 0
    assert outcome.err.count("`otel` extra") == 1


def test_the_console_exporter_leaves_standard_output_to_the_result(project):
    project.env["OTEL_TRACES_EXPORTER"] = "console"
    project.flow("1. [[writer]]\n")
    ran = project.cli("run", "main")
    assert ran.out == "RESULT-writer\n"
    assert '"name": "invoke_agent writer"' in ran.err
