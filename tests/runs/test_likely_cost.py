import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from foldrun.runs.estimates.likely import report_plan
from foldrun.workspace.resolving import load_plan
from support.metered import ROWS, flow, metered, tickets
from support.model import Reply, call
from support.project import DOLLARS_PER_CALL
from support.site import Site

pytestmark = pytest.mark.usefixtures("sqlite_only")


def planned(project, text=None):
    if text:
        project.flow(flow(text))
    return report_plan(load_plan(project.root, "main")[0], None, None)


def test_with_no_run_it_counts_the_items_and_their_prompts(project, model):
    tickets(project, range(100), lambda _: 400)
    project.script("send", "", "outward: true")
    plan = planned(project, f"1. [[a]]|{ROWS}|max: 500|2. [[tool:send]]|each: results")
    assert (plan.calls.max, plan.likely.cost_usd, plan.likely.sent_to_at_most) == (100, None, 100)
    assert plan.likely.prompt_tokens == pytest.approx(11_000, rel=0.05)
    assert plan.likely.prompts_usd == pytest.approx(plan.likely.prompt_tokens * 3 / 1e6)
    shown = project.cli("plan", "main").out
    for line in ("100 rows of storage/t.csv\n", "no earlier run", "to at most 100 items"):
        assert line in shown
    assert not (project.root / ".foldrun").exists() and not model.requests


@pytest.mark.parametrize(
    ("text", "most"),
    [
        (f"1. [[a]]|{ROWS}", 7),
        (f"1. [[a]]|{ROWS}|max: 3", 3),
        (f"1. [[a]]|{ROWS}|2. [[tool:t]]", 7),
        (f"1. [[a]]|{ROWS}|2. [[a]]|fold: 3", 7 + 3 + 1),
        ("1. [[a]]|each: files in storage/", 1),
        (f"1. [[flow:rows]]|{ROWS}", 49),
        (f"1. [[tool:t]]|2. [[a]]|{ROWS}|max: 50", 50),
        ("1. [[tool:t]]|2. [[flow:rows]]", None),
        (f"1. [[a]]|{ROWS}|wait: event", None),
        ("1. [[a]]|each: rows of storage/missing.csv", None),
    ],
)
def test_the_bound_counts_the_items_that_nothing_can_change(project, text, most):
    tickets(project, range(7))
    project.script("t", "print(1)")
    project.flow(flow(f"1. [[a]]|{ROWS}"), "rows")
    plan = planned(project, text)
    assert (plan.steps.max, bool(plan.unbounded)) == (most, most is None)


@pytest.mark.parametrize("first", [(), ("--sample", 8)])
def test_it_is_near_what_more_and_longer_rows_then_cost(project, model, first):
    tickets(project, range(20))
    model.on("a", metered(lambda n: "y" * (40 + 2 * n)))
    model.on("b", metered("z" * 60))
    project.run(flow(f"1. [[a]]|{ROWS}|2. [[b]]|each: results|3. [[b]]|fold: 10"), *first)
    tickets(project, range(60))
    likely = planned(project).likely
    real = project.run().record["cost_usd"]
    assert likely.cost_usd == pytest.approx(real, rel=0.08) and likely.low_usd <= real <= likely.high_usd
    assert (likely.reuse_saves_usd > 0) == (not first)


def test_reused_calls_count_at_list_price_and_savings_are_told_apart(project, model):
    tickets(project, range(10, 18), lambda _: 5)
    project.run(flow(f"---|reuse: true|---|1. [[a]]|{ROWS}"))
    assert project.run().record["cost_usd"] == 0
    tickets(project, range(10, 20), lambda _: 5)
    likely = planned(project).likely
    figures = (likely.cost_usd, likely.reuse_saves_usd, likely.batch_saves_usd, likely.net_usd)
    assert figures == pytest.approx([n * DOLLARS_PER_CALL for n in (10, 8, 1, 2)])
    assert planned(
        project, f"---|reuse: true|batch: true|---|1. [[a]]|{ROWS}"
    ).likely.net_usd == pytest.approx(DOLLARS_PER_CALL)
    assert "reuse would save $0.0360" in project.cli("plan", "main").out

    project.agent("a", body="x" * 4000)
    edited = planned(project).likely
    assert edited.reuse_saves_usd == 0 and "a has been edited" in edited.notes[0]
    assert edited.cost_usd == pytest.approx(10 * (DOLLARS_PER_CALL + 1000 * 3 / 1e6), rel=0.01)


