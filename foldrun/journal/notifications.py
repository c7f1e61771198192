"""The outbox of notifications. A row is written with its event, and claimed by the process that sends it."""

from msgspec import Struct

from foldrun.journal.database import Statement
from foldrun.journal.store import Journal
from foldrun.journal.stored import Ending, decode, encode


class Notification(Struct, frozen=True, kw_only=True):
    flow: str
    run: str = ""  # empty if no run was started
    event: str  # failed, stalled, waiting or completed
    lines: list[str] = []
    command: str  # what to type to learn more
    to: tuple[str, ...]  # as the files have them, with ${NAME} unexpanded


def add(notification: Notification, subject: str, serial: int, now: float, since: float = 0) -> Statement:
    """Changes no row if `subject` has had one with as high a `serial`, since that time."""
    sql = (
        "INSERT INTO notifications (run, subject, serial, at, claimed, notification) "
        "SELECT (SELECT n FROM runs WHERE id = ?), ?, ?, ?, ?, ? "
        "WHERE NOT EXISTS (SELECT 1 FROM notifications WHERE subject = ? AND serial >= ? AND at >= ?)"
    )
    row = (notification.run, subject, serial, now, int(not notification.to), encode(notification))
    return sql, (*row, subject, serial, since)


def forget(journal: Journal, subject: str) -> None:
    journal.db.change("DELETE FROM notifications WHERE subject = ?", subject)


def unclaimed(journal: Journal, since: float) -> list[tuple[int, float, Notification]]:
    """Each one's number and time, oldest first."""
    sql = "SELECT seq, at, notification FROM notifications WHERE claimed = 0 AND at >= ? ORDER BY at"
    return [(seq, at, decode(text, Notification)) for seq, at, text in journal.db.rows(sql, since)]


def claim(journal: Journal, number: int) -> bool:
    """True for one caller only."""
    sql = "UPDATE notifications SET claimed = 1 WHERE seq = ? AND claimed = 0"
    return bool(journal.db.change(sql, number))


def gate_serials(journal: Journal, run: int) -> dict[str, int]:
    """By id. A gate that opens later has a higher serial."""
    sql = "SELECT id, seq FROM gates WHERE run = ? AND decision IS NULL"
    return dict(journal.db.rows(sql, run))


def last_started_fire(journal: Journal, flow: str) -> int:
    return journal.db.value("SELECT max(seq) FROM fires WHERE flow = ? AND outcome = 'started'", flow) or 0


def add_note(journal: Journal, run_id: str, note: str) -> None:
    """Add to the notes of a run that has come to rest, unless it comes to rest again meanwhile."""
    stored = journal.db.value("SELECT ending FROM runs WHERE id = ?", run_id)
    if stored and note not in (ending := decode(stored, Ending)).notes:
        ending.notes.append(note)
        sql = "UPDATE runs SET ending = ? WHERE id = ? AND ending = ?"
        journal.db.change(sql, encode(ending), run_id, stored)
