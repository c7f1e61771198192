"""How a command says yes or no, and `skip-if:` and `stop-if:` that are commands."""

import csv
import json
import re

import pytest

SCORER = "1. [[scorer]]\n   each: rows of storage/leads.csv\n   output: json\n"
DRAFTER = "2. [[drafter]]\n   each: results\n   save: outputs/all.csv\n"
IS_LOW = """run: python3 -c "import json, sys; print(json.load(sys.stdin)['score'] < 5)"\n"""


@pytest.fixture(autouse=True)
def leads(project, model):
    def score(request):
        return json.dumps({"score": int(re.search(r"LEAD-(\d)", "\n".join(request.texts("user")))[1])})

    project.write("storage/leads.csv", "name,town\nLEAD-9,Graz\nLEAD-2,Linz\nLEAD-7,Wels\n")
    model.on("scorer", score)


def statuses(project):
    with (project.root / "outputs/all.csv").open(encoding="utf-8-sig", newline="") as file:
        return [row["status"] for row in csv.DictReader(file)]


def test_a_condition_that_prints_false_says_no(project):
    project.run(f"{SCORER}{DRAFTER}   when: {IS_LOW}")
    assert statuses(project) == ["skipped", "completed", "skipped"]


@pytest.mark.parametrize("word", ["false", "null"])
def test_a_check_that_prints_false_fails(project, word):
    outcome = project.run(f"1. [[writer]]\n   verify: echo {word}\n", code=1)
    assert f"printed {word}" in outcome.record["error"]


def test_a_check_that_finds_the_word_false_passes(project, model):
    model.on("writer", "The claim is:\nfalse")
    assert project.run("1. [[writer]]\n   verify: grep false\n").record["status"] == "completed"


def test_skip_if_by_command_ends_the_item_and_replays(project, model):
    project.run(f"{SCORER}   skip-if: {IS_LOW}{DRAFTER}", "--record", "run.json")
    assert statuses(project) == ["completed", "skipped", "completed"]
    assert not any("python3" in json.dumps(request.body) for request in model.requests)
    project.drive("run", "main", "--replay", "run.json")
    assert (len(model.of("scorer")), len(model.of("drafter"))) == (3, 2)


def test_a_rerun_asks_the_edited_command_and_not_the_model(project, model):
    project.run(f"{SCORER}   skip-if: {IS_LOW}{DRAFTER}")
    project.flow(f"{SCORER}   skip-if: {IS_LOW.replace('5', '8')}{DRAFTER}")
    project.drive("rerun", "last")
    assert statuses(project) == ["completed", "skipped", "skipped"]
    assert len(model.of("scorer")) == 3


@pytest.mark.parametrize(("reply", "goes_on"), [("all quiet", False), ("a fire", True)])
def test_stop_if_by_command(project, model, reply, goes_on):
    model.on("reader", reply)
    project.run("1. [[reader]]\n   stop-if: run: grep -q quiet\n2. [[writer]]\n")
    assert bool(model.of("writer")) == goes_on


def test_an_on_fail_agent_is_held_to_the_command(project, model):
    model.on("reader", "")
    project.agent("fixer")
    model.on("fixer", "all quiet")
    project.run("1. [[reader]]\n   on-fail: fixer\n   stop-if: run: grep -q quiet\n2. [[writer]]\n")
    assert model.of("fixer") and not model.of("writer")


def test_a_broken_command_fails_the_step_and_a_resume_keeps_the_reply(project, model):
    flag = project.home / "flag"
    failed = project.run(f"1. [[reader]]\n   stop-if: run: cat {flag}\n2. [[writer]]\n", code=1)
    assert "stop-if: `cat" in failed.record["error"]
    flag.touch()
    project.drive("resume", "last")
    assert [request.agent for request in model.requests] == ["reader"]
