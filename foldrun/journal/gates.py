"""Questions that wait for a person, an event or a time. Any process may decide one, once."""

from collections.abc import Collection

from msgspec.json import decode

from foldrun.journal.database import Database, Row
from foldrun.journal.records import Waiting
from foldrun.journal.stored import Decision, encode


def opening(run: int, gate: Waiting, basis: str) -> tuple[str, Row]:
    sql = "INSERT INTO gates (run, id, basis, question) VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
    return sql, (run, gate.id, basis, encode(gate))


def withdrawing(db: Database, run: int, kept: Collection[str]) -> list[tuple[str, Row]]:
    """Drops the open gates that the run has gone past."""
    sql = "DELETE FROM gates WHERE run = ? AND id = ? AND decision IS NULL"
    return [(sql, (run, gate.id)) for gate in waiting(db, run) if gate.id not in kept]


def look_up(db: Database, run: int, gate_id: str) -> tuple[Waiting, Decision | None] | None:
    row = db.row("SELECT question, decision FROM gates WHERE run = ? AND id = ?", run, gate_id)
    return (decode(row[0], type=Waiting), row[1] and decode(row[1], type=Decision)) if row else None


def waiting(db: Database, run: int) -> list[Waiting]:
    rows = db.rows("SELECT question FROM gates WHERE run = ? AND decision IS NULL ORDER BY seq", run)
    return [decode(row[0], type=Waiting) for row in rows]


def deciding(run: int, gate_id: str, decision: Decision) -> tuple[str, Row]:
    """Changes no row if someone else decided first."""
    sql = "UPDATE gates SET decision = ? WHERE run = ? AND id = ? AND decision IS NULL"
    return sql, (encode(decision), run, gate_id)


def passed_on(db: Database, run: int, basis: str) -> Decision | None:
    """How a gate that showed the same thing was passed in that run."""
    sql = "SELECT decision FROM gates WHERE run = ? AND basis = ? AND decision IS NOT NULL ORDER BY seq DESC"
    row = db.row(sql, run, basis)
    decision = decode(row[0], type=Decision) if row else None
    return decision if decision and decision.passes else None
