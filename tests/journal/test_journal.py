import asyncio
import sqlite3
from contextlib import closing

import pytest

from foldrun.diagnostics import UserError
from foldrun.engine.effects import EffectRequest, Effects
from foldrun.journal.control import AlreadyDriven, is_driven, run_lock
from foldrun.journal.database import JournalError
from foldrun.journal.events import Note
from foldrun.journal.run_log import RunLog
from foldrun.journal.store import Journal
from foldrun.journal.stored import Ending, RunSpec
from foldrun.journal.tally import Tally
from support.model import Reply


@pytest.fixture
def journal(tmp_path, journal_url):
    with closing(Journal(tmp_path)) as opened:
        opened.create("abcd11", "main", RunSpec(target="flow:main", date="2027-01-01"), {})
        yield opened


def test_an_effect_is_on_disk_when_it_returns_and_is_performed_once(journal):
    performed = []

    async def perform():
        performed.append(1)
        return Note("paid for")

    async def drive():
        log = RunLog(journal, "abcd11")
        assert (
            await Effects(None, log.step("writer"), []).effect("t1", EffectRequest(Note), perform)
        ).text == "paid for"
        assert [event.body for event in journal.events(log.number)] == [Note("paid for")]
        log.end("interrupted", Ending())

    asyncio.run(drive())
    journal.take_over("abcd11")
    asyncio.run(drive())
    assert performed == [1]


def test_an_owner_that_was_replaced_cannot_write(journal):
    async def drive():
        log = RunLog(journal, "abcd11")
        journal.take_over("abcd11")
        with pytest.raises(JournalError, match="taken this run over"):
            await log.step("writer").commit("t1", Note("late"))
        log.writer.close()

    asyncio.run(drive())
    assert not list(journal.events(journal.number("abcd11")))


def test_a_run_is_found_by_id_prefix_or_last(journal):
    journal.create("abcd22", "main", RunSpec(target="flow:main", date="2027-01-01"), {})
    assert [journal.find(name) for name in ("last", "ABCD1", "abcd22")] == ["abcd22", "abcd11", "abcd22"]
    for name, why in [("abc", "too short"), ("abcd", "several"), ("%%%%", "no run")]:
        with pytest.raises(UserError, match=why):
            journal.find(name)


def test_a_journal_from_a_newer_foldrun_is_refused_untouched(tmp_path):
    Journal(tmp_path).close()
    file = tmp_path / ".foldrun/journal.db"
    with closing(sqlite3.connect(file)) as connection:
        connection.execute("PRAGMA user_version = 99")
    before = file.read_bytes()
    with pytest.raises(JournalError, match="newer foldrun"):
        Journal(tmp_path)
    assert file.read_bytes() == before


def test_a_damaged_journal_is_named(tmp_path):
    (tmp_path / ".foldrun").mkdir()
    (tmp_path / ".foldrun/journal.db").write_text("not a database " * 100)
    with pytest.raises(JournalError, match="damaged"):
        Journal(tmp_path)


def test_one_owner_at_a_time(tmp_path):
    with run_lock(tmp_path, "abcd11"):
        assert is_driven(tmp_path, "abcd11")
        with pytest.raises(AlreadyDriven), run_lock(tmp_path, "abcd11", patience=0):
            pass
    assert not is_driven(tmp_path, "abcd11")


def test_an_empty_file_is_not_taken_for_a_lost_one(journal):
    journal.db.change("INSERT INTO files VALUES (?, ?)", "empty", b"")
    assert journal.file("empty") == b""
    with pytest.raises(JournalError, match="lost the file"):
        journal.file("other")


def test_merged_items_add_up_all_their_tokens(project, model):
    model.on("lister", "a\nb\nc")
    model.on("writer", Reply("done", cached=7))
    run = project.run("1. [[lister]]\n2. [[writer]]\n   each: lines\n").record
    with closing(Journal(project.root)) as journal:
        rows, weights = Tally(journal.number(run["id"])).read(journal, is_over=True)
    assert weights == {"writer#1": 3}
    totals = {name: sum(getattr(row.record.tokens, name) for row in rows) for name in run["tokens"]}
    assert totals == run["tokens"] and totals["cached"] == 21
