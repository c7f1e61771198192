"""The scheduler, on a clock that the test sets, with real runs."""

import asyncio
import time
from contextlib import closing
from datetime import datetime

import pytest

from foldrun.drivers import run_service
from foldrun.journal.store import Journal
from foldrun.journal.triggers import NewFire, newest_fires
from foldrun.runs import control
from foldrun.runs.background import BackgroundRuns
from foldrun.runs.request import RunRequest
from foldrun.triggers.queue import enqueue
from foldrun.triggers.scheduler import Scheduler
from support.model import Reply
from support.project import KEY

NOON = datetime.fromisoformat("2030-01-01T12:00:30Z").timestamp()
EVERY_MINUTE = 'schedule: "* * * * *"'


class Desk:
    """Stands in for BackgroundRuns, but waits for each run to come to rest."""

    def __init__(self, project, journal):
        self.project, self.root, self.journal = project, project.root, journal
        self.woken = []
        self.scheduler = Scheduler(self, journal)

    async def start(self, order):
        return await run_service(self.root, lambda _: None).start(order)

    def carry_on(self, run_id):
        self.woken.append(run_id)

    def flow(self, front, steps="1. [[writer]]", name="main"):
        self.project.flow(f"---\n{front}\n---\n{steps}\n", name)

    def run(self, flow="main", **order):
        return asyncio.run(self.start(RunRequest(target=flow, **order)))

    def at(self, *seconds, since=NOON):
        for second in seconds:
            asyncio.run(self.scheduler.poll(since + second))

    def deliver(self, task, overlap="queue"):
        enqueue(self.journal, NewFire("main", "webhook", NOON, task), overlap)

    def decide(self, run_id, verb="approve", gate=None):
        with closing(Journal(self.root)) as other:
            control.decide(other, run_id, verb, "", "someone", gate)

    def release(self, run_id):
        self.decide(run_id)
        asyncio.run(run_service(self.root, lambda _: None).carry_on(run_id))

    @property
    def fires(self):
        return newest_fires(self.journal, 100)[::-1]

    @property
    def outcomes(self):
        return [fire.outcome for fire in self.fires]

    @property
    def tasks(self):
        return [self.journal.spec(run.id).task for run in self.journal.summaries()[::-1]]


@pytest.fixture
def desk(project, monkeypatch):
    monkeypatch.setenv("TEST_KEY", KEY)
    monkeypatch.setenv("HOME", str(project.home))
    with closing(Journal(project.root)) as journal:
        yield Desk(project, journal)


def test_a_schedule_is_logged_when_it_is_first_seen_or_edited(desk, caplog):
    caplog.set_level("INFO", "foldrun")
    desk.flow('schedule: "0 14 * * *"\ntimezone: Europe/Oslo')
    desk.at(0, 2)
    desk.flow('schedule: "@daily"', name="other")
    desk.at(4)
    assert caplog.messages == [
        "'main' is due at 2030-01-01 14:00 Europe/Oslo",
        "'other' is due at 2030-01-02 00:00 UTC",
    ]


def test_only_a_scheduled_run_has_its_failure_logged(desk, model, caplog):
    async def run_to_the_end(origin):
        background = BackgroundRuns(desk.root, run_service)
        run_id = await background.start(RunRequest(target="main", origin=origin))
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(all_others(), background._loop))
        await background.close()
        return run_id

    async def all_others():
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    caplog.set_level("INFO", "foldrun")
    model.on("writer", Reply("no such model", status=400))
    desk.flow(EVERY_MINUTE)
    asyncio.run(run_to_the_end("server: webhook"))
    run_id = asyncio.run(run_to_the_end("server: schedule"))
    (line,) = caplog.messages
    assert line.startswith(f"'main': scheduled run {run_id} failed: ") and "no such model" in line


def test_a_new_schedule_waits_and_missed_ticks_make_one_run_among_two_servers(desk):
    desk.flow(EVERY_MINUTE)
    desk.at(0, 29)
    assert desk.outcomes == []
    with closing(Journal(desk.root)) as journal:
        Desk(desk.project, journal).at(7200)
    desk.at(7200, 7201)
    assert desk.outcomes == ["missed", "started"]
    assert "119 ticks from 2030-01-01 12:01 UTC" in desk.fires[0].reason
    assert desk.journal.spec(desk.fires[1].run).origin == "server: schedule"


@pytest.mark.parametrize(
    ("cron", "seconds", "words"),
    [
        ("0 14 * * *", 7200, "the tick of 2030-01-01 14:00 Europe/Oslo"),
        ("* * * * *", 10**7, "over 1,000 ticks"),
    ],
)
def test_one_missed_tick_or_very_many_leave_one_record(desk, cron, seconds, words):
    desk.flow(f'schedule: "{cron}"\ntimezone: Europe/Oslo')
    desk.at(0, seconds)
    assert desk.outcomes == ["missed", "started"]
    assert words in desk.fires[0].reason


def test_a_flows_fires_are_found_by_any_spelling_of_its_name(desk):
    desk.deliver("go")
    assert [len(newest_fires(desk.journal, 5, [name])) for name in ("Ma-in", "other")] == [1, 0]


