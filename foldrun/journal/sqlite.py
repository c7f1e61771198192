"""One connection to the journal's SQLite file."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path

from foldrun.journal.database import PATIENCE_SECONDS, Database, JournalError, Row, T, refuse_newer
from foldrun.journal.run_labels import label_earlier_runs
from foldrun.journal.schema import LABEL_EARLIER_RUNS, MIGRATIONS, MOVE_OUTWARD_CALLS


class Sqlite(Database):
    def __init__(self, file: Path, *, read_only: bool = False, only_writes: bool = False) -> None:
        self.file = file
        with self._explained():
            self._connection = sqlite3.connect(
                f"{file.absolute().as_uri()}?mode=ro" if read_only else file,
                timeout=PATIENCE_SECONDS,
                isolation_level=None,
                check_same_thread=False,
                uri=read_only,
            )
            self._connection.execute("PRAGMA synchronous = FULL")
            if only_writes:
                # An insert of many rows keeps an undo log, which would go to a temporary file. A reader does
                # not set this, since its large sorts must not be held in memory.
                self._connection.execute("PRAGMA temp_store = MEMORY")
            if self._version() < len(MIGRATIONS) and not read_only:
                self._migrate()

    def rows(self, sql: str, *values: object) -> Iterator[Row]:
        try:
            # `yield from` is avoided: when the generator is discarded it would close the cursor, which fails
            # if the connection has been closed already.
            for row in self._connection.execute(sql, values):  # noqa: UP028
                yield row
        except sqlite3.DatabaseError:
            # Entered only after an error, since the context manager takes longer than most queries.
            with self._explained():
                raise

    def change(self, sql: str, *values: object) -> int:
        with self._explained():
            return self._connection.execute(sql, values).rowcount

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._explained(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    def atomically(self, work: Callable[[], T]) -> T:
        with self.transaction():
            return work()

    def revision(self) -> object:
        return self.row("PRAGMA data_version")

    def size(self) -> int:
        return int(self.value("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"))

    def shrink(self, may_block: Callable[[], bool]) -> bool:
        if self.value("PRAGMA freelist_count"):
            if not may_block():
                return False
            self.change("VACUUM")
            self.row("PRAGMA wal_checkpoint(TRUNCATE)")
        return True

    def close(self) -> None:
        self._connection.close()

    def _version(self) -> int:
        version: int = self._connection.execute("PRAGMA user_version").fetchone()[0]
        refuse_newer(str(self.file), version)
        return version

    def _migrate(self) -> None:
        self._switch_to_wal()
        with self.transaction():
            # Read again under the lock: another process may have got here first.
            version = self._version()
            for statement in chain.from_iterable(MIGRATIONS[version:]):
                if statement == LABEL_EARLIER_RUNS:
                    label_earlier_runs(self)
                elif statement != MOVE_OUTWARD_CALLS:
                    self._connection.execute(statement)
                elif version:  # a new journal has no calls to move, so it skips the import
                    from foldrun.journal.format_1 import move_outward_calls

                    move_outward_calls(self)
            self._connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def _switch_to_wal(self) -> None:
        # SQLite ignores its busy timeout when switching to WAL, so the statement is retried here.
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


def count_runs(file: Path) -> int:
    """Opens the file read-only, because `Sqlite` would create or migrate it."""
    if not file.exists():
        return 0
    try:
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as db:
            if (version := db.execute("PRAGMA user_version").fetchone()[0]) > len(MIGRATIONS):
                raise JournalError("it was written by a newer foldrun", "upgrade foldrun")
            return db.execute("SELECT count(*) FROM runs").fetchone()[0] if version else 0
    except sqlite3.DatabaseError as error:
        raise JournalError(f"it cannot be read: {error}") from error
