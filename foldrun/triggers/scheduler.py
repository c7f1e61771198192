"""The server's polling loop: it fires the triggers that are due, starts queued fires and wakes runs."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from msgspec import Struct

from foldrun.journal import queries, triggers
from foldrun.journal.batches import ended_with_batches, state_of
from foldrun.journal.control import is_driven
from foldrun.journal.queries import UnfinishedRun
from foldrun.journal.store import Journal
from foldrun.journal.triggers import NewFire, Trigger
from foldrun.runs.background import BackgroundRuns
from foldrun.runs.notifications import send_pending
from foldrun.runs.request import SERVER_ORIGIN
from foldrun.triggers.flow_files import AllFlowSettings, flow_files
from foldrun.triggers.queue import enqueue, start_queued
from foldrun.triggers.refusals import EditedSchedules

POLL_SECONDS = 0.25
REREAD_FILES_SECONDS = 1
NOTIFY_SECONDS = 1
RETRY_BROKEN_FLOW_SECONDS = 5
LEFTOVER_BATCHES_SECONDS = 60
CLEAN_UP_SECONDS = 3600
KEEP_FIRES_SECONDS = 30 * 86400
MISSED_AFTER_SECONDS, MOST_MISSED_COUNTED = 60, 1000
# Whoever decides a gate usually continues the run in their own terminal, so the server lets them go first.
DECIDER_GRACE_SECONDS = 2
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 5.0, 3600.0
NEVER = float("inf")
log = logging.getLogger("foldrun.triggers")


async def poll_forever(background: BackgroundRuns) -> None:
    await asyncio.gather(_fire_forever(background), _notify_forever(background))


async def _notify_forever(background: BackgroundRuns) -> None:
    """In a loop of its own, so that a slow channel delays no trigger."""
    errors = _ErrorLog()
    while True:
        await asyncio.sleep(NOTIFY_SECONDS)
        with errors.caught("sending notifications"):
            await send_pending(background.journal())


async def _fire_forever(background: BackgroundRuns) -> None:
    errors = _ErrorLog()
    while True:
        with errors.caught("opening the journal"), closing(Journal(background.root)) as journal:
            scheduler = Scheduler(background, journal)
            while True:
                await scheduler.poll(time.time())
                await asyncio.sleep(POLL_SECONDS)
        await asyncio.sleep(REREAD_FILES_SECONDS)


class Scheduler:
    """Does whatever is due at each poll. `journal` must be a connection that nothing else uses."""

    def __init__(self, background: BackgroundRuns, journal: Journal) -> None:
        self._background, self._journal = background, journal
        self._wakeups, self._errors = _Wakeups(journal), _ErrorLog()
        self._edited = EditedSchedules(journal)
        self._flows: AllFlowSettings | None = None
        self._read_at = self._cleaned_at = self._collected_at = 0.0
        self._failed_at: dict[str, float] = {}

    async def poll(self, now: float) -> None:
        caught = self._errors.caught
        with caught("reading the flows"):
            await self._read_files(now)
        with caught("looking for runs to wake"):
            for run_id in self._wakeups.due(now):
                with caught(f"waking run {run_id}"):
                    self._background.carry_on(run_id)
            for run_id in self._wakeups.with_batches:
                self._background.wait_for_batch(run_id)
        if (flows := self._flows) is not None:
            with caught("firing schedules"):
                _fire_schedules(self._journal, flows, now)
            with caught("following runs that ended"):
                _fire_followers(self._journal, flows, now)
            with caught("reading the queue"):
                await self._start_queued(flows, now)
            with caught("checking edited flows"):
                await self._edited.check(now)
        if _has_passed(LEFTOVER_BATCHES_SECONDS, self._collected_at, now):
            self._collected_at = now
            with caught("looking for batches that outlasted their runs"):
                for run_id in ended_with_batches(self._journal):
                    self._background.collect_leftovers(run_id)
        if _has_passed(CLEAN_UP_SECONDS, self._cleaned_at, now):
            self._cleaned_at = now
            with caught("forgetting old fires"):
                triggers.delete_old_fires(self._journal, now - KEEP_FIRES_SECONDS)

    async def _read_files(self, now: float) -> None:
        if _has_passed(REREAD_FILES_SECONDS, self._read_at, now):
            self._read_at = now
            flows = await asyncio.to_thread(flow_files(self._background.root).current)
            if flows is not self._flows:
                self._edited.note(self._flows, flows, now)
                _register_triggers(self._journal, flows, now)
                _log_new_schedules(self._journal, self._flows, flows)
                self._flows = flows

    async def _start_queued(self, flows: AllFlowSettings, now: float) -> None:
        for flow in triggers.flows_with_queue(self._journal):
            if _has_passed(RETRY_BROKEN_FLOW_SECONDS, self._failed_at.get(flow, 0), now):
                self._failed_at[flow] = now
                with self._errors.caught(f"starting {flow!r}"):
                    if await start_queued(self._background, self._journal, flows, flow):
                        del self._failed_at[flow]


def next_tick(cron: str, zone: str, after: float) -> float | None:
    if len(cron.split()) != 5:
        raise CronSimError("it does not have five fields")
    ticks = (tick.timestamp() for tick in CronSim(cron, datetime.fromtimestamp(after, ZoneInfo(zone))))
    # When a clock change repeats an hour, cronsim can give a time from its first pass, which is in the past.
    return next((tick for tick in ticks if tick > after), None)


def _register_triggers(journal: Journal, flows: AllFlowSettings, now: float) -> None:
    """Make the journal's triggers match the files. A new or changed schedule counts from now."""
    wanted = set(flows.triggers())
    with journal.db.transaction():
        known = triggers.registered(journal)
        for trigger in known - wanted:
            if not ((flow := flows.by_name.get(trigger.flow)) and flow.unreadable):
                triggers.delete_trigger(journal, trigger)
        for trigger in wanted - known:
            _save_trigger(journal, trigger, now)