def test_the_workspaces_time_zone_applies_and_edits_are_seen(desk):
    desk.project.provider(front="timezone: Asia/Tokyo")
    desk.flow('schedule: "1 12 * * *"')
    desk.at(0, 31)
    assert desk.outcomes == []
    desk.flow('schedule: "2 21 * * *"')
    desk.at(60, 91)
    assert desk.outcomes == ["started"]


def test_what_cannot_start_is_recorded_and_leaves_the_rest_running(desk):
    for name in ("good", "edited"):
        desk.flow(EVERY_MINUTE, name=name)
    desk.flow(f"{EVERY_MINUTE}\ninputs:\n  topic: {{type: string}}", name="needy")
    desk.flow('schedule: "61 * * * *"', name="cron")
    desk.flow(f"{EVERY_MINUTE}\ntimezone: Mars/Olympus", name="zone")
    desk.at(0)
    desk.flow("schedule: [unclosed", name="edited")
    desk.at(31)
    reasons = {fire.flow: fire.reason for fire in desk.fires}
    assert reasons.pop("good") is None
    assert "topic" in reasons.pop("needy")
    assert {flow: reason[:11] for flow, reason in reasons.items()} == dict.fromkeys(
        ("edited", "cron", "zone"), "broken flow"
    )


@pytest.mark.parametrize(
    ("overlap", "outcomes"),
    [
        ("skip", ["started", "skipped", "skipped"]),
        ("queue", ["started", "queued", "skipped"]),
        ("allow", ["started", "started", "started"]),
    ],
)
def test_overlap(desk, overlap, outcomes):
    desk.flow(f"{EVERY_MINUTE}\noverlap: {overlap}", "1! [[writer]]")
    desk.at(0, 60, 120, 180)
    assert desk.outcomes == outcomes


def test_the_queue_keeps_its_order_through_a_restart_and_a_broken_edit(desk):
    desk.flow("trigger: webhook", "1! [[writer]]")
    for task in "abc":
        desk.deliver(task)
    desk.at(0)
    desk.release(desk.fires[0].run)
    desk.flow("trigger: webhook", "1. [[ghost]]")
    desk.at(10)
    assert desk.outcomes == ["started", "queued", "queued"]
    assert "broken flow" in desk.fires[1].reason
    desk.flow("trigger: webhook")
    Desk(desk.project, desk.journal).at(20)
    assert desk.tasks == ["a", "b", "c"]


@pytest.mark.parametrize("run_began", [False, True])
def test_a_crash_while_starting_neither_loses_nor_doubles_the_fire(desk, run_began):
    async def crash(order):
        if run_began:
            await Desk.start(desk, order)
        raise RuntimeError("power cut")

    desk.flow("trigger: webhook")
    desk.deliver("once")
    desk.start = crash
    desk.at(0)
    assert desk.outcomes == ["queued"]
    del desk.start
    desk.at(10, 20)
    assert (desk.outcomes, desk.tasks) == (["started"], ["once"])


def test_after_follows_each_real_ending_once(desk, model, tmp_path):
    desk.flow("description: First.")
    desk.flow("after: [[main]]", "1. [[editor]]", "next")
    desk.flow("after: [[Main]]\non: failed", "1. [[editor]]", "rescue")
    desk.run(record=tmp_path / "tape")
    desk.at(0)
    desk.run(test=True)
    desk.run(replay=tmp_path / "tape")
    desk.at(1)
    assert desk.fires == []
    desk.run()
    model.on("writer", Reply("no such luck", status=400))
    desk.run()
    desk.at(2, 3)
    tasks = {fire.flow: desk.journal.spec(fire.run).task for fire in desk.fires}
    assert desk.outcomes == ["started", "started"]
    assert tasks["next"] == "RESULT-writer"
    assert "no such luck" in tasks["rescue"]


def test_a_cycle_ends(desk):
    desk.flow("after: [[other]]")
    desk.flow("after: [[main]]", name="other")
    desk.at(0)
    desk.run()
    desk.at(1, 2, 3, 4)
    assert [fire.reason for fire in desk.fires] == [None, "a cycle: main → other → main"]


@pytest.mark.parametrize("step", ["1. [[writer]]\n   wait: 1h", "1! [[writer]]\n   expires: 1h"])
def test_a_parked_run_is_woken_when_due_and_not_hammered(desk, step):
    desk.flow("description: Waits.", step)
    run_id, now = desk.run(), time.time()
    desk.at(0, 3500, since=now)
    assert desk.woken == []
    desk.at(3601, 3602, since=now)
    assert desk.woken == [run_id]


def test_a_decision_that_nobody_acted_on_wakes_the_run_and_one_that_was_heard_does_not(desk):
    desk.flow("description: Gated.", "1! [[writer]]\n2! [[editor]]")
    run_id = desk.run()
    desk.release(run_id)
    desk.at(0, 10)
    assert desk.woken == []
    desk.decide(run_id)
    desk.at(20, 30)
    assert desk.woken == [run_id]


def test_only_a_servers_interrupted_runs_are_taken_up(desk):
    desk.flow("description: Plain.")
    desk.run()
    ours = desk.run(origin="server: webhook")
    desk.journal.db.change("UPDATE runs SET status = 'running'")
    desk.at(0)
    assert desk.woken == [ours]
