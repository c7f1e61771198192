"""`each: new` hands on what no completed run has finished, and neither loses an item nor repeats a send."""

import csv
import io
import json
import re
import threading
import time

import pytest
from click.testing import CliRunner

from foldrun.cli import foldrun
from support.model import Reply, call
from support.project import Outcome

NEW = "   each: new rows of storage/leads.csv\n"
KEYED = NEW + "   key: name\n"
SCORE = "1. [[scorer]] — score\n"
SEND_EACH = "2. [[tool:send]]\n   each: results\n"
SEND = """
    import json, os, sys
    given = json.load(sys.stdin)
    items = [given["item"]] if given["item"] else [record["item"] or {} for record in given["previous"]]
    name = "+".join(item.get("name", "all") for item in items) or "all"
    open("state/sent", "a").write(name + " ")
    open("state/keys", "a").write(os.environ["FOLDRUN_IDEMPOTENCY_KEY"] + " ")
    """


@pytest.fixture(autouse=True)
def workspace(project, model, monkeypatch):
    project.write("state/sent", "")
    project.script("send", SEND, "outward: true")
    project.script("last", "import os, sys\nsys.exit(os.path.exists('state/down'))")
    for agent in ("scorer", "writer"):
        project.agent(agent)
    model.on("scorer", "ok")
    leads(project, "A", "B")
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)


def leads(project, *names, town="Graz", path="storage/leads.csv"):
    project.write(path, "name,town\n" + "".join(f"{name},{town}\n" for name in names))


def cli(project, *args, code=0, input=None):
    """The command in this process, which is several times quicker than starting one."""
    result = CliRunner().invoke(foldrun, ["-C", str(project.root), *args], input=input)
    assert result.exit_code == code, result.output
    return Outcome(result.exit_code, result.stdout, result.stderr)


def drive(project, *args, code=0):
    return cli(project, *args, "--json", code=code)


def run(project, flow=None, *args, code=0):
    if flow:
        project.flow(flow)
    return drive(project, "run", "main", *args, code=code)


def taken(outcome, agent="scorer"):
    return [step["item"]["name"] for step in outcome.steps(agent) if step["item"]]


def sent(project):
    return sorted(project.read("state/sent").split())


def notes(outcome):
    return "\n".join(outcome.record["notes"])


def name_in(request):
    return re.search(r'"name": ?"(\w+)"', request.conversation)[1]


def failing(*names):
    return lambda request: Reply(status=400) if name_in(request) in names else "ok"


def down(project, is_down=True):
    project.write("state/down", "") if is_down else (project.root / "state/down").unlink()


def table(project, path="outputs/t.csv"):
    return [
        (row["name"], row["status"])
        for row in csv.DictReader(io.StringIO(project.read(path).lstrip("\ufeff")))
    ]


def test_only_new_rows_are_handed_on_and_with_none_the_run_completes_there(project, model):
    run(project, SCORE + NEW + "   approve: false\n2. [[writer]] — sum up\n")
    leads(project, "Z", "B", "A")
    assert taken(run(project)) == ["Z"]
    calls = len(model.requests)
    outcome = run(project, SCORE + NEW + "   approve: true\n2! [[writer]] — sum up\n")
    assert [step["status"] for step in outcome.record["steps"]] == ["skipped", "skipped"]
    assert "nothing new in storage/leads.csv" in notes(outcome) and len(model.requests) == calls


def test_failed_and_dropped_items_come_back_and_skipped_ones_do_not(project, model):
    leads(project, "A", "B", "C", "D")
    model.on("scorer", lambda r: "SKIP" if name_in(r) == "A" else failing("B")(r))
    run(project, SCORE + NEW + "   max: 3\n   tolerate: 1\n   skip-if: SKIP\n")
    model.on("scorer", "ok")
    assert taken(run(project)) == ["B", "D"]
    assert taken(run(project)) == []


