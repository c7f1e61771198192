from contextlib import closing

import pytest

from foldrun.engine.steps.sample import sampled
from foldrun.journal.events import Items
from foldrun.journal.store import Journal
from support.metered import ROWS, flow, metered, tickets
from support.model import Reply

SEND = "open('sent.txt', 'a').write('x')"


def test_the_same_items_are_taken_whatever_their_order():
    rows = [{"kind": kind, "n": 1000 + n} for kind in "ab" for n in range(500)]
    taken = sampled(Items(rows, 0, []), 20)
    assert sampled(Items(rows[::-1], 0, []), 20).values == taken.values[::-1]
    assert (len(taken.values), taken.sample_of.count) == (20, 1000)
    assert 5 <= sum(row["kind"] == "a" for row in taken.values) <= 15


def test_a_sample_has_items_of_every_size():
    taken = sampled(Items(["x" * n for n in range(1000)], 0, []), 10)
    assert [len(text) // 100 for text in taken.values] == list(range(10))
    assert sampled(few := Items(["a", "b"], 0, []), 2) is few


@pytest.mark.parametrize(
    "text",
    [
        f"1. [[a]]|{ROWS}|2. [[b]]|each: results|3. [[b]]",
        f"1. [[a]]|{ROWS}|2. [[b]]|each: lines",
        f"1. [[a]]|{ROWS}|2. [[b]]|each: lines|max: 25",
        f"1. [[flow:inner]]|{ROWS}|max: 30",
        f"1. [[a]]|{ROWS}|2. [[b]]|fold: 5",
        f"1. [[a]]|{ROWS}|2. [[b]]|fold: 20",
        f"1. [[a]]|{ROWS}|2. [[b]]|3. [[b]]|context: all",
        f"1. [[a]]|{ROWS}|save: outputs/r.csv|2. [[b]]|each: rows of outputs/r.csv",
    ],
)
def test_the_projection_is_near_what_the_whole_run_costs(project, model, text):
    tickets(project, range(60))
    model.on("a", metered(lambda n: "\n".join(f"point {n} {k} {'y' * 80}" for k in range(2))))
    model.on("b", metered("z" * 60))
    model.on("c", metered("\n".join(f"line {k}" for k in range(10))))
    project.flow(flow("1. [[c]]|2. [[b]]|each: lines"), "inner")
    whole = project.run(flow(text), "--sample", 8).record["projection"]
    made = len(model.requests)
    real = project.run().record["cost_usd"]
    assert whole["cost_usd"] == pytest.approx(real, rel=0.08)
    assert whole["low_usd"] - 1e-4 <= real <= whole["high_usd"] + 1e-4
    assert whole["calls"] == len(model.requests) - made


@pytest.mark.parametrize("kept", ["previous", "previous[:3]"])
def test_the_range_covers_a_script_that_passes_on_all_or_only_a_few(project, kept):
    tickets(project, range(30), lambda _: 5)
    code = f"import json, sys\nprevious = json.load(sys.stdin)['previous']\nprint('x\\n' * len({kept}))"
    project.script("pick", code)
    whole = project.run(flow(f"1. [[a]]|{ROWS}|2. [[tool:pick]]|3. [[b]]|each: lines"), "--sample", 3)
    whole, real = whole.record["projection"], project.run().record["cost_usd"]
    assert whole["low_usd"] <= real * 1.001 <= whole["high_usd"] * 1.002
    assert "may or may not grow" in whole["notes"][0]


def test_a_sample_sends_nothing_and_is_not_taken_for_a_whole_run(project, model):
    tickets(project, range(12))
    project.script("send", SEND.replace("sent.txt", str(project.root / "sent.txt")), "outward: true")
    model.on("a", metered(lambda n: "SKIP" if n < 6 else "go"))
    project.flow(flow(f"1. [[a]]|{ROWS}|skip-if: SKIP|2. [[tool:send]]|each: results|save: storage/out.csv"))
    shown = project.cli("run", "main", "--sample", 4, "--quiet").err
    assert "main (a sample of 4) completed" in shown and "to about 6 items (0 to 12)" in shown
    assert "each:a: $" in shown and "for 12 items, from 4" in shown
    assert not (project.root / "sent.txt").exists() and not (project.root / "storage/out.csv").exists()
    record = project.status()
    assert (record["test"], record["sample"], record["projection"]["sent_to"]) == (True, 4, 6)
    assert "main (sample)" in project.cli("runs").out
    untimed = {"seconds": 0, "high_seconds": 0}  # the script takes another time in each run
    repeated = project.drive("rerun", "last", "--sample", 4).record["projection"]
    assert repeated | untimed == record["projection"] | untimed
    assert len(model.requests) == 4

    again = project.drive("rerun", "last")
    assert "was a sample, and this one takes every item" in again.err
    assert (again.record["sample"], again.record["projection"]) == (None, None)
    assert (len(model.requests), project.read("sent.txt")) == (4 + 12, "x" * 6)


def test_a_sample_leaves_no_ending_for_a_flow_that_follows(project):
    project.run("1. [[a]]\n")
    with closing(Journal(project.root)) as journal:
        journal.db.change("INSERT INTO triggers VALUES ('next', 'after', 'main', 'any', NULL)")
        for more, endings in ((["--sample", 2], 0), ([], 1)):
            project.run(None, *more)
            assert journal.db.value("SELECT count(*) FROM endings") == endings


def test_a_sample_takes_only_new_items_and_marks_none(project, model):
    tickets(project, range(3))
    project.run(flow("1. [[a]]|each: new rows of storage/t.csv"))
    tickets(project, range(13))
    sample = project.run(None, "--sample", 2)
    assert (len(sample.steps("a")), sample.record["projection"]["steps"][0]["items"]) == (2, 10)
    assert len(project.run().steps("a")) == 10


def test_filling_the_cache_is_paid_once(project, model):
    tickets(project, range(40), lambda _: 5)
    project.provider(prices={"m-default": {"input": 3, "output": 15, "cache_read": 0.3}})
    model.on("a", Reply("ok", usage=(10_000, 10)), Reply("ok", usage=(10_000, 10), cached=9_900))
    whole = project.run(flow(f"1. [[a]]|{ROWS}"), "--sample", 5).record["projection"]
    warm = (100 * 3 + 9_900 * 0.3 + 10 * 15) / 1e6
    assert whole["cost_usd"] == pytest.approx(39 * warm + (10_000 * 3 + 10 * 15) / 1e6, rel=0.01)


def test_time_follows_the_limit_on_what_runs_at_once(project, model):
    tickets(project, range(400))
    model.on("a", Reply("ok", delay=0.05))
    one, many = (
        project.run(flow(f"1. [[a]]|{ROWS}|parallel: {width}"), "--sample", 2).record["projection"]
        for width in (1, 400)
    )
    assert one["seconds"] == one["high_seconds"] >= 400 * 0.05
    assert many["high_seconds"] == pytest.approx(201 / 2 * many["seconds"], rel=0.5)


def test_a_parked_sample_says_what_it_has_not_counted_and_stays_a_sample(project, model):
    tickets(project, range(30))
    parked = project.run(flow(f"1. [[a]]|{ROWS}|2! [[b]]|each: lines"), "--sample", 3, code=3).record
    assert "not counted, since they did not run in the sample: b" in parked["projection"]["notes"]
    whole = project.drive("approve", "last").record["projection"]
    assert ([step["items"] for step in whole["steps"]], len(model.requests)) == ([30, 30], 6)


def test_one_item_gives_no_range_and_an_unknown_price_no_cost(project):
    tickets(project, range(30))
    whole = project.run(flow(f"1. [[a]]|{ROWS}"), "--sample", 1).record["projection"]
    assert whole["cost_usd"] > 0 and whole["low_usd"] is whole["high_usd"] is None
    whole = project.run(flow(f"1. [[a]]|{ROWS}|model: mystery"), "--sample", 2).record["projection"]
    assert (whole["cost_usd"], whole["calls"]) == (None, 30)


def test_a_share_of_failures_is_tolerated_in_a_sample_too(project, model):
    tickets(project, range(100))
    model.on("a", "ok", Reply("no", status=400), "ok")
    assert project.run(flow(f"1. [[a]]|{ROWS}|tolerate: 2%"), "--sample", 5).record["projection"]


@pytest.mark.parametrize("more", [["0"], ["2", "--record", "r.json"], ["2", "--mark-seen"]])
def test_a_wrong_sample_is_refused(project, model, more):
    project.flow("1. [[a]]\n")
    refused = project.cli("run", "main", "--sample", *more)
    assert (refused.code, model.requests) == (2, []) and "--sample" in refused.err
