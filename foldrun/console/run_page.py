"""What a run's page shows: its graph, its outputs and the timeline of its steps."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import islice, takewhile
from pathlib import Path

from foldrun.console import render_saved
from foldrun.console.gates import ENTRIES_PER_PAGE, gate_entries, with_details
from foldrun.console.graph import GroupColumn, columns_of
from foldrun.console.hidden_task import HIDDEN, without_task
from foldrun.console.timeline import Timeline
from foldrun.diagnostics import UserError
from foldrun.journal.queries import OpenGate
from foldrun.journal.records import LogEntry
from foldrun.journal.store import Journal
from foldrun.runs.control import gates_among
from foldrun.runs.read import FullRecord, conversation, record
from foldrun.runs.status import StatusTree
from foldrun.workspace.resolving import load_plan

MOST_OUTPUTS, MOST_RERUNS = 200, 5


def run_values(
    journal: Journal, timeline: Timeline, *, is_saved: bool = False, hide_task: bool = False
) -> dict[str, object]:
    run, spec = timeline.run, journal.spec(timeline.run.id)
    outputs = list(islice(_outputs(Path(run.outputs)), MOST_OUTPUTS + 1))
    entries = gate_entries(
        (OpenGate(run.id, run.flow, g) for g in gates_among(run.waiting)), tables=not is_saved
    )
    return {
        "entries": with_details(journal, entries[:ENTRIES_PER_PAGE], tree=timeline.tree),
        "more_gates": sum(len(entry.gates) for entry in entries[ENTRIES_PER_PAGE:]),
        "decisions": sorted(run.decisions, key=lambda decision: decision.at or 0, reverse=True),
        "run": run,
        "reruns": _reruns(journal, run.id, spec.lineage or run.id),
        "spec": spec,
        "task": HIDDEN if hide_task else spec.task,
        "columns": _columns(journal, run.id, timeline.tree),
        "next_slot": _next_slot(run, list(spec.slots)),
        "timeline": timeline,
        "needs_budget": run.status == "failed" and run.resumable and bool(journal.ending(run.id).exhausted),
        "outputs": outputs[:MOST_OUTPUTS],
        "has_more_outputs": len(outputs) > MOST_OUTPUTS,
    }


def step_entries(journal: Journal, run_id: str, key: str, *, hide_task: bool) -> Iterator[LogEntry]:
    entries = conversation(journal, run_id, key)
    return map(without_task, entries) if hide_task else entries


def standalone_page(journal: Journal, run_id: str, *, hide_task: bool = False) -> str:
    return render_saved(
        "run",
        ("console.css", "run.css", "gates.css"),
        **run_values(journal, Timeline(record(journal, run_id)), is_saved=True, hide_task=hide_task),
        conversation=partial(step_entries, journal, run_id, hide_task=hide_task),
        may=lambda scope, flow: False,
    )


def _columns(journal: Journal, run_id: str, tree: StatusTree) -> list[GroupColumn]:
    try:
        plan, _ = load_plan(journal.root, journal.spec(run_id).target, sources=journal.sources(run_id))
    except UserError:
        return []  # the provider settings may have broken since; the page then has no graph
    return columns_of(plan.flow, tree)


def _reruns(journal: Journal, run_id: str, lineage: str) -> list[str]:
    """The newest runs that came after it, so that nobody retries what a colleague already has."""
    return list(takewhile(lambda other: other != run_id, journal.lineage(lineage)[:MOST_RERUNS]))


def _next_slot(run: FullRecord, slots: list[str]) -> str | None:
    """The next agent to run, which the steering form offers while none is at work."""
    by_agent = {slot.rpartition("/")[2]: slot for slot in reversed(slots)}
    to_come = ("waiting", "pending", "failed") if run.status == "failed" else ("waiting", "pending")
    steps = (step for step in run.steps if step.status in to_come and step.key not in run.gone_past)
    ahead = (step for step in steps if step.agent in by_agent)
    return next((step.slot or by_agent[step.agent] for step in ahead), None)


def _outputs(folder: Path) -> Iterator[str]:
    if folder.is_symlink():  # an agent could have made this link to expose files from anywhere
        return
    for parent, folders, names in os.walk(folder):
        folders.sort()
        files = (Path(parent, name) for name in sorted(names))
        yield from (file.relative_to(folder).as_posix() for file in files if not file.is_symlink())
