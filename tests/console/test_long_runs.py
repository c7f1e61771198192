"""The pages of a long run are read once, and again whenever it has changed."""

import re
from contextlib import closing

import httpx
import pytest

from foldrun.console import timeline
from foldrun.journal import tally
from foldrun.journal.store import Journal
from foldrun.runs.formatting import dollars
from support.project import DOLLARS_PER_CALL


def test_a_kept_timeline_gives_way_to_a_change(project, monkeypatch):
    monkeypatch.setattr(timeline, "WORTH_KEEPING", 1)
    run, last = project.run("1! [[writer]]\n2! [[editor]]\n", code=3).record["id"], timeline.LastTimeline()
    with closing(Journal(project.root)) as journal:
        assert last.of(journal, run) is last.of(journal, run)
        project.drive("approve", "last", code=3)
        assert [node.status for _, node in last.of(journal, run).tree.outline()] == ["completed", "waiting"]


def test_the_overview_reads_a_completed_item_once_and_counts_every_item(project, model, monkeypatch):
    model.on("lister", "\n".join(f"item {n}" for n in range(9)))
    flow = "1. [[lister]]\n2. [[writer]]\n   each: lines\n3! [[editor]]\n   each: results\n"
    waiting = project.run(flow, code=3).record["waiting"]
    run = project.drive("approve", "last", "--all", "--except", waiting[0]["id"], code=3).record
    with closing(Journal(project.root)) as journal:
        first = timeline.overview(journal, run["id"]).tree.nodes["each:writer"]
        monkeypatch.setattr(tally, "_figures", None)  # reading a completed item again would fail
        again = timeline.overview(journal, run["id"]).tree.nodes["each:writer"]
    for fan_out in (first, again):
        assert (len(fan_out.items), fan_out.counts) == (2, {"completed": 8, "waiting": 1})
        assert fan_out.spend.cost == pytest.approx(17 * DOLLARS_PER_CALL)


def test_the_overview_takes_in_items_as_they_complete(project, model):
    model.on("lister", "\n".join(f"item {n}" for n in range(9)))
    run = project.run("1. [[lister]]\n2. [[writer]]\n   each: lines\n3! [[editor]]\n", code=3).record["id"]
    with closing(Journal(project.root)) as journal:
        later = list(journal.db.rows("SELECT * FROM steps WHERE key > 'writer#4'"))
        journal.db.change("DELETE FROM steps WHERE key > 'writer#4'")
        before = timeline.overview(journal, run).tree.nodes["writer"]
        journal.db.atomically(lambda: journal.db.insert("INSERT INTO steps VALUES {}", later))
        after = timeline.overview(journal, run).tree.nodes["writer"]
    assert (before.counts, after.counts) == ({"completed": 4, "pending": 5}, {"completed": 9})
    assert [before.spend.cost, after.spend.cost] == pytest.approx([n * DOLLARS_PER_CALL for n in (4, 9)])


def test_a_steps_page_shows_its_own_items_and_not_merged_ones(project, model, sign_in_link):
    model.on("lister", "APPLE\nPEAR\nPLUM")
    run = project.run("1. [[lister]]\n2. [[writer]]\n   each: lines\n").record["id"]
    with httpx.Client(base_url=sign_in_link.partition("/sign-in")[0], trust_env=False) as client:
        client.post(sign_in_link)
        table, item = (
            client.get(f"/console/runs/{run}/steps/{key}").text for key in ("writer", "writer%231")
        )
    assert re.findall("APPLE|PEAR|PLUM", table) == ["APPLE", "PEAR", "PLUM"]
    assert f"<dt>Cost</dt><dd>{dollars(DOLLARS_PER_CALL)}" in item
