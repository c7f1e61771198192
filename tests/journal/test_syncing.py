"""Killing a process cannot show that a commit reaches the disk, so the database itself is asked."""

import sqlite3

import pytest

import foldrun
from foldrun.journal.store import Journal
from support.postgres import ask
from support.project import KEY

FULL = 2
# A trigger runs on the connection that writes, inside its transaction.
WATCH_POSTGRES = """
    CREATE TABLE sync_settings (setting TEXT);
    CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO sync_settings VALUES (current_setting('synchronous_commit'));
        RETURN NULL;
    END $$;
    CREATE CONSTRAINT TRIGGER see AFTER INSERT ON events INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION see()
"""


def test_a_run_commits_to_sqlite_with_a_full_sync(project, sqlite_only, monkeypatch):
    seen = set()

    class Watched(sqlite3.Connection):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            super().execute("PRAGMA synchronous = OFF")  # the default depends on how SQLite was built

        def execute(self, sql, *values):
            if "INTO events" in sql:
                seen.add(super().execute("PRAGMA synchronous").fetchone()[0])
            return super().execute(sql, *values)

    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda *args, **more: connect(*args, **more, factory=Watched))
    monkeypatch.setenv("TEST_KEY", KEY)
    project.flow("1. [[writer]]\n")
    assert foldrun.run("main", root=project.root).status == "completed"
    assert seen
    assert min(seen) >= FULL


def test_a_run_commits_to_postgres_synchronously_whatever_the_default(project, journal_url):
    if not journal_url:
        pytest.skip("starts PostgreSQL; set FOLDRUN_TEST_POSTGRES=1")
    Journal(project.root).close()
    ask(journal_url, f"ALTER DATABASE {journal_url.rpartition('/')[2]} SET synchronous_commit = off")
    ask(journal_url, WATCH_POSTGRES)
    assert ask(journal_url, "SHOW synchronous_commit") == [("off",)]
    project.run("1. [[writer]]\n")
    assert ask(journal_url, "SELECT DISTINCT setting FROM sync_settings") == [("on",)]
