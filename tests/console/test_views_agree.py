"""The graph, the timeline, `foldrun status` and the progress lines tell the same story of a run."""

import html
import re
from contextlib import closing

import httpx
import pytest
from msgspec.structs import replace

from foldrun.console.run_page import run_values
from foldrun.console.timeline import Timeline, overview
from foldrun.journal.records import StepRecord
from foldrun.journal.store import Journal
from foldrun.runs import read
from foldrun.runs.formatting import dollars
from foldrun.runs.read import FullRecord
from foldrun.runs.status import StatusTree
from support.model import Reply
from support.project import DOLLARS_PER_CALL

REFUSED = Reply("no", status=400)
BOX = re.compile(r'<li class="node (\w+).*?data-show="(.*?)".*?<div class="tags">(.*?)</div>', re.S)
ROW = re.compile(r'<details class="step depth-(\d)".*?data-name="(.*?)"(.*?)</summary>', re.S)
COUNTS = r"(?:[\d,]+ (?:completed|failed|pending|skipped|waiting|running)(?:, )?)+"


def first(pattern, text):
    found = re.search(pattern, text)
    return found[1] if found else ""


def timeline_rows(page):
    """Each row's name, status, counts and cost."""
    patterns = (r'"pill (\w+)"', r'"counts">(.*?)<', r'"figure cost">(.*?)<')
    return [
        (html.unescape(name), *(first(pattern, rest) for pattern in patterns))
        for _, name, rest in ROW.findall(page)
    ]


def table_rows(text):
    rows = []
    for line in text.split("\n\n")[1].splitlines()[1:]:
        if found := re.match(r"\d+ +(\S+) +(\w+)", line):
            rows.append([found[1], found[2], "", first(r"(\$\S+)$", line)])
        elif re.fullmatch(COUNTS, line.strip()):
            rows[-1][2] = line.strip()
    return list(map(tuple, rows))


def assert_overview_agrees(project):
    """The console's page merges items, and the saved one has them all."""

    def told(timeline):
        figures = [
            (node.key, node.status, node.tolerated, node.counts, node.started_at, node.ended_at)
            for _, node in timeline.tree.outline()
        ]
        costs = [dollars(node.spend.cost) for _, node in timeline.tree.outline()]
        columns = run_values(journal, timeline)["columns"]
        return figures, costs, timeline.failed_items, list(boxes(columns))

    def boxes(columns):
        for box in (box for column in columns for box in column.boxes):
            yield box.key, replace(box.standing, calls=[])
            yield from boxes(box.inner)

    with closing(Journal(project.root)) as journal:
        run_id = journal.find("last")
        whole = told(Timeline(read.record(journal, run_id)))
        assert [told(overview(journal, run_id)) for _ in range(2)] == [whole, whole]


class Views:
    """Reads every view of the last run, and requires the timeline and the table to be the same."""

    def __init__(self, project):
        self.table = project.cli("status", "--html", "run.html").out
        self.page = project.read("run.html")
        rows = timeline_rows(self.page)
        in_table = table_rows(self.table)
        self.rows = {name: (status, counts) for name, status, counts, _ in rows}
        self.costs = {name: cost for name, _, _, cost in rows}
        self.boxes = {
            key: (status, first(r'"tag counts">(.*?)<', tags)) for status, key, tags in BOX.findall(self.page)
        }
        # The table leaves out what is inside a fan-out's items.
        outside_items = re.sub(r'<div class="pager">.*', "", self.page, flags=re.S)
        assert timeline_rows(outside_items) == in_table[: len(timeline_rows(outside_items))]
        assert [row for row in in_table if row not in rows] == []
        assert_overview_agrees(project)
        self._in_table = {name: (status, counts) for name, status, counts, _ in in_table}

    def agreed(self, box, row=None):
        assert self.boxes[box] == self.rows[row or box] == self._in_table[row or box]
        return self.boxes[box]


def run(project, flow, code=0):
    project.flow(flow)
    outcome = project.cli("run", "main")
    assert outcome.code == code, str(outcome)
    views = Views(project)
    views.progress = outcome.err
    return views


def refusing(word):
    return lambda request: REFUSED if word in request.conversation else "fine"


@pytest.fixture(autouse=True)
def fruit(project, model):
    model.on("lister", "APPLE\nPEAR\nPLUM")
    project.agent("rescuer")


def test_a_nested_flow_that_succeeds_on_its_retry_costs_all_its_attempts(project, model):
    model.on("editor", REFUSED, "fine")
    project.flow("1. [[writer]]\n2. [[editor]]\n", "x")
    views = run(project, "1. [[flow:x]]\n   retry: 1\n")
    assert views.agreed("flow:x") == views.agreed("flow:x/editor", "flow:x^2/editor") == ("completed", "")
    assert views.rows["editor"] == ("failed", "")
    assert views.costs["flow:x"] == dollars(3 * DOLLARS_PER_CALL)
    assert first(r"\+ flow:x  completed.*(\$\S+)", views.progress) == views.costs["flow:x"]
    assert not re.search(r"\$0(?!\.)", views.page)
    record = project.status()
    assert (record["steps"][0]["cost_usd"], "verdicts" in record) == (0, False)