def test_items_that_a_stopped_fan_out_never_began_come_back(project, model):
    leads(project, "A", "B", "C")
    model.on("scorer", failing("B"))
    run(project, "1? [[scorer]] — score\n" + NEW + "   parallel: 1\n   tolerate: 0\n")
    model.on("scorer", "ok")
    assert taken(run(project)) == ["B", "C"]


def test_an_item_whose_optional_last_step_failed_comes_back(project, model):
    model.on("writer", failing("B"))
    run(project, SCORE + NEW + "2? [[writer]] — write\n   each: results\n")
    assert taken(run(project)) == ["B"]


def test_a_rejected_item_is_finished_and_an_expired_one_is_not(project, monkeypatch):
    gates = run(project, SCORE + KEYED + SEND_EACH + "   approve: true\n   expires: 1h\n", code=3).record[
        "waiting"
    ]
    drive(project, "reject", "last", "--gate", gates[0]["id"], code=3)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 7200)
    drive(project, "resume", "last")
    assert taken(run(project, code=3)) == ["B"]


def test_a_parked_run_holds_its_items_until_it_is_stopped_or_expires(project, monkeypatch):
    first = run(project, SCORE + NEW + "2! [[writer]] — sum up\n   expires: 1h\n", code=3).record["id"]
    leads(project, "A", "B", "C")
    second = run(project, code=3)
    assert taken(second) == ["C"] and f"2 rows are left to run {first}" in notes(second)
    cli(project, "stop", second.record["id"])
    assert taken(run(project, code=3)) == ["C"]
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 7200)
    assert taken(run(project, code=3)) == ["A", "B", "C"]


def test_runs_that_start_together_share_no_item_and_a_killed_run_holds_none(project, model):
    release = threading.Event()
    model.on("scorer", lambda _: release.wait(30) and "ok")
    project.flow(SCORE + KEYED + SEND_EACH)
    both = [project.start("run", "main", "--json") for _ in range(2)]
    model.wait_for("scorer")
    while all(process.poll() is None for process in both):
        release.wait(0.01)
    [idle], [busy] = ([p for p in both if (p.poll() is None) == at_work] for at_work in (False, True))
    assert "2 rows are left to run" in notes(project.finish(idle))
    busy.kill()
    busy.communicate()
    release.set()
    assert taken(run(project)) == sent(project) == ["A", "B"]


def test_a_changed_row_with_a_key_is_counted_and_not_taken_even_if_the_key_came_later(project):
    run(project, SCORE + NEW)
    leads(project, "a", "B", "C", town="Lyon")
    outcome = run(project, SCORE + KEYED)
    assert taken(outcome) == ["C"] and "2 rows have changed" in notes(outcome)


def test_equal_rows_count_by_occurrence(project):
    leads(project, "A")
    run(project, "1. [[tool:send]]\n" + NEW)
    leads(project, "A", "A")
    run(project)
    run(project)
    assert sent(project) == ["A", "A"]


def test_a_file_is_known_by_its_content(project):
    project.write("storage/in/m.txt", "one")
    project.write("storage/in/n.txt", "two")
    run(project, SCORE + "   each: new files in storage/in/\n")
    (project.root / "storage/in/n.txt").rename(project.root / "storage/in/renamed.txt")
    project.write("storage/in/copy.txt", "one")
    project.write("storage/in/n.txt", "three")
    assert taken(run(project)) == ["copy.txt", "n.txt"]


def test_a_renamed_table_and_agent_keep_what_was_seen(project):
    run(project, SCORE + KEYED)
    leads(project, "A", "B", "C", path="storage/all.csv")
    assert taken(run(project, "1. [[writer]] — score\n" + KEYED.replace("leads", "all")), "writer") == ["C"]


