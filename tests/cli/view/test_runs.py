import sys

import pytest

from foldrun.cli.view.findings import print_error
from foldrun.cli.view.runs import print_entries, print_result, print_runs, print_status, print_summary
from foldrun.diagnostics import UserError
from foldrun.journal.records import LogEntry, StepRecord, Tokens, Waiting
from foldrun.runs.read import FullRecord

HOSTILE = "x\x1b[2J\x9b\u202e\ry"


def run(status="completed", **fields):
    return FullRecord(**{"id": "ab12", "flow": "weekly", "status": status, **fields})


def step(key, status="completed", **fields):
    return StepRecord(key=key, agent=key, group=1, status=status, **fields)


def test_a_completed_run_says_where_its_outputs_are(capsys):
    spent = {"tokens": Tokens(1200, 30, 1000), "cost_usd": 0.01, "started_at": 10, "ended_at": 12}
    print_summary(run(**spent, notes=["3 items dropped"], delivered=["outputs/a.md", "outputs/b.md"]))
    assert capsys.readouterr() == (
        "",
        "\n+ weekly completed  2.0s, 1,200 tokens in (1,000 cached), 30 out, $0.0100\n"
        "  note      3 items dropped\n"
        "  outputs   outputs/a.md\n"
        "            outputs/b.md\n"
        "  trace     foldrun logs ab12\n",
    )


@pytest.mark.parametrize("resumable", [True, False])
def test_a_failed_run_gives_its_cause_and_resume_only_where_it_works(capsys, resumable):
    print_summary(run("failed", error="the key was refused", cost_usd=None, resumable=resumable))
    shown = capsys.readouterr().err
    assert "x weekly failed  cost unknown\n  cause     the key was refused\n" in shown
    assert ("foldrun resume ab12" in shown) == resumable


@pytest.mark.parametrize(
    ("kind", "commands"),
    [
        ("approve", ["approve ab12", "reject ab12"]),
        ("outward", ["approve ab12", "reject ab12", "answer ab12 TEXT"]),
        ("ask", ["answer ab12 TEXT"]),
        ("event", ["send ab12 TEXT"]),
        ("wait", ["resume ab12"]),
    ],
)
def test_a_parked_run_gives_the_commands_that_continue_it(capsys, kind, commands):
    print_summary(run("parked", resumable=True, waiting=[Waiting(id="g", agent="editor", kind=kind)]))
    offered = [line.partition("foldrun ")[2] for line in capsys.readouterr().err.splitlines()]
    assert list(filter(None, offered)) == [*commands, "logs ab12"]


@pytest.mark.parametrize("count", [1, 2, 30])
def test_the_command_that_collects_batches_is_given_once(capsys, count):
    print_summary(run("parked", waiting=[Waiting(id=str(n), agent="a", kind="batch") for n in range(count)]))
    assert capsys.readouterr().err.count("foldrun resume ab12 --wait") == 1


def test_several_gates_are_told_apart_in_words_safe_to_paste(capsys):
    print_summary(run("parked", waiting=[Waiting(id=id, agent="a", kind="approve") for id in ("g", "a $b")]))
    shown = capsys.readouterr().err
    assert "foldrun approve ab12 --gate g\n" in shown
    assert "foldrun reject ab12 --gate 'a $b'\n" in shown


def test_a_thousand_gates_are_summed_up_in_a_few_lines(capsys):
    gates = [Waiting(id=f"g{n}", agent="a", kind="approve", preview="Dear lead") for n in range(1000)]
    print_summary(run("parked", waiting=[*gates, Waiting(id="q", agent="b", kind="ask")]))
    shown = capsys.readouterr().err
    assert "1,000 approvals, 1 question" in shown and "foldrun approve ab12 --all\n" in shown
    assert len(shown.splitlines()) < 24


def test_a_piped_result_is_unchanged_but_for_a_final_newline(capsysbinary):
    print_result(f"é\r\n{HOSTILE}")
    assert capsysbinary.readouterr().out == f"é\r\n{HOSTILE}\n".encode()


def test_an_error_has_its_hint(capsys):
    print_error(UserError("no flow named 'weakly'", "did you mean weekly?"))
    assert capsys.readouterr().err == "error: no flow named 'weakly'\nhint: did you mean weekly?\n"


def test_no_view_lets_a_control_character_through(capsys, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    bad = HOSTILE
    record = run(
        flow=bad,
        error=bad,
        notes=[bad],
        delivered=[bad],
        waiting=[Waiting(id=bad, agent=bad, kind="ask", question=bad, preview=bad)] * 2,
        steps=[step(key, "failed", error=bad, note=bad, model=bad) for key in (bad, f"a{bad}#1")],
    )
    print_summary(record)
    print_status(record)
    print_runs([record])
    print_result(bad)
    print_error(UserError(bad, bad))
    print_entries([LogEntry(0, bad, bad, bad, bad)], full=True)
    shown = "".join(capsys.readouterr())
    assert r"x\x1b[2J" in shown
    assert shown.replace("\n", "").isprintable()


def test_no_runs_says_how_to_start_one(capsys):
    print_runs([])
    assert "foldrun run" in capsys.readouterr().out


def test_runs_are_listed_with_an_unknown_cost_as_unknown(capsys):
    print_runs([run(tokens=Tokens(5), cost_usd=None), run("failed", id="cd34")])
    header, first, second = capsys.readouterr().out.splitlines()
    assert first.endswith("5  unknown")
    assert header.index("STATUS") == first.index("completed") == second.index("failed")


def test_status_folds_a_fan_out_and_indents_a_nested_flow(capsys):
    spent = {"model": "mid-1", "tokens": Tokens(100), "cost_usd": 0.01}
    steps = [
        step("each#1", **spent),
        step("each#2", "failed", error="boom", **spent),
        step("each#3", "failed", error="rescued", **spent),
        step("each#3+rescuer", **spent),
        step("flow:review"),
        step("flow:review/作家", reused=True),
    ]
    print_status(run(steps=steps))
    assert capsys.readouterr().out.splitlines()[3:10] == [
        "GROUP  STEP         STATUS     MODEL  TIME  TOKENS     COST",
        "1      each         failed     mid-1           400  $0.0400",
        "         the run went on",
        "         2 completed, 1 failed",
        "         each#2: boom",
        "1      flow:review  completed",
        "1        作家       reused",
    ]


@pytest.mark.parametrize("full", [True, False])
def test_long_entries_are_shortened_unless_full(capsys, full):
    print_entries([LogEntry(0, "writer", "reply", "line\n" * 99 + "the end", "12 tokens")], full=full)
    shown = capsys.readouterr().out
    assert "  writer  reply  12 tokens\n    line\n    line\n" in shown
    assert ("the end" in shown, "--full" in shown) == (full, not full)


def test_entries_are_printed_as_they_arrive(capsys):
    def entries():
        yield LogEntry(0, "writer", "note", "first")
        assert "first" in capsys.readouterr().out
        yield LogEntry(0, "writer", "note", "second")

    print_entries(entries(), full=False)
    assert "second" in capsys.readouterr().out
