"""A journal of any earlier format becomes one of today's, and the runs of format 2 go on."""

import sqlite3
import subprocess
from contextlib import closing

import pytest
from upgrade.stores import restore, sent, stored

from foldrun.journal.schema import MIGRATIONS, TABLES_OF_A_LINEAGE, TABLES_OF_A_RUN
from foldrun.journal.store import Journal
from foldrun.runs.listing import RunListing
from support.postgres import programs


def schema_once_opened(root):
    """The statements that would make every table, index and trigger, and the format's number."""
    with closing(Journal(root)) as journal:
        if not journal.url:
            objects = journal.db.rows("SELECT type, name, sql FROM sqlite_master ORDER BY type, name")
            return list(objects), journal.db.value("PRAGMA user_version")
        argv = [programs() / "pg_dump", "--schema-only", journal.url]
        lines = subprocess.check_output(argv, text=True).splitlines()
        # psql's own commands hold a random key.
        statements = [line for line in lines if line and not line.startswith(("--", "\\"))]
        return statements, journal.db.value("SELECT version FROM journal_format")


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS)))
def test_an_earlier_format_gets_the_schema_of_a_new_journal(project, request, monkeypatch, version):
    restore(project, version)
    upgraded = schema_once_opened(project.root)
    if "FOLDRUN_JOURNAL" in project.env:
        monkeypatch.setenv("FOLDRUN_JOURNAL", request.getfixturevalue("journal_server").new_database())
    (other := project.root / "other").mkdir()
    assert upgraded == schema_once_opened(other)
    assert "notifications_unclaimed" in str(upgraded) and upgraded[1] == len(MIGRATIONS)


@pytest.mark.parametrize(("column", "pruned"), [("run", TABLES_OF_A_RUN), ("lineage", TABLES_OF_A_LINEAGE)])
def test_pruning_knows_every_table_that_holds_rows_of_a_run(tmp_path, sqlite_only, column, pruned):
    sql = "SELECT t.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE c.name = ?"
    with closing(Journal(tmp_path)) as journal:
        assert {name for (name,) in journal.db.rows(sql, column)} - {"runs"} == set(pruned)


class TestARunOfFormat2:
    @pytest.fixture
    def runs(self, project):
        return restore(project, 2)

    def test_is_listed_and_has_its_result(self, project, runs):
        with closing(Journal(project.root)) as journal:
            query = {"q": runs["finished"], "by": "command line"}
            assert [run.id for run in RunListing(journal, query).runs(50)] == [runs["finished"]]
            summary, old = journal.summary(runs["finished"]), stored(project, "status.json", 2)
        assert (summary.result, summary.cost_usd) == (old["result"], old["cost_usd"])

    @pytest.mark.parametrize(("case", "calls"), [("gate", 1), ("gated-rows", 2)])
    def test_goes_on_from_its_gate_and_pays_for_nothing_again(self, project, model, runs, case, calls):
        project.drive("approve", runs[case], "--note", "THE-NOTE")
        assert model.order == ["closer"] * calls
        assert all("THE-NOTE" in r.conversation and "RESULT-writer" in r.conversation for r in model.requests)

    def test_makes_the_call_that_it_was_parked_at(self, project, model, runs):
        assert "POSTED hello" in project.drive("approve", runs["asking"]).record["result"]
        assert (model.order, sent(project)) == (["careful"], ["hello"])

    def test_sends_only_a_new_row_in_a_rerun(self, project, runs):
        project.write("storage/rows.csv", "name\nZoe\nAda\nBob\n")
        project.drive("rerun", runs["send-rows"])
        assert sent(project) == ["Zoe"]

    def test_is_read_by_plan_and_left_in_its_format(self, sqlite_only, project, runs):
        likely = project.drive("plan", "send-agent-rows").record["likely"]
        assert likely["calls"] > 0, likely["notes"]
        with closing(sqlite3.connect(project.root / ".foldrun/journal.db")) as db:
            assert db.execute("PRAGMA user_version").fetchone() == (2,)


def test_an_upgraded_journal_remembers_the_items_that_it_has_seen(project, model):
    restore(project, 2)
    for _ in range(2):
        project.run("1. [[writer]]\n   each: new rows of storage/rows.csv\n")
    assert model.order == ["writer"] * 2  # once for each of the two rows