@pytest.mark.parametrize(
    ("before", "after", "key", "new"),
    [
        ("name,town\nA,Graz\n", "name,town,age\nA,Lyon,1\nC,Lyon,2\n", "name", ["C"]),
        ("id,name,day\n1,A,1/2\n", "id,name,day\n1,A,02-01\n2,C,02-01\n", "id", ["C"]),
        ("id,name,town\n1,A,Graz\n", "id,name,town\n1,B,Graz\n2,C,Graz\n", "id", ["B", "C"]),
    ],
    ids=["every row edited", "a number with its name", "another table that counts from 1"],
)
def test_a_renamed_table_is_known_by_its_keys(project, before, after, key, new):
    project.write("storage/leads.csv", before)
    run(project, flow := f"1. [[tool:send]]\n{NEW}   key: {key}\n")
    project.write("storage/all.csv", after)
    run(project, flow.replace("leads", "all"))
    assert sent(project) == ["A", *new]


def test_a_renamed_table_with_a_new_column_and_no_key_asks_first(project):
    run(project, flow := "1. [[tool:send]]\n" + NEW)
    project.write("storage/all.csv", "name,town,age\nA,Graz,1\nB,Graz,2\n")
    assert "key:" in run(project, flow.replace("leads", "all"), code=3).record["waiting"][0]["question"]
    assert sent(project) == ["A", "B"]


def test_the_keys_column_can_be_renamed_and_a_dropped_number_is_not_taken_for_it(project):
    project.write("storage/leads.csv", "mail,name,rank\na@x.test,A,2\n")
    run(project, SCORE + NEW + "   key: mail\n")
    project.write("storage/leads.csv", "address,name\na@x.test,Ann\nc@x.test,C\n")
    assert taken(run(project, SCORE + NEW + "   key: address\n")) == ["C"]
    project.write("storage/leads.csv", "id,name\n2,D\n")
    assert taken(run(project, SCORE + NEW + "   key: id\n")) == ["D"]


def test_nothing_is_sent_when_the_only_new_item_fails_within_tolerate(project, model):
    model.on("scorer", failing("B"))
    run(project, SCORE + KEYED + "   tolerate: 1\n2. [[tool:send]]\n")
    assert "nothing was sent" in notes(run(project)) and sent(project) == ["A+B"]


def test_each_table_has_its_own_items_and_an_idle_one_holds_up_no_other(project):
    leads(project, "A", path="storage/other.csv")
    other = "3. [[writer]] — write\n" + KEYED.replace("leads", "other")
    assert taken(
        run(project, SCORE + KEYED + "2. [[tool:send]]\n" + other + "4. [[tool:last]]\n"), "writer"
    ) == ["A"]
    leads(project, "A", "B", path="storage/other.csv")
    assert taken(run(project), "writer") == ["B"] and sent(project) == ["A+B"]
    leads(project, "C")
    assert run(project).step("tool:last")["status"] == "completed"


def test_two_steps_over_one_table_must_both_finish_an_item(project):
    run(project, SCORE + NEW + "1. [[writer]] — write\n" + NEW + "   max: 1\n")
    assert taken(run(project), "writer") == ["B"]
    assert taken(run(project), "writer") == []


def test_a_nested_flow_with_nothing_new_ends_its_caller(project):
    project.flow(SCORE + KEYED, "inner")
    run(project, "1. [[flow:inner]]\n2. [[tool:send]]\n3. [[tool:last]]\n")
    assert {step["status"] for step in run(project).record["steps"]} == {"skipped"}
    leads(project, "C")
    down(project)
    run(project, code=1)
    down(project, False)
    run(project)
    assert sent(project) == ["all", "all"]
    project.flow("1. [[flow:inner]]\n   each: rows of storage/leads.csv\n")
    assert "only once in a run" in cli(project, "check", code=1).out


def test_a_run_that_fails_halfway_loses_nothing_and_pays_and_sends_for_nothing_twice(project, model):
    down(project)
    first = run(project, SCORE + KEYED + SEND_EACH + "3. [[tool:last]]\n", code=1).record["id"]
    down(project, False)
    leads(project, "C", "B", "A")
    assert taken(run(project)) == ["C", "B", "A"]
    assert sent(project) == sorted(map(name_in, model.requests)) == ["A", "B", "C"]
    assert "has finished this run's items" in notes(drive(project, "resume", first))
    assert taken(drive(project, "rerun", first)) == [] and sent(project) == ["A", "B", "C"]


