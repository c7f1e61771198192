"""Runs as their readers see them."""

from msgspec.structs import asdict

from foldrun.journal.ownership import is_driven
from foldrun.journal.records import RunRecord, RunSummary, StepRecord
from foldrun.journal.store import Journal


def summary(journal: Journal, run_id: str) -> RunSummary:
    return _completed(journal, journal.summary(run_id))


def summaries(journal: Journal, limit: int | None = None) -> list[RunSummary]:
    return [_completed(journal, run) for run in journal.summaries(limit)]


def record(journal: Journal, run_id: str) -> RunRecord:
    run = summary(journal, run_id)
    steps = [row.record for row in journal.steps(journal.number(run_id))]
    if run.status != "running":
        for step in steps:
            if step.status == "running":
                step.status, step.note = "pending", "it was under way when the run ended"
    return RunRecord(**asdict(run), steps=[*steps, *_not_reached(journal, run, steps)])


def _completed(journal: Journal, run: RunSummary) -> RunSummary:
    """A killed process cannot write that it ended, so its lock speaks for it."""
    if run.status == "running" and not is_driven(journal.folder, run.id):
        # Read again: it may have ended in good order since the first look.
        run = journal.summary(run.id)
        if run.status == "running":
            run.status, run.resumable = "interrupted", True
    return run


def _not_reached(journal: Journal, run: RunSummary, steps: list[StepRecord]) -> list[StepRecord]:
    if run.status == "completed":
        return []
    reached = {step.key.partition("/")[0].partition("#")[0].partition("@")[0] for step in steps}
    return [
        StepRecord(key=slot.id, agent=slot.agent, group=slot.group, status="pending")
        for slot in journal.spec(run.id).outline
        if slot.id not in reached
    ]
