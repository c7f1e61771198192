"""One connection to the journal's SQLite file."""

import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from foldrun.diagnostics import UserError
from foldrun.journal.schema import MIGRATIONS

Row = tuple[Any, ...]
PATIENCE_SECONDS = 60
ROWS_A_STATEMENT = 32


class JournalError(UserError):
    """The journal cannot be read or written. No step may carry on after this."""


class Database:
    def __init__(self, file: Path) -> None:
        self.file = file
        with self._explained():
            self._connection = sqlite3.connect(
                file, timeout=PATIENCE_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._connection.execute("PRAGMA synchronous = FULL")
            if self._version() < len(MIGRATIONS):
                self._migrate()

    def rows(self, sql: str, *values: object) -> Iterator[Row]:
        with self._explained():
            yield from self._connection.execute(sql, values)

    def row(self, sql: str, *values: object) -> Row | None:
        found = list(self.rows(sql, *values))
        return found[0] if found else None

    def change(self, sql: str, *values: object) -> int:
        """Run one statement and return how many rows it changed."""
        with self._explained():
            return self._connection.execute(sql, values).rowcount

    def insert(self, sql: str, rows: Sequence[Row]) -> None:
        """`sql` has {} where the rows go.

        Many rows go in one statement, since a thread has to win the interpreter back after each.
        """
        for at in range(0, len(rows), ROWS_A_STATEMENT):
            some = rows[at : at + ROWS_A_STATEMENT]
            marks = f"({', '.join('?' * len(some[0]))})"
            self.change(sql.format(", ".join([marks] * len(some))), *chain.from_iterable(some))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._explained(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    def close(self) -> None:
        self._connection.close()

    def _version(self) -> int:
        version: int = self._connection.execute("PRAGMA user_version").fetchone()[0]
        if version > len(MIGRATIONS):
            raise JournalError(
                f"{self.file} was written by a newer foldrun (format {version}; this one reads up to "
                f"{len(MIGRATIONS)}), and was left untouched",
                "upgrade foldrun",
            )
        return version

    def _migrate(self) -> None:
        self._switch_to_wal()
        with self.transaction():
            # Read again under the lock: another process may have got here first.
            for migration in MIGRATIONS[self._version() :]:
                for statement in migration:
                    self._connection.execute(statement)
            self._connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def _switch_to_wal(self) -> None:
        # SQLite does not wait out its busy timeout for this one statement.
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                self._connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            name = getattr(error, "sqlite_errorname", "")
            if name.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
                hint = "the disk may be full: make room, then resume; what was saved is intact"
            elif name.startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
                hint = "the file is damaged: restore it, or move it away to start a new journal"
            else:
                hint = "check that its folder is writable and that no other program holds the file"
            raise JournalError(f"cannot use the journal {self.file}: {error}", hint) from error