def test_an_older_run_cannot_go_on_while_a_newer_one_has_its_items(project):
    down(project)
    first = run(project, SCORE + KEYED + "2. [[tool:last]]\n3! [[tool:send]]\n", code=1).record["id"]
    down(project, False)
    second = run(project, code=3).record["id"]
    assert f"run {second} has since taken 2" in drive(project, "resume", first, code=1).record["error"]
    cli(project, "stop", second)
    drive(project, "resume", first, code=3)
    assert taken(run(project)) == []
    drive(project, "approve", first)
    assert taken(run(project)) == [] and sent(project) == ["all"]


def test_a_rerun_from_a_group_works_on_finished_items_again_and_sends_nothing(project):
    run(project, SCORE + KEYED + SEND_EACH)
    assert "rerun --from 1" in notes(drive(project, "rerun", "last"))
    assert taken(drive(project, "rerun", "last", "--from", "1")) == sent(project) == ["A", "B"]


@pytest.mark.parametrize("options", [(KEYED, KEYED.replace("new ", "")), (KEYED.replace("new ", ""), KEYED)])
def test_adding_or_removing_new_before_a_rerun_sends_nothing_twice(project, options):
    run(project, SCORE + options[0] + SEND_EACH + "3. [[tool:send]]\n")
    project.flow(SCORE + options[1] + SEND_EACH + "3. [[tool:send]]\n")
    drive(project, "rerun", "last")
    assert sent(project) == ["A", "A+B", "B"]


def test_a_later_step_sends_once_for_a_set_and_an_earlier_one_in_every_run(project):
    down(project)
    run(project, "0. [[tool:send]]\n" + SCORE + KEYED + "2! [[tool:send]]\n3. [[tool:last]]\n", code=3)
    drive(project, "approve", "last", code=1)
    down(project, False)
    leads(project, "B", "A")
    run(project)
    assert sent(project) == ["A+B", "all", "all"]
    leads(project, "C")
    run(project, code=3)


def test_a_larger_set_is_sent_for_and_the_overlap_is_named(project):
    down(project)
    first = run(project, SCORE + KEYED + "2. [[tool:send]]\n3. [[tool:last]]\n", code=1).record["id"]
    down(project, False)
    leads(project, "A", "B", "C")
    assert f"run {first} had called it" in notes(run(project)) and sent(project) == ["A+B", "A+B+C"]


def test_a_renamed_flow_asks_before_it_sends_again_and_a_second_flow_does_not(project):
    run(project, SCORE + KEYED + SEND_EACH)
    project.flow(SCORE + KEYED + SEND_EACH, "second")
    drive(project, "run", "second")
    (project.root / "flows/main.md").rename(project.root / "flows/renamed.md")
    assert "main, which is gone" in drive(project, "run", "renamed", code=3).record["waiting"][0]["question"]
    drive(project, "reject", "last", code=1)
    drive(project, "run", "renamed", "--mark-seen")
    assert taken(drive(project, "run", "renamed")) == [] and sent(project) == ["A", "A", "B", "B"]


def test_a_sample_is_drawn_from_the_new_items_and_marks_nothing(project):
    run(project, SCORE + KEYED + "   save: outputs/t.csv\n")
    leads(project, "A", "B", "C", "D")
    assert taken(run(project, None, "--sample", "1")) in (["C"], ["D"])
    assert taken(run(project)) == ["C", "D"]


def test_a_later_decision_is_not_kept_for_another_set_even_if_it_shows_the_same(project, model):
    model.on("writer", "The same words.")
    down(project)
    run(project, SCORE + KEYED + "2. [[writer]] — sum up\n3! [[tool:send]]\n4. [[tool:last]]\n", code=3)
    drive(project, "approve", "last", code=1)
    leads(project, "A", "B", "C")
    run(project, code=3)