def _log_new_schedules(journal: Journal, before: AllFlowSettings | None, flows: AllFlowSettings) -> None:
    known = set(before.triggers()) if before else set()
    for trigger in flows.triggers():
        if trigger.kind == "schedule" and trigger not in known and (at := triggers.due_at(journal, trigger)):
            when = datetime.fromtimestamp(at, ZoneInfo(trigger.detail))
            log.info("%r is due at %s %s", trigger.flow, f"{when:%Y-%m-%d %H:%M}", trigger.detail)


def _save_trigger(journal: Journal, trigger: Trigger, now: float) -> None:
    """Store the trigger, with the time of its next tick if it is a schedule."""
    due_at = None
    if trigger.kind == "schedule":
        try:
            due_at = next_tick(trigger.rule, trigger.detail, now)
        except (CronSimError, KeyError, ValueError, OSError):  # a bad time zone raises the last three
            reason = "broken flow: its schedule or time zone cannot be read; see `foldrun check`"
            triggers.add_fire(journal, NewFire(trigger.flow, "schedule", now), "refused", reason)
    triggers.save_trigger(journal, trigger, due_at)


def _fire_schedules(journal: Journal, flows: AllFlowSettings, now: float) -> None:
    """One transaction moves a schedule on and records its fire, so no tick fires twice."""
    # Checked first so that an idle server never takes the write lock.
    if triggers.due_schedules(journal, now):
        with journal.db.transaction():
            for schedule in triggers.due_schedules(journal, now):
                _record_missed_ticks(journal, schedule, now)
                _save_trigger(journal, schedule, now)
                enqueue(journal, NewFire(schedule.flow, "schedule", now), flows.overlap(schedule.flow))


def _record_missed_ticks(journal: Journal, schedule: Trigger, now: float) -> None:
    """One record stands for them all, so that a long outage does not bury the flow's other fires."""
    missed: list[float] = []
    tick = triggers.due_at(journal, schedule)
    while tick is not None and tick < now - MISSED_AFTER_SECONDS and len(missed) <= MOST_MISSED_COUNTED:
        missed.append(tick)
        tick = next_tick(schedule.rule, schedule.detail, tick)
    if missed:
        zone = schedule.detail
        first = f"{datetime.fromtimestamp(missed[0], ZoneInfo(zone)):%Y-%m-%d %H:%M} {zone}"
        count = f"over {MOST_MISSED_COUNTED:,}" if len(missed) > MOST_MISSED_COUNTED else f"{len(missed):,}"
        which = f"{count} ticks from {first}" if len(missed) > 1 else f"the tick of {first}"
        reason = f"no server was running for {which}; the next fire makes up for that"
        triggers.add_fire(journal, NewFire(schedule.flow, "schedule", now), "missed", reason)


