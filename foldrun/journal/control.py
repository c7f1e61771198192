"""How processes share a run. One owns it through a file lock, and the others decide its gates or steer it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.journal.database import Database, Statement
from foldrun.journal.events import Decision
from foldrun.journal.keys import StepKey
from foldrun.journal.records import Waiting
from foldrun.journal.stored import decode, encode

# `is_driven` holds the lock for an instant, so a would-be owner waits this long before it gives up.
READER_GRACE_SECONDS = 0.5
LONGEST_MESSAGE_BYTES = 16 * 1024


class AlreadyDriven(UserError):
    pass


@contextmanager
def run_lock(folder: Path, run_id: str, patience: float = READER_GRACE_SECONDS) -> Iterator[None]:
    """The operating system frees the lock however its holder ends."""
    from filelock import FileLock, Timeout

    lock = FileLock(lock_file(folder, run_id), thread_local=False)
    try:
        lock.acquire(timeout=patience, poll_interval=0.005)
    except Timeout:
        hint = f"watch it with `foldrun status {run_id}`"
        raise AlreadyDriven(f"run {run_id} is being driven by another process", hint) from None
    try:
        yield
    finally:
        lock.release()


def is_driven(folder: Path, run_id: str) -> bool:
    try:
        with run_lock(folder, run_id, patience=0):
            return False
    except AlreadyDriven:
        return True


def lock_file(folder: Path, run_id: str) -> Path:
    return folder / "locks" / run_id


def open_gate(run: int, gate: Waiting) -> Statement:
    sql = "INSERT INTO gates (run, id, question) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
    return sql, (run, gate.id, encode(gate))


def withdraw_gates(db: Database, run: int, kept: Collection[str]) -> list[Statement]:
    """Drops the open gates that the run has gone past."""
    sql = "DELETE FROM gates WHERE run = ? AND id = ? AND decision IS NULL"
    return [(sql, (run, gate.id)) for gate in waiting_gates(db, run) if gate.id not in kept]


def find_gate(db: Database, run: int, gate_id: str) -> tuple[Waiting, Decision | None] | None:
    row = db.row("SELECT question, decision FROM gates WHERE run = ? AND id = ?", run, gate_id)
    return (decode(row[0], Waiting), row[1] and decode(row[1], Decision)) if row else None


def waiting_gates(db: Database, run: int) -> list[Waiting]:
    rows = db.rows("SELECT question FROM gates WHERE run = ? AND decision IS NULL ORDER BY seq", run)
    gates = [decode(row[0], Waiting) for row in rows]
    # In the order of the items, not the order in which they happened to reach their gates.
    return sorted(gates, key=lambda gate: [part.item for part in StepKey(gate.step).parts if part.item])


def decide_gate(run: int, gate_id: str, decision: Decision) -> Statement:
    """Changes no row if someone else decided first."""
    sql = "UPDATE gates SET decision = ? WHERE run = ? AND id = ? AND decision IS NULL"
    return sql, (encode(decision), run, gate_id)


class SteeringMessage(Struct, frozen=True, kw_only=True):
    id: str
    slot: str
    author: str
    peer: bool = False  # information from another agent, not an instruction from a caller
    at: float
    text: str


class PostedMessage(Struct):
    seq: int
    message: SteeringMessage
    audience: list[str] | None  # the steps and fan-outs that hear it; None until one has heard it


def post_message(run: int, message: SteeringMessage) -> Statement:
    """Changes no row if the run has completed."""
    sql = (
        "INSERT INTO messages (run, id, message) SELECT n, ?, ? FROM runs "
        "WHERE n = ? AND status != 'completed' ON CONFLICT DO NOTHING"
    )
    return sql, (message.id, encode(message), run)


def set_audience(run: int, message_id: str, audience: list[str]) -> Statement:
    return "UPDATE messages SET audience = ? WHERE run = ? AND id = ?", (encode(audience), run, message_id)


def posted_messages(db: Database, run: int, after: int = 0) -> list[PostedMessage]:
    sql = "SELECT seq, message, audience FROM messages WHERE run = ? AND seq > ? ORDER BY seq"
    return [
        PostedMessage(seq, decode(message, SteeringMessage), audience and decode(audience, list[str]))
        for seq, message, audience in db.rows(sql, run, after)
    ]