def test_items_made_from_new_ones_are_not_sent_again_when_more_arrive(project, model):
    model.on("scorer", lambda r: json.dumps([{"name": f"{name_in(r)}1"}]))
    down(project)
    run(
        project,
        SCORE + KEYED + "   output: json\n2. [[tool:send]]\n   each: items\n3. [[tool:last]]\n",
        code=1,
    )
    down(project, False)
    leads(project, "A", "B", "C")
    run(project)
    assert sent(project) == ["A1", "B1", "C1"]
    model.on("scorer", json.dumps([{"name": "A1"}]))
    leads(project, "D")
    run(project)
    assert sent(project) == ["A1", "A1", "B1", "C1"]


@pytest.mark.parametrize(
    "flow", ["1! [[tool:send]]\n" + KEYED, SCORE + KEYED + SEND_EACH + "   approve: true\n"]
)
def test_an_items_approval_lasts_across_runs(project, flow):
    down(project)
    run(project, flow + "3. [[tool:last]]\n", code=3)
    drive(project, "approve", "last", "--all", code=1)
    leads(project, "A", "B", "C")
    [gate] = run(project, code=3).record["waiting"]
    assert '"C"' in gate["preview"] and '"A"' not in gate["preview"]


def test_a_keyed_item_that_changed_before_it_came_back_is_not_sent_unasked(project):
    down(project)
    run(project, "1. [[tool:send]]\n" + KEYED + "2. [[tool:last]]\n", code=1)
    leads(project, "A", town="Lyon")
    assert [gate["kind"] for gate in run(project, code=3).record["waiting"]] == ["outward"]


def test_rows_that_were_sent_or_rejected_stay_so_while_another_row_holds_the_runs_up(project, model):
    model.on("scorer", failing("C"))
    leads(project, "A", "B", "C")
    flow = SCORE + KEYED + SEND_EACH + "   approve: true\n   save: outputs/t.csv\n"
    gates = run(project, flow, code=3).record["waiting"]
    drive(project, "reject", "last", "--gate", gates[1]["id"], code=3)
    drive(project, "approve", "last", code=1)
    leads(project, "A", "B", "C", town="Lyon")
    assert "2 rows have changed" in notes(run(project, code=1))
    model.on("scorer", "ok")
    leads(project, "A", "B", "C", town="Rome")
    [gate] = run(project, code=3).record["waiting"]
    assert '"C"' in gate["preview"] and "Rome" in gate["preview"]
    drive(project, "approve", "last")
    assert sent(project) == ["A", "C"] and sorted(map(name_in, model.requests)) == ["A", "B", "C", "C", "C"]
    assert table(project) == [("A", "completed"), ("B", "skipped"), ("C", "completed")]


def test_a_parked_runs_changed_rows_are_named_and_its_rerun_waits_for_a_stop(project):
    parked = run(project, SCORE + KEYED + SEND_EACH + "   approve: true\n", code=3).record["id"]
    leads(project, "A", "B", town="Lyon")
    assert f"2 rows have changed since run {parked} read" in notes(run(project))
    assert f"foldrun stop {parked}" in cli(project, "rerun", parked, code=2).err
    cli(project, "stop", parked)
    assert all(
        "Lyon" in gate["preview"] for gate in drive(project, "rerun", parked, code=3).record["waiting"]
    )


def test_a_key_that_lost_its_zeros_is_not_sent_for_unasked(project):
    project.write("storage/leads.csv", "name,town\n007,Graz\n")
    run(project, "1. [[tool:send]]\n" + KEYED)
    project.write("storage/leads.csv", "name,town\n7,Graz\n")
    assert run(project, code=3).record["waiting"][0]["resends"] and sent(project) == ["007"]