@pytest.mark.parametrize(("edited", "reused"), [("a", 0), ("b", 4), ("c", 8)])
def test_an_edit_in_a_pipeline_leaves_the_replies_of_the_steps_before_it(project, edited, reused):
    tickets(project, range(4), lambda _: 5)
    project.run(flow(f"---|reuse: true|---|1. [[a]]|{ROWS}|2. [[b]]|each: results|3. [[c]]|each: results"))
    project.agent(edited, body="Be brief.")
    likely = planned(project).likely
    assert likely.reuse_saves_usd == pytest.approx(reused * DOLLARS_PER_CALL)
    assert likely.net_usd == pytest.approx((12 - reused) * DOLLARS_PER_CALL, rel=0.01)


@pytest.mark.parametrize("source", ["rows of storage/t.csv", "files in storage/in/"])
def test_only_new_items_count_and_none_ends_the_run(project, source):
    def put(count):
        tickets(project, range(count), lambda _: 5)
        for number in range(count):
            project.write(f"storage/in/{number}.txt", f"file {number}")

    put(3)
    project.run(flow(f"1. [[a]]|each: new {source}|2. [[b]]"))
    project.run()
    assert ((plan := planned(project)).items[0].count, plan.likely.cost_usd) == (0, 0)
    put(8)
    plan = planned(project)
    assert (plan.items[0].count, plan.calls.max, len(plan.likely.runs)) == (5, 6, 1)
    assert plan.likely.cost_usd == pytest.approx(6 * DOLLARS_PER_CALL, rel=0.01)


@pytest.mark.parametrize(
    ("called", "sent_to"),
    [("send", 2), ("post", 2), ("call_mail", 2), ("sender", 0), ("call_mailbox", 0), ("Glob", 0)],
)
def test_an_agent_sends_when_it_calls_an_outward_tool_of_any_kind(project, model, called, sent_to):
    tickets(project, range(2))
    project.script("send", "print(1)", "outward: true")
    project.script("sender", "print(1)")
    server = Path(__file__).parents[1] / "support/raw_mcp_server.py"
    project.write("plan.json", '{"tools": [{"name": "post", "inputSchema": {"type": "object"}}]}')
    project.agent("a", "tools: [read, send, sender, chat, mail, mailbox]")
    model.on("a", lambda request: "done" if request.tool_results else call(called))
    with Site() as site:
        for name, keys in {
            "chat": f"command: {sys.executable}\nargs: [{server}]\noutward: true",
            "mail": f"base: {site.url}\nmethods: [POST]\noutward: true",
            "mailbox": f"base: {site.url}",
        }.items():
            project.write(f"tools/{name}.md", f"---\ndescription: A tool.\n{keys}\n---\n")
        project.run(flow(f"1. [[a]]|{ROWS}"))
    assert planned(project).likely.sent_to == sent_to


def test_it_uses_todays_model_and_price(project):
    tickets(project, range(4))
    project.run(flow(f"1. [[a]]|{ROWS}"))
    project.provider(prices={"m-fast": {"input": 1, "output": 5}})
    cheaper = planned(project, f"1. [[a]]|{ROWS}|model: fast").likely
    assert (cheaper.cost_usd, cheaper.reuse_saves_usd) == (pytest.approx(4 * DOLLARS_PER_CALL / 3), 0)
    assert planned(project, f"1. [[a]]|{ROWS}|model: mystery").likely.cost_usd is None


def test_a_step_that_no_run_has_measured_leaves_the_total_unknown(project):
    tickets(project, range(2))
    project.run(flow("1. [[a]]"))
    assert planned(project).likely.cost_usd == pytest.approx(DOLLARS_PER_CALL)
    for text, step in ((f"1. [[a]]|{ROWS}", "a"), ("1. [[a]]|2. [[b]]", "b")):
        likely = planned(project, text).likely
        assert (likely.cost_usd, likely.notes) == (None, [f"no earlier run has finished {step}"])


