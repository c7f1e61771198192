"""The pages on running, planning and testing a flow from a terminal or from Python."""

import json
import re
import sys
from xml.etree import ElementTree

import pytest

from support.manual import FENCE, read
from support.model import Reply, call

manual = pytest.mark.manual
WEEKLY = "1. [[scout]]\n2. [[writer]]\n3. [[editor]]\n"


@manual("docs/runs.md")
def test_runs(page, project, model):
    project.flow(WEEKLY, "weekly")
    assert page.sh("run weekly").out.strip() == "RESULT-editor"
    assert "Keep it short" in model.requests[0].text
    assert re.search(r"(?s)completed.*scout.*writer.*editor", page.sh("status last").out)


@manual("docs/run-page.md")
def test_a_run_as_one_file(page, project):
    project.run(WEEKLY)
    page.sh("--html")
    assert "RESULT-editor" in project.read("run.html")


@manual("docs/iterating.md")
def test_iterating(page, project, model):
    project.flow(WEEKLY, "weekly")
    recorded = page.sh("--record").out
    assert page.sh("--replay").out == recorded and len(model.requests) == 3
    project.drive("run", "weekly")
    model.requests.clear()
    project.agent("writer", body="Be brief.")
    page.sh("rerun last")
    assert model.order == ["writer"]
    page.sh("--from 3")
    assert model.order == ["writer", "editor"]


@manual("docs/plan.md", "[[analyst]]", "$ foldrun")
def test_a_plan_and_a_graph(page, project, model):
    page.flow("[[analyst]]", "weekly")
    key = project.env.pop("TEST_KEY")
    page.sh("foldrun plan")  # the page quotes what these two print
    page.sh("foldrun graph")
    assert not model.requests
    project.env["TEST_KEY"] = key
    model.on("editor", "APPROVED")
    project.drive("run", "weekly")
    assert model.order[:3] == ["writer", "editor", "analyst"]


@manual("docs/plan.md", "triage --sample")
def test_a_sample(page, project, model):
    project.write("storage/tickets.csv", "id\n" + "".join(f"{n}\n" for n in range(1000)))
    project.flow("1. [[sorter]]\n   each: rows of storage/tickets.csv\n   max: 1000\n", "triage")
    assert "$4.50 for 1,000 items, from 20" in page.sh("--sample").err
    assert len(model.requests) == 20


@manual("docs/evals.md", "--junit", "[[classifier]]")
def test_evals(page, project, model):
    project.flow("1. [[classifier]]\n2. [[debugger]]\n3. [[writer]]\n", "support")
    page.sh("new eval support")
    assert "flow: support" in project.read("evals/support.md")
    page.save_files(before=read(page.page).index("`flows/sort.md`"))
    assert "a crash goes to the debugger" in page.sh("foldrun eval").out
    page.sh("--junit")
    report = ElementTree.parse(project.root / "report.xml")
    assert len(report.findall(".//testcase")) == 2 and not report.findall(".//failure")
    assert not model.requests


@manual("docs/evals.md", "[[sorter]]", "--against")
def test_comparing(page, project, model):
    def sort(request):
        is_question = "export" in request.conversation and "Questions too." in request.system
        return json.dumps({"kind": "question" if is_question else "bug", "urgent": True})

    for agent in ("classifier", "debugger", "writer", "sorter"):
        project.agent(agent)
    model.on("sorter", sort)
    page.sh("eval labels", code=1)
    project.agent("sorter", body="Questions too.")
    assert re.search(r"(?is)fixed.*export", page.sh("--reuse").out)
    model.requests.clear()
    page.sh("--repeat 5")
    assert [request.model for request in model.requests] == ["m-fast"] * 10
    assert "<html" in project.read("report.html")
    project.agent("sorter")
    assert "50%" in page.sh("--min-pass", code=1).err


@manual("docs/evals.md", "--from last")
def test_a_case_from_a_run(page, project, model):
    for agent in ("classifier", "debugger", "sorter"):
        project.agent(agent)
    project.run(WEEKLY)
    page.sh("--from last")
    assert "RESULT-scout" in project.read("evals/main.md")
    assert project.drive("eval", "main").record["passed"] == 1 and len(model.requests) == 3


@manual("docs/doctor.md")
def test_probing_the_models(page, project, model):
    project.agent("writer")
    model.on(None, call("echo", word="ready"))
    assert "m-default" in page.sh("--probe").out
    assert [request.tools for request in model.requests] == [["echo"]]


@manual("docs/providers.md")
def test_trying_a_provider(page, project, model):
    project.agent("writer")
    replies = ["A trombone.", '{"number": 7}', "Yellow.", "Yes", Reply("Yes", cached=900)]
    model.on(None, call("open_locker", number=7), *replies)
    assert re.search(r"(?s)tools.*schema.*image.*cache.*cost", page.sh("--conformance").out)
    assert len(model.requests) == 6


@manual("docs/python.md")
def test_python(page, project, model):
    project.flow("1. [[writer]]\n", "weekly")
    model.on("writer", "a draft")
    project.write("script.py", FENCE.search(read(page.page))["text"])
    assert "completed a draft" in page.execute(f"'{sys.executable}' script.py").out
    assert "Ship it?" in page.sh("run review.py", code=3).err
    assert page.sh("resume last").out.strip() == "a draft"
    assert "topic" in page.sh("describe").out


@manual("docs/runners.md")
def test_the_agents_on_the_runners_page_are_clean(page, project):
    page.save_files()
    project.flow("1. [[coder]] — do it\n2. [[critic]] — review it\n   loop: 2\n   until: APPROVED\n")
    assert project.cli("check", "--strict").code == 0
    assert re.search(r"(?s)claude .*codex ", project.cli("plan", "main").out)
