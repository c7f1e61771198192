import signal
import threading

import pytest

from support.model import Reply, call
from support.project import DOLLARS_PER_CALL

THREE = "1. [[scout]]\n2. [[writer]]\n3. [[editor]]\n"
TALLY = "open('state/tally', 'a').write('x')\nprint('TALLIED')"


@pytest.mark.parametrize(("how", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 130)])
def test_an_ended_process_is_resumed_at_its_turn_from_its_snapshot(project, model, no_forks, how, code):
    project.script("tally", TALLY)
    project.agent("writer", "tools: [tally]")
    project.flow(THREE)
    model.on("writer", call("tally"), Reply(hold=threading.Event()), "DRAFT")
    process = project.start("run", "main")
    model.wait_for("writer", 2)
    assert project.cli("resume", "last").code == 2 and project.status()["status"] == "running"
    process.send_signal(how)
    assert project.finish(process).code == code
    record = project.status()
    assert (record["status"], [s["status"] for s in record["steps"]]) == (
        "interrupted",
        ["completed", "pending", "pending"],
    )
    project.flow("1. [[other]]\n")
    project.agent("writer", body="EDITED")
    project.write("knowledge/new.md", "Added meanwhile.")
    run = project.drive("resume", record["id"][:4])
    assert model.order == ["scout", "writer", "writer", "writer", "editor"]
    assert model.of("writer")[2].body == model.of("writer")[1].body and project.read("state/tally") == "x"
    assert run.step("writer")["cost_usd"] == pytest.approx(2 * DOLLARS_PER_CALL)
    assert run.record["cost_usd"] == pytest.approx(4 * DOLLARS_PER_CALL)


def test_a_call_that_was_in_flight_is_not_repeated(project, model):
    project.script("crash", f"import os, signal\n{TALLY}\nos.kill(os.getppid(), signal.SIGKILL)")
    project.agent("writer", "tools: [crash]")
    project.flow("1. [[writer]]\n")
    model.on("writer", call("crash"), "done")
    assert project.cli("run", "main").code == -9
    project.drive("resume", "last")
    assert "outcome is unknown" in model.requests[1].tool_results[0] and project.read("state/tally") == "x"


def test_a_rejected_key_is_mended_and_the_step_goes_on_at_its_turn(project, model):
    project.script("tally", TALLY)
    project.agent("writer", "tools: [tally]")
    model.on("writer", call("tally"), Reply("bad key", status=401), "DRAFT")
    assert "bad key" in project.run(THREE, code=1).err
    project.provider(token="a-literal-key-1234")
    run = project.drive("resume", "last")
    assert "a-literal-key-1234" in str(model.requests[-1].headers) and project.read("state/tally") == "x"
    assert run.step("writer")["attempts"] == 1
    assert not any(b"a-literal-key" in f.read_bytes() for f in (project.root / ".foldrun").glob("journal*"))


def test_a_failure_that_the_flow_went_past_stays_and_a_failed_script_is_reread(project, model):
    project.script("export", "raise SystemExit('BROKEN')")
    model.on("flaky", Reply(status=400), "would work now")
    assert (
        "BROKEN" in project.run("1? [[flaky]]\n2. [[writer]]\n3. [[tool:export]]\n", code=1).record["error"]
    )
    project.script("export", "print('MENDED')")
    run = project.drive("resume", "last")
    assert (run.record["result"], model.order) == ("MENDED", ["flaky", "writer"])
    assert "tools/export/run.py" in run.err


def test_a_failed_check_gets_fresh_attempts_inside_a_nested_flow(project, model):
    project.flow("1. [[left]]\n2. [[right]]\n   verify: contains: GOOD\n   retry: 1\n", "inner")
    model.on("right", "bad", "bad", "bad", "GOOD")
    project.run("1. [[flow:inner]]\n", code=1)
    run = project.drive("resume", "last")
    assert model.order == ["left", *["right"] * 4] and run.step("right")["attempts"] == 4


def test_resuming_a_completed_run_changes_nothing(project, model):
    first = project.run(THREE).record
    assert project.drive("resume", "last").record == first and len(model.requests) == 3


@pytest.mark.parametrize("edited", [False, True])
def test_a_resume_says_that_it_keeps_its_definitions_only_if_one_has_changed(project, edited):
    parked = project.run("1! [[writer]]\n", code=3)
    if edited:
        project.flow("1! [[writer]] — more briefly\n")

    resumed = project.cli("resume", parked.record["id"])
    assert resumed.code == 3
    assert ("the definitions that the run started with" in resumed.err) == edited