@pytest.mark.parametrize(("option", "code", "status"), [("tolerate: 1", 0, "completed"), ("", 1, "failed")])
def test_a_fan_out_has_its_own_verdict_and_its_failed_count(project, model, option, code, status):
    model.on("worker", refusing("PEAR"))
    views = run(project, f"1. [[lister]]\n2. [[worker]]\n   each: lines\n   {option}\n", code)
    assert views.agreed("worker") == (status, "2 completed, 1 failed")
    assert "worker  2/3 completed, 1 failed" in views.progress


def test_a_resumed_fan_out_goes_by_its_last_verdict(project, model):
    model.on("worker", "fine", REFUSED, REFUSED, "fine", REFUSED)
    flow = "1. [[lister]]\n2. [[worker]]\n   each: lines\n   parallel: 1\n   tolerate: 1\n"
    assert run(project, flow, 1).agreed("worker") == ("failed", "1 completed, 2 failed")
    project.drive("resume", "last")
    assert Views(project).agreed("worker") == ("completed", "2 completed, 1 failed")


@pytest.mark.parametrize(
    ("item", "run_status", "expected"),
    [
        ("running", "running", "running"),
        ("waiting", "parked", "waiting"),
        ("pending", "interrupted", "pending"),
        ("pending", "failed", "failed"),
    ],
)
def test_unfinished_items_outrank_a_verdict_unless_it_ended_the_run(item, run_status, expected):
    steps = [StepRecord(key=f"a#{n}", agent="a", group=1, status=s) for n, s in [(1, "failed"), (2, item)]]
    record = FullRecord(id="x", flow="main", status=run_status, steps=steps)
    record.verdicts = {"a": "failed"}
    assert StatusTree(record).nodes["a"].status == expected


def test_a_fan_out_of_flows_counts_items_and_not_their_steps(project, model):
    model.on("editor", refusing("PEAR"))
    project.flow("1. [[writer]]\n2. [[editor]]\n", "x")
    views = run(project, "1. [[lister]]\n2. [[flow:x]]\n   each: lines\n   tolerate: 1\n")
    assert views.agreed("flow:x") == views.boxes["flow:x/editor"] == ("completed", "2 completed, 1 failed")
    assert views.boxes["flow:x/writer"] == ("completed", "3 completed")
    assert "flow:x  2/3 completed, 1 failed" in views.progress
    assert views.costs["flow:x"] == dollars(5 * DOLLARS_PER_CALL)


@pytest.mark.parametrize(
    ("step", "key", "counts", "calls"),
    [
        ("[[worker]]", "worker", "", 1),
        ("[[flow:x]]", "flow:x", "", 1),
        ("[[worker]]\n   each: lines", "worker", "3 completed", 3),
        ("[[flow:x]]\n   each: lines", "flow:x", "3 completed", 3),
    ],
)
def test_what_an_on_fail_agent_mended_is_completed(project, model, step, key, counts, calls):
    model.on("worker", refusing("PEAR"))
    project.flow("1. [[worker]]\n", "x")
    views = run(project, f"1. [[lister]]\n2. {step}\n   on-fail: rescuer\n")
    assert views.agreed(key) == ("completed", counts)
    assert views.rows[f"{key}#2+rescuer" if counts else f"{key}+rescuer"] == ("completed", "")
    assert views.costs[key] == dollars(calls * DOLLARS_PER_CALL)
    assert (f"{key}  3/3 completed" if counts else f"{key}+rescuer  completed") in views.progress


def test_a_failed_takeover_counts_only_until_a_resume_mends_the_step(project, model):
    model.on("worker", REFUSED, "fine")
    model.on("rescuer", REFUSED)
    assert run(project, "1. [[worker]]\n   on-fail: rescuer\n", 1).agreed("worker") == ("failed", "")
    project.drive("resume", "last")
    assert Views(project).agreed("worker") == ("completed", "")


