"""What a cluster's processes share: the volume's name, units of work and budgets. PostgreSQL only."""

from collections.abc import Callable

from foldrun.journal.database import Database, Statement

_UNIT = "run = ? AND id = ?"
_BUDGET = "run = ? AND name = ?"


def volume(db: Database, first: Callable[[], tuple[str, str]]) -> tuple[str, str]:
    """The volume's name and the workspace's path. The first process to ask supplies them."""
    with db.transaction():
        if (known := db.row("SELECT id, root FROM volume")) is None:
            db.change("INSERT INTO volume VALUES (1, ?, ?)", *(known := first()))
    return str(known[0]), str(known[1])


def is_live(db: Database, run_id: str, fence: int) -> bool:
    return bool(db.row("SELECT 1 FROM runs WHERE id = ? AND fence = ? AND status = 'running'", run_id, fence))


def any_unit_claimed(db: Database, run: int) -> bool:
    return bool(db.row("SELECT 1 FROM units WHERE run = ? AND fence > 0 LIMIT 1", run))


class UnitRow:
    """`attempt` is Temporal's count of tries. A later attempt locks out the worker of an earlier one."""

    def __init__(self, db: Database, run: int, unit: str, attempt: int = 0) -> None:
        self._db, self._key, self._held = db, (run, unit), (run, unit, attempt)

    def insert(self, work: str) -> Statement:
        return "INSERT INTO units (run, id, work) VALUES (?, ?, ?)", (*self._key, work)

    def delete(self) -> Statement:
        return f"DELETE FROM units WHERE {_UNIT}", self._key

    def result(self) -> str | None:
        row = self._db.row(f"SELECT result FROM units WHERE {_UNIT}", *self._key)
        return str(row[0]) if row and row[0] else None

    def claim(self) -> str | None:
        """Take the unit and return its work. None if it is done, or a later attempt holds it."""
        run, unit, attempt = self._held
        self._db.change(f"UPDATE units SET fence = ? WHERE {_UNIT} AND fence < ?", attempt, *self._held)
        sql = f"SELECT work FROM units WHERE {_UNIT} AND fence = ? AND result IS NULL"
        if (row := self._db.row(sql, *self._held)) and attempt > 1:
            # An earlier attempt's worker was lost, so release the budget that it had reserved.
            self._db.change("DELETE FROM holds WHERE run = ? AND unit LIKE ?", run, f"{unit}.%")
        return str(row[0]) if row else None

    def is_wanted(self, run_fence: int) -> bool:
        """Whether this attempt still holds the unit, and the run has not ended or changed owner."""
        sql = (
            "SELECT 1 FROM units JOIN runs ON runs.n = units.run WHERE units.run = ? AND units.id = ? "
            "AND units.fence = ? AND runs.fence = ? AND runs.status = 'running'"
        )
        return bool(self._db.row(sql, *self._held, run_fence))

    def guard(self) -> Statement:
        """Changes no row once another worker has the unit."""
        return f"UPDATE units SET fence = fence WHERE {_UNIT} AND fence = ?", self._held

    def finish(self, result: str) -> Statement:
        return f"UPDATE units SET result = ? WHERE {_UNIT} AND fence = ?", (result, *self._held)


class BudgetRow:
    """A budget that several workers spend from. Reservations are made in the name of `holder`."""

    def __init__(self, db: Database, run: int, name: str, holder: str = "") -> None:
        self._db, self._key, self._holder = db, (run, name), holder

    def insert(self, spent: float) -> Statement:
        return "INSERT INTO budgets (run, name, spent) VALUES (?, ?, ?)", (*self._key, spent)

    def reserve(self, dollars: float, has_room: Callable[[float, int, float], bool]) -> bool:
        """`has_room` is given what is spent, the calls in flight and what is reserved for them."""

        def work() -> bool:
            spent = self._db.value(f"SELECT spent FROM budgets WHERE {_BUDGET} FOR UPDATE", *self._key)
            sql = f"SELECT coalesce(sum(calls), 0), coalesce(sum(dollars), 0) FROM holds WHERE {_BUDGET}"
            [(calls, reserved)] = self._db.rows(sql, *self._key)
            if fits := has_room(spent, calls, reserved):
                self._db.change(
                    "INSERT INTO holds VALUES (?, ?, ?, 1, ?) ON CONFLICT (run, name, unit) "
                    "DO UPDATE SET calls = holds.calls + 1, dollars = holds.dollars + excluded.dollars",
                    *(*self._key, self._holder, dollars),
                )
            return fits

        return self._db.atomically(work)

    def settle(self, cost: float, reserved: float | None) -> float:
        """Add the cost, give back what its call had reserved, and return all that is spent."""
        hold, own = f"{_BUDGET} AND unit = ?", (*self._key, self._holder)

        def work() -> float:
            sql = f"UPDATE budgets SET spent = spent + ? WHERE {_BUDGET} RETURNING spent"
            spent = float(self._db.value(sql, cost, *self._key))
            if reserved is not None:
                sql = f"UPDATE holds SET calls = calls - 1, dollars = dollars - ? WHERE {hold}"
                self._db.change(sql, reserved, *own)
                self._db.change(f"DELETE FROM holds WHERE {hold} AND calls = 0", *own)
            return spent

        return self._db.atomically(work)