def test_a_failed_run_tells_of_what_it_finished(project, model):
    tickets(project, range(10, 20), lambda _: 5)
    model.on("a", lambda request: Reply("no", status=400) if '"id":"13"' in request.conversation else "ok")
    project.run(flow(f"1. [[a]]|{ROWS}"), code=1)
    likely = planned(project).likely
    assert (likely.cost_usd, likely.reuse_saves_usd) == pytest.approx([n * DOLLARS_PER_CALL for n in (10, 9)])
    project.run(flow(f"1. [[a]]|{ROWS}|2. [[b]]|when: X"), code=1)
    assert planned(project).likely.notes == ["no earlier run has finished b"]


def test_a_branch_counts_as_often_as_it_was_taken(project, model):
    model.on("a", "BUG", "fine")
    project.run(flow("1. [[a]]|2. [[b]]|case: BUG"))
    project.run()
    likely = planned(project).likely
    figures = (likely.low_usd, likely.cost_usd, likely.high_usd)
    assert figures == pytest.approx([n * DOLLARS_PER_CALL for n in (1, 1.5, 2)])


def test_of_a_large_run_it_reads_only_some_items(project, model, monkeypatch):
    tickets(project, range(120))
    model.on("a", metered(lambda n: "ok" * (1 + 40 * (n % 2))))  # every other row, as a table may repeat
    real = project.run(flow(f"1. [[a]]|{ROWS}|2. [[a]]|each: results|3. [[a]]")).record["cost_usd"]
    monkeypatch.setattr("foldrun.runs.estimates.measure.MOST_READ", 30)
    likely = planned(project).likely
    assert (likely.steps[0].measured, likely.cost_usd) == (30, pytest.approx(real, rel=0.1))


def test_a_journal_that_cannot_be_read_is_named_and_left_alone(project):
    project.run(flow("1. [[a]]"))
    with closing(sqlite3.connect(file := project.root / ".foldrun/journal.db")) as db:
        db.execute("PRAGMA user_version = 1")
    for content, why in ((file.read_bytes(), "older format"), (b"no database" * 100, "not a database")):
        file.write_bytes(content)
        likely = planned(project).likely
        assert likely.cost_usd is None and why in likely.notes[0] and file.read_bytes() == content


@pytest.mark.parametrize(
    "text",
    [
        f"1. [[a]]|{ROWS}|2. [[critic]]|loop: 1|until: OK|3. [[b]]|always: true",
        f"1. [[a]]|{ROWS}|2. [[critic]]|each: results|loop: 1|until: OK|verify: judge: is it fine?",
        f"1. [[boss]]|{ROWS}|delegate: a",
        f"1. [[broken]]|{ROWS}|retry: 1|on-fail: a|verify: contains: RESULT",
        f"1. [[a]]|{ROWS}|2. [[b]]|fold: true",
        f"1. [[a]]|{ROWS}|1. [[b]]|each: files in storage/|2. [[flow:lines]]|3. [[b]]|each: lines",
        f"1. [[reader]]|{ROWS}|2. [[a]]|when: NEVER|3. [[b]]|each: rows of storage/none.csv",
    ],
)
def test_with_the_same_items_it_is_what_the_run_cost(project, model, text):
    tickets(project, range(10, 15), lambda _: 5)
    project.write("storage/none.csv", "id\n")
    project.flow(flow("1. [[a]]|2. [[b]]|each: lines"), "lines")
    project.agent("reader", "tools: [read]")
    model.on("boss", "a: one\na: two")
    model.on("broken", "no")
    model.on("critic", lambda request: "OK" if "round 2" in request.conversation else "again")
    model.on("reader", lambda r: "done" if r.tool_results else call("Read", file_path="storage/t.csv"))
    model.on(None, "PASS")
    sample = project.run(flow(text), "--sample", 2).record["projection"]
    real = project.run().record["cost_usd"]
    assert planned(project).likely.cost_usd == pytest.approx(real, rel=0.01)
    assert sample["low_usd"] * 0.98 <= real <= sample["high_usd"] * 1.02
