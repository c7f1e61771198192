"""Keeps a flow's result or error from a token that may only read the flow that follows it.

`after:` makes that text the next run's task, and the task is in every prompt and every tool step's input.
"""

from msgspec.structs import replace

from foldrun.journal.records import LogEntry
from foldrun.journal.store import Journal
from foldrun.journal.tokens import Caller

HIDDEN = "Not shown: this holds the result or error of a flow that your token may not read."


def is_task_hidden(journal: Journal, run_id: str, caller: Caller) -> bool:
    after = journal.spec(run_id).after if caller.flows else None
    return after is not None and not caller.may("read", after.flow)


def without_task(entry: LogEntry) -> LogEntry:
    return replace(entry, text=HIDDEN) if entry.kind in ("prompt", "input") else entry