def test_a_fan_out_in_a_flow_in_a_fan_out(project, model, sign_in_link):
    model.on("splitter", "SKIN\nSEED")
    model.on("worker", REFUSED, "fine")
    project.flow("1. [[splitter]]\n2. [[worker]]\n   each: lines\n   tolerate: 1\n", "x")
    views = run(project, "1. [[lister]]\n2. [[flow:x]]\n   each: lines\n   parallel: 1\n")
    assert views.agreed("flow:x") == ("completed", "3 completed")
    assert views.boxes["flow:x/worker"] == ("completed", "5 completed, 1 failed")
    assert "flow:x  3/3 completed" in views.progress
    with httpx.Client(base_url=sign_in_link.partition("/sign-in")[0], trust_env=False) as client:
        client.post(sign_in_link)
        address = f"/console/runs/{project.status()['id']}/steps/flow:x%23"
        outer = "".join(client.get(f"{address}{item}").text for item in (1, 2, 3))
        inner = client.get(f"{address}1/worker").text
    assert [row[1:3] for row in timeline_rows(outer) if row[0] == "worker"] == [
        ("completed", "1 completed, 1 failed"),
        *[("completed", "2 completed")] * 2,
    ]
    assert sorted(re.findall(r'<td><span class="pill (\w+)', inner)) == ["completed", "failed"]


def test_a_saved_page_does_not_multiply_with_nested_fan_outs(project, model):
    model.on("lister", "\n".join(f"item {n}" for n in range(12)))
    project.flow("1. [[lister]]\n2. [[worker]]\n   each: lines\n", "x")
    views = run(project, "1. [[lister]]\n2. [[flow:x]]\n   each: lines\n")
    assert views.boxes["flow:x/worker"] == ("completed", "144 completed")
    assert views.page.count('data-name="worker#') == 96


def test_a_box_shows_the_last_round_of_a_loop(project, model):
    model.on("worker", refusing("PEAR"), refusing("PEAR"), refusing("PEAR"), "fine")
    model.on("critic", "again", "APPROVED")
    fan_out = "2. [[worker]]\n   each: lines\n   tolerate: 1\n"
    views = run(project, f"1. [[lister]]\n{fan_out}3. [[critic]]\n   loop: 2\n   until: APPROVED\n")
    assert views.rows["worker"] == ("completed", "2 completed, 1 failed")
    assert views.agreed("worker", "worker@2") == ("completed", "3 completed")
    assert views.agreed("critic", "critic@2") == ("completed", "")


def test_an_item_whose_check_starts_another_round_is_counted_as_failed(project, model):
    model.on("worker", "BAD", "GOOD")
    options = "   each: lines\n   loop: 2\n   verify: contains: GOOD\n"
    views = run(project, f"1. [[lister]]\n2. [[worker]]\n{options}")
    assert views.rows["worker"] == ("completed", "2 completed, 1 failed")
    assert "worker  2/3 completed, 1 failed" in views.progress
    assert views.agreed("worker", "worker@2") == ("completed", "3 completed")


def test_picks_are_counted_apart_from_the_items_that_made_them(project, model):
    model.on("boss", "rescuer: look at it")
    model.on("rescuer", REFUSED, "fine")
    views = run(project, "1. [[lister]]\n2. [[boss]]\n   each: lines\n   delegate: rescuer\n", 1)
    assert views.agreed("boss") == ("completed", "3 completed")
    assert views.rows["boss>rescuer"] == ("failed", "2 completed, 1 failed")
    assert "picks: 2 completed, 1 failed" in views.page


def test_a_programs_groups_and_asks(project, model):
    project.agent("writer")
    program = """
        import pathlib
        from foldrun import program

        @program
        async def main(ctx):
            member = await ctx.spawn("writer", name="member", parent=ctx.group("team"))
            await member.ask("one")
            await member.ask("two")
            writer = await ctx.spawn("writer")
            await writer.ask("one")
            await writer.ask("FIRST WORDING")
            await ctx.pause()
    """
    project.write("p.py", program)
    project.drive("run", "p.py", code=3)
    project.write("p.py", program.replace("FIRST", "SECOND"))
    project.drive("resume", "last")
    views = Views(project)
    names = ["team", "member", "member@2", "writer", "writer@2", "writer@2^2", "pause"]
    assert views.rows == dict.fromkeys(names, ("completed", ""))
    assert views.costs["team"] == dollars(2 * DOLLARS_PER_CALL)
    assert views.costs["writer@2^2"] == dollars(DOLLARS_PER_CALL)


def test_a_failed_item_is_not_red_while_its_fan_out_goes_on(project, model):
    model.on("worker", refusing("PEAR"))
    flow = "1. [[lister]]\n2. [[worker]]\n   each: lines\n   tolerate: 1\n3! [[editor]]\n   each: results\n"
    assert re.findall(r'class="node failed"( data-tolerated)?', run(project, flow, 3).page) == [
        " data-tolerated"
    ]


def test_skipped_items_are_counted_in_every_view(project, model):
    model.on("worker", lambda asked: "KEEP" if "PEAR" in asked.conversation else "fine")
    flow = "1. [[lister]]\n2. [[worker]]\n   each: lines\n3! [[editor]]\n   each: results\n   when: KEEP\n"
    assert run(project, flow, 3).agreed("each:worker") == ("waiting", "2 skipped, 1 waiting")
