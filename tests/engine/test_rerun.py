import pytest

from support.model import call
from support.project import DOLLARS_PER_CALL

THREE = "1. [[scout]] — a\n2. [[writer]] — b\n3. [[editor]] — c\n"


def rerun(project, *args, code=0):
    project.model.requests.clear()
    return project.drive("rerun", "last", *args, code=code)


def test_only_what_changed_runs_and_the_summary_says_why(project, model):
    project.run(THREE, "--task", "THE-TASK")
    project.flow(THREE.replace("— b", "— better"))
    run = rerun(project)
    assert model.order == ["writer"] and "THE-TASK" in model.requests[0].conversation
    assert run.record["cost_usd"] == pytest.approx(DOLLARS_PER_CALL)
    assert run.record["notes"] == [
        "reused 2 of 3 steps, saving $0.009",
        "ran writer: its prompt or hand-off changed",
    ]
    assert rerun(project).record["notes"] == ["reused 3 of 3 steps, saving $0.0135"]
    rerun(project, "--from", 2)
    assert model.order == ["writer", "editor"] and project.cli("rerun", "last", "--from", 9).code == 2


def test_steps_are_matched_by_content_not_place(project, model):
    project.write("storage/rows.csv", "n\nAAA\nBBB\n")
    project.run("1. [[worker]]\n   each: rows of storage/rows.csv\n")
    project.write("storage/rows.csv", "n\nNEW\nBBB\nAAA\nAAA\n")
    assert [step["reused"] for step in rerun(project).record["steps"]] == [False, True, True, False]


def test_reuse_restores_outputs_and_missing_storage_but_never_state(project, model):
    project.agent("writer", "tools: [files]")
    writes = [
        call("Write", file_path=f"{place}/a.txt", content="NEW") for place in ("outputs", "storage", "state")
    ]
    edit = call("Edit", file_path="outputs/a.txt", old_string="NEW", new_string="EDITED")
    model.on("writer", *writes, edit, call("Read", file_path="state/a.txt"), "done")
    project.run("1. [[writer]]\n")
    for place in ("outputs", "storage", "state"):
        (project.root / place / "a.txt").unlink()
    assert rerun(project).step("writer")["reused"] and not (project.root / "state/a.txt").exists()
    assert (project.read("outputs/a.txt"), project.read("storage/a.txt")) == ("EDITED", "NEW")


def test_a_changed_upstream_file_is_noticed_though_the_reply_is_the_same(project, model):
    project.agent("writer", "tools: [files]")
    project.agent("editor", "tools: [read]")
    model.on("writer", call("Write", file_path="outputs/a", content="ONE"), "written")
    model.on("editor", lambda r: r.tool_results[0] if r.tool_results else call("Read", file_path="outputs/a"))
    project.script("show", "print(open('outputs/a').read())")
    project.run("1. [[writer]]\n2. [[editor]]\n2. [[tool:show]]\n")
    project.agent("writer", "tools: [files]", "Edited.")
    model.on("writer", call("Write", file_path="outputs/a", content="TWO"), "written")
    run = rerun(project)
    assert "TWO" in run.step("editor")["result"] and run.step("tool:show")["result"] == "TWO"
    assert run.step("editor")["note"] == "not reused: outputs/a changed"


def test_a_script_is_reused_only_while_its_program_and_storage_are_unchanged(project):
    project.write("storage/in.txt", "ONE")
    project.script(
        "make", "import helper\nopen('state/n', 'a').write('x')\nopen('outputs/o', 'w').write('MADE')"
    )
    project.write("tools/make/helper.py", "")
    project.run("1. [[tool:make]]\n")
    for _ in range(2):
        (project.root / "outputs/o").unlink()
        assert "cannot be known" in rerun(project).record["notes"][-1]
        assert (project.read("state/n"), project.read("outputs/o")) == ("x", "MADE")
    project.write("storage/in.txt", "TWO")
    rerun(project)
    project.write("tools/make/helper.py", "# edited")
    rerun(project)
    assert project.read("state/n") == "xxx"


def test_a_gate_is_asked_again_only_if_its_hand_off_changed(project, model):
    project.run("1. [[writer]]\n2! [[sender]]\n", code=3)
    project.drive("approve", "last", "--note", "FINE")
    rerun(project)
    assert not model.requests
    model.on("writer", "DIFFERENT")
    assert rerun(project, "--from", 1, code=3).record["waiting"][0]["preview"] == "DIFFERENT"


def test_a_new_check_is_run_on_the_reused_reply(project, model):
    project.run("1. [[writer]]\n")
    project.flow("1. [[writer]]\n   verify: contains: GOOD\n   retry: 1\n")
    model.on("writer", "GOOD")
    assert rerun(project).record["result"] == "GOOD" and len(model.requests) == 1
    assert "RESULT-writer" in model.requests[0].conversation


def test_a_real_run_never_reuses_a_test_run(project, model):
    project.run(THREE, "--test")
    rerun(project, "--test")
    assert not model.requests
    assert not rerun(project).record["test"] and len(model.requests) == 3


def test_a_loop_and_a_continued_conversation_are_reused(project, model):
    model.on("editor", "NO", "OK")
    flow = "1. [[writer]]\n2. [[editor]]\n   loop: 1\n   until: OK\n3. [[writer]] — {}\n   continue: true\n"
    project.run(flow.format("polish"))
    rerun(project)
    assert not model.requests
    project.flow(flow.format("shine"))
    rerun(project)
    assert model.order == ["writer"] and len(model.requests[0].body["messages"]) == 4
