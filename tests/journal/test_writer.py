import asyncio
from contextlib import closing

import pytest

from foldrun.journal import run_log
from foldrun.journal.events import Note
from foldrun.journal.store import Journal
from foldrun.journal.stored import RunSpec


@pytest.mark.parametrize(("replies", "is_spaced"), [(run_log.BUSY_REPLIES, True), (3, False)])
def test_commits_are_spaced_only_while_many_replies_come(
    tmp_path, journal_url, monkeypatch, replies, is_spaced
):
    monkeypatch.setattr(run_log, "BUSY_SECONDS", 600)
    monkeypatch.setattr(run_log, "LAZY_SECONDS", 0)
    monkeypatch.setattr(run_log, "LONGEST_SPACING_SECONDS", 600)

    async def drive(journal):
        log = run_log.RunLog(journal, "abcd11")
        await log.step("writer").commit("t1", Note("first"))
        for _ in range(replies):
            log.writer.pace(run_log.BUSY_STEPS, 6_000)
        log.step("writer").write("t2", Note("second"))
        batch = log.writer.batch()
        for _ in range(5):
            await asyncio.sleep(0)
        assert (log.writer.batch() is batch) == is_spaced
        log.writer.close()
        assert [event.body.text for event in journal.events(log.number)] == ["first", "second"]

    with closing(Journal(tmp_path)) as journal:
        journal.create("abcd11", "main", RunSpec(target="flow:main", date="2027-01-01"), {})
        asyncio.run(drive(journal))
