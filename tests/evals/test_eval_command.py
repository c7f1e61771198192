import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

from foldrun.evals.given import GivenReplies
from foldrun.journal.records import FanOutBegan
from foldrun.workspace.parsing import parse
from foldrun.workspace.resolving import load_plan

ROOT = Path(__file__).parents[2]
HEAD = "---\nflow: main\n---\n"


def statuses(outcome):
    return [case["status"] for each in outcome.record["evals"] for case in each["cases"]]


def test_the_samples_pass_with_no_key_and_reach_every_branch(project):
    for folder in ("agents", "flows", "evals", "tools", "skills", "knowledge", "storage"):
        shutil.copytree(ROOT / folder, project.root / folder)
    shutil.copy(ROOT / "AGENTS.md", project.root)
    report = project.drive("eval").record
    assert {each["target"] for each in report["evals"]} == {f"flow:{f.stem}" for f in ROOT.glob("flows/*.md")}
    assert report["unreached"] == []
    assert not (project.root / "state/weekly.json").exists()
    assert project.cli("runs", "--json").record == []


def test_the_manuals_example_passes(project, model):
    page = (ROOT / "docs/evals.md").read_text(encoding="utf-8")
    files = dict(re.findall(r"`(\S+)`:\n\n```markdown\n(.*?)```", page, re.S))
    project.flow(files["flows/support.md"], "support")
    project.write("evals/support.md", files["evals/support.md"])
    report = project.drive("eval", "support").record
    assert (report["passed"], [b["what"] for b in report["unreached"]]) == (2, ["step 2, writer (else)"])
    assert not model.requests


def test_a_new_eval_passes(project, model):
    project.flow("---\ninputs: {n: {type: integer}}\n---\n1. [[a]]\n   output: json\n")
    assert project.cli("new", "eval", "main").code == 0
    assert statuses(project.drive("eval", "main")) == ["passed"]
    assert not model.requests


def test_failures_and_errors_are_told_apart(project, model):
    project.flow("1. [[a]]\n")
    model.on(None, lambda request: "FAIL\nrude" if "polite" in request.conversation else "Hard to say.")
    checks = [
        "run: grep -q hello",
        "contains: bye",
        "run: exit 3",
        "judge: polite",
        "judge: true",
        "fails: x",
    ]
    cases = (f"## {check}\ngiven:\n  - a: hello\nexpect:\n  - {check}\n" for check in checks)
    project.write("evals/e.md", HEAD + "".join(cases))
    outcome = project.cli("eval", "--junit", "out/j.xml")
    assert outcome.code == 1
    assert re.search(r"expected +contains: bye\n +got +hello", outcome.out)
    tests = ElementTree.parse(project.root / "out/j.xml").iter("testcase")
    tags = ["".join(child.tag for child in test) for test in tests]
    assert tags == ["", "failure", "failure", "failure", "error", "failure"]


def test_people_and_events_are_stood_in_for(project, model):
    project.flow("1. [[a]]\n   wait: 3d\n   ask: Which?\n2. [[b]]\n   wait: event\n3! [[c]]\n   loop: 1\n")
    given = "given:\n- answer: BLUE\n- event: PAID\n- gate: reject: SHORTER\n- gate: approve\n"
    project.write("evals/e.md", f"{HEAD}## x\ntask: see [[a]]\n{given}expect:\n- ran: c\n")
    project.drive("eval")
    assert "BLUE" in model.of("a")[0].conversation
    assert "agents/a/agent.md" in model.of("a")[0].conversation
    assert "PAID" in model.of("b")[0].conversation
    assert "SHORTER" in model.of("b")[1].conversation


def test_a_steps_judge_with_no_verdict_is_an_error_even_if_failure_is_expected(project):
    project.flow("1. [[a]]\n   verify: judge: polite\n")
    cases = (f"## {say}\ngiven:\n- a: x\n- judge: {say}\nexpect:\n- fails: judge\n" for say in ("FAIL", "Hm"))
    project.write("evals/e.md", HEAD + "".join(cases))
    assert statuses(project.drive("eval", code=1)) == ["passed", "error"]


def test_replies_follow_the_file_and_the_items_not_arrival(project):
    project.flow("1. [[a]]\n1. [[a]]\n2. [[a]]\n   each: lines\n3. [[a]]\n")
    replies = "".join(f"- a: {number}\n" for number in range(9))
    case = parse("eval", "evals/e.md", f"{HEAD}## x\ngiven:\n{replies}").cases[0]
    script = GivenReplies(case.given, load_plan(project.root, "main")[0].flow)
    script.watch(FanOutBegan("a~3", "a", 2, 3, 0))
    keys = ["a~2", "a", "a~3#3", "a~3#1", "a~3#1", "a~3#2", "a~4"]
    assert "".join(script.reply("a", key) for key in keys) == "1042536"
