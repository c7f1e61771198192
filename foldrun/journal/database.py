"""One connection to the journal. Statements are written once, in SQL that SQLite and PostgreSQL share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, TypeVar

from foldrun.diagnostics import UserError
from foldrun.journal.schema import MIGRATIONS

T = TypeVar("T")
Row = tuple[Any, ...]
Statement = tuple[str, Row]
PATIENCE_SECONDS = 60
ROWS_PER_STATEMENT = 32
KEYS_PER_QUERY = 500
HIGHEST = 2**62  # larger than any row number; as a LIMIT it means no limit, in SQLite and PostgreSQL


class JournalError(UserError):
    """The journal cannot be read or written. No step may carry on after this."""


class Database(ABC):
    """A function that returns a `Statement` leaves it to its caller to run it now or queue it."""

    @abstractmethod
    def rows(self, sql: str, *values: object) -> Iterator[Row]: ...

    def row(self, sql: str, *values: object) -> Row | None:
        found = list(self.rows(sql, *values))
        return found[0] if found else None

    def value(self, sql: str, *values: object) -> Any:
        """The first column of the first row, or None if there is no row."""
        row = self.row(sql, *values)
        return row and row[0]

    def rows_with_keys(self, sql: str, first: object, keys: Sequence[str]) -> Iterator[Row]:
        """`sql` has one ? for `first`, then {} for the keys, which may be more than one query can take."""
        for at in range(0, len(keys), KEYS_PER_QUERY):
            some = keys[at : at + KEYS_PER_QUERY]
            yield from self.rows(sql.format(marks(some)), first, *some)

    @abstractmethod
    def change(self, sql: str, *values: object) -> int:
        """Run one statement and return how many rows it changed."""

    def run(self, statement: Statement) -> int:
        return self.change(statement[0], *statement[1])

    def insert(self, sql: str, rows: Sequence[Row]) -> None:
        """`sql` has {} where the rows go.

        Many rows go in one statement, because the thread must take the GIL again after each statement.
        """
        for at in range(0, len(rows), ROWS_PER_STATEMENT):
            some = rows[at : at + ROWS_PER_STATEMENT]
            placeholders = ", ".join([f"({marks(some[0])})"] * len(some))
            self.change(sql.format(placeholders), *chain.from_iterable(some))

    @abstractmethod
    def transaction(self) -> AbstractContextManager[None]:
        """Only one runs at a time in the whole journal. It fails if the connection is lost inside it."""

    @abstractmethod
    def atomically(self, work: Callable[[], T]) -> T:
        """Commit `work` exactly once, though it may be called again after a lost connection.

        Other transactions may run beside it, so its first statement should lock a row that they all need.
        """

    @abstractmethod
    def revision(self) -> object:
        """A value that changes whenever another connection commits."""

    def size(self) -> int:
        """The bytes that the journal takes in the workspace."""
        return 0

    def shrink(self, may_block: Callable[[], bool]) -> bool:
        """Give back the space of deleted rows. False if that would block writers and `may_block` says no."""
        return True

    @abstractmethod
    def close(self) -> None: ...


def marks(values: Sized) -> str:
    return ", ".join("?" * len(values))


def prefix_range(prefix: str) -> tuple[str, str]:
    """The values for `x >= ? AND x < ?`, which unlike LIKE finds a prefix through an index."""
    return prefix, prefix + "\U0010ffff"


def refuse_newer(name: str, version: int) -> None:
    if version > len(MIGRATIONS):
        raise JournalError(
            f"{name} was written by a newer foldrun (format {version}; this one reads up to "
            f"{len(MIGRATIONS)}), and was left untouched",
            "upgrade foldrun",
        )
