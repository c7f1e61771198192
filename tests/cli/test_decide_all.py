"""`approve --all` and `reject --all`."""

import time
from contextlib import closing

import pytest

from foldrun.journal.store import Journal
from foldrun.runs import control
from foldrun.runs.read import summary

EACH = "   each: rows of storage/rows.csv\n"
TIMED = "1. [[d]]\n   wait: 3d\n"
SEND = "import json, sys\nopen('state/sent', 'a').write(json.load(sys.stdin)['item']['name'] + ' ')"


def park(project, inner="1! [[sender]]\n"):
    """The ids of the gates of four items, in item order."""
    project.write("storage/rows.csv", "name\nAAA\nBBB\nCCC\nDDD\n")
    project.flow(inner, "inner")
    waiting = project.run("1. [[flow:inner]]\n" + EACH, code=3).record["waiting"]
    return [gate["id"] for gate in sorted(waiting, key=lambda gate: gate["step"])]


def park_side_by_side(project, **steps):
    """Each step is a flow of its own, so that no gate holds another."""
    for name, step in steps.items():
        project.flow(step, f"{name}-flow")
    return project.run("".join(f"1. [[flow:{name}-flow]]\n" for name in steps), code=3)


def left(outcome, field="id"):
    return sorted(gate[field] for gate in outcome.record["waiting"])


def test_all_are_approved_with_the_note_and_counted(project, model):
    park(project)
    assert "approved 4 gates" in project.drive("approve", "last", "--all", "--note", "GENTLY", "-q").err
    assert ["GENTLY" in request.conversation for request in model.requests] == [True] * 4


@pytest.mark.parametrize("form", ["--except A --except B", "--except A B", "--except=A,B", "--except A, B"])
def test_excepted_gates_go_on_waiting(project, model, form):
    a, b, *_ = park(project)
    run = project.drive("approve", "last", "--all", *form.replace("A", a).replace("B", b).split(), code=3)
    assert left(run) == sorted([a, b]) and len(model.requests) == 2
    assert "approved 2 gates\nleft by --except: 2 gates" in run.err


def test_an_agent_s_name_excepts_each_of_its_gates(project, model):
    park(project, "1! [[sender]]\n1! [[poster]]\n")
    run = project.drive("approve", "--all", "--except", "poster", "last", code=3)
    assert left(run, "agent") == ["poster"] * 4


def test_a_slip_decides_nothing(project, model):
    a, *_ = ids = park(project)
    for words, message in [
        (["--all", "--except", a, "typo"], "'typo', so nothing was decided"),
        (["--all", "--except", ""], "nothing was decided"),
        (["--all", "--except", f"{a},"], "nothing was decided"),
        (["--all", "--except", "sender"], "every waiting gate is excepted"),
        (["--all", a], "did not expect"),
        (["--except", a], "--except goes with --all"),
        (["--all", "--gate", a], "do not go together"),
        ([], "use --all, or pick one"),
    ]:
        refused = project.cli("approve", "last", *words)
        assert refused.code == 2 and message in refused.err, str(refused)
    assert sorted(gate["id"] for gate in project.status()["waiting"]) == sorted(ids)


def test_if_one_gate_has_just_been_decided_none_of_the_others_is(project):
    park(project)
    with closing(Journal(project.root)) as journal:
        *others, last = gates = summary(journal, run := journal.find("last")).waiting
        control.decide(journal, run, "reject", "", "ann", last.id)
        with pytest.raises(control.Conflict):
            control.record_choices(
                journal, run, [control.GateChoice(gate, "approve") for gate in gates], "bob"
            )
        assert summary(journal, run).waiting == others


def test_each_verb_leaves_the_gates_that_it_is_not_meant_for(project, model):
    park_side_by_side(
        project, a="1! [[a]]\n", b="1. [[b]]\n   ask: Which?\n", c="1. [[c]]\n   wait: event\n", d=TIMED
    )
    run = project.drive("approve", "last", "--all", code=3)
    assert left(run, "kind") == ["ask", "event", "wait"] and model.order == ["a"]
    (said,) = (line for line in run.err.splitlines() if line.startswith("left waiting"))
    assert all(kind in said for kind in ("1 question", "1 event", "1 timed wait"))
    assert "fits none" in project.cli("approve", "last", "--all").err
    assert "rejected 2 gates\nleft waiting: 1 timed wait" in project.cli("reject", "last", "--all").err


def test_timed_waits_are_rejected_when_nothing_else_waits(project):
    park_side_by_side(project, d=TIMED)
    assert "rejected 1 gate" in project.drive("reject", "last", "--all", code=1).err


def test_an_overdue_gate_is_not_counted_as_approved(project, model):
    park_side_by_side(project, a="1! [[a]]\n", b="1! [[b]]\n   expires: 1s\n")
    time.sleep(1)
    assert "approved 1 gate\n1 gate had already expired" in project.cli("approve", "last", "--all").err
    assert not model.of("b")


@pytest.mark.parametrize("key", ["   key: name\n", ""], ids=["a-changed-call", "changed-items"])
def test_what_may_be_sent_twice_is_not_approved_along_with_other_gates(project, model, key):
    project.write("state/sent", "")
    project.script("send", SEND, "outward: true")
    project.write("storage/rows.csv", "name,owes\nann,1\n")
    project.flow(f"1. [[tool:send]]\n{EACH}{key}", "bills")
    project.run("1. [[flow:bills]]\n")
    project.write("storage/rows.csv", "name,owes\nann,2\n")
    project.flow("1! [[writer]]\n", "notes")
    project.flow("1. [[flow:bills]]\n1. [[flow:notes]]\n")
    assert len(left(project.drive("rerun", "last", code=3))) == 2
    first = project.drive("approve", "last", "--all", code=3)
    assert "left waiting: 1 possible resend" in first.err and project.read("state/sent") == "ann "
    assert "approved 1 possible resend" in project.drive("approve", "last", "--all").err
    assert project.read("state/sent") == "ann ann " and model.order == ["writer"]


def test_rejecting_all_skips_each_item_but_the_excepted(project, model):
    a, *_ = park(project)
    assert "rejected 3 gates" in project.drive("reject", "last", "--all", "--except", a, code=3).err
    project.drive("approve", "last")
    assert ["AAA" in request.conversation for request in model.requests] == [True]