def _fire_followers(journal: Journal, flows: AllFlowSettings, now: float) -> None:
    """Fire the `after:` triggers. One transaction records a fire and deletes its cause, so none repeats."""
    if triggers.ended_runs(journal):  # checked first so that an idle server never takes the write lock
        with journal.db.transaction():
            for ended in triggers.ended_runs(journal):
                triggers.delete_ending(journal, ended)
                if ended.is_still_followed and not journal.spec(ended.run.id).replay:
                    fire = NewFire(
                        ended.follower, "after", now, ended.output, chain=ended.chain, after=ended.run
                    )
                    enqueue(journal, fire, flows.overlap(ended.follower))


class _WakeTimer(Struct):
    run: UnfinishedRun  # as it was when the timer was set
    at: float
    backoff: float = FIRST_RETRY_SECONDS  # doubles, so that a run that cannot go on is tried ever less often
    next_try: float = 0


class _Wakeups:
    """Finds the runs that should go on but that no process is driving."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._revision: object = None
        self._timers: dict[str, _WakeTimer] = {}
        self.with_batches: set[str] = set()  # the parked runs that wait for a batch

    def due(self, now: float) -> list[str]:
        # The revision changes when another connection writes. Runs always write through other connections, so
        # they need reading again only then.
        if (revision := self._journal.db.revision()) != self._revision:
            runs = queries.unfinished_runs(self._journal)
            self._timers = {run.id: self._timer(run, now) for run in runs if not run.is_asked_to_stop}
            self.with_batches &= {run.id for run in runs if run.status == "parked" and run.id in self._timers}
            self._revision = revision
        due = []
        for run_id, timer in self._timers.items():
            if timer.at <= now and timer.next_try <= now:
                if is_driven(self._journal.folder, run_id):
                    timer.at = now + FIRST_RETRY_SECONDS
                else:
                    due.append(run_id)
                    timer.next_try = now + timer.backoff
                    timer.backoff = min(timer.backoff * 2, LONGEST_RETRY_SECONDS)
        return due

    def _timer(self, run: UnfinishedRun, now: float) -> _WakeTimer:
        timer = self._timers.get(run.id)
        if timer is None or timer.run.decided_gates != run.decided_gates:  # a new decision resets the backoff
            return _WakeTimer(run, self._wake_time(run, now))
        if timer.run != run:
            timer.run, timer.at = run, self._wake_time(run, now)
        return timer

    def _wake_time(self, run: UnfinishedRun, now: float) -> float:
        if run.status != "parked":
            return now if self._journal.spec(run.id).origin.startswith(SERVER_ORIGIN) else NEVER
        times = queries.gate_deadlines(self._journal, run.number)
        if state_of(self._journal, run.number).open:
            self.with_batches.add(run.id)
        else:
            self.with_batches.discard(run.id)
        waits_for_nothing = not times and run.id not in self.with_batches
        if waits_for_nothing or queries.has_unread_decision(self._journal, run.number):
            times.append(now + DECIDER_GRACE_SECONDS)
        return min((at for at in times if at is not None), default=NEVER)


class _ErrorLog:
    def __init__(self) -> None:
        self._last: dict[str, str] = {}

    @contextmanager
    def caught(self, doing: str) -> Iterator[None]:
        """Log an error instead of raising it. One that repeats at every poll is logged once."""
        try:
            yield
        except Exception as error:
            if self._last.get(doing) != repr(error):
                log.warning("foldrun: %s failed, and will be tried again: %r", doing, error)
            self._last[doing] = repr(error)
        else:
            self._last.pop(doing, None)


def _has_passed(seconds: float, since: float, now: float) -> bool:
    return abs(now - since) >= seconds  # abs(), since the clock may have been set back
