import json
import re
import threading

import pytest

from support.model import Reply

ROWS = "1. [[scorer]] — score it\n   each: rows of storage/rows.csv\n"


def rows(project, count):
    project.write("storage/rows.csv", "name\n" + "".join(f"ROW-{n}\n" for n in range(1, count + 1)))


def row_of(request):
    return int(re.search(r"ROW-(\d+)", request.conversation)[1])


def test_instances_share_a_prefix_and_see_only_their_item(project, model):
    model.on("lister", "- ITEM-A\n- ITEM-B\n- ITEM-C")
    run = project.run("1. [[scout]]\n2. [[lister]]\n3. [[analyst]] — STUDY\n   each: lines\n   max: 2\n")
    prompts = sorted(request.conversation for request in model.of("analyst"))
    assert [re.findall("ITEM-.", prompt) for prompt in prompts] == [["ITEM-A"], ["ITEM-B"]]
    assert prompts[0][:-1] == prompts[1][:-1] and "RESULT-scout" in prompts[0]
    assert run.record["notes"] == ["analyst: `max:` dropped 1 item"]


def test_no_items_skips_the_step(project, model):
    model.on("finder", '{"leads": []}')
    run = project.run("1. [[finder]]\n   output: json\n2. [[checker]]\n   each: items\n")
    assert run.step("checker")["status"] == "skipped" and model.order == ["finder"]


def test_an_ambiguous_array_is_not_guessed(project, model):
    model.on("finder", '{"leads": [1], "rivals": [2]}')
    run = project.run("1. [[finder]]\n   output: json\n2. [[checker]]\n   each: items\n", code=1)
    assert "leads, rivals" in run.step("checker")["error"]


def test_tolerated_failures_travel_on(project, model):
    rows(project, 20)
    project.script(
        "count",
        "import json, sys\nprint([s['status'] for s in json.load(sys.stdin)['previous']].index('failed'))",
    )
    model.on("scorer", lambda r: Reply(status=400) if row_of(r) == 7 else "fine")
    assert project.run(ROWS + "   tolerate: 5%\n2. [[tool:count]]\n").record["result"] == "6"
    assert "1 of 20 items failed" in project.run(ROWS + "   tolerate: 4%\n", code=1).record["error"]
    assert "1 of 20 items failed, and there is no `tolerate:`" in project.run(ROWS, code=1).record["error"]


def test_twenty_failures_in_a_row_stop_it_and_resume_takes_up_the_rest(project, model):
    rows(project, 40)
    model.on("scorer", lambda r: Reply(status=400) if row_of(r) > 3 else "early")
    run = project.run(ROWS + "   parallel: 1\n", code=1)
    assert len(model.requests) == 23 and "17 were not started" in run.record["error"]
    project.write("storage/rows.csv", "name\nROW-99\n")
    model.on("scorer", "late")
    steps = project.drive("resume", "last").steps("scorer")
    assert [step["result"] for step in steps] == ["early"] * 3 + ["late"] * 37
    assert [step["item"]["name"] for step in steps] == [f"ROW-{n}" for n in range(1, 41)]


def test_a_missing_csv_can_be_supplied_and_the_run_resumed(project, model):
    run = project.run(ROWS, code=1)
    assert "storage/rows.csv" in run.record["error"] and f"foldrun resume {run.record['id']}" in run.err
    rows(project, 2)
    assert [step["status"] for step in project.drive("resume", "last").record["steps"]] == ["completed"] * 2


def test_a_nested_flow_runs_once_for_each_item(project, model):
    rows(project, 2)
    project.script(
        "echo",
        "import json, sys\nj = json.load(sys.stdin)\nprint(json.dumps([j['item'], len(j['previous'])]))",
    )
    project.flow("1. [[drafter]]\n2. [[tool:echo]]\n", "inner")
    run = project.run("1. [[flow:inner]]\n   each: rows of storage/rows.csv\n")
    assert sorted(map(row_of, model.requests)) == [1, 2]
    assert [json.loads(s["result"]) for s in run.steps("flow:inner")] == [
        [{"name": f"ROW-{n}"}, 1] for n in (1, 2)
    ]
    assert [s["agent"] for s in run.record["steps"]] == ["flow:inner", "drafter", "tool:echo"] * 2


def test_each_instance_revises_its_own_work_and_has_its_own_rescuer(project, model):
    rows(project, 2)
    project.agent("rescuer")
    model.on(
        "scorer", lambda r: f"DRAFT-{row_of(r)}" if "SHORTER" not in r.conversation else Reply(status=400)
    )
    model.on("editor", "SHORTER", "OK")
    run = project.run(ROWS + "   on-fail: rescuer\n2. [[editor]]\n   loop: 1\n   until: OK\n")
    for request in model.of("scorer")[2:]:
        assert re.findall(r"DRAFT-(\d)", request.conversation) == [str(row_of(request))]
    assert run.record["result"].count("RESULT-rescuer") == 2


def test_the_record_of_an_interrupted_fan_out_has_every_item(project, model):
    rows(project, 5)
    project.flow(ROWS + "   parallel: 1\n")
    model.on("scorer", "first", Reply(hold=threading.Event()))
    process = project.start("run", "main")
    model.wait_for("scorer", 2)
    process.terminate()
    project.finish(process)
    steps = project.status()["steps"]
    assert [step["status"] for step in steps] == ["completed", *["pending"] * 4]
    assert [step["item"]["name"] for step in steps] == [f"ROW-{n}" for n in range(1, 6)]


def test_a_resumed_fan_out_that_parks_forgets_its_old_failure(project, model):
    project.write("storage/rows.csv", "n\n1\n2\n")
    project.flow("1. [[writer]]\n2! [[editor]]\n", "inner")
    model.on("writer", Reply(status=400))
    project.run("1. [[flow:inner]]\n   each: rows of storage/rows.csv\n", code=1)
    model.on("writer", "mended")
    first, second = project.drive("resume", "last", code=3).record["waiting"]
    project.drive("approve", "last", "--gate", first["id"], code=3)
    project.drive("approve", "last", "--gate", second["id"])


@pytest.mark.parametrize(
    ("reply", "items"), [("Here they are:\n\n- a\n- b", ["a", "b"]), ("C:\nD:", ["C:", "D:"])]
)
def test_the_line_that_introduces_a_list_is_no_item(project, model, reply, items):
    model.on("lister", reply)
    record = project.run("1. [[lister]]\n2. [[worker]]\n   each: lines\n").record
    assert [step["item"] for step in record["steps"] if "#" in step["key"]] == items
    assert any("Here they are:" in note for note in record["notes"]) == (items == ["a", "b"])


def test_the_gate_of_a_file_names_it_by_its_path(project):
    project.write("storage/leases/unit 1.txt", "A lease.")
    parked = project.run("1. [[a]]\n   each: files in storage/leases\n2! [[b]]\n   each: results\n", code=3)
    assert parked.record["waiting"][0]["preview"].startswith("Item: storage/leases/unit 1.txt\n")
