"""Ticks and endings. Each is used up in the transaction that records its fire, so none fires twice."""

from collections.abc import Iterator
from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from msgspec.json import decode

from foldrun.journal.store import Journal
from foldrun.journal.stored import Ending
from foldrun.server.triggers.catalogue import Flows
from foldrun.server.triggers.firing import Cause, admit, chain_of, record


def next_tick(cron: str, zone: str, after: float) -> float | None:
    if len(cron.split()) != 5:
        raise CronSimError("it does not have five fields")
    ticks = (tick.timestamp() for tick in CronSim(cron, datetime.fromtimestamp(after, ZoneInfo(zone))))
    # From inside a repeated hour, cronsim offers that hour's first pass, which is over.
    return next((tick for tick in ticks if tick > after), None)


def register(journal: Journal, flows: Flows, now: float) -> None:
    """Make the journal's triggers those of the files. A new or changed one counts from now."""
    wanted = set(_rules(flows))
    with journal.db.transaction():
        known = set(journal.db.rows("SELECT flow, kind, rule, detail FROM triggers"))
        for name, kind, _, _ in known - wanted:
            if not ((flow := flows.by_name.get(name)) and flow.unreadable):
                journal.db.change("DELETE FROM triggers WHERE flow = ? AND kind = ?", name, kind)
        for name, kind, rule, detail in wanted - known:
            due = _due(journal, name, rule, detail, now) if kind == "schedule" else None
            sql = (
                "INSERT INTO triggers VALUES (?, ?, ?, ?, ?) ON CONFLICT (flow, kind) DO UPDATE SET "
                "rule = excluded.rule, detail = excluded.detail, due_at = excluded.due_at"
            )
            journal.db.change(sql, name, kind, rule, detail, due)


def fire_ticks(journal: Journal, flows: Flows, now: float) -> None:
    sql = "SELECT flow, rule, detail FROM triggers WHERE due_at <= ?"
    if not journal.db.row(f"{sql} LIMIT 1", now):
        return
    with journal.db.transaction():
        for flow, cron, zone in list(journal.db.rows(sql, now)):
            due = _due(journal, flow, cron, zone, now)
            journal.db.change(
                "UPDATE triggers SET due_at = ? WHERE flow = ? AND kind = 'schedule'", due, flow
            )
            admit(journal, Cause(flow, "schedule", now), flows.overlap(flow))


def fire_endings(journal: Journal, flows: Flows, now: float) -> None:
    sql = (
        "SELECT seq, follower, id, flow, endings.status, endings.ending "
        "FROM endings CROSS JOIN runs WHERE n = run ORDER BY seq LIMIT 100"
    )
    if not journal.db.row("SELECT 1 FROM endings LIMIT 1"):
        return
    with journal.db.transaction():
        for number, follower, run_id, flow, status, stored in list(journal.db.rows(sql)):
            journal.db.change("DELETE FROM endings WHERE seq = ?", number)
            still_follows = "SELECT 1 FROM triggers WHERE flow = ? AND kind = 'after' AND rule = ?"
            if journal.db.row(still_follows, follower, flow) and not journal.spec(run_id).replay:
                ending = decode(stored or "{}", type=Ending)
                task = ending.result if status == "completed" else ending.error
                cause = Cause(follower, "after", now, task, chain=[*chain_of(journal, run_id), flow])
                admit(journal, cause, flows.overlap(follower))


def _rules(flows: Flows) -> Iterator[tuple[str, str, str, str]]:
    for flow in flows.by_name.values():
        if cron := flow.settings.get("schedule"):
            yield flow.name, "schedule", cron, flow.timezone
        if flow.follows:
            yield flow.name, "after", flow.follows, flow.settings.get("on", "completed")


def _due(journal: Journal, flow: str, cron: str, zone: str, now: float) -> float | None:
    try:
        return next_tick(cron, zone, now)
    except (CronSimError, KeyError, ValueError, OSError):  # the last three are what a bad zone raises
        reason = "broken flow: its schedule or time zone cannot be read; see `foldrun check`"
        record(journal, Cause(flow, "schedule", now), "refused", reason)
        return None
