"""What the record says of a gate before it is decided, and of the decision afterwards."""

import getpass
import time

import pytest

from support.served import Served

PER_ITEM = "1. [[lister]]\n2. [[writer]]\n   each: lines\n3! [[editor]]\n   each: results\n"


@pytest.mark.parametrize(
    ("flow", "on_reject", "status"),
    [
        ("1. [[writer]]\n2! [[editor]]\n", "ends-run", "failed"),
        ("1. [[writer]]\n2! [[editor]]\n   loop: 1\n", "sends-back", "parked"),
        ("1. [[lister]]\n2! [[editor]]\n   each: lines\n", "ends-run", "failed"),
        (PER_ITEM, "skips-item", "completed"),
    ],
)
def test_a_gate_says_what_its_rejection_leads_to(project, flow, on_reject, status):
    [gate] = project.run(flow, code=3).record["waiting"]
    after = project.cli("reject", "last", "--json").record
    assert (gate["on_reject"], after["status"]) == (on_reject, status)


def test_a_decision_keeps_its_author_and_time_in_a_rerun(project):
    project.run("1. [[writer]]\n2! [[editor]]\n", code=3)
    start = time.time()
    [made] = project.drive("approve", "last", "--note", "Fine").record["decisions"]
    assert (made["author"], made["words"], made["reused"]) == (getpass.getuser(), "Fine", False)
    assert start <= made["at"] <= time.time()
    assert project.drive("rerun", "last").record["decisions"] == [made | {"gate": "", "reused": True}]


def test_a_pause_is_ended_by_whoever_resumes(project):
    project.write(
        "main.py", "import foldrun\n@foldrun.program\nasync def main(ctx):\n    await ctx.pause()\n"
    )
    project.drive("run", "main.py", code=3)
    [made] = project.drive("resume", "last").record["decisions"]
    assert (made["verdict"], made["author"]) == ("approved", getpass.getuser())


def test_the_api_decides_all_of_a_selection_or_none(project, model):
    pytest.importorskip("starlette", reason="needs the server extra")
    model.on("lister", "ant\nbee\ncat")
    run = project.run(PER_ITEM, code=3).record
    ant, bee, cat = (gate["id"] for gate in run["waiting"])
    with Served(project) as served:
        bodies = [{"gates": []}, {"gates": [ant], "all": True}, {"gates": [ant]}, {"gates": [bee, ant]}]
        replies = [served.post(f"/runs/{run['id']}/approve", body).status_code for body in bodies]
        assert replies == [400, 400, 202, 409]
        assert [gate["id"] for gate in served.get(f"/runs/{run['id']}").json()["waiting"]] == [bee, cat]
