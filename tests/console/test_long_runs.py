"""The pages of a long run are read once, and again whenever it has changed."""

from contextlib import closing

from foldrun.console import timeline
from foldrun.journal.store import Journal


def test_a_kept_timeline_gives_way_to_a_change(project, monkeypatch):
    monkeypatch.setattr(timeline, "WORTH_KEEPING", 1)
    run, last = project.run("1! [[writer]]\n2! [[editor]]\n", code=3).record["id"], timeline.LastTimeline()
    with closing(Journal(project.root)) as journal:
        assert last.of(journal, run) is last.of(journal, run)
        project.drive("approve", "last", code=3)
        assert [node.status for _, node in last.of(journal, run).tree.outline()] == ["completed", "waiting"]
