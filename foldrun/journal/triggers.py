"""The tables of triggers, of the run endings that they follow, and of fires.

A fire is one occasion on which a trigger asked for a run. The fires table is both their log and their queue.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple

from foldrun.journal.database import HIGHEST, marks
from foldrun.journal.store import UNFINISHED, Journal
from foldrun.journal.stored import Ending, FollowedRun, decode, encode
from foldrun.workspace.names import fold

TriggerKind = Literal["schedule", "webhook", "after"]
FireOutcome = Literal["queued", "started", "duplicate", "skipped", "refused", "missed"]
_TRIGGER = "SELECT flow, kind, rule, detail FROM triggers"
_QUEUED = "flow = ? AND outcome = 'queued'"
_ENDINGS = """SELECT seq, follower, id, flow, endings.status, endings.ending,
    (SELECT chain FROM fires WHERE run_id = runs.id LIMIT 1),
    EXISTS (SELECT 1 FROM triggers WHERE triggers.flow = follower AND kind = 'after' AND rule = runs.flow)
FROM endings CROSS JOIN runs WHERE n = run ORDER BY seq LIMIT 100"""


class Trigger(Struct, frozen=True):
    flow: str
    kind: TriggerKind
    rule: str  # the cron line, or the flow that it follows
    detail: str  # the time zone, or the value of `on`


class EndedRun(Struct, frozen=True):
    """A run whose end may start the flow `follower`."""

    number: int
    follower: str
    run: FollowedRun
    output: str | None  # its result, or its error if it failed
    chain: list[str]  # its flow, preceded by the flows whose endings started it
    is_still_followed: bool


class NewFire(Struct, frozen=True):
    flow: str
    trigger: TriggerKind
    at: float
    task: str | None = None
    delivery: str | None = None  # a hash of a webhook's idempotency header
    chain: Sequence[str] = ()  # the flows whose endings led here
    after: FollowedRun | None = None


class Fire(Struct, frozen=True):
    number: int
    flow: str
    trigger: TriggerKind
    at: float
    outcome: FireOutcome
    reason: str | None  # why it started nothing, or what it waits for
    run: str | None  # for a duplicate, the run of the first delivery


def registered(journal: Journal) -> set[Trigger]:
    return {Trigger(*row) for row in journal.db.rows(_TRIGGER)}


def due_schedules(journal: Journal, now: float) -> list[Trigger]:
    return [Trigger(*row) for row in journal.db.rows(f"{_TRIGGER} WHERE due_at <= ?", now)]


def due_at(journal: Journal, schedule: Trigger) -> float | None:
    sql = "SELECT due_at FROM triggers WHERE flow = ? AND kind = ? AND rule = ? AND detail = ?"
    at: float | None = journal.db.value(sql, *astuple(schedule))
    return at


def save_trigger(journal: Journal, trigger: Trigger, due_at: float | None) -> None:
    sql = (
        "INSERT INTO triggers VALUES (?, ?, ?, ?, ?) ON CONFLICT (flow, kind) DO UPDATE SET "
        "rule = excluded.rule, detail = excluded.detail, due_at = excluded.due_at"
    )
    journal.db.change(sql, *astuple(trigger), due_at)


def delete_trigger(journal: Journal, trigger: Trigger) -> None:
    journal.db.change("DELETE FROM triggers WHERE flow = ? AND kind = ?", trigger.flow, trigger.kind)


def ended_runs(journal: Journal) -> list[EndedRun]:
    """The oldest endings that no server has handled yet."""
    found = []
    for number, follower, run_id, flow, status, stored, chain, is_followed in journal.db.rows(_ENDINGS):
        ending = decode(stored or "{}", Ending)
        output = journal.result_of(run_id, ending) if status == "completed" else ending.error
        earlier = decode(chain or "[]", list[str])
        run = FollowedRun(run_id, flow, status)
        found.append(EndedRun(number, follower, run, output, [*earlier, flow], bool(is_followed)))
    return found


def delete_ending(journal: Journal, ended: EndedRun) -> None:
    journal.db.change("DELETE FROM endings WHERE seq = ?", ended.number)


def add_fire(
    journal: Journal, fire: NewFire, outcome: FireOutcome, reason: str | None, run: str | None = None
) -> int:
    task, delivery = (fire.task, fire.delivery) if outcome == "queued" else (None, None)
    [(number,)] = journal.db.rows(
        "INSERT INTO fires (flow, kind, at, outcome, reason, run_id, task, delivery, chain, follows) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) RETURNING seq",
        *(fire.flow, fire.trigger, fire.at, outcome, reason, run, task, delivery, encode(fire.chain)),
        fire.after and encode(fire.after),
    )
    return int(number)


def fire_numbered(journal: Journal, number: int) -> Fire:
    return _fires(journal, "WHERE seq = ?", number)[0]


def newest_fires(
    journal: Journal, limit: int, flows: Sequence[str] = (), before: int | None = None
) -> list[Fire]:
    """The fires of those flows, however their names are spelt, or of every flow if none is given."""
    where, wanted, names = "seq < ?", set(map(fold, flows)), []
    if wanted:
        names = [
            name for (name,) in journal.db.rows("SELECT DISTINCT flow FROM fires") if fold(name) in wanted
        ]
        where += f" AND flow IN ({marks(names) or 'NULL'})"
    return _fires(journal, f"WHERE {where} ORDER BY seq DESC LIMIT ?", before or HIGHEST, *names, limit)


def run_of_delivery(journal: Journal, flow: str, delivery: str) -> str | None:
    sql = "SELECT run_id FROM fires WHERE flow = ? AND delivery = ? AND outcome IN ('queued', 'started')"
    run_id: str | None = journal.db.value(sql, flow, delivery)
    return run_id


def flows_with_queue(journal: Journal) -> list[str]:
    return [flow for (flow,) in journal.db.rows("SELECT DISTINCT flow FROM fires WHERE outcome = 'queued'")]


def queued_fires(journal: Journal, flow: str, limit: int) -> list[Fire]:
    """Oldest first."""
    return _fires(journal, f"WHERE {_QUEUED} ORDER BY seq LIMIT ?", flow, limit)


def task_of(journal: Journal, fire: Fire) -> str | None:
    row = journal.db.row("SELECT task FROM fires WHERE seq = ?", fire.number)
    return row[0] if row else None


def followed_by(journal: Journal, fire: Fire) -> FollowedRun | None:
    stored = journal.db.value("SELECT follows FROM fires WHERE seq = ?", fire.number)
    return decode(stored, FollowedRun) if stored else None


def set_waiting_reason(journal: Journal, flow: str, reason: str) -> None:
    # Reading first saves an idle server from taking the write lock at every poll.
    if _fires(journal, f"WHERE {_QUEUED} AND coalesce(reason, '') != ? LIMIT 1", flow, reason):
        journal.db.change(f"UPDATE fires SET reason = ? WHERE {_QUEUED}", reason, flow)


def dequeue(journal: Journal, fire: Fire, *, refusal: str | None = None) -> None:
    """Mark the fire as started, or as refused for that reason."""
    outcome, run_id = ("refused", None) if refusal else ("started", fire.run)
    sql = "UPDATE fires SET outcome = ?, reason = ?, run_id = ?, task = NULL WHERE seq = ?"
    journal.db.change(sql, outcome, refusal, run_id, fire.number)


def delete_old_fires(journal: Journal, cutoff: float) -> None:
    """The notifications about triggers that started no run go with them."""
    sql = (
        "DELETE FROM fires WHERE at < ? AND outcome != 'queued' "
        f"AND coalesce(run_id, '') NOT IN (SELECT id FROM runs WHERE {UNFINISHED})"
    )
    journal.db.change(sql, cutoff)
    journal.db.change("DELETE FROM notifications WHERE run IS NULL AND at < ?", cutoff)


def _fires(journal: Journal, clauses: str, *values: object) -> list[Fire]:
    sql = f"SELECT seq, flow, kind, at, outcome, reason, run_id FROM fires {clauses}"
    return [Fire(*row) for row in journal.db.rows(sql, *values)]
