"""`each: results`, `skip-if`, conditions that are commands, and `save`."""

import csv
import json
import re
import threading

import pytest

from foldrun.engine.steps.item_rows import MOST_HELD_BYTES
from support.model import Reply

ROWS = "   each: rows of storage/leads.csv\n"
NEXT = "   each: results\n"
TWO_STEPS = f"1. [[scorer]]\n{ROWS}   output: json\n2. [[drafter]]\n{NEXT}"
SAVE = "   save: outputs/all.csv\n"
OVER_FIVE = """run: python3 -c "import json, sys; sys.exit(json.load(sys.stdin)['score'] <= 5)"\n"""


def said(request):
    return "\n".join(request.texts("user"))


def lead(request):
    return re.search(r"LEAD-(\w+)", said(request))[1]


def table(project, path="outputs/all.csv"):
    with (project.root / path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def column(project, name, path="outputs/all.csv"):
    return [row[name] for row in table(project, path)]


@pytest.fixture(autouse=True)
def leads(project, model):
    project.write("storage/leads.csv", "name,town\nLEAD-A,Graz\nLEAD-B,Linz\nLEAD-C,Wels\n")
    model.on("scorer", lambda r: json.dumps({"score": {"B": 2}.get(lead(r), 9), "note": f"NOTE-{lead(r)}"}))
    model.on("drafter", lambda r: f"DRAFT-{lead(r)}")


@pytest.fixture
def sent(project):
    log = project.write("../sent.log", "")
    letter = "json.load(sys.stdin)['item']['name'][5:]"
    code = f"import json, sys\nopen({str(log)!r}, 'a').write({letter})\nprint('ok')"
    project.script("send", code, "outward: true")
    return lambda: "".join(sorted(log.read_text()))


def test_an_item_goes_on_alone_and_without_waiting(project, model):
    drafted = threading.Event()
    model.on("scorer", lambda r: Reply(f'"NOTE-{lead(r)}"', hold=drafted if lead(r) == "A" else None))
    model.on("drafter", lambda r: drafted.set() or "draft")
    project.run(TWO_STEPS)
    assert lead(model.of("drafter")[0]) != "A"
    assert all(re.findall(r"NOTE-(\w)", said(r)) == [lead(r)] for r in model.of("drafter"))


def test_the_next_step_gets_the_rows_that_save_writes(project, model):
    model.on("drafter", lambda r: Reply("no", status=400) if lead(r) == "C" else "Dear A")
    project.script("count", "import sys\nprint(sys.stdin.read())")
    flow = f"{TWO_STEPS}   when: {OVER_FIVE}   tolerate: 1\n   save: outputs/all.json\n"
    run = project.run(flow + "3. [[editor]]\n3. [[tool:count]]\n")
    rows = json.loads(project.read("outputs/all.json"))
    assert list(rows[0]) == ["name", "town", "score", "note", "result", "status", "error"]
    assert [(row["score"], row["result"], row["status"]) for row in rows] == [
        (9, "Dear A", "completed"),
        (2, None, "skipped"),
        (9, None, "failed"),
    ]
    assert [record["data"] for record in json.loads(run.step("tool:count")["result"])["previous"]] == rows
    assert re.findall(r'"status":"(\w+)"', said(model.of("editor")[0])) == ["completed", "skipped", "failed"]


def test_names_that_clash_are_told_apart_in_every_row(project, model):
    project.write("storage/leads.csv", "name,Status\nLEAD-A,new\nLEAD-B,old\n")
    model.on("scorer", lambda r: '{"name": "Acme", "score": 1}' if lead(r) == "B" else '{"error": "none"}')
    model.on("drafter", '{"score": 7}')
    project.run(f"{TWO_STEPS}   output: json\n{SAVE}")
    first = table(project)[0]
    assert ",".join(first) == "name,item.Status,scorer.error,scorer.name,score,drafter.score,status,error"
    assert ",".join(first.values()) == "LEAD-A,new,none,,,7,completed,"


def test_a_step_in_the_middle_saves_the_rows_as_they_left_it(project, model):
    model.on("editor", lambda r: Reply(status=400) if lead(r) == "B" else "final")
    project.run(f"{TWO_STEPS}   save: outputs/drafts.csv\n3. [[editor]]\n{NEXT}   tolerate: 1\n{SAVE}")
    assert column(project, "result", "outputs/drafts.csv") == ["DRAFT-A", "DRAFT-B", "DRAFT-C"]
    assert set(column(project, "status", "outputs/drafts.csv")) == {"completed"}
    assert [(row["drafter.result"], row["result"], row["status"]) for row in table(project)][:2] == [
        ("DRAFT-A", "final", "completed"),
        ("DRAFT-B", "", "failed"),
    ]


def test_a_loop_turns_for_one_item_and_the_row_has_the_work(project, model):
    model.on("drafter", lambda r: f"DRAFT-{lead(r)}" + "-AGAIN" * ("shorter" in said(r)))
    model.on("editor", lambda r: "shorter" if lead(r) == "B" and "AGAIN" not in said(r) else "OK")
    project.run(f"{TWO_STEPS}3. [[editor]]\n{NEXT}   loop: 1\n   until: OK\n{SAVE}")
    assert column(project, "result") == ["DRAFT-A", "DRAFT-B-AGAIN", "DRAFT-C"]
    assert len(model.of("scorer")) == 3


def test_the_cases_of_a_group_share_a_column(project, model):
    model.on("decliner", "Sorry")
    project.run(f"{TWO_STEPS}   case: {OVER_FIVE}2. [[decliner]]\n{NEXT}   else: true\n{SAVE}")
    assert column(project, "result") == ["DRAFT-A", "Sorry", "DRAFT-C"]


@pytest.mark.parametrize("command", ["python3 -c 'raise KeyError(1)'", "exit 2", "no-such-program"])
def test_a_command_that_breaks_is_not_a_no(project, model, command):
    flow = f"1. [[reader]]\n2. [[fixer]]\n   case: run: {command}\n2. [[other]]\n   else: true\n"
    project.flow(flow)
    ran = project.start("run", "main", "--json", "--quiet")
    record = json.loads(ran.communicate()[0])
    assert record["status"] == "failed" and "exited with" in record["error"]
    assert [request.agent for request in model.requests] == ["reader"]


def test_a_command_is_asked_once_and_again_only_if_it_broke(project, model):
    project.run(
        "1. [[reader]]\n2. [[fixer]]\n   when: run: cat $FLAG_FILE\n".replace(
            "$FLAG_FILE", str(project.home / "flag")
        ),
        code=1,
    )
    (project.home / "flag").touch()
    model.on("fixer", Reply(status=400), "fixed")
    project.drive("resume", "last", code=1)
    (project.home / "flag").unlink()
    assert project.drive("resume", "last").record["result"] == "fixed"


def test_skip_if_ends_one_item_and_is_not_paid_for_again(project, model, sent):
    model.on("sifter", lambda r: "SKIP" if lead(r) == "B" else "worth it")
    project.run(
        f"1. [[sifter]]\n{ROWS}   skip-if: SKIP\n2. [[tool:send]]\n{NEXT}{SAVE}3! [[editor]]\n", code=3
    )
    project.drive("approve", "last")
    project.drive("rerun", "last")
    assert sent() == "AC" and len(model.of("sifter")) == 3
    assert column(project, "status") == ["completed", "skipped", "completed"]


def test_a_skipped_instance_is_not_handed_on_and_outlasts_a_resume(project, model):
    model.on(
        "sifter",
        lambda r: "SKIP" if lead(r) == "B" else Reply(status=400) if len(model.requests) < 4 else "yes",
    )
    project.run(f"1. [[sifter]]\n{ROWS}   skip-if: SKIP\n2. [[editor]]\n", code=1)
    run = project.drive("resume", "last")
    assert [step["status"] for step in run.steps("sifter")] == ["completed", "skipped", "completed"]
    assert "LEAD-B" not in said(model.of("editor")[0])
    project.drive("rerun", "last")
    assert [lead(request) for request in model.of("sifter")].count("B") == 1


def test_skip_if_ends_a_nested_flow_and_not_its_caller(project, model):
    model.on("sifter", "NOTHING")
    project.flow("1. [[sifter]]\n   skip-if: NOTHING\n2. [[fixer]]\n", "inner")
    project.run("1. [[flow:inner]]\n2. [[editor]]\n")
    assert [request.agent for request in model.requests] == ["sifter", "editor"]


def test_a_rejection_skips_its_item_alone(project, sent):
    waiting = project.run(f"{TWO_STEPS}3! [[tool:send]]\n{NEXT}{SAVE}", code=3).record["waiting"]
    gates = {re.search(r"DRAFT-(\w)", gate["preview"])[1]: gate["id"] for gate in waiting}
    project.drive("reject", "last", "--gate", gates["B"], "--note", "a customer", code=3)
    project.drive("approve", "last", "--gate", gates["A"], code=3)
    project.drive("approve", "last", "--gate", gates["C"])
    assert column(project, "status") == ["completed", "skipped", "completed"]
    assert "a customer" in column(project, "error")[1]
    project.drive("rerun", "last")
    assert sent() == "AC"


def test_a_gate_on_the_first_step_is_asked_once_and_told_to_it(project, model):
    flow = f"1. [[scorer]]\n{ROWS}   ask: Which product?\n2. [[drafter]]\n{NEXT}"
    assert len(project.run(flow, code=3).record["waiting"]) == 1
    project.drive("answer", "last", "the BLUE one")
    assert all("BLUE" in said(request) for request in model.of("scorer")) and len(model.of("drafter")) == 3


def test_a_step_added_to_a_fan_out_pays_and_sends_only_for_itself(project, model, sent):
    project.run(f"1. [[scorer]]\n{ROWS}   output: json\n")
    project.flow(TWO_STEPS)
    project.drive("rerun", "last")
    assert len(model.of("scorer")) == 3
    project.drive("rerun", "last", "--from", "2")
    assert (len(model.of("scorer")), len(model.of("drafter"))) == (3, 6)
    project.run(f"1. [[editor]]\n2. [[tool:send]]\n{ROWS}")
    project.flow(f"1. [[editor]]\n2. [[tool:send]]\n{ROWS}3. [[drafter]]\n{NEXT}")
    project.drive("rerun", "last")
    assert sent() == "ABC"


def test_parallel_bounds_its_own_step(project, model):
    model.on("scorer", Reply("1", peak=3))
    project.script(
        "slow", "import os, time\nos.mkdir('../busy')\ntime.sleep(0.1)\nos.rmdir('../busy')\nprint(1)"
    )
    project.run(f"1. [[scorer]]\n{ROWS}2. [[tool:slow]]\n{NEXT}   parallel: 1\n")
    assert model.peak() == 3


def test_steps_with_limits_of_their_own_work_at_the_same_time(project, model):
    model.on("scorer", "1", "2", Reply("3", peak=2))
    model.on("drafter", "a", Reply("b", peak=2), "c")
    one = "   parallel: 1\n"
    project.run(f"1. [[scorer]]\n{ROWS}{one}2. [[drafter]]\n{NEXT}{one}")
    assert model.peak() == 2


def test_a_pipeline_replays(project, model):
    project.run(f"{TWO_STEPS}   when: {OVER_FIVE}{SAVE}3. [[editor]]\n   fold: 2\n", "--record", "run.json")
    before, calls = table(project), len(model.requests)
    (project.root / "outputs/all.csv").unlink()
    project.run(None, "--replay", "run.json")
    assert table(project) == before and len(model.requests) == calls


def test_a_table_with_no_rows_replaces_the_last_one(project):
    project.run(TWO_STEPS + SAVE)
    project.write("storage/leads.csv", "name,town\n")
    project.run()
    assert table(project) == []


@pytest.mark.parametrize(
    ("options", "reply", "name", "saved"),
    [
        ("", "# Report", "r.md", "# Report\n"),
        ("   output: json\n", '{"a": 1}', "r.json", '{\n  "a": 1\n}\n'),
        ("   output: json\n", '{"rows": [{"a": 1}, {"b": "=1"}]}', "r.csv", "\ufeffa,b\n1,\n,'=1\n"),
        ("", "Here:\n```csv\na,b\n1,=2\n```", "r.csv", "\ufeffa,b\n1,'=2\n"),
        ("", "Hello, Bob\nThanks, Ann", "r.jsonl", '{"result": "Hello, Bob\\nThanks, Ann"}\n'),
        ("", "Well, no.", "r.jsonl", '{"result": "Well, no."}\n'),
    ],
)
def test_a_plain_step_saves_its_reply(project, model, options, reply, name, saved):
    model.on("writer", reply)
    project.run(f"1. [[writer]]\n{options}   save: storage/{name}\n")
    assert project.read(f"storage/{name}") == saved


def test_a_persons_version_of_a_saved_table_is_kept(project):
    assert not project.run(f"{TWO_STEPS}   save: storage/all.csv\n").record["notes"]
    project.write("storage/all.csv", "my remarks")
    (note,) = project.run().record["notes"]
    assert project.read(note.rpartition(" ")[2]) == "my remarks"


def test_a_table_that_cannot_be_written_fails_the_step_and_costs_nothing_more(project, model):
    (project.root / "storage/all.csv").mkdir()
    assert (
        "could not be written"
        in project.run(f"{TWO_STEPS}   save: storage/all.csv\n", code=1).record["error"]
    )
    (project.root / "storage/all.csv").rmdir()
    project.drive("resume", "last")
    assert len(table(project, "storage/all.csv")) == 3 and len(model.requests) == 6


@pytest.mark.parametrize(
    ("flow", "rule"),
    [
        (f"1. [[a]]\n2. [[b]]\n{NEXT}", "misplaced-results"),
        (f"{TWO_STEPS}2. [[c]]\n", "misplaced-results"),
        (f"1. [[c]]\n{ROWS}{TWO_STEPS}", "misplaced-results"),
        (f"{TWO_STEPS}   max: 3\n", "conflicting-options"),
        (f"0. [[c]]\n{TWO_STEPS}   loop: 1\n   until: OK\n   back-to: 0\n", "bad-value"),
        (f"{TWO_STEPS}   save: storage/leads.csv\n", "conflicting-options"),
        (f"1. [[a]]\n{SAVE}1. [[b]]\n{SAVE}", "conflicting-options"),
        (f"1. [[flow:inner]]\n{ROWS}", "conflicting-options"),
        (
            f"{TWO_STEPS}   case: HOT\n   save: outputs/hot.csv\n2. [[c]]\n{NEXT}   else: true\n{SAVE}",
            "conflicting-options",
        ),
        (f"{TWO_STEPS}{SAVE}3. [[c]]\n{SAVE}", "replaced-table"),
        ("1. [[a]]\n   save: outputs/../AGENTS.md\n", "bad-value"),
        ("1. [[a]]\n   save: outputs/a.pdf\n", "bad-value"),
        ("1. [[a]]\n   fold: 1\n", "bad-value"),
        ("1. [[a]]\n2! [[b]]\n   always: true\n", "conflicting-options"),
        (f"{TWO_STEPS}   stop-if: DONE\n", "stop-in-fan-out"),
        (f"1. [[a]]\n{ROWS}2. [[b]]\n   each: lines\n   max: 9\n", "second-fan-out"),
        (f"{TWO_STEPS}   when: HOT\n3! [[tool:send]]\n{NEXT}", "sends-after-skip"),
        (f"{TWO_STEPS}3. [[tool:send]]\n{NEXT}", "unguarded-outward"),
    ],
)
def test_check_finds_the_mistake(project, sent, flow, rule):
    project.flow(f"1. [[a]]\n{SAVE}", "inner")
    project.flow(flow)
    assert re.findall(r'"rule": ?"([\w-]+)"', project.cli("check", "--format", "json").out) == [rule]


def test_plan_graph_and_evals_know_a_pipeline(project, model):
    project.flow(f"1. [[scorer]]\n{ROWS}   max: 9\n2! [[drafter]]\n{NEXT}{SAVE}3. [[editor]]\n   fold: 3\n")
    assert project.cli("plan", "main", "--json").record["steps"]["max"] == 3 * 2 + 1
    assert "each:scorer, for each item\n  1. scorer" in project.cli("plan", "main").out
    drawn = project.cli("graph", "main").out
    assert all(words in drawn for words in ("drafter", "save outputs/all.csv", "fold 3"))
    project.write(
        "evals/main.md",
        """
        ---
        flow: main
        ---
        ## the second lead is held back
        given:
          - scorer: 5
          - drafter: draft
          - gate: approve
          - gate: reject
          - gate: approve
          - editor: done
        expect:
          - ran: drafter
          - contains: done
        """,
    )
    assert (outcome := project.cli("eval")).code == 0, outcome
    assert not model.requests


def test_one_item_goes_first_where_that_warms_the_cache(project, model):
    project.agent("scorer", body="A long brief. " * 1000)
    model.on("scorer", Reply("1", delay=0.1))
    project.run(TWO_STEPS)
    first, *others = model.of("scorer")
    assert all(request.started >= first.started + 0.1 for request in others)


@pytest.mark.parametrize(
    "start", [f"1. [[flow:inner]]\n{ROWS}", f"0. [[scorer]]\n{ROWS}1. [[flow:inner]]\n{NEXT}"]
)
def test_skip_if_in_a_flow_that_a_pipeline_calls_ends_the_item(project, model, sent, start):
    model.on("sifter", lambda r: "SKIP" if lead(r) == "B" else "worth it")
    project.flow("1. [[sifter]]\n   skip-if: SKIP\n2. [[drafter]]\n", "inner")
    project.run(f"{start}2. [[tool:send]]\n{NEXT}{SAVE}")
    assert sent() == "AC"
    assert column(project, "status") == ["completed", "skipped", "completed"]


def test_an_agent_and_a_tool_of_one_name_both_keep_their_cells(project, sent, model):
    model.on("send", lambda r: f"LETTER-{lead(r)}")
    project.run(f"1. [[send]]\n{ROWS}2. [[tool:send]]\n{NEXT}{SAVE}")
    assert (table(project)[0]["send.result"], table(project)[0]["result"]) == ("LETTER-A", "ok")


def test_every_delegates_reply_has_a_cell_of_its_own(project, model):
    model.on("boss", "drafter: TASK-1\ndrafter: TASK-2")
    model.on("drafter", lambda r: re.search(r"Your step:\n(\S+)", said(r))[1])
    project.run(f"1. [[drafter]] — TASK-0\n{ROWS}2. [[boss]]\n{NEXT}   delegate: drafter\n{SAVE}")
    row = table(project)[0]
    cells = [row[f"{name}.result"] for name in ("drafter", "boss>drafter", "boss>drafter~2")]
    assert cells == ["TASK-0", "TASK-1", "TASK-2"]


def test_a_delegate_of_a_round_that_was_sent_back_is_not_in_the_row(project, model):
    model.on("boss", lambda r: "done alone" if "round 2" in said(r) else "helper: help")
    project.agent("helper")
    model.on("helper", "STALE")
    model.on("editor", lambda r: "OK" if "round 2" in said(r) else "again")
    loop = f"3. [[editor]]\n{NEXT}   loop: 1\n   until: OK\n"
    project.run(f"1. [[scorer]]\n{ROWS}2. [[boss]]\n{NEXT}   delegate: helper\n{loop}{SAVE}")
    assert len(model.of("helper")) == 3 and "STALE" not in str(table(project))


def test_a_column_that_cases_share_is_named_for_them_all(project, model):
    model.on("decliner", "Sorry")
    cases = f"   case: {OVER_FIVE}2. [[decliner]]\n{NEXT}   else: true\n"
    project.run(f"{TWO_STEPS}{cases}3. [[editor]]\n{NEXT}{SAVE}")
    assert column(project, "drafter/decliner.result") == ["DRAFT-A", "Sorry", "DRAFT-C"]


def test_a_field_with_no_name_or_a_third_spelling_gets_a_plain_column(project, model):
    model.on("scorer", json.dumps({"": 1, "name": 2, "Name": 3}))
    project.run(f"1. [[scorer]]\n{ROWS}   output: json\n{SAVE}")
    assert list(table(project)[0])[2:5] == ["scorer", "scorer.name", "scorer.Name 2"]


def test_an_item_rejected_inside_a_nested_flow_is_skipped_in_its_row_too(project):
    project.flow("1! [[drafter]]\n", "inner")
    project.run(f"1. [[scorer]]\n{ROWS}2. [[flow:inner]]\n{NEXT}{SAVE}", code=3)
    project.drive("reject", "last", "--all", "--note", "not now")
    assert column(project, "status") == ["skipped"] * 3
    assert all("not now" in error for error in column(project, "error"))


def test_an_always_step_may_stand_inside_a_pipeline(project, model):
    project.run(f"1. [[scorer]]\n{ROWS}2. [[tidier]]\n   always: true\n3. [[drafter]]\n{NEXT}{SAVE}")
    assert column(project, "result") == ["DRAFT-A", "DRAFT-B", "DRAFT-C"]
    assert [request.agent for request in model.requests][6:] == ["tidier"]


def test_a_failed_run_says_where_its_table_is(project, model):
    model.on("drafter", lambda r: Reply(status=400) if lead(r) == "B" else "fine")
    project.run(TWO_STEPS + SAVE, code=1)
    folder = re.search(r"outputs/ is in (.+)", project.cli("status", "last").out)[1]
    assert column(project, "status", f"{folder}/all.csv") == ["completed", "failed", "completed"]
    model.on("drafter", "fine")
    assert "so far" not in project.cli("resume", "last").err


def test_waiting_gates_are_listed_in_item_order(project, model):
    others_drafted = threading.Barrier(3)

    def score(request):
        if lead(request) == "B":
            others_drafted.wait(30)
        return "1"

    def review(request):
        if lead(request) != "B":
            others_drafted.wait(30)
        return "fine"

    model.on("scorer", score)
    model.on("drafter", review)
    waiting = project.run(f"{TWO_STEPS}3! [[editor]]\n{NEXT}", code=3).record["waiting"]
    assert [gate["step"] for gate in waiting] == [f"each:scorer#{n}/editor" for n in (1, 2, 3)]


def test_a_second_fan_out_does_not_mix_replies_with_their_arrays(project, model):
    model.on("scorer", lambda r: '{"tags": null}' if lead(r) == "B" else '{"tags": ["x"]}')
    run = project.run(f"1. [[scorer]]\n{ROWS}   output: json\n2. [[editor]]\n   each: items\n", code=1)
    assert "not in scorer#2" in run.record["error"]


def test_a_table_too_large_to_hold_is_saved_whole(project, model):
    project.write("storage/leads.csv", "name\nLEAD-a\nLEAD-b\nLEAD-c\n")
    length = MOST_HELD_BYTES // 2
    model.on("scorer", lambda request: lead(request) * length)
    project.run(f"1. [[scorer]]\n{ROWS}   save: outputs/all.jsonl\n")
    rows = map(json.loads, project.read("outputs/all.jsonl").splitlines())
    assert [(row["name"], len(row["result"])) for row in rows] == [(f"LEAD-{x}", length) for x in "abc"]
