from contextlib import closing
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from foldrun.console.cost_chart import cost_bars
from foldrun.journal.control import run_lock
from foldrun.journal.run_search import Totals
from foldrun.journal.store import Journal
from foldrun.runs.listing import BadQuery, RunListing
from support.history import add_run
from support.served import Served


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.fixture
def journal(project):
    with closing(Journal(project.root)) as journal:
        yield journal


def numbers(runs):
    return [int(run.id[:6]) for run in runs]


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ({}, [4, 3, 2, 1]),
        ({"flow": "Weekly_Report"}, [2, 1]),
        ({"flow": "nothing"}, []),
        ({"status": "failed"}, [2]),
        ({"by": "ann"}, [4, 1]),
        ({"by": "command line"}, [3]),
        ({"by": "schedule", "status": "completed"}, []),
        ({"since": "2030-01-02"}, [4, 3]),
        ({"until": "2030-01-02"}, [3, 2, 1]),
        ({"since": "2030-01-02", "until": "2030-01-02", "zone": "Europe/Oslo"}, [3, 2]),
        ({"until": "2030-01-01T23:30Z"}, [1]),
        ({"q": "TROMSØ rain"}, [1]),
        ({"q": "000003"}, [3]),
        ({"q": "weekly"}, [2, 1]),
        ({"q": "%"}, [3]),
        ({"q": "_"}, []),
        ({"q": "it's!"}, [3]),
        ({"q": "1234567890123456789"}, [4]),
    ],
)
def test_a_filter_gives_its_runs_and_their_totals(journal, query, found):
    add_run(journal, "weekly-report", at=at("2030-01-01T09:00Z"), cost=1, task="Rain\nin Tromsø")
    add_run(journal, "weekly-report", at=at("2030-01-01T23:30Z"), cost=2, status="failed", by="schedule")
    add_run(journal, at=at("2030-01-02T12:00Z"), cost=3, by="command line", task="it's! 100%\0")
    add_run(journal, at=at("2030-01-03T00:00Z"), cost=4, inputs={"order": 1234567890123456789})
    listing = RunListing(journal, query)
    assert numbers(listing.runs(10)) == found
    totals = listing.search.totals()
    assert numbers(listing.page(10).runs) == found
    assert (totals.runs, totals.cost_usd) == (len(found), sum(found))


@pytest.mark.parametrize(
    "query",
    [{"status": "done"}, {"since": "monday"}, {"until": "2030-02-30"}, {"q": "x" * 201}]
    + [{"since": "2030-01-01", "zone": zone} for zone in ("Mars/Olympus", "../x", "Europe", "\0")],
)
def test_a_filter_that_cannot_be_read_is_refused(journal, query):
    with pytest.raises(BadQuery):
        RunListing(journal, query)


def test_a_killed_run_counts_as_interrupted_and_an_unknown_price_is_told(journal):
    live, _ = (
        add_run(journal, status="running", cost=1),
        add_run(journal, status="running", cost=2, unpriced=3),
    )
    with run_lock(journal.folder, live):
        listing = RunListing(journal, {"status": "interrupted"})
        assert [(run.id[:6], run.status) for run in listing.runs(10)] == [("000002", "interrupted")]
        assert listing.search.totals() == Totals(1, 2, 1, {"running": 1, "interrupted": 1})


def test_pages_turn_both_ways_over_only_the_permitted_runs(journal):
    for number in range(1, 22):
        add_run(journal, "main" if number % 3 == 1 else "payroll", by="ann" if number % 3 == 1 else "bob")
    listing = RunListing(journal, {}, lambda flow: flow == "main")
    first = listing.page(3)
    second = listing.page(3, before=first.older)
    third = listing.page(3, before=second.older)
    assert [numbers(page.runs) for page in (first, second, third)] == [[19, 16, 13], [10, 7, 4], [1]]
    assert (first.newer, third.older) == (None, None)
    assert [listing.page(3, after=page.newer) for page in (third, second)] == [second, first]
    assert listing.page(3, before=1) == listing.page(3, after=16) == first
    assert (listing.flows, listing.starters, listing.search.totals().runs) == (["main"], ["ann"], 7)
    assert RunListing(journal, {"flow": "payroll"}, lambda flow: flow == "main").runs(5) == []


def test_cost_is_counted_by_the_days_and_weeks_of_the_flows_zone(journal):
    for moment, cost in [("03-30T22:59", 1), ("03-30T23:00", 2), ("03-31T21:59", 2), ("03-31T22:00", 8)]:
        add_run(journal, at=at(f"2030-{moment}Z"), cost=cost)  # Oslo's clocks change on Sunday the 31st
    search, now = RunListing(journal, {}).search, at("2030-04-02T12:00Z")
    days, weeks = (cost_bars(search, period, ZoneInfo("Europe/Oslo"), now) for period in ("day", "week"))
    assert [(bar.first.day, bar.totals.cost_usd, bar.height) for bar in days[-4:]] == [
        (30, 1, 12.5), (31, 4, 50), (1, 8, 100), (2, 0, 0)
    ]  # fmt: skip
    assert [(bar.first.day, bar.last.day, bar.totals.runs) for bar in weeks[-2:]] == [(25, 31, 3), (1, 7, 1)]


def test_the_api_filters_totals_and_pages_within_the_tokens_flows(project, journal):
    pytest.importorskip("starlette", reason="needs the server extra")
    own = [add_run(journal, cost=0.5, task=f"week {number}") for number in range(3)]
    for _ in range(3):
        add_run(journal, "payroll", cost=100)
    with Served(project) as served:
        token = served.new_token("narrow", "read", flows=["MAIN"])

        def ids(query):
            return [run["id"] for run in served.get(f"/runs?{query}", token=token).json()]

        assert ids("limit=2") == [own[2], own[1]]
        assert (ids(f"limit=1&before={own[2]}"), ids(f"limit=1&after={own[0]}")) == ([own[1]], [own[1]])
        [run] = served.get("/runs?q=week&by=ann&limit=1", token=token).json()
        assert (run["started_by"], run["subject"]) == ("ann", "week 2")
        totals = {"runs": 3, "cost_usd": 1.5, "unpriced_runs": 0, "by_status": {"completed": 3}}
        assert served.get("/totals", token=token).json() == totals
        assert served.get("/totals?flow=payroll").json()["cost_usd"] == 300
        wrong = ["/runs?status=x", "/totals?since=x", f"/runs?before={own[2]}&after={own[0]}", "/?until=x"]
        assert [served.get(path).status_code for path in wrong] == [400] * 4


def test_a_secret_in_a_task_cannot_be_searched_for(project, journal):
    project.write(".env", "SHOP_TOKEN=hunter2hunter2-91\n")
    project.run("1. [[writer]]\n", "--task", "use hunter2hunter2-91 for rain")
    assert RunListing(journal, {"q": "hunter2"}).runs(5) == []
    [run] = RunListing(journal, {"q": "rain"}).runs(5)
    assert run.started_by == "command line"