def test_with_no_key_a_new_column_asks_first_and_a_feed_that_moves_on_does_not(project):
    run(project, "1. [[tool:send]]\n" + NEW)
    assert "new-without-key" in cli(project, "check").out
    leads(project, "C", "D")
    run(project)
    project.write("storage/leads.csv", "name,town,age\nC,Graz,1\nD,Graz,2\n")
    assert "key:" in run(project, code=3).record["waiting"][0]["question"]
    drive(project, "reject", "last", code=1)
    run(project, "1. [[tool:send]]\n" + KEYED)
    assert sent(project) == ["A", "B", "C", "D"] and "new-without-key" not in cli(project, "check").out


def test_test_runs_evals_and_replays_mark_nothing(project, tmp_path):
    assert taken(run(project, SCORE + NEW, "--test")) == ["A", "B"]
    project.write("evals/e.md", "---\nflow: main\n---\n## it runs\nexpect:\n  - ran: scorer\n")
    cli(project, "eval")
    assert taken(run(project, None, "--record", str(tmp_path / "r.json"))) == ["A", "B"]
    cli(project, "eval")
    assert taken(run(project, None, "--test")) == []
    cli(project, "forget", "main", "--yes")
    assert taken(run(project, None, "--replay", str(tmp_path / "r.json"))) == ["A", "B"]
    assert taken(run(project)) == ["A", "B"]


def test_pruning_forgets_neither_what_was_seen_nor_what_was_sent(project):
    leads(project, "A")
    run(project, "1. [[tool:send]]\n" + KEYED + "2. [[tool:last]]\n")
    leads(project, "A", "B")
    down(project)
    run(project, code=1)
    assert len(drive(project, "runs", "--prune", "0.001s").record["removed"]) == 1
    down(project, False)
    assert taken(run(project), "tool:send") == ["B"] and sent(project) == ["A", "B"]


def test_pruning_keeps_an_items_drafts_and_decisions_until_it_is_finished(project, model):
    down(project)
    run(project, SCORE + KEYED + SEND_EACH + "   approve: true\n3. [[tool:last]]\n", code=3)
    drive(project, "reject", "last", "--all", code=1)
    [kept] = drive(project, "runs", "--prune", "0.001s").record["kept"]
    assert "main has not finished" in kept["reason"]
    down(project, False)
    run(project)
    assert len(model.requests) == 2 and sent(project) == []
    assert kept["id"] in drive(project, "runs", "--prune", "0.001s").record["removed"]


def test_mark_seen_adopts_the_whole_backlog_and_runs_nothing(project, model):
    project.flow(SCORE + KEYED + "   max: 1\n", "inner")
    flow = "1. [[tool:send]]\n2! [[flow:inner]]\n"
    assert "would mark 2 rows" in notes(run(project, flow, "--mark-seen", "--test"))
    assert "marked 2 rows" in notes(run(project, None, "--mark-seen"))
    assert not (model.requests or sent(project))
    leads(project, "A", "B", "C")
    assert taken(run(project, "1. [[flow:inner]]\n")) == ["C"]
    assert "each: new" in cli(project, "run", "scorer", "--mark-seen", code=2).err


def test_forget_asks_and_then_the_item_is_sent_again_under_another_key(project):
    run(project, "1. [[tool:send]]\n" + KEYED)
    for answer in ("n\n", ""):
        assert "nothing was forgotten" in cli(project, "forget", "main", input=answer, code=2).err
    assert "no item" in cli(project, "forget", "main", "--item", "Graz", "--yes", code=2).err
    cli(project, "forget", "main", "--item", "b", input="y\n")
    run(project)
    assert sent(project) == ["A", "B", "B"]
    cli(project, "forget", "main", "--yes")
    run(project)
    assert sent(project) == ["A", "A", "B", "B", "B"] and len(set(project.read("state/keys").split())) == 5


