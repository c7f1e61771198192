"""Queries across runs: those unfinished, their open gates, what has changed in them, and pruning.

The lists leave out the runs of evals, which are found only by id.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable

from msgspec import Struct

from foldrun.journal import control
from foldrun.journal.batches import HAS_BATCHES
from foldrun.journal.control import is_driven
from foldrun.journal.records import RunStatus, Waiting
from foldrun.journal.schema import TABLES_OF_A_LINEAGE, TABLES_OF_A_RUN
from foldrun.journal.seen import LASTING
from foldrun.journal.store import UNFINISHED, Journal
from foldrun.journal.stored import decode


class OpenGate(Struct):
    run: str
    flow: str
    gate: Waiting


class UnfinishedRun(Struct, frozen=True):
    number: int
    id: str
    status: RunStatus
    fence: int
    decided_gates: int
    is_test: bool
    is_asked_to_stop: bool


def exists(journal: Journal, run_id: str) -> bool:
    return journal.db.row("SELECT 1 FROM runs WHERE id = ?", run_id) is not None


def unfinished_runs(journal: Journal, flow: str | None = None) -> list[UnfinishedRun]:
    decided = "SELECT count(*) FROM gates WHERE run = n AND decision IS NOT NULL"
    sql = f"SELECT n, id, status, fence, ({decided}), test, stop FROM runs WHERE {UNFINISHED} AND listed = 1"
    rows = journal.db.rows(sql) if flow is None else journal.db.rows(f"{sql} AND flow = ?", flow)
    return [
        UnfinishedRun(number, run_id, status, fence, decided_gates, bool(test), bool(stop))
        for number, run_id, status, fence, decided_gates, test, stop in rows
    ]


def open_gates(journal: Journal, *, newest_run_first: bool = False) -> list[OpenGate]:
    rows = journal.db.rows(
        "SELECT runs.id, flow, question FROM gates JOIN runs ON n = run "
        f"WHERE decision IS NULL AND listed = 1 AND {UNFINISHED} "
        f"ORDER BY n {'DESC' if newest_run_first else 'ASC'}, seq"
    )
    return [OpenGate(run_id, flow, decode(question, Waiting)) for run_id, flow, question in rows]


def gate_deadlines(journal: Journal, run: int) -> list[float | None]:
    """One for each open gate of the run; None where the gate has no deadline."""
    return [gate.due_at for gate in control.waiting_gates(journal.db, run)]


def has_unread_decision(journal: Journal, run: int) -> bool:
    """Whether a gate is decided but its step has not yet recorded the decision as an event."""
    rows = journal.db.rows("SELECT question FROM gates WHERE run = ? AND decision IS NOT NULL", run)
    decided = Counter(decode(question, Waiting).step for (question,) in rows)
    read = "SELECT count(*) FROM events WHERE run = ? AND step = ? AND kind = 'gate'"
    return any(journal.db.value(read, run, step) < count for step, count in decided.items())


# The count of tokens is included so that revoking one wakes the streams that use it.
_FINGERPRINTS = """SELECT n, status, fence,
    (SELECT max(seq) FROM events WHERE run = n),
    (SELECT count(*) || ' ' || count(*) FILTER (WHERE status = 'running')
        || ' ' || count(*) FILTER (WHERE status = 'waiting')
        || ' ' || count(*) FILTER (WHERE status = 'completed') FROM steps WHERE run = n),
    (SELECT count(*) || ' ' || count(decision) FROM gates WHERE run = n),
    (SELECT count(*) || ' ' || count(audience) FROM messages WHERE run = n),
    (SELECT count(*) FROM tokens)
FROM runs WHERE n IN ({})"""


def fingerprints(journal: Journal, runs: Collection[int]) -> dict[int, Hashable]:
    """For each run, a value that changes when the run does."""
    sql = _FINGERPRINTS.format(", ".join(f"{run:d}" for run in runs))
    return {row[0]: row for row in journal.db.rows(sql)}


def last_event_seq(journal: Journal, run: int) -> int:
    return journal.db.value("SELECT max(seq) FROM events WHERE run = ?", run) or 0


def step_statuses(journal: Journal, run: int) -> dict[str, str]:
    """Each step's status by its key, in the flow's order."""
    return dict(journal.db.rows("SELECT key, status FROM steps WHERE run = ? ORDER BY position", run))


# A killed run has no end time, so the time of its last event is used instead.
_LAST_ACTIVE = "coalesce(ended_at, (SELECT max(at) FROM events WHERE run = runs.n), started_at)"
_PRUNABLE = f"""SELECT n, id, status = 'parked' OR (status IN ('running', 'interrupted')
    AND ({HAS_BATCHES} OR EXISTS (SELECT 1 FROM gates WHERE run = runs.n AND decision IS NULL)))
FROM runs"""


class PrunableRun(Struct, frozen=True):
    number: int
    id: str
    is_parked: bool  # also true of a run that was cut off while it had an open gate or batch


def old_runs(journal: Journal, cutoff: float) -> list[PrunableRun]:
    return _prunable(journal, f"{_LAST_ACTIVE} < ?", cutoff)


def run_if_old(journal: Journal, run_id: str, cutoff: float) -> PrunableRun | None:
    return next(iter(_prunable(journal, f"id = ? AND {_LAST_ACTIVE} < ?", run_id, cutoff)), None)


def last_listed_at(journal: Journal, run_id: str) -> float | None:
    """When the run last listed a fan-out's items."""
    sql = "SELECT max(at) FROM events WHERE run = ? AND kind = 'items'"
    at: float | None = journal.db.value(sql, journal.number(run_id))
    return at


def unfinished_reruns(journal: Journal) -> list[PrunableRun]:
    return _prunable(journal, "lineage != id AND status != 'completed'")


def delete_runs(journal: Journal, numbers: Iterable[int]) -> None:
    with journal.db.transaction():
        for number in numbers:
            for table in TABLES_OF_A_RUN:
                journal.db.change(f"DELETE FROM {table} WHERE run = ?", number)
            journal.db.change("DELETE FROM runs WHERE n = ?", number)


def delete_unused_lineages(journal: Journal) -> None:
    """Delete the rows that a run shares with its reruns, once none of them is left."""
    for table in TABLES_OF_A_LINEAGE:
        unused = "lineage NOT IN (SELECT lineage FROM runs) AND lineage NOT LIKE ?"
        journal.db.change(f"DELETE FROM {table} WHERE {unused}", f"{LASTING}%")


def delete_unused_files(journal: Journal) -> None:
    journal.db.change("DELETE FROM files WHERE digest NOT IN (SELECT digest FROM file_uses)")


def shrink(journal: Journal) -> bool:
    """Free the space of deleted rows. False if that is put off, because it would block a live run."""
    running = _prunable(journal, "status = 'running'")
    return journal.db.shrink(lambda: not any(is_driven(journal.folder, run.id) for run in running))


def _prunable(journal: Journal, condition: str, *values: object) -> list[PrunableRun]:
    rows = journal.db.rows(f"{_PRUNABLE} WHERE {condition}", *values)
    return [PrunableRun(number, run_id, bool(is_parked)) for number, run_id, is_parked in rows]
