"""The other ways of starting and carrying on a run also use the workers."""

import pytest
from cluster.rig import rows, sender, until

from support.model import Reply
from support.served import Served

pytestmark = pytest.mark.cluster
FLOW = "1. [[scorer]]\n   each: rows of storage/rows.csv\n2. [[editor]] — sum up\n"


def test_a_rerun_reuses_and_a_recording_replays(cluster, project, model):
    rows(project, 40)
    project.flow(FLOW)
    cluster.workers("ab")
    first = project.run(None, "--record", "tape.json").record
    assert project.run(None, "--replay", "tape.json").record["result"] == first["result"]
    assert len(model.requests) == 41

    project.flow(FLOW.replace("sum up", "sum up briefly"))
    assert all(step["reused"] for step in project.drive("rerun", first["id"]).steps("scorer"))
    assert [sender(request) for request in model.requests[41:]] in (["a"], ["b"])


def test_a_server_hands_its_runs_to_the_workers(cluster, project, model, monkeypatch):
    monkeypatch.setenv("FOLDRUN_JOURNAL", project.env["FOLDRUN_JOURNAL"])  # tokens are made in this process
    rows(project, 20)
    project.flow(f"---\ntrigger: webhook\n---\n{FLOW}")
    cluster.workers("a")
    with Served(project) as server:
        token = server.new_token("caller", "run", flows=["main"])
        answer = server.send("POST", "/hooks/main", token=token, content="go")
        assert answer.status_code == 202, answer.text
        server.until(answer.json()["id"], "completed")
    assert [sender(request) for request in model.requests] == ["a"] * 21


def test_work_that_was_sent_outlives_the_process_that_sent_it(cluster, project, model):
    project.flow("1. [[writer]]\n2. [[editor]]\n")
    model.on("writer", Reply("a draft", delay=1))
    cluster.workers("a")
    walking = project.start("run", "main")
    until(lambda: model.requests, "the first call")
    walking.kill()
    until(lambda: project.status()["steps"][0]["status"] == "completed", "the writer")
    assert project.drive("resume", "last").record["status"] == "completed"
    assert model.order == ["writer", "editor"]


def test_a_nested_flows_timeout_ends_its_steps_on_the_workers(cluster, project, model):
    project.flow("1. [[slow]]\n", "inner")
    model.on("slow", Reply("late", delay=20))
    cluster.workers("a")
    outcome = project.run("1? [[flow:inner]]\n   timeout: 2s\n2. [[editor]]\n")
    assert (outcome.step("slow")["status"], outcome.step("editor")["status"]) == ("failed", "completed")


def test_workers_send_the_files_of_a_fan_out(cluster, project, model):
    for number in range(6):
        project.write(f"storage/in/{number}.txt", f"TEXT-{number}")
    project.flow("1. [[reader]]\n   each: files in storage/in\n")
    cluster.workers("ab")
    project.run()
    assert sorted(request.conversation.partition("TEXT-")[2][0] for request in model.requests) == [*"012345"]


def test_workers_send_once_for_a_new_item_across_runs(cluster, project):
    project.write("state/down", "")
    project.script("send", "open('state/sent', 'a').write('x')", "outward: true")
    project.script("last", "import os, sys\nsys.exit(os.path.exists('state/down'))")
    project.flow("1. [[tool:send]]\n   each: new rows of storage/rows.csv\n   key: name\n2. [[tool:last]]\n")
    cluster.workers("ab")
    rows(project, 3)
    project.run(code=1)
    (project.root / "state/down").unlink()
    rows(project, 5)
    assert len(project.run().steps("tool:send")) == 5 and project.read("state/sent") == "xxxxx"
    assert project.run().step("tool:last")["status"] == "skipped"
