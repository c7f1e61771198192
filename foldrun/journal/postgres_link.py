"""Reaches a PostgreSQL server, and words its failures without the password."""

import os
import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from foldrun.journal.database import PATIENCE_SECONDS, JournalError, Row, refuse_newer
from foldrun.journal.postgres_values import ADAPTERS, numbered

# The URL may set these otherwise. With them, a server that has gone silent counts as lost in about 20 s.
_DEFAULTS = {
    "connect_timeout": 5,
    "application_name": "foldrun",
    "keepalives_idle": 5,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 20_000,
}
# The first keeps a frozen process from holding a lock.
_SESSION = f"""SET idle_in_transaction_session_timeout = '5s';
SET lock_timeout = '{PATIENCE_SECONDS}s';
SET default_transaction_isolation = 'read committed';
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"""
_CHECK_SERVER = "check that PostgreSQL is running there, and that FOLDRUN_JOURNAL is right"


class Undone(JournalError):
    """The connection was lost or the transaction gave way to another, so trying again may work."""


class Link:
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
            # Without values it may be several statements, which cannot be prepared.
            return (
                connection.execute(numbered(sql), values)
                if values
                else connection.execute(sql, prepare=False)
            )
        except psycopg.Error as error:
            raise self._explained(error) from None

    def version(self) -> int:
        # Not to_regclass(), whose cache may not yet show what was made while this waited for a lock.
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
            return Undone(message, _CHECK_SERVER)
        if isinstance(error, psycopg.errors.DeadlockDetected):
            return Undone(message, "try again")
        if isinstance(error, psycopg.errors.DiskFull):
            return JournalError(message, "make room on the server, then resume; what was saved is intact")
        return JournalError(message, "the journal needs a database of its own, which its user may change")


def _parsed(url: str) -> dict[str, Any]:
    malformed = JournalError(
        "FOLDRUN_JOURNAL is not a valid PostgreSQL URL",
        "write postgresql://USER:PASSWORD@HOST:PORT/DATABASE; in a password, @ is %40, / is %2F and % is %25",
    )
    try:
        settings = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        raise malformed from None  # libpq's own message quotes the URL
    # A bare @ or / in a password spills the rest of it into the parts that errors show.
    host, port, database = (str(settings.get(part, "")) for part in ("host", "port", "dbname"))
    if "@" in host + database or not re.fullmatch(r"[\d,]*", port):
        raise malformed
    return settings
