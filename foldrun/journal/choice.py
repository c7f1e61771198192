"""Which database holds the journal: the workspace's SQLite file, or the PostgreSQL in FOLDRUN_JOURNAL."""

import os
from importlib.util import find_spec
from pathlib import Path

from foldrun.diagnostics import missing_extra
from foldrun.journal.database import Database, JournalError
from foldrun.journal.sqlite import Sqlite

VARIABLE = "FOLDRUN_JOURNAL"


def postgres_url() -> str | None:
    """It may hold a password, so it is never shown."""
    if not (url := os.environ.get(VARIABLE, "").strip()):
        return None
    if not url.startswith(("postgresql://", "postgres://")):
        raise JournalError(
            f"{VARIABLE} is not a PostgreSQL URL",
            "set it to postgresql://USER:PASSWORD@HOST:PORT/DATABASE, or unset it to use .foldrun/journal.db",
        )
    if find_spec("psycopg") is None:
        raise missing_extra("cluster", VARIABLE)
    return url


def connect(folder: Path, url: str | None) -> Database:
    if url is None:
        return Sqlite(folder / "journal.db")
    from foldrun.journal.postgres import Postgres

    return Postgres(url)