def test_forget_drops_a_rejection_and_refuses_a_live_runs_items(project, model):
    model.on("scorer", failing("B"))
    run(project, SCORE + KEYED + "   tolerate: 1\n" + SEND_EACH + "   approve: true\n", code=3)
    assert "foldrun stop" in cli(project, "forget", "main", "--yes", code=2).err
    drive(project, "reject", "last")
    cli(project, "forget", "main", "--item", "A", "--yes")
    assert len(run(project, code=3).record["waiting"]) == 1


@pytest.mark.parametrize("path", ["outputs/t.csv", "storage/t.csv"])
def test_a_saved_table_keeps_the_rows_of_earlier_runs(project, model, path):
    model.on("scorer", failing("B"))
    run(project, SCORE + KEYED + f"   tolerate: 1\n   save: {path}\n")
    model.on("scorer", "ok")
    leads(project, "C", "B")
    run(project)
    run(project)
    assert table(project, path) == [("A", "completed"), ("B", "completed"), ("C", "completed")]


def test_a_header_in_another_letter_case_fills_the_same_saved_column(project):
    run(project, SCORE + KEYED + "   save: outputs/t.csv\n")
    project.write("storage/leads.csv", "Town,NAME\nGraz,C\n")
    run(project)
    assert [name for name, _ in table(project)] == ["A", "B", "C"]


def test_a_run_that_was_parked_delivers_the_rows_that_another_saved_meanwhile(project):
    first = run(project, SCORE + KEYED + "   save: outputs/t.csv\n2! [[tool:last]]\n", code=3).record["id"]
    leads(project, "C")
    run(project, code=3)
    drive(project, "approve", "last")
    drive(project, "approve", first)
    assert [name for name, _ in table(project)] == ["A", "B", "C"]


@pytest.mark.parametrize("later", [False, True])
def test_a_table_that_cannot_be_added_to_is_kept(project, model, later):
    model.on("writer", '[{"name": "A", "status": "x"}]', '[{"name": "C", "status": "x"}]')
    rest = "2. [[writer]] — list\n   output: json\n" * later + "   save: outputs/t.csv\n"
    run(project, SCORE + (KEYED if later else KEYED.replace("new ", "")) + rest)
    leads(project, "C")
    kept = re.search(r"is at (\S+)", notes(run(project, SCORE + KEYED + rest)))[1]
    assert table(project, kept)[0][0] == "A"


class TestAStepThatBecomesAFanOut:
    PLAIN = "1. [[mailer]] — write\n"
    EACH = PLAIN + "   each: rows of storage/leads.csv\n"

    @pytest.fixture(autouse=True)
    def mailer(self, project):
        code = "import sys\nopen('state/sent', 'a').write(sys.argv[2] + ' ')"
        project.script("mail", code, "outward: true\nargs: {text: What to send}")
        project.agent("mailer", "tools: [mail]")

    def rerun_as(self, project, flow):
        project.flow(flow)
        drive(project, "rerun", "last")
        return sent(project)

    def test_it_does_not_send_the_same_again_either_way(self, project, model):
        def mail(request):
            text = name_in(request) if '"name"' in request.conversation else next(alone)
            return call("mail", text=text)

        alone = iter("AB")
        model.on("mailer", lambda r: "done" if r.tool_results else mail(r))
        run(project, self.PLAIN)
        assert self.rerun_as(project, self.EACH) == ["A", "B"]
        assert self.rerun_as(project, self.EACH) == ["A", "B"]
        assert self.rerun_as(project, self.PLAIN + "   Now for B.\n") == ["A", "B"]

    def test_one_call_stands_for_one_item_only(self, project, model):
        model.on("mailer", lambda r: "done" if r.tool_results else call("mail", text="ping"))
        run(project, self.PLAIN)
        assert self.rerun_as(project, self.EACH) == ["ping", "ping"]

    def test_a_step_that_is_still_there_keeps_its_call(self, project, model):
        model.on("mailer", lambda r: "done" if r.tool_results else call("mail", text="ping"))
        run(project, self.PLAIN)
        assert self.rerun_as(project, self.PLAIN + self.EACH.replace("1.", "2.")) == ["ping"] * 3
