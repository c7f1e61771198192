"""What the record, the terminal and the saved page say of steering, pauses, failures and conversations."""

import json
import re
from contextlib import closing

import pytest

from foldrun.console.timeline import Timeline
from foldrun.journal.records import Pause, StepRecord
from foldrun.journal.store import Journal
from foldrun.runs.formatting import pauses_phrase, took
from foldrun.runs.read import FullRecord, conversation
from support.model import Reply, call

REFUSED = Reply("no", status=400)


def saved_page(project):
    project.cli("status", "--html", "run.html")
    return project.read("run.html")


def entries(project, key):
    with closing(Journal(project.root)) as journal:
        return list(conversation(journal, journal.find("last"), key))


def outcomes(project):
    return [message["outcome"] for message in project.status()["steering"]]


def test_steering_is_held_for_as_long_as_a_resume_can_deliver_it(project, model):
    model.on("writer", REFUSED, "fine")
    project.run("1! [[writer]]\n", code=3)
    project.cli("steer", "last", "writer", "BEFORE-STOP")
    project.cli("stop", "last")
    assert project.cli("steer", "last", "writer", "WHILE-STOPPED").code == 0
    assert outcomes(project) == ["held", "held"]
    assert "is held for a resume" in project.cli("status").out
    project.drive("resume", "last", code=3)
    project.drive("approve", "last", code=1)
    assert project.cli("steer", "last", "writer", "WHILE-FAILED").code == 0
    project.drive("resume", "last")
    assert outcomes(project) == ["heard"] * 3
    assert re.findall(r"(?:BEFORE|WHILE)-\w+", model.of("writer")[-1].conversation) == [
        *("BEFORE-STOP", "WHILE-STOPPED", "WHILE-FAILED")
    ]
    assert [pause["status"] for pause in project.status()["pauses"]] == [
        *("parked", "stopped", "parked", "failed")
    ]


def test_a_run_that_cannot_be_resumed_takes_no_steering(project):
    project.run("1! [[writer]]\n", code=3)
    project.cli("steer", "last", "writer", "early")
    project.drive("reject", "last", code=1)
    assert project.cli("steer", "last", "writer", "late").code == 2
    assert outcomes(project) == ["not-delivered"]


@pytest.mark.parametrize(
    ("left", "pause"), [("", "failed"), (", status = 'running', ended_at = NULL", "interrupted")]
)
def test_a_duration_leaves_out_the_day_before_a_resume(project, model, left, pause):
    model.on("writer", REFUSED, "fine")
    project.run("1. [[writer]]\n", code=1)
    with closing(Journal(project.root)) as journal:
        journal.db.change("UPDATE runs SET ended_at = ended_at - 90000")
        journal.db.change(f"UPDATE runs SET started_at = started_at - 90000{left}")
        journal.db.change("UPDATE events SET at = at - 90000")
    project.drive("resume", "last")
    headline, facts = project.cli("status").out.splitlines()[:2]
    assert f"not counting 1d01h {pause}" in facts
    assert "1d01h" not in headline + project.cli("runs").out
    page = saved_page(project)
    assert re.search(r"Duration</dt><dd>[\d.]+s<", page)
    assert f"Paused</dt><dd>1d01h {pause}<" in page


def test_steps_and_the_axis_leave_pauses_out():
    steps = [
        StepRecord(key=key, agent=key, group=1, status="completed", started_at=start, ended_at=end)
        for key, start, end in [("a", 100, 110), ("b", 110, 3730)]
    ]
    run = FullRecord(id="x", flow="f", status="completed", started_at=100, ended_at=3740, steps=steps)
    run.pauses = [Pause("failed", 120, 3720)]
    timeline = Timeline(run)
    assert [(took(node), timeline.bar(node)) for _, node in timeline.tree.outline()] == [
        ("10.0s", (0, 25)),
        ("20.0s", (25, 50)),
    ]
    assert (took(run), pauses_phrase(run.pauses), timeline.pause_marks()) == ("40.0s", "1h00m failed", [50])
    assert timeline.ticks() == [(0, "0s"), (25, "10s"), (50, "20s"), (75, "30s")]


@pytest.mark.parametrize(
    ("flow", "code", "tolerated"),
    [
        ("1? [[worker]]\n2. [[editor]]\n", 0, True),
        ("1? [[worker]]\n2! [[editor]]\n", 3, True),
        ("1. [[flow:x]]\n   retry: 1\n", 0, True),
        ("1. [[worker]]\n2. [[editor]]\n", 1, False),
    ],
)
def test_only_a_failure_that_ended_the_run_is_red(project, model, flow, code, tolerated):
    model.on("worker", REFUSED, "fine")
    project.flow("1. [[worker]]\n", "x")
    project.run(flow, code=code)
    marks = re.findall(r'class="(?:pill|node|span) failed"( data-tolerated)?', saved_page(project))
    assert set(map(bool, marks)) == {tolerated}
    assert ("the run went on" in project.cli("status").out) == tolerated


def test_a_judge_and_a_colleague_do_not_speak_as_the_agent(project, model):
    project.agent("expert")
    project.agent("writer", "agents: [expert]")
    model.on("writer", call("consult_expert", question="Why?"), "DRAFT")
    model.on("expert", "BECAUSE")
    model.on(None, "PASS\nIt is kind.")
    project.run("1. [[writer]]\n   verify: judge: it is kind\n")
    spoken = [(e.kind, e.text) for e in entries(project, "writer") if e.kind in ("reply", "judge", "consult")]
    assert spoken == [
        ("reply", ""),
        ("consult", "BECAUSE"),
        ("reply", "DRAFT"),
        ("judge", "PASS\nIt is kind."),
    ]
    assert re.search(r"writer +judge ", project.cli("logs", "last").out)


def test_a_tool_steps_input_is_kept_masked_and_cut(project, model):
    project.env["HOOK"] = "a-secret-of-some-length"
    project.script("echo", "print('done')", "secrets: [HOOK]")
    project.script("count", "import sys; print(len(sys.stdin.read()))")
    project.write("storage/rows.csv", "name\na-secret-of-some-length\n")
    model.on("writer", "é" * 30_000)
    rows = "4. [[tool:echo]]\n   each: rows of storage/rows.csv\n"
    project.run(f"1. [[tool:count]]\n2. [[writer]]\n3. [[tool:count]]\n{rows}", "--task", "Count")
    given, result = entries(project, "tool:count")
    assert json.loads(given.text) == {"task": "Count", "inputs": {}, "item": None, "previous": []}
    assert (given.kind, given.detail, int(result.text)) == ("input", "", len(given.text))
    cut = entries(project, "tool:count~2")[0]
    assert 9000 < cut.text.count("é") < 11_000
    assert cut.detail.startswith("the first part of 60,")
    assert "a-secret" not in entries(project, "tool:echo#1")[0].text
