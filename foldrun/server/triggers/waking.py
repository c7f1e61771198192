"""Finds the runs that should go on but that no process is driving."""

from collections import Counter

from msgspec import Struct
from msgspec.json import decode

from foldrun.journal import gates
from foldrun.journal.ownership import is_driven
from foldrun.journal.records import Waiting
from foldrun.journal.store import Journal
from foldrun.server.triggers.firing import ORIGIN, UNFINISHED

# Whoever decides a gate usually carries the run on, and may want to watch it from their terminal.
DECIDER_GRACE_SECONDS = 2
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 5.0, 3600.0
NEVER = float("inf")


class Alarm(Struct):
    state: tuple[object, ...]  # of the run when the alarm was set
    at: float
    pause: float = FIRST_RETRY_SECONDS  # grows, so that a run which cannot go on is not tried without end
    next_try: float = 0


class Alarms:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._version: object = None
        self._alarms: dict[str, Alarm] = {}

    def due(self, now: float) -> list[str]:
        # It changes when another connection commits, and runs are never driven on this one.
        if (version := self._journal.db.revision()) != self._version:
            self._set(now)
            self._version = version
        due = []
        for run_id, alarm in self._alarms.items():
            if alarm.at <= now and alarm.next_try <= now:
                if is_driven(self._journal.folder, run_id):
                    alarm.at = now + FIRST_RETRY_SECONDS
                else:
                    due.append(run_id)
                    alarm.next_try, alarm.pause = (
                        now + alarm.pause,
                        min(alarm.pause * 2, LONGEST_RETRY_SECONDS),
                    )
        return due

    def _set(self, now: float) -> None:
        decided = "SELECT count(*) FROM gates WHERE run = n AND decision IS NOT NULL"
        sql = f"SELECT id, n, status, fence, ({decided}) FROM runs WHERE {UNFINISHED} "
        sql += "AND listed = 1 AND stop = 0"
        alarms = {}
        for state in list(self._journal.db.rows(sql)):
            run_id, number, status, _, decisions = state
            alarm = self._alarms.get(run_id) or Alarm((), NEVER)
            if alarm.state != state:
                if alarm.state[-1:] != (decisions,):  # a new decision is a new reason to try
                    alarm = Alarm((), NEVER)
                if status == "parked":
                    alarm.at = self._wake_time(number, now)
                else:
                    alarm.at = now if self._journal.spec(run_id).origin.startswith(ORIGIN) else NEVER
                alarm.state = state
            alarms[run_id] = alarm
        self._alarms = alarms

    def _wake_time(self, run: int, now: float) -> float:
        waiting = gates.waiting(self._journal.db, run)
        times = [gate.due_at for gate in waiting if gate.due_at is not None]
        if not waiting or self._has_unheard_decision(run):
            times.append(now + DECIDER_GRACE_SECONDS)
        return min(times, default=NEVER)

    def _has_unheard_decision(self, run: int) -> bool:
        db = self._journal.db
        rows = db.rows("SELECT question FROM gates WHERE run = ? AND decision IS NOT NULL", run)
        decided = Counter(decode(question, type=Waiting).step for (question,) in rows)
        heard = "SELECT count(*) FROM events WHERE run = ? AND step = ? AND kind = 'gate'"
        return any((db.row(heard, run, step) or (0,))[0] < count for step, count in decided.items())
