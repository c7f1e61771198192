import re

import pytest

from support.model import Reply

FLOW = "1. [[searcher]]\n   each: rows of storage/sources.csv\n2. [[writer]] — report\n   fold: {}\n"
TOO_LONG = Reply("prompt is too long: 90000 tokens > 8000 maximum", status=400)


def said(request):
    return "\n".join(request.texts("user"))


def findings(request):
    return " ".join(re.findall(r"FINDING-\d+", said(request))) or "nothing"


def sources(project, model, count, padding=""):
    project.write("storage/sources.csv", "name\n" + "".join(f"SOURCE-{n}\n" for n in range(count)))
    model.on("searcher", lambda r: f"FINDING-{re.search(r'SOURCE-([0-9]+)', said(r))[1]}\n{padding}")
    model.on("writer", findings)
    return " ".join(f"FINDING-{n}" for n in range(count))


@pytest.mark.parametrize(("count", "calls"), [(1, 1), (3, 1), (4, 3), (10, 7)])
def test_every_reply_is_read_once_and_in_order(project, model, count, calls):
    everything = sources(project, model, count)
    assert project.run(FLOW.format(3)).record["result"] == everything
    assert len(model.of("writer")) == calls
    assert [said(request).count("only a part") for request in model.of("writer")] == [1] * (calls - 1) + [0]


def test_a_failed_share_fails_the_step_and_only_it_is_asked_again(project, model):
    everything = sources(project, model, 6)
    model.on("writer", lambda r: Reply(status=400) if "FINDING-3" in said(r) else findings(r))
    project.run(FLOW.format(3), code=1)
    model.on("writer", findings)
    assert project.drive("resume", "last").record["result"] == everything
    project.drive("rerun", "last")
    assert len(model.of("writer")) == 4


def test_checks_and_outward_tools_are_for_the_whole_alone(project, model):
    everything = sources(project, model, 4)
    project.script("mail", "print('ok')", "outward: true")
    project.agent("writer", "tools: [mail]")
    project.run(FLOW.format(2) + f"   verify: contains: {everything}\n")
    assert ["mail" in str(request.tools) for request in model.of("writer")] == [False, False, True]


def test_shares_fill_the_window_and_a_long_reply_is_split_at_line_ends(project, model):
    lines = [f"FINDING-{n} {'é' * 500}" for n in range(200)]
    model.on("reader", "\n".join(lines))
    model.on("writer", findings)
    run = project.run("1. [[reader]]\n2. [[writer]]\n   fold: true\n")
    assert run.record["result"] == " ".join(line.split()[0] for line in lines)
    parts = [said(request) for request in model.of("writer")[:-1]]
    assert len(parts) == 4 and all(sum(f"{line}\n" in part for part in parts) == 1 for line in lines)


def test_shares_shrink_until_the_model_takes_them(project, model):
    everything = sources(project, model, 20, "word " * 400)
    model.on("writer", lambda r: TOO_LONG if len(said(r)) > 15_000 else findings(r))
    assert project.run(FLOW.format("true") + "3! [[editor]]\n", "--record", "run.json", code=3)
    calls = len(model.of("writer"))
    assert project.drive("resume", "last", code=3).step("writer")["result"] == everything
    steps = project.drive("approve", "last").steps("writer")
    assert {step["status"] for step in steps} == {"completed", "skipped"}
    assert "smaller shares" in steps[0]["note"] and not any(step["error"] for step in steps)
    assert project.run(None, "--replay", "run.json").step("writer")["result"] == everything
    assert len(model.of("writer")) == calls


def test_parts_that_get_no_shorter_fail_the_step(project, model):
    sources(project, model, 3, "word " * 10_000)
    model.on("writer", "word " * 10_000)
    assert "never fit" in project.run(FLOW.format("true"), code=1).record["error"]
    assert len(model.of("writer")) == 3


@pytest.mark.parametrize("after", ["editor", "tool:show"])
def test_the_parts_of_a_fold_that_failed_are_not_handed_on(project, model, after):
    sources(project, model, 6)
    model.on("writer", lambda r: Reply(status=400) if "FINDING-3" in said(r) else "HALF-A-REPORT")
    model.on("editor", said)
    project.script("show", "import sys\nprint(sys.stdin.read())")
    given = project.run(FLOW.format(3).replace("2.", "2?") + f"3. [[{after}]]\n").record["result"]
    assert "HALF-A-REPORT" not in given and "HTTP 400" in given
    assert "are_parts" not in given


def test_in_a_loop_every_share_is_told_the_critique(project, model):
    sources(project, model, 4)
    model.on("editor", lambda r: "OK" if "round 2" in said(r) else "NAME-THE-SOURCES")
    project.run(FLOW.format(2) + "3. [[editor]]\n   loop: 1\n   until: OK\n")
    asked = [said(request) for request in model.of("writer")]
    assert ["NAME-THE-SOURCES" in text for text in asked] == [False] * 3 + [True] * 3
    assert ["to revise" in text for text in asked[3:]] == [False, False, True]
