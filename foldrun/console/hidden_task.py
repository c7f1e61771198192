"""Keeps a flow's result or error from a token that may only read the flow that follows it.

`after:` makes that text the next run's task, and the task is in every prompt and every tool step's input.
"""

from msgspec.structs import replace

from foldrun.journal.records import LogEntry
from foldrun.journal.run_labels import AFTER_ORIGIN
from foldrun.journal.store import Journal
from foldrun.journal.tokens import Caller

HIDDEN = "Not shown: this holds the result or error of a flow that your token may not read."


def is_task_hidden(journal: Journal, run_id: str, caller: Caller) -> bool:
    if not caller.flows:
        return False
    spec = journal.spec(run_id)
    return not caller.may("read", spec.after.flow) if spec.after else spec.origin == AFTER_ORIGIN


def without_task(entry: LogEntry) -> LogEntry:
    return replace(entry, text=HIDDEN) if entry.kind in ("prompt", "input") else entry
