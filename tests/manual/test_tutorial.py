"""The README, the tutorial and the page on setting up."""

import shutil
from xml.etree import ElementTree

import pytest
from manual.stand_ins import needs_jq, read_invoices, workbook

from support.manual import ROOT

LONG, SHORT = "Good news! Delivery is now free over 50 dollars.", "Delivery is free over 50 dollars."


@pytest.mark.manual("docs/tutorial.md")
def test_the_tutorial(page, project, model):
    model.on("announcer", lambda request: SHORT if "one sentence" in request.system else LONG)
    page.sh("init desk")
    page.sh("cd desk")
    page.sh("foldrun check")  # the page quotes what each of these three prints
    page.sh("foldrun check")
    page.sh("plan announce")
    assert not model.requests

    assert LONG in page.sh("run announce").err
    assert len(model.requests) == 3 and not (project.root / "outputs/announcement.md").exists()
    page.sh("approve last")
    assert page.sh("cat outputs").out == LONG
    assert "RESULT-skeptic" in page.sh("logs last").out

    assert SHORT in page.sh("rerun last").err
    page.sh("approve last")
    assert page.sh("cat outputs").out == SHORT
    page.sh("eval announce")
    assert model.order[3:] == ["announcer"]

    project.write("flows/announce.md", project.read("flows/announce.md").replace("3!", "3."))
    assert project.cli("eval", "announce").code != 0


@pytest.mark.manual("docs/setup.md")
def test_a_new_workspace(page, project):
    page.sh("init desk")
    page.sh("cd desk")
    assert "[[reporter]]" in project.read("flows/weekly.md")
    page.sh("new agent")
    assert "description:" in project.read("agents/fact-checker/agent.md")
    assert "No problems found" in page.sh("foldrun check").out


@needs_jq
@pytest.mark.manual("README.md", "[[reader]]")
def test_the_readmes_flow(page, project, model):
    read_invoices(project, model)
    assert len(page.run(code=3).record["waiting"]) == 1
    assert project.drive("approve", "last").record["result"] == "RESULT-writer"
    rows = workbook(project, "outputs/invoices.xlsx")
    assert [(row["total"], row["status"]) for row in rows] == [(34, "skipped"), (14300, "completed")]
    project.write("storage/invoices/c.txt", "Cord 50")
    project.drive("rerun", "last")
    assert len(model.of("reader")) == 3


@pytest.mark.manual("README.md", "--junit")
def test_the_readmes_commands_for_ci(page, project, model):
    for folder in ("agents", "evals", "flows", "knowledge", "skills", "storage", "tools"):
        shutil.copytree(ROOT / folder, project.root / folder)
    page.sh("foldrun eval")
    report = ElementTree.parse(project.root / "report.xml")
    assert report.findall(".//testcase") and not report.findall(".//failure")
    project.flow("1. [[ghost]]\n")
    assert "::error file=flows/main.md,line=1," in page.sh("foldrun check", code=1).out
    assert not model.requests
