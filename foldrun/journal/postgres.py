"""A connection to a journal in PostgreSQL. It outlasts a restart of the server, and hides the password."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from foldrun.journal.database import PATIENCE_SECONDS, Database, JournalError, Row, T, refuse_newer
from foldrun.journal.format_1 import move_outward_calls
from foldrun.journal.postgres_dialect import ADAPTERS, migration_statements, numbered_placeholders
from foldrun.journal.run_labels import label_earlier_runs
from foldrun.journal.schema import LABEL_EARLIER_RUNS, MIGRATIONS, MOVE_OUTWARD_CALLS

# The URL may override these. With them, a server that has gone silent counts as lost in about 20 s.
_DEFAULTS = {
    "connect_timeout": 5,
    "application_name": "foldrun",
    "keepalives_idle": 5,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 20_000,
}
# The idle timeout keeps a frozen process from holding a lock.
_SESSION = f"""SET idle_in_transaction_session_timeout = '5s';
SET lock_timeout = '{PATIENCE_SECONDS}s';
SET default_transaction_isolation = 'read committed';
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"""
_CHECK_SERVER = "check that PostgreSQL is running there, and that FOLDRUN_JOURNAL is right"

LONGEST_PAUSE_SECONDS = 0.5

_LOCK = f"SELECT pg_advisory_xact_lock({int.from_bytes(b'foldrun')})"
# Makes a transaction safe to retry when its COMMIT got no answer. The insert waits for the earlier try to
# end, and changes no row if that try committed. pg_xact_status() cannot be used instead, since after a server
# crash a lost transaction's id can be given to another.
_BEGIN = (
    "BEGIN; INSERT INTO commits VALUES ('{}', {}, now()) ON CONFLICT (writer) "
    "DO UPDATE SET n = excluded.n, at = excluded.at WHERE commits.n < excluded.n"
)
_FORGET = (
    "SET synchronous_commit = off; DELETE FROM commits WHERE writer IN (SELECT writer FROM commits "
    "WHERE writer = '{}' OR at < now() - interval '7 days' FOR UPDATE SKIP LOCKED)"
)
_reached_urls: set[str] = set()  # these have worked once, so a failure is an outage and not a typo


class TransientError(JournalError):
    """The connection was lost or the transaction gave way to another, so a retry may work."""


class PostgresSession:
    """Connects when first used, and again after a loss. It retries nothing."""

    def __init__(self, url: str) -> None:
        self._settings: dict[str, Any] = _DEFAULTS | _parsed(url) | {"client_encoding": "UTF8"}
        host = self._settings.get("host") or os.environ.get("PGHOST", "localhost")
        port = self._settings.get("port") or os.environ.get("PGPORT", "5432")
        self.name = f"PostgreSQL at {host}:{port}"
        self._connection: psycopg.Connection[Row] | None = None

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    def execute(self, sql: str, values: Row = ()) -> psycopg.Cursor[Row]:
        try:
            connection = self._connection or self._connect()
            if values:
                return connection.execute(numbered_placeholders(sql), values)
            return connection.execute(sql, prepare=False)  # several statements cannot be prepared
        except psycopg.Error as error:
            raise self._explained(error) from None

    def version(self) -> int:
        # to_regclass() is avoided: its cache may miss a table created while this session waited for a lock.
        sql = "SELECT 1 FROM pg_tables WHERE tablename = 'journal_format' AND schemaname = current_schema()"
        if self.execute(sql).fetchone() is None:
            return 0
        [(version,)] = self.execute("SELECT version FROM journal_format")
        refuse_newer(f"the journal in {self.name}", version)
        return int(version)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _connect(self) -> psycopg.Connection[Row]:
        self._connection = connection = psycopg.connect(
            autocommit=True, context=ADAPTERS, cursor_factory=psycopg.RawCursor, **self._settings
        )
        if (encoding := connection.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            self.close()
            raise JournalError(
                f"the database in {self.name} is encoded as {encoding}, which cannot hold every text",
                "create one with `createdb --encoding UTF8 --template template0`",
            )
        connection.execute(_SESSION)
        return connection

    def _explained(self, error: psycopg.Error) -> JournalError:
        reason = error.diag.message_primary or str(error).partition("\n")[0].rpartition("failed: ")[2]
        message = f"cannot use the journal in {self.name}: {' '.join(reason.split())}"
        if not self._connection or self._connection.closed or error.diag.severity_nonlocalized == "FATAL":
            self.close()
            return TransientError(message, _CHECK_SERVER)
        if isinstance(error, psycopg.errors.DeadlockDetected):
            return TransientError(message, "try again")
        if isinstance(error, psycopg.errors.DiskFull):
            return JournalError(message, "make room on the server, then resume; what was saved is intact")
        return JournalError(message, "the journal needs a database of its own, which its user may change")


class Postgres(Database):
    def __init__(self, url: str) -> None:
        self._session = PostgresSession(url)
        self._mutex = threading.RLock()
        self._writer, self._transactions = os.urandom(16).hex(), 0
        self._in_transaction = False
        try:
            if url not in _reached_urls:
                self._session.version()
                _reached_urls.add(url)
            self._retry(self._migrate)
        except BaseException:
            self._session.close()
            raise

    def rows(self, sql: str, *values: object) -> Iterator[Row]:
        def fetch() -> list[Row]:
            return self._execute(sql, values).fetchall()

        with self._mutex:
            if self._in_transaction:
                return iter(fetch())
            reads = sql.lstrip().startswith("SELECT")
            return iter(self._retry(fetch) if reads else self._commit_once(fetch, exclusive=True))

    def change(self, sql: str, *values: object) -> int:
        return self._commit_once(lambda: self._execute(sql, values).rowcount, exclusive=True)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._mutex:
            self._transactions += 1
            self._retry(lambda: self._begin(exclusive=True))
            with self._rollback_on_failure():
                yield
            try:
                self._commit()
            except TransientError:
                is_new = self._retry(lambda: self._begin(exclusive=False))
                self._roll_back()
                if is_new:
                    raise

    def atomically(self, work: Callable[[], T]) -> T:
        return self._commit_once(work, exclusive=False)

    def revision(self) -> object:
        return self.row("SELECT CAST(pg_current_snapshot() AS text)")

    def close(self) -> None:
        with self._mutex:
            if self._transactions and self._session.is_open:
                with suppress(JournalError):
                    self._session.execute(_FORGET.format(self._writer))
            self._session.close()

    def _execute(self, sql: str, values: Row) -> psycopg.Cursor[Row]:
        if self._in_transaction:
            self._require_connection()
        return self._session.execute(sql, values)

    def _require_connection(self) -> None:
        """Keeps a caller that caught a lost connection from going on outside its transaction."""
        if not self._session.is_open:
            raise TransientError(f"the connection to {self._session.name} was lost")

    def _commit_once(self, work: Callable[[], T], *, exclusive: bool) -> T:
        results: list[T] = []

        def attempt() -> T:
            if self._begin(exclusive=exclusive):
                with self._rollback_on_failure():
                    results.append(work())
                self._commit()
            else:
                self._roll_back()
            return results[-1]

        with self._mutex:
            if self._in_transaction:
                return work()
            self._transactions += 1
            return self._retry(attempt)

    def _begin(self, *, exclusive: bool) -> bool:
        """False if this transaction has been committed already."""
        sql = _BEGIN.format(self._writer, self._transactions)
        with self._rollback_on_failure():
            cursor = self._session.execute(f"{sql}; {_LOCK}" if exclusive else sql)
        cursor.nextset()
        return cursor.rowcount == 1

    def _commit(self) -> None:
        self._require_connection()
        if self._session.execute("COMMIT").statusmessage != "COMMIT":
            raise JournalError(f"{self._session.name} did not commit, since an earlier statement had failed")

    def _roll_back(self) -> None:
        if self._session.is_open:
            try:
                self._session.execute("ROLLBACK")
            except JournalError:
                self._session.close()

    @contextmanager
    def _rollback_on_failure(self) -> Iterator[None]:
        self._in_transaction = True
        try:
            yield
        except BaseException:
            self._roll_back()
            raise
        finally:
            self._in_transaction = False

    def _retry(self, attempt: Callable[[], T]) -> T:
        deadline, pause = None, 0.01
        while True:
            try:
                return attempt()
            except TransientError:
                deadline = deadline or time.monotonic() + PATIENCE_SECONDS
                if time.monotonic() > deadline:
                    raise
            time.sleep(pause)
            pause = min(pause * 2, LONGEST_PAUSE_SECONDS)

    def _migrate(self) -> None:
        if self._session.version() == len(MIGRATIONS):
            return
        with self._rollback_on_failure():
            # Converting many outward calls in Python can exceed the session's usual idle timeout.
            self._session.execute(f"BEGIN; {_LOCK}; SET LOCAL idle_in_transaction_session_timeout = '5min'")
            # Read again under the lock: another process may have got here first.
            for statement in migration_statements(self._session.version()):
                if statement == MOVE_OUTWARD_CALLS:
                    move_outward_calls(self)
                elif statement == LABEL_EARLIER_RUNS:
                    label_earlier_runs(self)
                else:
                    self._session.execute(statement)
        self._commit()


def count_runs(url: str) -> tuple[str, int]:
    """The server's name and its number of runs. Unlike `Postgres`, this creates and migrates nothing."""
    with closing(PostgresSession(url)) as session:
        [(runs,)] = session.execute("SELECT count(*) FROM runs") if session.version() else [(0,)]
        return session.name, runs


def _parsed(url: str) -> dict[str, Any]:
    malformed = JournalError(
        "FOLDRUN_JOURNAL is not a valid PostgreSQL URL",
        "write postgresql://USER:PASSWORD@HOST:PORT/DATABASE; in a password, @ is %40, / is %2F and % is %25",
    )
    try:
        settings = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        raise malformed from None  # libpq's own message quotes the URL
    # An unescaped @ or / in a password makes the rest of it parse as the host, port or database name. Such a
    # URL is refused, since error messages show those parts.
    host, port, database = (str(settings.get(part, "")) for part in ("host", "port", "dbname"))
    if "@" in host + database or not re.fullmatch(r"[\d,]*", port):
        raise malformed
    return settings
