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
    tries: int = 0  # how many attempts to send have left some channel unreached
    # The destinations that the last try did not reach, as a channel's label and the index of its URL.
    untold: tuple[tuple[str, int], ...] = ()


class Pending(Struct, frozen=True):
    number: int
    serial: int
    at: float  # when it fell due
    notification: Notification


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


def pending(journal: Journal, since: float, now: float) -> list[Pending]:
    """Oldest first. One that a later message on its subject has overtaken is left out."""
    sql = (
        "SELECT seq, serial, at, notification FROM notifications AS due "
        "WHERE claimed = 0 AND at BETWEEN ? AND ? "
        "AND NOT EXISTS (SELECT 1 FROM notifications WHERE subject = due.subject AND seq > due.seq) "
        "ORDER BY at"
    )
    rows = journal.db.rows(sql, since, now)
    return [Pending(seq, serial, at, decode(text, Notification)) for seq, serial, at, text in rows]


def claim(journal: Journal, due: Pending) -> bool:
    """True for one caller only, even if another has tried it and put it back meanwhile."""
    sql = "UPDATE notifications SET claimed = 1 WHERE seq = ? AND claimed = 0 AND at = ?"
    return bool(journal.db.change(sql, due.number, due.at))


def put_back(journal: Journal, number: int, notification: Notification, due_at: float) -> None:
    sql = "UPDATE notifications SET claimed = 0, at = ?, notification = ? WHERE seq = ?"
    journal.db.change(sql, due_at, encode(notification), number)


def gate_serials(journal: Journal, run: int) -> dict[str, int]:
    """By id. A gate that opens later has a higher serial."""
    sql = "SELECT id, seq FROM gates WHERE run = ? AND decision IS NULL"
    return dict(journal.db.rows(sql, run))


def last_run(journal: Journal, flow: str) -> tuple[int, str]:
    """The number and id of the flow's newest run, or 0 and no id."""
    sql = "SELECT n, id FROM runs WHERE listed = 1 AND flow = ? ORDER BY n DESC LIMIT 1"
    number, run_id = journal.db.row(sql, flow) or (0, "")
    return number, run_id


def add_note(journal: Journal, run_id: str, note: str) -> None:
    """Add to the notes of a run that has come to rest, unless it comes to rest again meanwhile."""
    stored = journal.db.value("SELECT ending FROM runs WHERE id = ?", run_id)
    if stored and note not in (ending := decode(stored, Ending)).notes:
        ending.notes.append(note)
        sql = "UPDATE runs SET ending = ? WHERE id = ? AND ending = ?"
        journal.db.change(sql, encode(ending), run_id, stored)
