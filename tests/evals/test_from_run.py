import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foldrun.evals.from_run import _entry
from foldrun.workspace.parsing import parse
from tests.support.model import Reply

FLOW = """
---
inputs: {brief: {type: file}, n: {type: integer}}
---
1. [[lister]]
2. [[scorer]]
   each: lines
   retry: 1
   verify: not-contains: BAD
3. [[drafter]]
   each: results
   skip-if: DROP
4. [[scorer]]
   each: results
   approve: true
5. [[writer]]
6. [[editor]]
   loop: 3
   until: APPROVED
   verify: judge: polite
7. [[a]]
   case: APPROVED
   ask: Which title?
7. [[b]]
   else: true
8! [[tool:post]]
9. [[closer]]
"""


def results(record):
    return {
        step["key"]: (step["status"], step["result"])
        for step in record["steps"]
        if step["result"] and "post" not in step["key"]
    }


def replayed(project, name="main"):
    assert project.cli("check").code == 0
    (*_, case) = project.drive("eval", name).record["evals"][0]["cases"]
    return project.status(case["run"])


def test_a_run_with_fan_outs_loops_gates_and_a_secret_becomes_a_case_that_passes(project, model):
    project.env["POST_KEY"] = secret = "s3cr3t-0123456789abcdef"
    project.script("post", "import os; print(os.environ['POST_KEY'])", "outward: true\nsecrets: [POST_KEY]")
    project.write("brief.txt", "THE-BRIEF")
    tried = set()

    def score(request):
        item = re.findall(r"ITEM-\d", request.conversation)[-1]
        is_first, _ = item not in tried, tried.add(item)
        return "BAD" if is_first and item == "ITEM-2" else f"{len(model.requests)} for {item}"

    model.on("lister", "ITEM-1\nITEM-2\nITEM-3")
    model.on("scorer", score)
    model.on("drafter", lambda request: "DROP" if "for ITEM-1" in request.conversation else score(request))
    model.on("writer", f"## Draft\n```\nexpect: {secret}\n```\n<!-- x -->", "- second\n- draft")
    model.on("editor", "again", "APPROVED")
    model.on(None, "PASS")
    inputs = ["--input", "brief=brief.txt", "--input", "n=3", "--task", f"two\ngiven: {secret}"]
    run = project.run(FLOW, *inputs, code=3).record
    while run["status"] == "parked":
        is_question = run["waiting"][0]["kind"] == "ask"
        project.cli(*(["answer", "last", "BLUE"] if is_question else ["approve", "last", "--all"]))
        run = project.status()
    assert run["status"] == "completed"
    paid = len(model.requests)
    (project.root / "brief.txt").unlink()
    assert project.cli("new", "eval", "--from", "last").code == 0
    text = project.read("evals/main.md")
    assert secret not in text and "answer: BLUE" in text and "not-ran: b" in text
    assert results(replayed(project)) == results(run)
    assert len(model.requests) == paid


@pytest.mark.parametrize(
    "steps",
    [
        "2. [[a]]\n   each: lines\n3. [[a]]\n   fold: 2\n",
        "2. [[a]]\n2. [[a]]\n2. [[a]]\n   each: lines\n3. [[a]]\n",
        "2. [[flow:inner]]\n   each: lines\n",
        "2. [[boss]]\n   delegate: a\n3. [[a]]\n",
        "2. [[shaper]]\n   output: json\n3. [[a]]\n   each: items\n",
    ],
)
def test_each_step_gets_its_own_reply_back(project, model, steps):
    numbers = itertools.count()
    project.flow("1. [[lister]]\n2. [[a]]\n   each: lines\n3. [[a]]\n", "inner")
    model.on("lister", "1\n2\n3\n4\n5")
    model.on("boss", "a: first\na: second")
    model.on("shaper", "no JSON", '["x", "y"]')
    model.on("a", lambda _: f"reply {next(numbers)}")
    run = project.run(f"1. [[lister]]\n{steps}").record
    paid = len(model.requests)
    assert "note:" not in project.cli("new", "eval", "--from", "last").out
    assert results(replayed(project)) == results(run) and len(model.requests) == paid


def test_failed_runs_are_added_to_the_flows_eval(project, model):
    project.agent("b")
    project.run("1. [[a]]\n   retry: 1\n   verify: contains: OK\n   on-fail: [[b]]\n2! [[a]]\n", code=1)
    assert project.cli("new", "eval", "--from", "last").code == 0
    model.on("b", "OK")
    project.run(code=3)
    assert "is parked" in project.cli("new", "eval", "--from", "last").err
    project.cli("reject", "last", "--note", "too long")
    assert project.cli("new", "eval", "--from", "last").code == 0
    paid = len(model.requests)
    assert project.drive("eval").record["passed"] == 2 and len(model.requests) == paid
    assert "too long" in project.read("evals/main.md")


@pytest.mark.parametrize(
    ("name", "reply", "error"),
    [
        ("main", "x", "is already a case"),
        ("other", "x", "does not test"),
        ("main", Reply(status=401), "no reply"),
    ],
)
def test_a_refusal_changes_no_file(project, model, name, reply, error):
    project.run("1. [[a]]\n")
    project.cli("new", "eval", "--from", "last")
    project.write("evals/other.md", "---\nagent: a\n---\n## x\nexpect:\n- ran: a\n")
    if reply != "x":
        model.on("a", reply)
        project.run(code=1)
    before = project.read(f"evals/{name}.md")
    outcome = project.cli("new", "eval", name, "--from", "last")
    assert outcome.code == 2 and error in outcome.err
    assert project.read(f"evals/{name}.md") == before


PIECES = [
    "\n",
    " ",
    "a",
    "`",
    "```",
    "~~~",
    '"',
    "'",
    "- ",
    "## x",
    "<!--",
    "-->",
    "expect:",
    "|",
    ">",
    "{",
    "}",
    "\x1b",
    "\t",
]


@given(st.lists(st.sampled_from(PIECES)).map("".join).map(str.strip).filter(bool))
def test_any_reply_is_read_back_as_it_was(text):
    entries = [
        _entry("task", text, ""),
        "given:",
        _entry("a", text, "  - "),
        "expect:",
        _entry("equals", text, "  - "),
    ]
    definition = parse("eval", "evals/e.md", "---\nagent: a\n---\n## x\n" + "\n".join(entries))
    assert not definition.errors
    (case,) = definition.cases
    assert [case.task.text, case.given[0].value, case.expect[0].value] == [text] * 3
