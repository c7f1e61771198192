import json
import threading
import time

from support.model import Reply, call

ECHO = "import json, sys\nj = json.load(sys.stdin)\nprint(json.dumps([j.get('gate'), j['previous']]))"


def test_a_gate_holds_its_whole_group_and_a_skipped_step_asks_nothing(project, model):
    flow = "1. [[scout]]\n2! [[sender]]\n2. [[sibling]]\n2! [[idle]]\n   when: NEVER\n"
    parked = project.run(flow, code=3)
    (gate,) = parked.record["waiting"]
    assert (gate["agent"], gate["kind"], gate["preview"]) == ("sender", "approve", "RESULT-scout")
    assert [step["status"] for step in parked.record["steps"]] == [
        "completed",
        "waiting",
        "skipped",
        "pending",
    ]
    assert f"foldrun approve {parked.record['id']}" in parked.err and model.order == ["scout"]
    assert project.cli("answer", "last", "yes").code == 2
    project.drive("approve", "last", "--note", "GO-GENTLY")
    assert "GO-GENTLY" in model.of("sender")[0].conversation and len(model.requests) == 3
    assert project.cli("approve", "last").code == 2


def test_each_instance_of_a_nested_flow_has_its_own_gate(project, model):
    project.write("storage/rows.csv", "name\nAAA\nBBB\n")
    project.flow("1. [[drafter]]\n2! [[sender]]\n", "inner")
    first, second = project.run("1. [[flow:inner]]\n   each: rows of storage/rows.csv\n", code=3).record[
        "waiting"
    ]
    unclear = project.cli("approve", "last")
    assert unclear.code == 2 and first["id"] in unclear.err
    assert len(project.drive("approve", "last", "--gate", second["id"], code=3).record["waiting"]) == 1
    assert ("AAA" in second["preview"]) == ("AAA" in model.of("sender")[0].conversation)
    project.drive("approve", "last")
    assert sorted(model.order) == ["drafter", "drafter", "sender", "sender"]


def test_a_fan_out_asks_once(project, model):
    model.on("lister", "a\nb")
    assert len(project.run("1. [[lister]]\n2! [[worker]]\n   each: lines\n", code=3).record["waiting"]) == 1
    assert [step["item"] for step in project.drive("approve", "last").steps("worker")] == ["a", "b"]


def test_nothing_excuses_a_rejection_however_deep(project, model):
    project.agent("rescuer")
    project.flow("1! [[sender]]\n   on-fail: rescuer\n1! [[other]]\n", "inner")
    project.run("1? [[flow:inner]]\n   retry: 2\n   on-fail: rescuer\n2. [[later]]\n", code=3)
    run = project.drive("reject", "last", "--gate", "sender", "--note", "NOT-YET", code=1)
    assert "NOT-YET" in run.record["error"] and run.record["waiting"] == []
    assert [step["status"] for step in run.record["steps"]] == ["failed", "skipped", "skipped", "skipped"]
    assert project.cli("resume", "last").code == 2 and not model.requests


def test_a_rejection_loops_back_until_the_rounds_run_out(project, model):
    project.run("1. [[writer]]\n2! [[sender]]\n   loop: 1\n", code=3)
    project.drive("reject", "last", "--note", "SHORTER", code=3)
    assert all(mark in model.requests[1].conversation for mark in ("SHORTER", "RESULT-writer"))
    project.drive("reject", "last", code=1)
    assert model.order == ["writer", "writer"]


def test_an_overdue_gate_cannot_be_approved_and_a_short_wait_sleeps(project, model):
    began = time.monotonic()
    project.run("1. [[scout]]\n   wait: 1s\n2! [[sender]]\n   expires: 1s\n", code=3)
    assert model.requests[0].started - began >= 1
    time.sleep(1)
    assert "expired" in project.drive("approve", "last", code=1).record["error"]
    assert model.order == ["scout"]


def test_a_tool_step_gets_the_payload_and_exactly_the_previewed_work(project, model):
    project.script("echo", ECHO)
    model.on("editor", "APPROVED")
    flow = "1. [[writer]]\n2. [[editor]]\n   loop: 1\n   until: APPROVED\n3. [[tool:echo]]\n   wait: event\n"
    assert project.run(flow, code=3).record["waiting"][0]["preview"] == "RESULT-writer"
    payload, previous = json.loads(project.cli("send", "last", "-", input="PAY\nLOAD").out)
    assert (payload, previous[0]["result"]) == ("PAY\nLOAD", "RESULT-writer")


