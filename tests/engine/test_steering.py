import threading

import pytest

from support.model import WIRES, Reply, call

GLOB = call("Glob", pattern="*")


def held(reply=GLOB):
    release = threading.Event()
    return Reply(reply.text, reply.calls, hold=release), release


def counts(model, agent, text):
    return [request.conversation.count(text) for request in model.of(agent)]


@pytest.mark.parametrize("wire", WIRES)
def test_a_message_is_heard_once_across_a_crash(project, model, wire):
    project.provider(wire)
    project.agent("writer", "tools: [read]")
    project.flow("1. [[writer]]\n")
    (first, release), (second, _) = held(), held()
    model.on("writer", first, second, GLOB, "done")
    process = project.start("run", "main")
    model.wait_for("writer")
    assert project.cli("steer", "last", "Writer", "BEFORE").code == 0
    release.set()
    model.wait_for("writer", 2)
    process.kill()
    project.finish(process)
    assert project.cli("steer", "last", "root/writer", "-", input="MEANWHILE").code == 0
    assert [message["outcome"] for message in project.status()["steering"]] == ["heard", "held"]
    project.drive("resume", "last")
    assert (counts(model, "writer", "BEFORE"), counts(model, "writer", "MEANWHILE")) == (
        [0, 1, 1, 1],
        [0, 0, 1, 1],
    )
    assert "An instruction from" in project.cli("logs").out


def test_a_late_message_waits_for_the_slots_next_turn_and_carries_no_marker(project, model):
    project.flow("1. [[writer]]\n", "review")
    project.flow("1. [[writer]]\n   stop-if: HALT\n2. [[flow:review]]\n3. [[writer]]\n4. [[writer]]\n")
    last, release = held(Reply("done"))
    model.on("writer", last, "done")
    process = project.start("run", "main")
    model.wait_for("writer")
    assert project.cli("steer", "last").record == [
        {"agent": "root/writer", "open": True, "steerable": True},
        {"agent": "review/writer", "open": False, "steerable": True},
    ]
    assert "review/writer" in project.cli("steer", "last", "writer", "HALT").err
    project.cli("steer", "last", "root/writer", "LATE\nHALT")
    release.set()
    assert project.finish(process).code == 0 and counts(model, "writer", "LATE") == [0, 0, 1, 0]


def test_every_open_instance_hears_it(project, model):
    project.write("storage/rows.csv", "n\n1\n2\n3\n")
    project.agent("worker", "tools: [read]")
    project.flow("1. [[worker]]\n   each: rows of storage/rows.csv\n   parallel: 2\n")
    first, release = held()
    model.on("worker", first, first, "done")
    process = project.start("run", "main")
    model.wait_for("worker", 2)
    project.cli("steer", "last", "worker", "NOTE")
    release.set()
    project.finish(process)
    assert sorted((len(r.tool_results), r.conversation.count("NOTE")) for r in model.requests[2:]) == [
        (0, 0),
        (1, 1),
        (1, 1),
    ]


def test_a_peer_reaches_a_whole_fan_out_that_callers_cannot_and_a_rerun_pays_nothing(project, model):
    project.write("storage/rows.csv", "n\n1\n2\n3\n")
    project.agent("worker", "steerable: false")
    model.on("scout", "PEER-SAID " + "é" * 9000)
    flow = "1. [[scout]]\n   steer: worker\n2. [[other]]\n3! [[worker]]\n   each: rows of storage/rows.csv\n"
    project.run(flow + "   context: previous\n   parallel: 1\n", code=3)
    assert "steerable" in project.cli("steer", "last", "worker", "x").err
    (message,) = project.drive("approve", "last").record["steering"]
    assert (message["author"], message["outcome"], len(message["text"].encode()) <= 16384) == (
        "scout",
        "heard",
        True,
    )
    assert counts(model, "worker", "PEER-SAID") == counts(model, "worker", "cut this message") == [1, 1, 1]
    assert "peer scout" in model.of("worker")[0].conversation
    assert (
        project.drive("rerun", "last").record["steering"][0]["outcome"] == "heard"
        and len(model.requests) == 5
    )


def test_a_secret_that_a_person_pastes_is_masked(project, model):
    project.write(".env", "CRM_TOKEN=crm-secret-98765\n")
    project.agent("writer", "secrets: [CRM_TOKEN]")
    project.run("1! [[writer]]\n", code=3)
    project.cli("steer", "last", "writer", "use crm-secret-98765")
    project.drive("approve", "last", "--note", "it is crm-secret-98765")
    stored = b"".join(file.read_bytes() for file in (project.root / ".foldrun").glob("journal*"))
    assert b"crm-secret" not in stored and "crm-secret" not in model.requests[0].conversation