def test_each_asked_call_is_decided_alone_and_the_clock_pauses(project, model):
    project.script("note", "import sys\nopen('state/notes', 'a').write(sys.argv[2])", "args: {text: A note}")
    project.agent("worker", "tools:\n  - note: ask")
    model.on("worker", Reply(calls=[("note", {"text": "ONE"}), ("note", {"text": "TWO"})]), "done")
    assert "ONE" in project.run("1. [[worker]]\n   timeout: 2\n", code=3).record["waiting"][0]["preview"]
    time.sleep(2)
    assert (
        "TWO" in project.drive("reject", "last", "--note", "NOT-THAT", code=3).record["waiting"][0]["preview"]
    )
    project.drive("approve", "last")
    assert project.read("state/notes") == "TWO" and "NOT-THAT" in model.requests[1].tool_results[0]


def test_an_agent_asks_one_question_a_turn(project, model):
    project.agent("writer", "can-ask-user: true")
    questions = [
        ("request_user_input", {"question": text, "context": "WHY"}) for text in ("Formal?", "Long?")
    ]
    model.on("writer", Reply(calls=questions), "done")
    (gate,) = project.run("1. [[writer]]\n", code=3).record["waiting"]
    assert (gate["question"], gate["preview"]) == ("Formal?", "WHY")
    project.drive("answer", "last", "VERY")
    first, second = model.requests[1].tool_results
    assert first == "VERY" and "one question a turn" in second


def test_a_decision_made_while_a_sibling_works_is_not_lost(project, model):
    release = threading.Event()
    project.agent("asker", "can-ask-user: true")
    model.on("asker", call("request_user_input", question="Now?"), "done")
    model.on("slow", Reply("slow", hold=release))
    project.flow("1. [[asker]]\n1. [[slow]]\n")
    process = project.start("run", "main")
    model.wait_for("slow")
    while not project.status()["waiting"]:
        continue
    assert project.drive("answer", "last", "YES").record["status"] == "running"
    release.set()
    assert project.finish(process).code == 0 and model.of("asker")[1].tool_results == ["YES"]


def test_a_parked_run_can_be_stopped_and_taken_up_again(project, model):
    project.run("1! [[sender]]\n", code=3)
    assert project.drive("stop", "last").record["status"] == "stopped"
    assert project.cli("approve", "last").code == 2
    project.drive("resume", "last", code=3)
    project.drive("approve", "last")
    assert project.cli("stop", "last").code == 2


def drafts(project, model, path):
    """A flow whose script sends a file, and fails until state/up exists."""
    code = f"import os, sys\nos.path.exists('state/up') or sys.exit(1)\nprint(open('{path}').read())"
    project.script("send", code, "outward: true")
    project.agent("writer", "tools: [Write]")
    model.on("writer", call("Write", file_path=path, content="FIRST"), "Done.")
    return "1. [[writer]]\n2! [[tool:send]]\n"


def test_a_gate_shows_a_written_file_and_asks_again_if_it_changes(project, model):
    project.write("state/up", "")
    (gate,) = project.run(drafts(project, model, "storage/draft.md"), code=3).record["waiting"]
    assert "FIRST" in gate["preview"]
    project.write("storage/draft.md", "SECOND")
    again = project.drive("approve", "last", code=3).record
    assert "SECOND" in again["waiting"][0]["preview"] and "asks again" in again["notes"][0]
    assert project.drive("approve", "last").record["result"] == "SECOND"


def test_a_rerun_keeps_an_approval_only_for_the_same_file(project, model):
    project.run(drafts(project, model, "outputs/draft.md"), code=3)
    project.drive("approve", "last", code=1)
    project.drive("rerun", "last", code=1)
    project.agent("writer", "tools: [Write]", "Be brief.")
    model.on("writer", call("Write", file_path="outputs/draft.md", content="SECOND"), "Done.")
    assert "SECOND" in project.drive("rerun", "last", code=3).record["waiting"][0]["preview"]


def test_a_gate_gives_the_digest_of_a_named_output_that_is_not_text(project):
    project.script("make", "open('outputs/a.pdf', 'wb').write(b'\\xff')\nprint('See outputs/a.pdf.')")
    project.script("send", "", "outward: true")
    (gate,) = project.run("1. [[tool:make]]\n2! [[tool:send]]\n", code=3).record["waiting"]
    assert "The file outputs/a.pdf: 1 bytes, digest " in gate["preview"]
